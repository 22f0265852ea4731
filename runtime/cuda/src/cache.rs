//! The cache on disk, of compiled kernels and tuning's choices. It is only ever a shortcut: a damaged file counts
//! as absent.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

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

/// One kernel's file: the key, and then the CUBIN, PTX and log, each after its length.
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
        let body = read_checked(&self.path())?;
        let mut rest = body.strip_prefix(&self.key.to_le_bytes())?;
        let mut part = || {
            let (length, after) = rest.split_first_chunk()?;
            rest = after;
            rest.split_off(..usize::try_from(u64::from_le_bytes(*length)).ok()?).map(<[u8]>::to_vec)
        };
        Some(Image { cubin: part()?, ptx: part()?, log: String::from_utf8(part()?).ok()? })
    }

    pub fn write(&self, image: &Image) -> io::Result<()> {
        let mut body = self.key.to_le_bytes().to_vec();
        for part in [&image.cubin[..], &image.ptx, image.log.as_bytes()] {
            body.extend((part.len() as u64).to_le_bytes());
            body.extend(part);
        }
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
