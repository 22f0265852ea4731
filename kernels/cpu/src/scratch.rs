//! The working memory of steps.

pub const CACHE_LINE: usize = 64;

/// Hands out the parts of a thread's scratch memory when a step is bound, so that a run allocates nothing.
#[derive(Default)]
pub(crate) struct Layout {
    pub bytes: usize,
}

impl Layout {
    /// The offset of room for `count` values, on a cache line.
    pub fn reserve<T>(&mut self, count: usize) -> usize {
        let start = self.bytes;
        self.bytes += (count * size_of::<T>()).next_multiple_of(CACHE_LINE);
        start
    }
}

/// One thread's scratch memory.
#[derive(Clone, Copy)]
pub struct Scratch(pub *mut u8);

impl Scratch {
    /// The part that `Layout::reserve` put at `offset`.
    pub(crate) fn at<T>(self, offset: usize) -> *mut T {
        self.0.wrapping_add(offset).cast()
    }
}
