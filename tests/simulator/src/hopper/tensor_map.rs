//! Tiled tensor maps: what the 128 opaque bytes hold here, and which bytes a box covers.

use super::swizzle;
use crate::fault::{Result, ensure};

const MAGIC: u32 = u32::from_le_bytes(*b"tmap");

/// Axes past the rank have length 1.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TensorMap {
    address: u64,
    lengths: [u64; 5],
    /// In bytes. The first is the size of an element.
    strides: [u64; 5],
    tile: [u32; 5],
    rank: u32,
    /// Of the swizzle, in bytes.
    span: u32,
    magic: u32,
    unused: u64,
}

/// Sixteen bytes of a box, of which the first `inside` lie in the tensor.
pub struct Chunk {
    pub shared: u32,
    pub global: u64,
    pub inside: usize,
}

impl TensorMap {
    /// Applies the rules of `cuTensorMapEncodeTiled`. `strides` starts with the size of an element.
    pub fn new(address: u64, lengths: &[u64], strides: &[u64], tile: &[u32], span: u32) -> Result<Self> {
        ensure!(address.is_multiple_of(16), InvalidValue, "address {address:#x} is not a multiple of 16");
        ensure!(lengths.iter().all(|n| (1..=1 << 32).contains(n)), InvalidValue, "bad lengths {lengths:?}");
        let outer = &strides[1..];
        let legal = outer.iter().all(|&stride| stride % 16 == 0 && stride < 1 << 40);
        ensure!(legal, InvalidValue, "strides {outer:?} are not multiples of 16 below 2^40");
        ensure!(
            tile.iter().all(|n| (1..=256).contains(n)),
            InvalidValue,
            "box {tile:?} is not within 1 to 256"
        );
        let row = tile[0] * strides[0] as u32;
        ensure!(row.is_multiple_of(16), InvalidValue, "a box row of {row} bytes is not a multiple of 16");
        ensure!(
            span == 16 || row <= span,
            InvalidValue,
            "a box row of {row} bytes is wider than its swizzle"
        );
        ensure!(
            span == 16 || row == span,
            NotSupported,
            "a box row narrower than its swizzle is not simulated"
        );
        let bytes = tile.iter().fold(strides[0], |bytes, &n| bytes * u64::from(n));
        ensure!(bytes <= 228 << 10, InvalidValue, "a box of {bytes} bytes does not fit in shared memory");
        Ok(Self {
            address,
            lengths: std::array::from_fn(|axis| lengths.get(axis).copied().unwrap_or(1)),
            strides: std::array::from_fn(|axis| strides.get(axis).copied().unwrap_or(0)),
            tile: std::array::from_fn(|axis| tile.get(axis).copied().unwrap_or(1)),
            rank: lengths.len() as u32,
            span,
            magic: MAGIC,
            unused: 0,
        })
    }

    /// The box whose first element is at `corner`, laid out in shared memory from `start`.
    pub fn chunks(&self, corner: &[i32], start: u32) -> Result<Vec<Chunk>> {
        ensure!(self.magic == MAGIC, IllegalInstruction, "the operand is not a tensor map");
        ensure!(
            corner.len() == self.rank as usize,
            IllegalInstruction,
            "the tensor map has rank {}",
            self.rank
        );
        let align = 8 * self.span;
        ensure!(
            start.is_multiple_of(align),
            Misaligned,
            "shared address {start:#x} is misaligned: not a multiple of {align}"
        );
        let size = self.strides[0] as i64;
        let (first, end) = (i64::from(corner[0]) * size, self.lengths[0] as i64 * size);
        ensure!(first % 16 == 0, Misaligned, "the box is misaligned: it starts {first} bytes into a row");
        let mut chunks = Vec::new();
        for row in 0..self.tile[1..].iter().product() {
            let (mut rest, mut address, mut row_inside) = (row, self.address, true);
            for (axis, &corner) in corner.iter().enumerate().skip(1) {
                let index = (i64::from(corner) + i64::from(rest % self.tile[axis])) as u64;
                rest /= self.tile[axis];
                row_inside &= index < self.lengths[axis];
                address = address.wrapping_add(index.wrapping_mul(self.strides[axis]));
            }
            for offset in (first..first + i64::from(self.tile[0]) * size).step_by(16) {
                chunks.push(Chunk {
                    shared: swizzle(start.wrapping_add(16 * chunks.len() as u32), self.span),
                    global: address.wrapping_add_signed(offset),
                    inside: if row_inside && offset >= 0 { (end - offset).clamp(0, 16) as usize } else { 0 },
                });
            }
        }
        Ok(chunks)
    }
}
