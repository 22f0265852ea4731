//! Where a save goes, and how it gets there without destroying what it should not.

use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

/// Linux follows this many symbolic links before it gives up.
const MOST_LINKS: usize = 40;

pub enum Destination {
    /// This process's standard output or error, by whatever name. The shell has said where writes go.
    Standard(File),
    /// A pipe, a device, or a file that is named by an open descriptor. It is added to.
    Stream(PathBuf),
    /// An ordinary file, once links are followed. It is made or replaced whole.
    File(PathBuf),
}

impl Destination {
    /// Fails if the path is write-protected. It changes nothing.
    pub fn of(path: &Path) -> io::Result<Self> {
        let existing = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            existing => Some(existing?),
        };
        let is_named = |stream: &File| system::is_open_as(path, stream);
        if let Some(stream) = system::standard_streams().into_iter().flatten().find(is_named) {
            return Ok(Self::Standard(stream));
        }
        let (end, is_descriptor) = follow(path)?;
        // A descriptor's link has the permissions that it was opened with.
        if end.symlink_metadata().is_ok_and(|end| end.permissions().readonly()) {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is write-protected"));
        }
        match existing.as_ref().map(Metadata::file_type) {
            Some(kind) if kind.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            Some(kind) if is_descriptor || !kind.is_file() => Ok(Self::Stream(end)),
            // Renaming asks only the folder's permission, so the file's is asked for here.
            Some(_) => File::options().write(true).open(&end).map(|_| Self::File(end)),
            None => Ok(Self::File(end)),
        }
    }

    pub fn write(self, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> io::Result<()> {
        let fill = |file: &File| {
            let mut out = BufWriter::new(file);
            write(&mut out).and_then(|()| out.flush())
        };
        match self {
            Self::Standard(stream) => io::stdout().flush().and_then(|()| fill(&stream)),
            Self::Stream(path) => fill(&File::options().append(true).open(path)?),
            Self::File(path) => {
                // On Linux it has no name until it is whole, so even a killed process leaves nothing.
                let file = AtomicWriteFile::open(path)?;
                fill(file.as_file())?;
                file.commit()
            }
        }
    }
}

/// Follows links to a name that may not exist yet, or to an open descriptor, and says if it is the latter.
fn follow(path: &Path) -> io::Result<(PathBuf, bool)> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let folder = path.parent().unwrap_or(&path).canonicalize()?;
        if folder == Path::new("/dev/fd") || (folder.starts_with("/proc") && folder.ends_with("fd")) {
            return Ok((path, true));
        }
        match path.read_link() {
            Ok(target) => path = folder.join(target),
            Err(_) => return Ok((path, false)),
        }
    }
    Err(io::Error::other("it leads through too many links"))
}

#[cfg(feature = "cli")]
pub fn is_standard_output(path: &Path) -> bool {
    let [output, _] = system::standard_streams();
    output.is_some_and(|output| system::is_open_as(path, &output))
}

/// Whether two paths lead to one ordinary file, through links of any kind.
#[cfg(feature = "cli")]
pub fn is_same_file(path: &Path, other: &Path) -> bool {
    let is_linked = || File::open(other).is_ok_and(|other| system::is_open_as(path, &other));
    other.is_file() && (path.canonicalize().ok() == other.canonicalize().ok() || is_linked())
}

#[cfg(unix)]
mod system {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsFd;
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    use std::path::Path;

    /// Standard output and error, if they are open. The copies share their positions.
    pub fn standard_streams() -> [Option<File>; 2] {
        [io::stdout().as_fd(), io::stderr().as_fd()]
            .map(|stream| Some(stream.try_clone_to_owned().ok()?.into()))
    }

    /// A device does not count, since any number of unrelated streams go to `/dev/null`.
    pub fn is_open_as(path: &Path, file: &File) -> bool {
        let (Ok(named), Ok(open)) = (path.metadata(), file.metadata()) else { return false };
        (named.dev(), named.ino()) == (open.dev(), open.ino()) && !open.file_type().is_char_device()
    }
}

#[cfg(not(unix))]
mod system {
    use std::fs::File;
    use std::path::Path;

    pub fn standard_streams() -> [Option<File>; 2] {
        [None, None]
    }

    pub fn is_open_as(_: &Path, _: &File) -> bool {
        false
    }
}
