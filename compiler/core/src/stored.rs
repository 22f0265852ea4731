//! Weights as keys.

use std::hash::{Hash, Hasher};

use crate::{DType, Tensor};

/// A tensor of the model. Large ones are equal only if they are the same memory, which is then never read
/// just to compare them.
#[derive(Clone, Debug)]
pub struct Stored(pub Tensor);

impl Stored {
    const COMPARED_BY_CONTENT: usize = 1024;

    fn identity(&self) -> (DType, usize, Result<&[u8], *const u8>) {
        let bytes = &self.0.bytes()[..];
        let content = if bytes.len() <= Self::COMPARED_BY_CONTENT { Ok(bytes) } else { Err(bytes.as_ptr()) };
        (self.0.dtype(), bytes.len(), content)
    }
}

impl PartialEq for Stored {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Stored {}

impl Hash for Stored {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
