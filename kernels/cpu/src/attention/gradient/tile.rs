//! The five products of one tile, whose rows are keys and whose columns are queries:
//!
//! ```text
//! Sᵀ = K·Qᵀ     dPᵀ = V·dOᵀ     dV += Pᵀ·dO     dK += dSᵀ·Q     dQᵀ += Kᵀ·dSᵀ
//! ```
//!
//! Each takes its left operand from where it lies, so no tile is ever transposed.

use std::slice;

use super::kernels::{Bands, Tiles};
use super::pass::{GradientPass, KeyBlock, Panel};
use crate::Error;
use crate::access::{Tile, chunks};
use crate::attention::BoundAttention;
use crate::attention::softmax::{Float, within};
use crate::multiply::{Ahead, Before, Finish, Left, MAX_PANEL, Product};
use crate::program::Routine;
use crate::scratch::Scratch;
use crate::step::Run;
use crate::view::View;

impl<T: Float> GradientPass<T> {
    /// Adds one tile's part to the gradients. The panel and the block must hold its queries and keys.
    pub(super) unsafe fn differentiate(
        &self,
        run: &Run,
        scratch: Scratch,
        tile: Tile,
        panel: &Panel<T>,
        block: KeyBlock,
    ) -> Result<(), Error> {
        let BoundAttention { ref loaded, depth, width, .. } = self.common;
        let (keys, queries, len) = (tile.rows, tile.columns, tile.rows * panel.pitch);
        let [scores, grads, products, spare] = self.tiles.map(|room| scratch.at::<T>(room));
        let view = |start: *mut T| View::rows(start, panel.pitch);
        let needs_slope = self.store_q.is_some() || self.store_k.is_some();
        // SAFETY: the tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            self.multiply(view(scores), false, block.k, panel.q_columns, [keys, depth, queries]);
            if self.slope.is_some() || !self.operands.is_empty() {
                products.copy_from_nonoverlapping(scores, len);
                (loaded.kernels.scale)(
                    slice::from_raw_parts_mut(products, len),
                    T::of(loaded.scale.into().recip()),
                );
            }
            for (routine, to) in [(&self.score, scores), (&self.dropout, spare)] {
                routine.iter().try_for_each(|routine| routine.run_on::<T>(run, scratch, tile, view(to)))?;
            }
            self.multiply(view(grads), false, block.v, panel.output_grad_columns, [keys, width, queries]);
            let (dropout, bands) = (self.dropout.as_ref().map(|_| spare), self.bands(tile, panel));
            let tiles = Tiles { keys, queries: panel.pitch, scores, grads, dropout, bands: bands.as_ref() };
            (self.half.kernels.softmax)(tiles, &panel.statistics);
            if self.store_v.is_some() {
                self.multiply(block.v_grad, true, view(scores), panel.output_grad, [keys, queries, width]);
            }

            let chained = |slope: &Routine| {
                spare.copy_from_nonoverlapping(products, len);
                slope.run_on::<T>(run, scratch, tile, view(spare))?;
                (self.half.kernels.chain)(
                    slice::from_raw_parts_mut(spare, len),
                    slice::from_raw_parts(grads, len),
                );
                Ok::<_, Error>(view(spare))
            };
            for [slope, store] in &self.operands {
                store.run_on::<T>(run, scratch, tile, chained(slope)?)?;
            }
            let grads = self.slope.as_ref().filter(|_| needs_slope).map_or(Ok(view(grads)), chained)?;
            if self.store_k.is_some() {
                self.multiply(block.k_grad, true, grads, panel.q, [keys, queries, depth]);
            }
            if self.store_q.is_some() {
                self.multiply(
                    panel.q_grad_columns,
                    true,
                    block.k.transposed(),
                    grads,
                    [depth, keys, queries],
                );
            }
        }
        Ok(())
    }

    /// `None` if every query sees every key of the tile.
    fn bands(&self, tile: Tile, panel: &Panel<T>) -> Option<Bands> {
        let keys = tile.row..tile.row + tile.rows;
        (keys.start < panel.unmasked.start || panel.unmasked.end < keys.end).then(|| {
            let mut bands = Bands { starts: [0.0; MAX_PANEL], ends: [0.0; MAX_PANEL] };
            for lane in 0..tile.columns {
                let band = within(&self.band_of(tile.outer, panel, lane), &keys);
                (bands.starts[lane], bands.ends[lane]) = (band.start as f32, band.end as f32);
            }
            bands
        })
    }

    /// `to = a·b`, or `to += a·b`. The rows of `to` and `b` must have room for whole vectors.
    unsafe fn multiply(&self, to: View, add: bool, a: View, b: View, [rows, depth, columns]: [usize; 3]) {
        let multiplier = &self.common.loaded.multiplier;
        for columns in chunks(0..columns, multiplier.panel) {
            let [to, b] = [to, b].map(|view| view.from(0, columns.start, size_of::<T>()));
            let product = Product {
                rows,
                columns: columns.len(),
                run: depth,
                a: Left::Strided { start: a.start.cast(), row: a.row, step: a.column },
                b,
                before: if add { Before::Sums(to) } else { Before::Nothing },
                finish: Finish::to(to),
                ahead: Ahead::Bytes(b.start, 0),
                soon: &[],
            };
            // SAFETY: the caller vouches for the views.
            unsafe { multiplier.multiply(&product) };
        }
    }
}
