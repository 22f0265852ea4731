//! A file's contents, as they were when it was opened.
//!
//! A map of the file itself would change when the model is saved again, and fault when the file is cut short. A
//! copy in memory would stay resident beside the packed weights, since a later plan may need it. So a large file
//! is copied to one that has no name, and that is mapped: nothing can write to it, its pages can be given back,
//! and it goes with the last process that maps it.

use std::env;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use memmap2::Mmap;

/// A file of up to this many bytes is simply kept in memory.
const SMALL_FILE: u64 = 1 << 18;
/// No protobuf is longer, and a pipe or a device may have no end.
const LONGEST_STREAM: u64 = 1 << 31;

/// How a model's files are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    /// From a private copy, whatever then becomes of the files.
    #[default]
    Snapshot,
    /// Where they lie, which takes no time. It is for a quick look at a model that is not going to run.
    InPlace,
}

pub(crate) fn read(path: &Path, access: Access) -> io::Result<Bytes> {
    let file = File::open(path)?;
    let before = file.metadata()?;
    let (len, mut bytes) = (before.len(), Vec::new());
    if !before.is_file() {
        file.take(LONGEST_STREAM).read_to_end(&mut bytes)?;
        return Ok(bytes.into());
    }
    let mapped = match access {
        _ if len <= SMALL_FILE => None,
        Access::InPlace => Some(map(&file)?),
        Access::Snapshot => folders().iter().find_map(|folder| map(&copy(&file, len, folder).ok()?).ok()),
    };
    if mapped.is_none() {
        (&file).rewind()?;
        (&file).read_to_end(&mut bytes)?;
    }
    let after = file.metadata()?;
    if (after.len(), after.modified().ok()) != (len, before.modified().ok()) {
        return Err(io::Error::other("it changed while it was being read; try again once it is saved"));
    }
    Ok(mapped.unwrap_or_else(|| bytes.into()))
}

fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: the map is only read. Nothing else can open a copy, and `Access::InPlace` is the caller's risk.
    Ok(Bytes::from_owner(unsafe { Mmap::map(file) }?))
}

/// Where a copy may go. `/tmp` is often memory, so `/var/tmp` comes before it.
fn folders() -> [PathBuf; 2] {
    let (usual, on_disk) = (env::temp_dir(), PathBuf::from("/var/tmp"));
    if env::var_os("TMPDIR").is_some() { [usual, on_disk] } else { [on_disk, usual] }
}

/// The kernel does the copying, and shares the blocks where the file system can. Holes stay holes.
fn copy(mut file: &File, len: u64, folder: &Path) -> io::Result<File> {
    let mut copy = tempfile::tempfile_in(folder)?;
    if !system::has_room(&copy, file)? {
        return Err(io::ErrorKind::StorageFull.into());
    }
    copy.set_len(len)?;
    let mut position = 0;
    while let Some(data) = system::next_data(file, position..len)? {
        file.seek(SeekFrom::Start(data.start))?;
        copy.seek(SeekFrom::Start(data.start))?;
        io::copy(&mut file.take(data.end - data.start), &mut copy)?;
        position = data.end;
    }
    Ok(copy)
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs::File;
    use std::io;
    use std::ops::Range;
    use std::os::unix::fs::MetadataExt;

    use rustix::fs::{SeekFrom, fstatvfs, seek};
    use rustix::io::Errno;
    use rustix::process::{Resource, getrlimit};

    /// A full disk would fail other programs' writes, and passing `ulimit -f` kills the process.
    pub fn has_room(copy: &File, original: &File) -> io::Result<bool> {
        let (disk, original) = (fstatvfs(copy)?, original.metadata()?);
        let is_allowed = getrlimit(Resource::Fsize).current.is_none_or(|most| original.len() <= most);
        Ok(is_allowed && original.blocks().saturating_mul(512) < disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// The first stretch of a range that is not a hole.
    pub fn next_data(file: &File, within: Range<u64>) -> io::Result<Option<Range<u64>>> {
        let start = match seek(file, SeekFrom::Data(within.start)) {
            Err(Errno::NXIO) => return Ok(None),
            start => start?,
        };
        Ok(Some(start..seek(file, SeekFrom::Hole(start))?.min(within.end)).filter(|data| !data.is_empty()))
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;
    use std::io;
    use std::ops::Range;

    pub fn has_room(_: &File, _: &File) -> io::Result<bool> {
        Ok(true)
    }

    pub fn next_data(_: &File, within: Range<u64>) -> io::Result<Option<Range<u64>>> {
        Ok(Some(within).filter(|data| !data.is_empty()))
    }
}
