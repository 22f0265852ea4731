//! The cache on disk, of compiled kernels and tuning's choices. It is only ever a shortcut: a damaged file counts
//! as absent.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use wincode::config::{Config, Configuration, deserialize, serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::libraries::path_variable;
use crate::nvrtc::Image;

/// `EINFUSE_CACHE_DIR`, or else einfuse's place in the platform's cache folder.
pub(crate) fn default_folder() -> Option<PathBuf> {
    path_variable("EINFUSE_CACHE_DIR").or_else(|| Some(dirs::cache_dir()?.join("einfuse")))
}

/// What [`write_checked`] wrote; `None` if the file is absent or damaged.
pub(crate) fn read_checked(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (checksum, body) = file.split_first_chunk()?;
    (u128::from_le_bytes(*checksum) == xxh3_128(body)).then(|| body.into())
}

/// Writes a checksum and the body, and renames the file into place, so that other processes never see a part.
pub(crate) fn write_checked(folder: &Path, name: &str, body: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // Made as any other file is, and not private, so that a cache filled by one user can serve another.
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(&xxh3_128(body).to_le_bytes())?;
    file.write_all(body)?;
    file.persist(folder.join(name))?;
    Ok(())
}

/// It has no limit on lengths, since a kernel may be large, and the checksum vouches for them.
fn framing() -> impl Config {
    Configuration::default().disable_preallocation_size_limit()
}

/// One kernel's file: the key, and then the CUBIN, PTX and log.
pub(crate) struct Entry {
    folder: PathBuf,
    key: u128,
}

impl Entry {
    /// `key` is a hash of everything that the image depends on.
    pub fn new(cache: &Path, key: u128) -> Self {
        Self { folder: cache.join("kernels"), key }
    }

    fn name(&self) -> String {
        format!("{:032x}", self.key)
    }

    fn path(&self) -> PathBuf {
        self.folder.join(self.name())
    }

    /// `None` if the file is absent or damaged.
    pub fn read(&self) -> Option<Image> {
        let (key, cubin, ptx, log): (u128, _, _, _) =
            deserialize(&read_checked(&self.path())?, framing()).ok()?;
        (key == self.key).then_some(Image { cubin, ptx, log })
    }

    pub fn write(&self, Image { cubin, ptx, log }: &Image) -> io::Result<()> {
        let body = serialize(&(self.key, cubin, ptx, log), framing()).map_err(io::Error::other)?;
        write_checked(&self.folder, &self.name(), &body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_undamaged_entry_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let image = Image { cubin: vec![1, 2, 3], ptx: b"ptx\0".to_vec(), log: "log".into() };
        let (entry, other) = (Entry::new(folder.path(), 7), Entry::new(folder.path(), 8));
        entry.write(&image).unwrap();
        assert_eq!(entry.read(), Some(image));

        let whole = fs::read(entry.path()).unwrap();
        fs::write(other.path(), &whole).unwrap();
        assert_eq!(other.read(), None);
        for position in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[position] ^= 1;
            for damaged in [&whole[..position], &flipped] {
                fs::write(entry.path(), damaged).unwrap();
                assert_eq!(entry.read(), None);
            }
        }
    }
}
