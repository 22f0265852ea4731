//! `OWNER/NAME[@REVISION][/FILE]`.

use std::path::Path;

use percent_encoding::percent_decode_str;

#[derive(Debug, PartialEq, Eq)]
pub struct Name<'a> {
    pub repository: &'a str,
    pub revision: String,
    pub file: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// The hub's own `refs/pr/N` and `refs/convert/NAME` are written as they are. In any other revision, a slash
    /// is `%2F`.
    pub fn parse(name: &'a str) -> Option<Self> {
        let after =
            |segments: usize| name.match_indices('/').nth(segments - 1).map_or(name.len(), |(at, _)| at);
        let revision = name[..after(2)].find('@').map(|at| &name[at + 1..]);
        let is_special =
            revision.is_some_and(|rest| rest.starts_with("refs/pr/") || rest.starts_with("refs/convert/"));
        let end = after(if is_special { 4 } else { 2 });
        let (repository, revision) = name[..end].split_once('@').unwrap_or((&name[..end], "main"));
        let (revision, file) = (percent_decode_str(revision).decode_utf8().ok()?, name.get(end + 1..));
        let paths = [repository, &revision].into_iter().chain(file);
        let is_valid = repository.contains('/') && paths.flat_map(|path| path.split('/')).all(is_plain);
        is_valid.then_some(Self { repository, revision: revision.to_string(), file })
    }
}

/// Whether a word from a user, a model or a server names something inside the folder that it is joined to.
pub fn is_plain(word: &str) -> bool {
    Path::new(word).file_name().is_some_and(|name| name == word) && !word.contains('\\')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_may_have_slashes() {
        for (text, revision, file) in [
            ("a/b", "main", None),
            ("a/b/x@2/m.onnx", "main", Some("x@2/m.onnx")),
            ("a/b@v1/onnx/m.onnx", "v1", Some("onnx/m.onnx")),
            ("a/b@refs/pr/12", "refs/pr/12", None),
            ("a/b@refs/convert/onnx/m.onnx", "refs/convert/onnx", Some("m.onnx")),
            ("a/b@team%2Ftry/m.onnx", "team/try", Some("m.onnx")),
        ] {
            assert_eq!(Name::parse(text), Some(Name { repository: "a/b", revision: revision.into(), file }));
        }
        for text in ["a", "a@b/c", "a/b@", "a/b@..%2Fx", "a/b@%2Fx", "a/b@refs/pr/.."] {
            assert_eq!(Name::parse(text), None, "{text}");
        }
    }
}
