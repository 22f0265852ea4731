//! Finds and reads the model's file, and the files of its external data.

use std::io;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use einfuse_ir::{Error, Result, ensure};
use rustc_hash::FxHashMap;

use crate::contents::{self, Access};
use crate::proto::Entry;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const HTML_PAGE: &str = "an HTML page; download the raw file, not the page that shows it";

pub(crate) fn read(path: &Path, access: Access) -> Result<Bytes> {
    contents::read(path, access).map_err(|error| cannot_read(path, &error))
}

fn cannot_read(path: &Path, error: &io::Error) -> Error {
    Error::Invalid(format!("cannot read `{}`: {error}", path.display()))
}

/// What a download left in place of a file, and the mend. Raw weights do not start in these ways by chance.
pub fn failed_download(bytes: &[u8]) -> Option<&'static str> {
    let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes).trim_ascii_start();
    let opens =
        |tag: &str| text.get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag.as_bytes()));
    if opens("version https://git-lfs") {
        return Some("a Git LFS pointer; fetch the file itself with `git lfs pull`");
    }
    (opens("<!doctype") || opens("<html")).then_some(HTML_PAGE)
}

/// What a file that is not a model seems to be.
pub(crate) fn impostor(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes {
        [] => "empty",
        _ if bytes.trim_ascii_start().starts_with(b"<") => HTML_PAGE,
        [b'P', b'K', 3, 4, ..] => "a zip archive, perhaps a PyTorch checkpoint; export it to ONNX first",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file, which holds weights but no graph",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        _ => return failed_download(bytes),
    })
}

/// The files beside a model, each read once.
#[derive(Default)]
pub(crate) struct ExternalData {
    folder: Option<PathBuf>,
    access: Access,
    /// Where a link may lead.
    allowed: Vec<PathBuf>,
    files: FxHashMap<String, Bytes>,
    /// What the model's sparse tensors have filled so far.
    pub sparse_bytes: usize,
}

impl ExternalData {
    pub fn in_folder(folder: &Path) -> Self {
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        let allowed = folder.canonicalize().into_iter().collect();
        Self { folder: Some(folder.into()), allowed, ..Self::default() }
    }

    pub fn beside(model: &Path, access: Access) -> Self {
        let mut data = Self { access, ..Self::in_folder(model.parent().unwrap_or(Path::new(""))) };
        data.allowed.extend(model.canonicalize().ok().and_then(|real| real.parent().map(PathBuf::from)));
        data.allowed.extend(blob_folders(model).into_iter().flatten());
        data
    }

    /// The bytes that a tensor's `external_data` names. `needed` stands for a length that is left out.
    pub fn slice(&mut self, entries: &[Entry], needed: usize) -> Result<Bytes> {
        let location = Entry::find(entries, "location").unwrap_or_default();
        ensure!(!location.is_empty(), "its external data has no location");
        let number = |key: &str, default: usize| {
            Entry::find(entries, key).map_or(Ok(default), |text| {
                text.parse().map_err(|_| Error::Invalid(format!("its external data has the {key} `{text}`")))
            })
        };
        let (offset, length) = (number("offset", 0)?, number("length", needed)?);
        if !self.files.contains_key(location) {
            self.files.insert(location.into(), self.open(location)?);
        }
        let (file, end) = (&self.files[location], offset.saturating_add(length));
        ensure!(
            end <= file.len(),
            "its data ends at byte {end} of `{location}`, which has only {} bytes; fetch that file again",
            file.len()
        );
        Ok(file.slice(offset..end))
    }

    fn open(&self, location: &str) -> Result<Bytes> {
        let Some(folder) = &self.folder else {
            let message = format!("its data is in `{location}`, but the model was given without a folder");
            return Err(Error::Invalid(message));
        };
        let outside = format!("its data is in `{location}`, which is outside the model's folder; move it in");
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(Path::new(location).components().all(descends), "{outside}");
        let path = folder.join(location);
        let real = path.canonicalize().map_err(|error| cannot_read(&path, &error))?;
        ensure!(self.allowed.iter().any(|allowed| real.starts_with(allowed)), "{outside}");
        ensure!(real.is_file(), "its data is in `{location}`, which is not a file");
        let bytes = read(&real, self.access)?;
        match failed_download(&bytes) {
            Some(stand_in) => Err(Error::Invalid(format!("`{location}` is {stand_in}"))),
            None => Ok(bytes),
        }
    }
}

/// In a Hugging Face cache, each file is a link into its repository's `blobs`. That may link on into the `blobs`
/// that all repositories share.
fn blob_folders(model: &Path) -> Option<[PathBuf; 2]> {
    let blob = model.parent()?.join(model.read_link().ok()?);
    let own = blob.parent()?.canonicalize().ok().filter(|folder| folder.ends_with("blobs"))?;
    let shared = own.ancestors().nth(2)?.join("blobs");
    Some([own, shared])
}
