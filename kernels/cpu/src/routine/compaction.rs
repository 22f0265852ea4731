//! The positions of the flags that are set. One thread passes over them, 64 at a time.

use einfuse_plan::BufferId;

use super::{check_positions, elements, elements_mut};
use crate::Error;
use crate::access::Space;
use crate::step::{Binder, Bound, Loaded, Run};

#[derive(Clone, Copy)]
pub(super) struct LoadedCompaction {
    pub input: BufferId,
    pub output: BufferId,
}

impl Loaded for LoadedCompaction {
    fn bind(&self, space: Space, _: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        check_positions(space.extents[0])?;
        Ok(Box::new(BoundCompaction { step: *self, len: space.extents[0] }))
    }
}

struct BoundCompaction {
    step: LoadedCompaction,
    len: usize,
}

impl Bound for BoundCompaction {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        let (LoadedCompaction { input, output }, len) = (self.step, self.len);
        // SAFETY: binding checked the buffers' lengths.
        let (flags, result) =
            unsafe { (elements::<1>(run, input, 0..len), elements_mut(run, output, 0..len + 1)) };
        let (groups, rest) = flags.as_flattened().as_chunks::<64>();
        let mut last = [0; 64];
        last[..rest.len()].copy_from_slice(rest);

        let mut count = 0;
        for (number, group) in (0_u32..).zip(groups.iter().chain([&last])) {
            let mut set = bits(group);
            while set != 0 {
                result[count] = (64 * number + set.trailing_zeros()).to_ne_bytes();
                (count, set) = (count + 1, set & (set - 1));
            }
        }
        result[count..].as_flattened_mut().fill(0);
        result[len] = (count as u32).to_ne_bytes();
        Ok(())
    }
}

/// A bit for each byte that is not 0.
fn bits(flags: &[u8; 64]) -> u64 {
    const LOW_SEVEN: u64 = u64::from_ne_bytes([0x7f; 8]);
    let of_word = |&bytes: &[u8; 8]| {
        let word = u64::from_le_bytes(bytes);
        let tops = (((word & LOW_SEVEN) + LOW_SEVEN) | word) & !LOW_SEVEN;
        // The product gathers the top bit of each byte into the top byte.
        tops.wrapping_mul(0x0002_0408_1020_4081) >> 56
    };
    flags.as_chunks().0.iter().rfold(0, |later, bytes| later << 8 | of_word(bytes))
}
