//! Where a request goes: its origin, and the proxy for it.

use ureq::Proxy;
use ureq::http::Uri;

use super::failure::Failure;

/// What decides whether two addresses are one server's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    scheme: String,
    host: String,
    port: u16,
}

impl Origin {
    pub fn of(url: &str) -> Result<Self, Failure> {
        let uri = url.parse::<Uri>().ok();
        let origin = uri.and_then(|uri| {
            let (scheme, host) = (uri.scheme_str()?.to_ascii_lowercase(), uri.host()?.to_ascii_lowercase());
            let (_, usual) = [("http", 80), ("https", 443)].into_iter().find(|known| known.0 == scheme)?;
            Some(Self { scheme, host, port: uri.port_u16().unwrap_or(usual) })
        });
        origin.ok_or_else(|| Failure::Transfer(format!("`{url}` is not an http or https address")))
    }

    /// Whether it is the public hub, under either of its names.
    pub fn is_public_hub(&self) -> bool {
        matches!((&*self.scheme, &*self.host, self.port), ("https", "huggingface.co" | "hf.co", 443))
    }

    /// The proxy for its scheme or else for all, unless `no_proxy` names it. Lower-case variables come first.
    pub fn proxy(&self, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>, Failure> {
        let setting = |kind: &str| {
            let name = format!("{kind}_proxy");
            let value = variable(&name).or_else(|| variable(&name.to_uppercase()));
            Some((value.filter(|value| !value.is_empty())?, name))
        };
        if setting("no").is_some_and(|(list, _)| list.split(',').any(|entry| self.is_named_by(entry))) {
            return Ok(None);
        }
        // The value may hold a password, so only the variable is named.
        let parse = |(address, name): (String, String)| {
            Proxy::new(&address).map_err(|_| Failure::Transfer(format!("{name} is not a proxy's address")))
        };
        setting(&self.scheme).or_else(|| setting("all")).map(parse).transpose()
    }

    /// An entry is `*` or `[SCHEME://]HOST[:PORT]`. A host covers those below it, and with a dot before it, only
    /// those.
    fn is_named_by(&self, entry: &str) -> bool {
        let entry = entry.trim().to_ascii_lowercase();
        let (scheme, rest) = entry.split_once("://").unwrap_or(("all", &entry));
        let name = rest.trim_end_matches('/');
        let name = name.strip_suffix(&format!(":{}", self.port)).unwrap_or(name).trim_matches(['[', ']']);
        let host = self.host.trim_matches(['[', ']']);
        let domain = format!(".{}", name.trim_start_matches(['*', '.']));
        ["all", &self.scheme].contains(&scheme) && (name == "*" || name == host || host.ends_with(&domain))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_is_chosen_by_scheme_and_host() {
        let chosen = |url: &str, variables: &[(&str, &str)]| {
            let variable = |name: &str| Some(variables.iter().find(|set| set.0 == name)?.1.to_owned());
            Origin::of(url).unwrap().proxy(variable).unwrap().map(|proxy| proxy.host().to_owned())
        };
        let both = [("HTTPS_PROXY", "upper"), ("https_proxy", "lower:3128"), ("ALL_PROXY", "socks5://all")];
        assert_eq!(chosen("https://hub.test", &both).unwrap(), "lower");
        assert_eq!(chosen("http://hub.test", &both).unwrap(), "all");
        assert_eq!(chosen("http://hub.test", &both[..2]), None);
        for (list, url, is_direct) in [
            ("*", "http://hub.test", true),
            ("other, Hub.test", "http://cdn.hub.test", true),
            ("hub.test", "http://github.test", false),
            (".hub.test", "http://hub.test", false),
            ("*.hub.test", "http://cdn.hub.test", true),
            ("hub.test:81", "http://hub.test:81", true),
            ("hub.test:81", "http://hub.test", false),
            ("https://hub.test", "http://hub.test", false),
            ("::1", "http://[::1]:81", true),
            (",", "http://hub.test", false),
        ] {
            let proxy = chosen(url, &[("all_proxy", "all"), ("NO_PROXY", list)]);
            assert_eq!(proxy.is_none(), is_direct, "{url} with {list}");
        }
    }
}
