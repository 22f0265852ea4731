//! Blocks of memory, and advice to the operating system about them.

use std::alloc;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use einfuse_cpu_kernels::{CACHE_LINE, Error, Scratch};

/// Zeroed bytes that start on a cache line. A large block takes memory only where it is written.
pub(crate) struct Block {
    allocation: NonNull<u8>,
    layout: alloc::Layout,
}

// SAFETY: a block owns its bytes, as a vector does.
unsafe impl Send for Block {}
// SAFETY: writing through a shared block is `unsafe`, and the writers answer for it.
unsafe impl Sync for Block {}

impl Block {
    pub fn new(bytes: usize) -> Result<Self, Error> {
        let exhausted = Error::OutOfMemory { bytes };
        // Aligning by hand keeps to the allocator's path that hands out untouched pages.
        let layout =
            alloc::Layout::array::<u8>(bytes.saturating_add(CACHE_LINE)).or(Err(exhausted.clone()))?;
        // SAFETY: the size is not zero.
        let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or(exhausted)?;
        let block = Self { allocation, layout };
        system::prefer_huge_pages(block.start().addr()..block.start().addr() + bytes);
        Ok(block)
    }

    pub fn start(&self) -> *mut u8 {
        self.allocation.as_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }

    pub fn scratch(&self, offset: usize) -> Scratch {
        Scratch(self.start().wrapping_add(offset))
    }

    pub fn len(&self) -> usize {
        self.layout.size() - CACHE_LINE
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and live as long as the block.
        unsafe { std::slice::from_raw_parts(self.start(), self.len()) }
    }
}

impl AsMut<[u8]> for Block {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for reading, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), self.layout) }
    }
}

/// Hands out zeroed parts of a few large blocks. A weight in a block of its own would have small pages at both
/// ends, which take longer to fault in and to read through.
#[derive(Default)]
pub(crate) struct Slabs {
    /// The block that is being filled, and the bytes taken from it.
    open: Option<(Arc<Block>, usize)>,
    handed_out: usize,
}

/// Bytes that start on a cache line. Their block lives until all its parts are dropped.
pub(crate) struct Part {
    block: Arc<Block>,
    range: Range<usize>,
}

impl Slabs {
    const LARGEST: usize = 64 << 20;

    pub fn take(&mut self, bytes: usize) -> Result<Part, Error> {
        if bytes >= Self::LARGEST / 4 {
            return Ok(Part { block: Arc::new(Block::new(bytes)?), range: 0..bytes });
        }
        let bytes = bytes.next_multiple_of(CACHE_LINE);
        let (block, offset) = match self.open.take().filter(|(block, taken)| taken + bytes <= block.len()) {
            Some(open) => open,
            // They double, so that a small model takes little.
            None => (Arc::new(Block::new(self.handed_out.clamp(bytes, Self::LARGEST))?), 0),
        };
        self.open = Some((Arc::clone(&block), offset + bytes));
        self.handed_out += bytes;
        Ok(Part { block, range: offset..offset + bytes })
    }
}

impl Part {
    pub fn start(&self) -> *mut u8 {
        self.block.start().wrapping_add(self.range.start)
    }
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is within the block, whose other parts may still be written.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

/// The address ranges that are shared mappings, such as a model's file.
pub(crate) struct MappedFiles(Vec<Range<usize>>);

impl MappedFiles {
    pub fn find() -> Self {
        Self(system::shared_mappings())
    }

    /// Stops counting `bytes` against the process, if they are in a file that they can be read from again.
    /// Otherwise a weight that has been packed would be resident twice.
    pub fn release(&self, bytes: &[u8]) {
        let range = bytes.as_ptr_range();
        let range = range.start.addr()..range.end.addr();
        if self.0.iter().any(|file| file.start <= range.start && range.end <= file.end) {
            // SAFETY: the range is in a shared mapping, which the borrow keeps alive.
            unsafe { system::drop_pages(range) };
        }
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::ops::Range;

    const HUGE_PAGE: usize = 2 << 20;

    /// Advises on the whole pages within a range. A refusal costs only speed or memory.
    unsafe fn advise(range: Range<usize>, page: usize, advice: libc::c_int) {
        let (start, end) = (range.start.next_multiple_of(page), range.end / page * page);
        if start < end {
            // SAFETY: the caller vouches for the advice.
            unsafe { libc::madvise(std::ptr::without_provenance_mut(start), end - start, advice) };
        }
    }

    pub fn prefer_huge_pages(range: Range<usize>) {
        // SAFETY: this advice changes no contents.
        unsafe { advise(range, HUGE_PAGE, libc::MADV_HUGEPAGE) }
    }

    pub unsafe fn drop_pages(range: Range<usize>) {
        // SAFETY: a shared mapping keeps its contents, and the caller vouches that this is one.
        unsafe { advise(range, libc::sysconf(libc::_SC_PAGESIZE) as usize, libc::MADV_DONTNEED) }
    }

    pub fn shared_mappings() -> Vec<Range<usize>> {
        let parse = |line: &str| {
            let (range, rest) = line.split_once(' ')?;
            let (start, end) = range.split_once('-')?;
            let address = |text| usize::from_str_radix(text, 16).ok();
            rest.starts_with("r--s").then_some(address(start)?..address(end)?)
        };
        std::fs::read_to_string("/proc/self/maps").unwrap_or_default().lines().filter_map(parse).collect()
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::ops::Range;

    pub fn prefer_huge_pages(_: Range<usize>) {}

    pub unsafe fn drop_pages(_: Range<usize>) {}

    pub fn shared_mappings() -> Vec<Range<usize>> {
        Vec::new()
    }
}
