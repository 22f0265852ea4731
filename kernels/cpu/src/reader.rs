//! Brings tiles of a product's operands into the accumulator's type.

use einfuse_plan::{DType, Operand};

use crate::Error;
use crate::access::{Access, Space, Tile};
use crate::program::convert;
use crate::program::kernel::{Call, Kernel};
use crate::scratch::{Layout, Scratch};
use crate::simd::{Isa, dispatch};
use crate::view::{Copier, View, copier};

pub(crate) struct Reader {
    pub access: Access,
    copy: Copier,
    /// For 16-bit floats and for bytes: the kernel, and room in scratch memory for a tile on its way to it.
    widen: Option<(Kernel, usize)>,
}

impl Reader {
    /// A reader of tiles of up to `capacity` elements, as `accumulator`.
    pub fn new(
        space: Space,
        operand: &Operand,
        accumulator: DType,
        isa: Isa,
        capacity: usize,
        layout: &mut Layout,
    ) -> Result<Self, Error> {
        let buffer = &space.buffers[operand.buffer];
        let is_byte = (buffer.dtype, accumulator) == (DType::I8, DType::I32);
        if buffer.dtype.computed() != accumulator && !is_byte {
            return Err(Error::InvalidPlan(format!("`{}` cannot be summed in {accumulator}", buffer.name)));
        }
        let widen = dispatch!(isa, V => match is_byte {
            true => convert::direct::<V>(buffer.dtype, accumulator),
            false => convert::widen::<V>(buffer.dtype),
        });
        let widen = widen.map(|kernel| (kernel, layout.reserve::<u16>(capacity)));
        Ok(Self { access: space.operand(operand)?, copy: copier(isa, buffer.dtype.size()), widen })
    }

    /// The tile in place, if it needs no conversion and its rows are contiguous.
    pub fn view(&self, base: *mut u8, tile: Tile) -> Option<View> {
        self.access.view(base, tile).filter(|view| self.widen.is_none() && view.column == 1)
    }

    /// Copies a tile to rows that are `pitch` apart. Padding is 0.
    pub unsafe fn read<T>(
        &self,
        base: *mut u8,
        scratch: Scratch,
        tile: Tile,
        to: *mut T,
        pitch: usize,
    ) -> View {
        let to = View::rows(to, pitch);
        // SAFETY: the caller vouches for the buffer, the tile and the rows.
        unsafe {
            let Some((widen, staging)) = self.widen else {
                self.access.read(base, tile, to, &[0; 8], self.copy);
                return to;
            };
            let halves = self.access.view(base, tile).filter(|view| view.column == 1).unwrap_or_else(|| {
                let staging = View::rows(scratch.at::<u16>(staging), tile.columns);
                self.access.read(base, tile, staging, &[0; 8], self.copy);
                staging
            });
            widen(&Call::unary(to, halves, tile.rows, tile.columns));
        }
        to
    }

    /// As [`read`](Self::read), with zeros up to `padded` columns: stale values might be slow subnormals.
    pub unsafe fn read_padded<T>(
        &self,
        base: *mut u8,
        scratch: Scratch,
        tile: Tile,
        to: *mut T,
        padded: usize,
    ) -> View {
        // SAFETY: the caller vouches for rows of `padded` elements.
        unsafe {
            if padded > tile.columns {
                to.write_bytes(0, tile.rows * padded);
            }
            self.read(base, scratch, tile, to, padded)
        }
    }
}
