//! Carries host memory to and from the device through a ring of pinned blocks.
//!
//! The caller's bytes are copied before an upload returns, so it may change them at once, and the host does not wait
//! for the stream. Tensors that are neighbours on the device travel as one copy.

use std::collections::VecDeque;
use std::sync::Arc;

use einfuse_plan::aligned;

use crate::driver::{Address, Context, Event, Pinned, Stream};
use crate::error::Result;

const BLOCK_BYTES: usize = 2 << 20;
/// The host waits once it is this many blocks ahead of the device.
const MOST_BLOCKS: usize = 32;

/// It serves one stream, whose work must have ended before it is dropped.
pub(crate) struct Staging {
    context: Arc<Context>,
    block: Option<Pinned>,
    /// How much of that block queued copies may be using.
    used: usize,
    /// The earlier blocks, oldest first, each with the end of its last copy.
    full: VecDeque<(Pinned, Event)>,
}

impl Staging {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), block: None, used: 0, full: VecDeque::new() }
    }

    /// # Safety
    /// Each address must have room for its bytes and for their padding, until the work ends.
    pub unsafe fn upload(&mut self, stream: &Stream, parts: &[(Address, &[u8])]) -> Result<()> {
        let pieces =
            parts.iter().flat_map(|&(to, bytes)| (to..).step_by(BLOCK_BYTES).zip(bytes.chunks(BLOCK_BYTES)));
        let pieces: Vec<_> = pieces.collect();
        let mut rest = &pieces[..];
        while let Some(&(start, _)) = rest.first() {
            let (count, len) = batch(rest.iter().map(|(to, bytes)| (*to, bytes.len())));
            let staged = self.take(stream, len)?;
            for (to, bytes) in &rest[..count] {
                staged[(to - start) as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            // SAFETY: the caller's promise, and the ring leaves these bytes alone until the copy has ended.
            unsafe { stream.upload(start, staged)? };
            rest = &rest[count..];
        }
        Ok(())
    }

    /// The bytes have arrived once this has returned and the stream has been synchronised.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload), and the bytes must be left alone until then.
    pub unsafe fn download(&mut self, stream: &Stream, parts: &mut [(Address, &mut [u8])]) -> Result<()> {
        let (count, len) = batch(parts.iter().map(|(from, bytes)| (*from, bytes.len())));
        if count < parts.len().max(2) {
            // SAFETY: the caller's promise.
            return parts.iter_mut().try_for_each(|(from, bytes)| unsafe { stream.download(bytes, *from) });
        }
        let (start, staged) = (parts[0].0, self.take(stream, len)?);
        // SAFETY: the caller's promise.
        unsafe {
            for (from, bytes) in &parts[..count - 1] {
                stream.excuse(from + bytes.len() as u64, aligned(bytes.len()) - bytes.len())?;
            }
            stream.download(staged, start)?;
        }
        stream.synchronize()?;
        for (from, bytes) in parts {
            bytes.copy_from_slice(&staged[(*from - start) as usize..][..bytes.len()]);
        }
        Ok(())
    }

    /// Pins the first block ahead of its first use.
    pub fn prepare(&mut self, stream: &Stream) -> Result<()> {
        self.take(stream, 0).map(drop)
    }

    /// Notes that the stream's work has ended.
    pub fn rewind(&mut self) {
        self.used = 0;
    }

    /// Bytes that no queued copy uses, at most a block of them.
    fn take(&mut self, stream: &Stream, len: usize) -> Result<&mut [u8]> {
        if self.used + len > BLOCK_BYTES {
            let end = stream.record()?;
            self.full.extend(self.block.take().map(|block| (block, end)));
            self.used = 0;
        }
        let block = match self.block.take() {
            Some(block) => block,
            None => self.idle_block()?,
        };
        let start = self.block.insert(block).start.wrapping_add(self.used);
        self.used = aligned(self.used + len);
        // SAFETY: the range is within the block, and after all that is in use.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    fn idle_block(&mut self) -> Result<Pinned> {
        let is_idle = match self.full.front() {
            Some((_, end)) if self.full.len() == MOST_BLOCKS => end.synchronize().map(|()| true)?,
            Some((_, end)) => end.is_reached()?,
            None => false,
        };
        match self.full.pop_front_if(|_| is_idle) {
            Some((block, _)) => Ok(block),
            None => Pinned::new(&self.context, BLOCK_BYTES),
        }
    }
}

/// How many of the first ranges have only padding between them and fit a block together, and the bytes they span.
fn batch(ranges: impl Iterator<Item = (Address, usize)>) -> (usize, usize) {
    let (mut first, mut count, mut span) = (None, 0, 0);
    for (address, len) in ranges {
        let offset = aligned(span);
        if address != *first.get_or_insert(address) + offset as u64 || offset + len > BLOCK_BYTES {
            break;
        }
        (count, span) = (count + 1, offset + len);
    }
    (count, span)
}
