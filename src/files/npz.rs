//! NumPy's `.npz`: a zip archive of `.npy` files.

use std::io::{self, Cursor, Read, Write};

use bytes::Bytes;
use einfuse_runtime::{HostBuffer, check_room};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Entries, invalid, npy, within};
use crate::{Result, Tensors};

/// Deflate cannot pack more than this many bytes into one.
const BEST_RATIO: u128 = 1032;

pub fn read(bytes: &Bytes) -> Result<Entries> {
    let damaged = |error: &dyn std::error::Error| invalid(format!("this is not a whole .npz file ({error})"));
    let mut archive = ZipArchive::new(Cursor::new(&bytes[..])).map_err(|error| damaged(&error))?;
    let sizes = (0..archive.len()).map(|position| archive.by_index_raw(position).map(|member| member.size()));
    let claimed: u128 = sizes.flatten().map(u128::from).sum();
    if claimed > bytes.len() as u128 * BEST_RATIO {
        return Err(invalid(format!("this is not a whole .npz file (it claims to hold {claimed} bytes)")));
    }
    check_room((claimed as usize).saturating_sub(bytes.len()), "the archive's tensors")?;
    let tensors = (0..archive.len()).map(|position| {
        let mut member = archive.by_index(position).map_err(|error| damaged(&error))?;
        let file_name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let Some(name) = file_name.strip_suffix(".npy") else {
            let stranger = invalid(format!("the archive holds `{file_name}`, so it is not an .npz file"));
            return Ok((file_name, Err(stranger)));
        };
        let stored = member.data_start().filter(|_| member.compression() == CompressionMethod::Stored);
        let in_place = stored.and_then(|start| bytes.get(start as usize..)?.get(..member.size() as usize));
        let contents = match in_place {
            // Reading it through still checks its checksum.
            Some(contents) => io::copy(&mut member, &mut io::sink()).map(|_| bytes.slice_ref(contents)),
            None => {
                let mut contents = HostBuffer::new(member.size() as usize)?;
                inflate(&mut member, contents.as_mut()).map(|()| Bytes::from_owner(contents))
            }
        };
        let tensor = npy::read(contents.map_err(|error| damaged(&error))?);
        Ok((name.to_owned(), tensor.map_err(|error| within(format!("`{name}`"), error))))
    });
    tensors.collect()
}

fn inflate(member: &mut impl Read, contents: &mut [u8]) -> io::Result<()> {
    member.read_exact(contents)?;
    // The checksum is checked on reaching the end.
    if member.read(&mut [0])? == 0 {
        Ok(())
    } else {
        Err(io::Error::other("a member is longer than it says"))
    }
}

pub fn write(tensors: &Tensors, out: &mut impl Write) -> io::Result<()> {
    let mut out = Latch { out, outcome: Ok(()) };
    let mut archive = ZipWriter::new_stream(&mut out);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors {
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(tensor, &mut archive)?;
    }
    archive.finish()?;
    out.outcome
}

/// Keeps the first failure for later. An archive that meets one prints it on standard error as it is dropped.
struct Latch<W> {
    out: W,
    outcome: io::Result<()>,
}

impl<W: Write> Write for Latch<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.outcome.is_ok() {
            self.outcome = self.out.write_all(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
