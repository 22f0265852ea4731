//! The products of one tile, whose rows are keys and whose columns are queries:
//!
//! ```text
//! Sᵀ = K·Qᵀ     dWᵀ = V·dOᵀ     dV += Wᵀ·dO     dK += dSᵀ·Q     dQᵀ += Kᵀ·dSᵀ
//! ```
//!
//! Each takes its left operand from where it lies, so no tile is ever transposed. A fold with no values has only the
//! first and the last two.

use std::ops::Range;
use std::slice;

use einfuse_plan::FoldKind;

use super::kernels::Tiles;
use super::pass::{GradientPass, KeyBlock, Panel};
use crate::Error;
use crate::access::{Tile, chunks};
use crate::attention::BoundAttention;
use crate::attention::kernels::{Float, Scores};
use crate::multiply::{Ahead, Before, Finish, Left, Product};
use crate::scratch::Scratch;
use crate::step::Run;
use crate::view::View;

impl<T: Float> GradientPass<T> {
    /// Adds one tile's part to the gradients. The block must start at its keys.
    pub(super) unsafe fn differentiate(
        &self,
        run: &Run,
        worker @ (_, scratch): (usize, Scratch),
        panel: &Panel<T>,
        keys: Range<usize>,
        block: KeyBlock,
    ) -> Result<(), Error> {
        let BoundAttention { ref loaded, ref masks, depth, width, .. } = self.common;
        let (bands, tile) = (
            masks.bands(&panel.sight, &keys),
            Tile::new(panel.sight.batch, keys, panel.sight.queries.clone()),
        );
        let (keys, queries, len) = (tile.rows, tile.columns, tile.rows * panel.pitch);
        let [scores, grads] = self.tiles.map(|room| scratch.at::<T>(room));
        let view = |start: *mut T| View::rows(start, panel.pitch);
        let shaped = |start: *mut T| Scores { start, keys, queries: panel.pitch };
        // SAFETY: the tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            let hide = |start| {
                bands
                    .iter()
                    .for_each(|bands| (loaded.arithmetic.across.hide)(shaped(start), bands, T::default()))
            };
            self.multiply(view(scores), false, block.k, panel.q_columns, [keys, depth, queries]);
            self.chain.evaluate(run, scratch, tile, shaped(scores))?;
            let slopes = if let (Some(v), Some([output_grad, columns])) = (block.v, panel.output_grad) {
                self.multiply(view(grads), false, v, columns, [keys, width, queries]);
                let dropout = self.chain.dropout(scratch);
                let tiles =
                    Tiles { keys, queries: panel.pitch, scores, grads, dropout, bands: bands.as_ref() };
                if loaded.kernel.fold == FoldKind::Softmax {
                    (self.half.kernels.softmax)(tiles, &panel.statistics);
                } else {
                    if self.half.kernel.row_dot.is_some() {
                        (self.half.kernels.subtract)(
                            slice::from_raw_parts_mut(grads, len),
                            &panel.statistics.dots[..panel.pitch],
                        );
                    }
                    [scores, grads].into_iter().for_each(hide);
                }
                if self.store_v.is_some() {
                    self.multiply(block.v_grad, true, view(scores), output_grad, [keys, queries, width]);
                }
                let times_grads = |slopes: *mut T| {
                    (self.half.kernels.chain)(
                        slice::from_raw_parts_mut(slopes, len),
                        slice::from_raw_parts(grads, len),
                    )
                };
                self.chain.distribute(run, worker, tile, panel.pitch, &times_grads)?;
                self.chain.slopes(scratch).inspect(|&slopes| times_grads(slopes)).unwrap_or(grads)
            } else {
                self.chain.distribute(run, worker, tile, panel.pitch, &hide)?;
                hide(scores);
                scores
            };
            if self.store_k.is_some() {
                self.multiply(block.k_grad, true, view(slopes), panel.q, [keys, queries, depth]);
            }
            if self.store_q.is_some() {
                self.multiply(
                    panel.q_grad_columns,
                    true,
                    block.k.transposed(),
                    view(slopes),
                    [depth, keys, queries],
                );
            }
        }
        Ok(())
    }

    /// The same for one query and one key, in a fold with no values. That is all that most rows of a maximum need.
    pub(super) unsafe fn differentiate_one(
        &self,
        run: &Run,
        worker @ (_, scratch): (usize, Scratch),
        panel: &Panel<T>,
        [lane, key]: [usize; 2],
        block: KeyBlock,
    ) -> Result<(), Error> {
        let (depth, query) = (self.common.depth, panel.sight.queries.start + lane);
        let tile = Tile::new(panel.sight.batch, key..key + 1, query..query + 1);
        let product = Scores { start: scratch.at::<T>(self.tiles[0]), keys: 1, queries: 1 };
        // SAFETY: as for a tile. The rows of the panel and the block are in scratch memory, and are contiguous.
        unsafe {
            let [q, k] =
                [panel.q.at::<T>(lane, 0), block.k.at(0, 0)].map(|row| slice::from_raw_parts(row, depth));
            (self.common.loaded.arithmetic.dots)(q, block.k, slice::from_raw_parts_mut(product.start, 1));
            self.chain.evaluate(run, scratch, tile, product)?;
            self.chain.distribute::<T>(run, worker, tile, 1, &|_| {})?;
            let slope = *product.start;
            if self.store_k.is_some() {
                let sums = slice::from_raw_parts_mut(block.k_grad.at::<T>(0, 0), depth);
                sums.iter_mut().zip(q).for_each(|(sum, q)| *sum = q.times_plus(slope, *sum));
            }
            for (i, k) in k.iter().enumerate() {
                let sum = panel.q_grad_columns.at::<T>(i, lane);
                *sum = k.times_plus(slope, *sum);
            }
        }
        Ok(())
    }

    /// `to = a·b`, or `to += a·b`. The rows of `to` and `b` must have room for whole vectors.
    unsafe fn multiply(&self, to: View, add: bool, a: View, b: View, [rows, depth, columns]: [usize; 3]) {
        let multiplier = &self.common.loaded.arithmetic.multiplier;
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
