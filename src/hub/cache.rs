//! One repository in the Hugging Face cache: `blobs/ETAG` holds a file, `snapshots/COMMIT/FILE` links to it, and
//! `refs/BRANCH` names a commit. Each appears whole or not at all, so processes can share them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use super::client::Remote;
use super::failure::Failure;
use super::name::is_plain;

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        Self { folder: root.join(format!("models--{}", repository.replace('/', "--"))) }
    }

    pub fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// The commit that a revision was when last seen.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.folder.join("refs").join(revision));
        Some(named.as_deref().unwrap_or(revision).trim().to_owned()).filter(|commit| is_plain(commit))
    }

    /// Calls `download` unless the file's contents are here already.
    pub fn store(
        &self,
        file: &str,
        remote: &Remote,
        download: impl FnOnce(&mut File, &Path) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let is_whole = |path: &Path| {
            path.metadata().is_ok_and(|found| remote.size.is_none_or(|size| size == found.len()))
        };
        let (link, blob) = (self.snapshot(&remote.commit, file), Path::new("blobs").join(&remote.etag));
        if !is_whole(&link) {
            if !is_whole(&self.folder.join(&blob)) {
                write_whole(&self.folder.join(&blob), download)?;
            }
            let to_root: PathBuf = std::iter::repeat_n("..", file.split('/').count() + 1).collect();
            make_link(&link, &to_root.join(blob)).map_err(Failure::at(&link))?;
        }
        Ok(())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<(), Failure> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        write_whole(&path, |file, path| file.write_all(commit.as_bytes()).map_err(Failure::at(path)))
    }
}

fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut File, &Path) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut options = AtomicWriteFile::options();
    // A shared cache needs the umask's permissions, not those of a stale link that is replaced.
    #[cfg(unix)]
    atomic_write_file::unix::OpenOptionsExt::preserve_mode(&mut options, false);
    let mut file = folder_for(path).and_then(|_| options.open(path)).map_err(Failure::at(path))?;
    write(file.as_file_mut(), path)?;
    file.commit().map_err(Failure::at(path))
}

fn make_link(link: &Path, target: &Path) -> io::Result<()> {
    #[cfg(unix)]
    let make = |path: &Path| std::os::unix::fs::symlink(target, path);
    #[cfg(not(unix))]
    let make = |path: &Path| fs::hard_link(link.with_file_name(target), path);
    tempfile::Builder::new().make_in(folder_for(link)?, make)?.persist(link).map_err(|error| error.error)
}

/// Makes the folder that `path` is to be in.
fn folder_for(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder).map(|()| folder)
}
