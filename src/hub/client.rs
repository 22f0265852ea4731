//! Asks the hub about a file, and downloads it.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use indicatif::ProgressBar;
use iri_string::types::{IriReferenceStr, IriStr};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::failure::{Backoff, Failure};
use super::name::is_plain;
use super::route::Origin;
use super::settings::Settings;
use crate::progress;

const MOST_REDIRECTS: u32 = 20;
const PIECE_BYTES: usize = 1 << 18;

/// What is escaped in one segment of a path, and in several.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

/// A file on the hub. The commit and the tag are safe as names in the cache.
pub struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client<'a> {
    settings: &'a Settings,
    repository: &'a str,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repository: &'a str) -> Self {
        #[allow(deprecated, reason = "the other provider adds minutes of compiling C to every install")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("einfuse/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Each hop has its own proxy, and its own right to the token.
            .max_redirects(0);
        Self { settings, repository, agent: config.build().into() }
    }

    /// Asks the hub about a file, and does not retry if that fails.
    pub fn describe(&self, file: &str, revision: &str) -> Result<Remote, Failure> {
        let url = self.url(file, revision);
        let response = self.follow(Method::HEAD, &url, file, 0)?;
        let header = |name| header(&response, name);
        let etag = header("x-linked-etag").or(header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size =
            header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        match (header("x-repo-commit").filter(|commit| is_plain(commit)), etag.filter(|etag| is_plain(etag)))
        {
            (Some(commit), Some(etag)) => Ok(Remote {
                commit: commit.into(),
                etag: etag.into(),
                size: size.and_then(|size| size.parse().ok()),
            }),
            _ => Err(Failure::Transfer(format!("{url} does not answer as a Hugging Face hub does"))),
        }
    }

    /// Fills `to`, which will be named `path`. A transfer that breaks off goes on from where it stopped.
    pub fn download(&self, file: &str, remote: &Remote, to: &mut File, path: &Path) -> Result<(), Failure> {
        let bar = if self.settings.shows_progress {
            progress::transfer("downloading", remote.size)
        } else {
            ProgressBar::hidden()
        };
        let (url, mut sink) = (self.url(file, &remote.commit), Sink { file: to, path, len: 0, bar });
        let (mut backoff, mut furthest) = (Backoff::default(), 0);
        while let Err(failure) =
            self.follow(Method::GET, &url, file, sink.len).and_then(|reply| sink.take(reply))
        {
            if matches!(failure, Failure::Transient { .. }) && remote.size == Some(sink.len) && sink.len > 0 {
                break;
            }
            if sink.len > furthest {
                (backoff, furthest) = (Backoff::default(), sink.len);
            }
            backoff.wait(failure)?;
        }
        match remote.size {
            Some(size) if size != sink.len => {
                Err(Failure::Transfer(format!("{} of {file}'s {size} bytes came", sink.len)))
            }
            _ => Ok(()),
        }
    }

    fn url(&self, file: &str, revision: &str) -> String {
        let [repository, file] = [self.repository, file].map(|path| utf8_percent_encode(path, PATH));
        format!(
            "{}/{repository}/resolve/{}/{file}",
            self.settings.endpoint,
            utf8_percent_encode(revision, SEGMENT)
        )
    }

    /// Follows redirects. A large file is described by the answer that points to its store, so `HEAD` stops there.
    fn follow(&self, method: Method, url: &str, file: &str, from: u64) -> Result<Response<Body>, Failure> {
        let (hub, mut url) = (Origin::of(&self.settings.endpoint)?, url.to_owned());
        for _ in 0..=MOST_REDIRECTS {
            let response = checked(self.send(&method, &url, from)?, file)?;
            let Some(location) = header(&response, "location").filter(|_| response.status().is_redirection())
            else {
                return Ok(response);
            };
            url = resolve(&url, location)?;
            let is_hub = Origin::of(&url).is_ok_and(|next| next == hub || next.is_public_hub());
            if method == Method::HEAD && (!is_hub || header(&response, "x-linked-etag").is_some()) {
                return Ok(response);
            }
        }
        Err(Failure::transfer("the hub redirects it without end"))
    }

    fn send(&self, method: &Method, url: &str, from: u64) -> Result<Response<Body>, Failure> {
        let Settings { endpoint, token, is_offline, head_timeout, download_timeout, .. } = self.settings;
        if *is_offline {
            return Err(Failure::Offline);
        }
        let (hub, origin) = (Origin::of(endpoint)?, Origin::of(url)?);
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        let is_trusted = origin == hub || (origin.is_public_hub() && hub.is_public_hub());
        if let Some(token) = token.as_ref().filter(|_| is_trusted) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let timeout = Some(*if method == Method::HEAD { head_timeout } else { download_timeout });
        let request = self.agent.configure_request(request.body(()).map_err(Failure::transfer)?);
        let request = request.proxy(origin.proxy(|name| std::env::var(name).ok())?);
        Ok(self.agent.run(request.timeout_connect(timeout).timeout_per_read(timeout).build())?)
    }
}

/// A file that is being downloaded.
struct Sink<'a> {
    file: &'a mut File,
    path: &'a Path,
    len: u64,
    bar: ProgressBar,
}

impl Sink<'_> {
    fn take(&mut self, response: Response<Body>) -> Result<(), Failure> {
        let cannot_write = Failure::at(self.path);
        if response.status() != 206 {
            // The server ignored the range, if there was one.
            self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(&cannot_write)?;
            self.len = 0;
        } else if !header(&response, "content-range")
            .is_some_and(|range| range.starts_with(&format!("bytes {}-", self.len)))
        {
            return Err(Failure::transfer("the server sent another part than was asked for"));
        }
        let (mut body, mut piece) = (response.into_body().into_reader(), vec![0; PIECE_BYTES]);
        loop {
            Failure::check_interrupt()?;
            let count = match body.read(&mut piece) {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => count.map_err(Failure::transient)?,
            };
            self.file.write_all(&piece[..count]).map_err(&cannot_write)?;
            self.len += count as u64;
            self.bar.set_position(self.len);
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn resolve(base: &str, location: &str) -> Result<String, Failure> {
    let (Ok(base), Ok(location)) = (IriStr::new(base), IriReferenceStr::new(location)) else {
        return Err(Failure::transfer("the hub redirects it to what is not an address"));
    };
    Ok(location.resolve_against(base.to_absolute()).to_string())
}

fn checked(response: Response<Body>, file: &str) -> Result<Response<Body>, Failure> {
    let status = response.status().as_u16();
    let cause = format!("the hub answered with status {status}");
    Err(match status {
        ..=399 => return Ok(response),
        404 if header(&response, "x-error-code") == Some("RevisionNotFound") => Failure::NoRevision,
        404 => Failure::NotFound(file.into()),
        401 | 403 => Failure::Refused(status),
        408 | 429 | 500 | 502..=504 => Failure::Transient { cause, wait: wait_asked(&response) },
        _ => Failure::Transfer(cause),
    })
}

/// From `RateLimit: "NAME";r=0;t=SECONDS`, or else `Retry-After: SECONDS`, with a second to spare.
fn wait_asked(response: &Response<Body>) -> Option<Duration> {
    let limit = |key: &str| {
        let mut fields =
            header(response, "ratelimit")?.split([';', ',']).filter_map(|field| field.split_once('='));
        fields.find(|field| field.0.trim() == key)?.1.trim().parse::<u32>().ok()
    };
    let reset = limit("t").filter(|_| response.status() == 429 && limit("r") == Some(0));
    let seconds = reset.or_else(|| header(response, "retry-after")?.trim().parse().ok())?;
    Some(Duration::from_secs(u64::from(seconds) + 1))
}
