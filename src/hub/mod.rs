//! Models named `hf:OWNER/NAME[@REVISION][/FILE]`, through the cache and settings of `huggingface_hub`.
//!
//! The `hf-hub` crate does not serve: it either brings an asynchronous runtime, or ignores the system's
//! certificates and most of those settings.

mod cache;
mod client;
mod failure;
mod name;
mod route;
mod settings;

use std::path::PathBuf;

use self::cache::Cache;
use self::client::{Client, Remote};
use self::failure::{Backoff, Failure};
use self::name::{Name, is_plain};
use self::settings::Settings;
use crate::{Error, Result};

/// Where exporters put a repository's model.
const USUAL_FILES: [&str; 2] = ["onnx/model.onnx", "model.onnx"];

/// The model's file in the cache, once it and its external data are there. `name` is what follows `hf:`.
pub fn fetch(name: &str) -> Result<PathBuf> {
    let refused = |reason: String| Error::Download(format!("hf:{name}: {reason}"));
    let failed = |failure| match failure {
        Failure::Interrupted => Error::Interrupted,
        failure => refused(failure.to_string()),
    };
    let Name { repository, revision, file } = Name::parse(name).ok_or_else(|| {
        Error::InvalidOption(format!("`hf:{name}` is not of the form hf:OWNER/NAME[@REVISION][/FILE]"))
    })?;
    let settings = Settings::from_environment().map_err(refused)?;
    let cache = Cache::new(&settings.cache, repository);
    let source = Repository { cache, client: Client::new(&settings, repository) };

    let candidates = file.map_or(USUAL_FILES.to_vec(), |file| vec![file]);
    let (file, commit) = source.first_of(&candidates, &revision).map_err(failed)?;
    let path = source.cache.snapshot(&commit, file);
    let folder = file.rsplit_once('/').map_or(String::new(), |(folder, _)| format!("{folder}/"));
    for location in einfuse_onnx::external_files(&path).map_err(Error::from_ir)? {
        // A location that leaves the model's folder is refused when the model is opened.
        let location = location.trim_start_matches("./");
        if location.split('/').all(is_plain) {
            source.first_of(&[&format!("{folder}{location}")], &commit).map_err(failed)?;
        }
    }
    // Until the new snapshot is whole, the old one serves. A cache that cannot be written to still does.
    let _ = source.cache.set_commit(&revision, &commit);
    Ok(path)
}

struct Repository<'a> {
    cache: Cache,
    client: Client<'a>,
}

impl Repository<'_> {
    /// The first of these files that the repository has, and the commit whose snapshot now holds it.
    fn first_of<'f>(&self, files: &[&'f str], revision: &str) -> Result<(&'f str, String), Failure> {
        let cached = self.cache.commit(revision).and_then(|commit| {
            files.iter().find(|file| self.cache.snapshot(&commit, file).is_file()).map(|&file| (file, commit))
        });
        // A commit never changes, but a branch may have moved.
        if let Some(found) = cached.clone().filter(|(file, commit)| commit == revision && *file == files[0]) {
            return Ok(found);
        }
        for &file in files {
            match self.describe(file, revision, cached.is_none()) {
                Ok(remote) => {
                    self.cache
                        .store(file, &remote, |to, path| self.client.download(file, &remote, to, path))?;
                    return Ok((file, remote.commit));
                }
                Err(Failure::NotFound(_)) => {}
                Err(failure @ (Failure::NoRevision | Failure::Interrupted)) => return Err(failure),
                Err(failure) => return cached.ok_or(failure),
            }
        }
        Err(Failure::NotFound(files.join(" or ")))
    }

    /// A hub that is busy or out of reach is waited for only if the cache has nothing to serve instead.
    fn describe(&self, file: &str, revision: &str, should_wait: bool) -> Result<Remote, Failure> {
        let mut backoff = Backoff::default();
        loop {
            match self.client.describe(file, revision) {
                Err(failure) if should_wait => backoff.wait(failure)?,
                answer => return answer,
            }
        }
    }
}
