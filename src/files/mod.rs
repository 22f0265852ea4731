//! Files of tensors: safetensors, and NumPy's `.npy` and `.npz`.

pub mod destination;
mod npy;
mod npz;
mod safetensors;

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::Path;

use bytes::Bytes;
use einfuse_runtime::check_room;

use self::destination::Destination;
use crate::{Error, Result, Tensor, Tensors};

/// What a file holds, by name. An entry that is no tensor of ours is a fault only if it is wanted.
pub type Entries = Vec<(String, Result<Tensor>)>;

impl Tensor {
    /// Reads a NumPy `.npy` file, in either byte order and in C or Fortran order.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        npy::read(contents(path)?).map_err(|error| within(path.display(), error))
    }
}

impl Tensors {
    /// Reads a `.safetensors` or `.npz` file, whatever its extension.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        entries(path.as_ref())?.into_iter().map(|(name, tensor)| Ok((name, tensor?))).collect()
    }

    /// Writes an `.npz` file, an `.npy` file if there is just one tensor, or under any other extension a
    /// safetensors file. An existing file is replaced only once the new one is complete, and never if it is
    /// write-protected. A pipe, a device or an open descriptor such as `/dev/stdout` is added to.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let write = |out: &mut BufWriter<&File>| match path
            .extension()
            .unwrap_or_default()
            .to_ascii_lowercase()
            .to_str()
        {
            Some("npz") => npz::write(self, out),
            Some("npy") => match self.iter().next().filter(|_| self.len() == 1) {
                Some((_, tensor)) => npy::write(tensor, out),
                None => Err(io::Error::other(format!(
                    "an .npy file holds one tensor, not {}; use .npz",
                    self.len()
                ))),
            },
            _ => safetensors::write(self, out),
        };
        Destination::of(path).and_then(|destination| destination.write(write)).map_err(Error::io(path))
    }
}

pub fn entries(path: &Path) -> Result<Entries> {
    let (bytes, placed) = (contents(path)?, |error| within(path.display(), error));
    let entries = match bytes[..] {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => npz::read(&bytes),
        _ if bytes.starts_with(npy::MAGIC) => {
            Err(invalid("an .npy file holds one tensor, and no name for it"))
        }
        _ => safetensors::read(&bytes),
    };
    Ok(entries.map_err(placed)?.into_iter().map(|(name, tensor)| (name, tensor.map_err(placed))).collect())
}

/// A copy, since a map would change with the file.
fn contents(path: &Path) -> Result<Bytes> {
    let len = path.metadata().map_err(Error::io(path))?.len();
    check_room(len as usize, &path.to_string_lossy())?;
    let bytes = Bytes::from(fs::read(path).map_err(Error::io(path))?);
    match einfuse_onnx::failed_download(&bytes).or(bytes.is_empty().then_some("empty")) {
        Some(stand_in) => Err(invalid(format!("{}: the file is {stand_in}", path.display()))),
        None => Ok(bytes),
    }
}

fn invalid(message: impl ToString) -> Error {
    Error::InvalidTensor(message.to_string())
}

fn within(place: impl std::fmt::Display, error: Error) -> Error {
    match error {
        Error::InvalidTensor(message) => invalid(format!("{place}: {message}")),
        other => other,
    }
}
