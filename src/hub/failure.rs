//! Why a file was not fetched, and when to try again.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use einfuse_runtime::is_interrupted;

use crate::progress;

const MOST_RETRIES: u32 = 5;
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// Twice the window over which the hub limits its clients.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const NAP: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the hub has no {0} there; name an ONNX file, as in hf:OWNER/NAME/onnx/model.onnx")]
    NotFound(String),
    #[error("the repository has no such revision")]
    NoRevision,
    #[error(
        "the hub refused (status {0}): the model is misspelt, private or gated; for access, set HF_TOKEN"
    )]
    Refused(u16),
    #[error("it is not in the cache, and HF_HUB_OFFLINE is set")]
    Offline,
    #[error("cannot download it: {0}")]
    Transfer(String),
    /// One that may pass, perhaps after a time that the hub has named.
    #[error("cannot download it: {cause}")]
    Transient { cause: String, wait: Option<Duration> },
    #[error("cannot write {path}: {1}; HF_HOME chooses another folder", path = .0.display())]
    Storage(PathBuf, io::Error),
    #[error("interrupted")]
    Interrupted,
}

impl Failure {
    pub fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Storage(path.into(), error)
    }

    pub fn transfer(cause: impl ToString) -> Self {
        Self::Transfer(cause.to_string())
    }

    pub fn transient(cause: impl ToString) -> Self {
        Self::Transient { cause: cause.to_string(), wait: None }
    }

    pub fn check_interrupt() -> Result<(), Self> {
        if is_interrupted() { Err(Self::Interrupted) } else { Ok(()) }
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        use ureq::Error::*;
        match &error {
            // This is how a bad certificate is reported.
            Io(cause) if cause.kind() == io::ErrorKind::InvalidData => Self::transfer(error),
            Io(_) | Timeout(_) | HostNotFound | ConnectionFailed | Protocol(_) => Self::transient(error),
            _ => Self::transfer(error),
        }
    }
}

/// Exponential backoff, by the numbers of `huggingface_hub`.
#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Waits until it is time to try again, or gives the failure back if there is no point.
    pub fn wait(&mut self, failure: Failure) -> Result<(), Failure> {
        let wait = match failure {
            Failure::Transient { wait, .. } if self.retries < MOST_RETRIES => {
                wait.unwrap_or(Duration::from_secs(1 << self.retries).min(LONGEST_BACKOFF))
            }
            _ => return Err(failure),
        };
        if wait > LONGEST_WAIT {
            return Err(failure);
        }
        self.retries += 1;
        progress::during("waiting to try the hub again", || {
            let started = Instant::now();
            while started.elapsed() < wait {
                Failure::check_interrupt()?;
                thread::sleep(NAP);
            }
            Ok(())
        })
    }
}
