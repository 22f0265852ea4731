//! An encoded weight as the kernels read it: in strips of one vector's columns.
//!
//! A strip is its blocks end to end. A block is a vector of scales, a vector of zero points if the weight has any, and
//! then its codes, a word for each column at a time. So the words are the model's own, and only change places.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use einfuse_plan::{Affine, DType, Encoded, Encoding, Matmul, Step, Tensor};

use crate::Error;
use crate::access::Space;
use crate::matmul::packed::{Loader, PackJob, PackedForm, Packing, fixed_extents, own_batches};
use crate::scratch::Scratch;
use crate::simd::words::{Words, dispatch_words};
use crate::simd::{Lanes, MAX_LANES, Vector, inlined};
use crate::view::View;

/// The depth that is decoded at a time.
pub(in crate::matmul) const OCTET: usize = 8;
/// The strips that one task packs.
const TASK_STRIPS: usize = 16;

/// Where the parts of a strip are.
#[derive(Clone, Copy)]
pub(in crate::matmul) struct Shape {
    pub encoding: Encoding,
    pub has_zeros: bool,
    /// The zero point if it has none.
    middle: f32,
    pub lanes: usize,
    pub blocks: usize,
}

impl Shape {
    #[inline(always)]
    pub fn header_bytes(self) -> usize {
        (1 + usize::from(self.has_zeros)) * self.lanes * size_of::<f32>()
    }

    #[inline(always)]
    pub fn block_bytes(self) -> usize {
        self.header_bytes() + self.encoding.block * self.encoding.bits / 8 * self.lanes
    }

    #[inline(always)]
    pub fn strip_bytes(self) -> usize {
        self.blocks * self.block_bytes()
    }

    /// The scales and the zero points of a block.
    #[inline(always)]
    pub unsafe fn parameters<V: Vector>(self, block: *const u8) -> (V, V) {
        // SAFETY: the caller vouches for the block.
        unsafe {
            let scales = block.cast::<f32>();
            let zeros = if self.has_zeros { V::load(scales.add(V::LANES)) } else { V::splat(self.middle) };
            (V::load(scales), zeros)
        }
    }
}

/// An octet of the depth, as its codes less their zero points.
#[inline(always)]
pub(super) unsafe fn centred<W: Words, const BITS: usize>(
    codes: *const u8,
    zeros: W::Floats,
) -> [W::Floats; OCTET] {
    let mut rows = [zeros; OCTET];
    for (depth, row) in rows.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the codes.
        let word = unsafe { W::load(codes.add(depth * BITS / 32 * size_of::<W>())) };
        *row = word.bits(depth * BITS % 32, (1 << BITS) - 1).to_floats().sub(zeros);
    }
    rows
}

pub(in crate::matmul) struct Strips {
    block: Arc<Bytes>,
    pub shape: Shape,
    /// The number of each batch's first strip.
    pub matrix: Affine,
    decode: unsafe fn(Shape, *const u8, Range<usize>, View),
}

impl Strips {
    pub fn new(step: &Step, kernel: &Matmul, encoded: &Encoded, loader: &mut Loader) -> Result<Self, Error> {
        let (extents, buffers, batch) = (fixed_extents(step), loader.buffers, own_batches(kernel));
        let roles = [&batch[..], &kernel.depth, &kernel.columns];
        let space = Space { buffers, size: &|_| 1, extents: &extents, roles };
        let ([batches, depth, columns], b) = (roles.map(|role| space.count(role)), space.operand(&kernel.b)?);
        let encoding = encoded.encoding;
        let (lanes, decode) = dispatch_words!(loader.isa, W => {
            (<W as Words>::Floats::LANES, if encoding.bits == 4 { decode::<W, 4> as _ } else { decode::<W, 8> as _ })
        });
        let shape = Shape {
            encoding,
            has_zeros: encoded.zeros.is_some(),
            middle: encoding.middle().into(),
            lanes,
            blocks: depth.div_ceil(encoding.block),
        };
        let (across, types) =
            (columns.div_ceil(lanes), encoded.parts().map(|part| part.dtype()).collect::<Vec<DType>>());
        let strips = batches * across;

        let task = |task: usize, sources: &[Bytes], to: Scratch, _| {
            let tensor = |(bytes, &dtype): (&Bytes, &DType)| {
                Tensor::from_bytes(dtype, vec![bytes.len() / dtype.size()], bytes.clone())
            };
            let parameters: Vec<Tensor> = sources.iter().zip(&types).skip(1).filter_map(tensor).collect();
            for strip in task * TASK_STRIPS..strips.min((task + 1) * TASK_STRIPS) {
                // A column past the last repeats it, and is never stored.
                let mut first_blocks = [0; MAX_LANES];
                for (lane, first) in first_blocks[..lanes].iter_mut().enumerate() {
                    let column = (strip % across * lanes + lane).min(columns - 1);
                    *first = b.index.patch(strip / across, 0, column).value as usize / encoding.block;
                }
                // SAFETY: each task has its own strips of the block, which starts on a cache line.
                let words = unsafe {
                    std::slice::from_raw_parts_mut(
                        to.at(strip * shape.strip_bytes()),
                        shape.strip_bytes() / 4,
                    )
                };
                pack(shape, &sources[0], &parameters, &first_blocks[..lanes], words);
            }
        };
        let (bytes, tasks) = (strips * shape.strip_bytes(), strips.div_ceil(TASK_STRIPS));
        let packing = Packing::new(step, kernel, buffers, roles, PackedForm::Codes);
        let block =
            loader.weights.get_or_pack(packing, PackJob { bytes, scratch_bytes: 0, tasks, task: &task })?;
        let matrix =
            &Affine::row_major(batch.iter().map(|&axis| (axis, &step.extents[axis]))) * across as i64;
        Ok(Self { block, shape, matrix, decode })
    }

    pub fn at(&self, strip: usize) -> *const u8 {
        self.block.as_ptr().wrapping_add(strip * self.shape.strip_bytes())
    }

    /// Writes some of the depth of some strips as rows of floats, and gives their place. Whole octets are written, so
    /// `to` needs room for two more than the depth has.
    pub unsafe fn decode(&self, strips: Range<usize>, depths: Range<usize>, to: *mut f32) -> View {
        let (lanes, octets) = (self.shape.lanes, depths.start / OCTET..depths.end.div_ceil(OCTET));
        let rows = View::rows(to, strips.len() * lanes);
        for (number, strip) in strips.enumerate() {
            // SAFETY: the caller vouches for the strips, the depth and the room.
            unsafe {
                (self.decode)(
                    self.shape,
                    self.at(strip),
                    octets.clone(),
                    rows.from(0, number * lanes, size_of::<f32>()),
                )
            };
        }
        rows.from(depths.start % OCTET, 0, size_of::<f32>())
    }
}

/// Fills a strip, given the number of each column's first block.
fn pack(shape: Shape, codes: &[u8], parameters: &[Tensor], first_blocks: &[usize], strip: &mut [[u8; 4]]) {
    let bytes = shape.encoding.block_bytes();
    for (number, to) in strip.chunks_mut(shape.block_bytes() / 4).enumerate() {
        for (lane, block) in first_blocks.iter().map(|first| first + number).enumerate() {
            let parameters = parameters.iter().map(|part| (part.get(block).to_f64() as f32).to_ne_bytes());
            let words = parameters.chain(codes[block * bytes..][..bytes].as_chunks().0.iter().copied());
            words.enumerate().for_each(|(row, word)| to[row * shape.lanes + lane] = word);
        }
    }
}

unsafe fn decode<W: Words, const BITS: usize>(
    shape: Shape,
    strip: *const u8,
    octets: Range<usize>,
    to: View,
) {
    let each = shape.encoding.block / OCTET;
    // SAFETY: the caller vouches for the strip and the rows.
    W::enable(inlined!(move || unsafe {
        let mut row = to.start.cast::<f32>();
        for number in octets.start / each..octets.end.div_ceil(each) {
            let (block, first) = (strip.add(number * shape.block_bytes()), number * each);
            let (scales, zeros) = shape.parameters::<W::Floats>(block);
            for octet in octets.start.max(first) - first..each.min(octets.end - first) {
                let codes = block.add(shape.header_bytes() + octet * BITS / 4 * size_of::<W>());
                for centred in centred::<W, BITS>(codes, zeros) {
                    centred.mul(scales).store(row);
                    row = row.wrapping_offset(to.row);
                }
            }
        }
    }))
}
