//! Loads and stores at addresses that are known only at run time.

use super::execute::Frame;
use super::kernel::Call;
use super::{Combine, Node, Value};
use crate::Error;
use crate::access::{Tile, chunks};
use crate::view::View;

impl Frame<'_> {
    /// Whether any of the positions changes along the rows, and along the columns.
    unsafe fn positions_vary(&self, positions: &[Value]) -> (bool, bool) {
        // SAFETY: operands come before their readers.
        let each = positions.iter().map(|&position| unsafe { self.view(position) });
        each.fold((false, false), |varies, view| (varies.0 || view.row != 0, varies.1 || view.column != 0))
    }

    /// Adds a site's lookups to the `i64` offsets of a part of the tile, or fails on a position out of range.
    unsafe fn add_lookups(
        &self,
        site: usize,
        positions: &[Value],
        part: Tile,
        offsets: View,
    ) -> Result<(), Error> {
        let lookups = self.routine.lookups.iter().filter(|entry| entry.0 == site).flat_map(|entry| &entry.1);
        for (&positions, &(extent, stride)) in positions.iter().zip(lookups) {
            for (row, column) in
                (0..part.rows).flat_map(|row| (0..part.columns).map(move |column| (row, column)))
            {
                // SAFETY: both views cover the part.
                let (position, offset) = unsafe {
                    (
                        self.view(positions).at::<i64>(row, column).read_unaligned(),
                        &mut *offsets.at::<i64>(row, column),
                    )
                };
                if !(-extent..extent).contains(&position) {
                    let buffer = self.run.buffers[self.routine.accesses[site].buffer].name;
                    return Err(Error::Lookup { buffer, position, extent, place: String::new() });
                }
                *offset += if position < 0 { position + extent } else { position } * stride;
            }
        }
        Ok(())
    }

    pub(super) unsafe fn gather(&self, node: &Node, site: usize, slot: usize) -> Result<View, Error> {
        let access = &self.routine.accesses[site];
        let base = self.run.base(access.buffer);
        // SAFETY: positions are checked, and binding checked the farthest addresses that they reach.
        unsafe {
            let looked_up = self.positions_vary(&node.args);
            let varies = (access.varies.0 | looked_up.0, access.varies.1 | looked_up.1);
            let (out, part) = self.room(slot, varies);
            // Rows that share their positions, as the channels of a resized image do, share one list of offsets.
            let (offsets, listed) = self.room(0, if looked_up.1 { looked_up } else { (varies.0, false) });
            if looked_up.1 {
                access.index.tabulate(listed, offsets);
                self.add_lookups(site, &node.args, listed, offsets)?;
                let start = |row| access.index.patch(part.outer, part.row + row, part.column).value;
                for row in (0..part.rows).step_by(listed.rows) {
                    let base = base.wrapping_offset((start(row) - start(0)) * access.size as isize);
                    let (to, count) = (out.from(row, 0, access.size), listed.rows * listed.columns);
                    move_elements::<false>(access.size, base, offsets.start.cast(), to.start, count);
                }
            } else {
                // Whole rows are looked up, as in an embedding.
                offsets.start.cast::<i64>().write_bytes(0, listed.rows);
                self.add_lookups(site, &node.args, listed, offsets)?;
                let contiguous = access.view(base, part).filter(|rows| rows.column == 1 && out.column == 1);
                for row in 0..part.rows {
                    let shift = offsets.at::<i64>(row, 0).read() as isize * access.size as isize;
                    let to = out.from(row, 0, access.size);
                    if let Some(rows) = contiguous {
                        // A pixel's channels may be so few that finding their pieces would cost more than the copy.
                        let from = rows.from(row, 0, access.size).start.wrapping_offset(shift);
                        to.start.copy_from_nonoverlapping(from, part.columns * access.size);
                    } else {
                        let one = Tile { row: part.row + row, rows: 1, ..part };
                        access.read(base.wrapping_offset(shift), one, to, &[0; 8], node.copy);
                    }
                }
            }
            Ok(out)
        }
    }

    /// Stores in row-major order, so that the last of several values for one address wins.
    pub(super) unsafe fn scatter(
        &self,
        node: &Node,
        site: usize,
        combine: Option<Combine>,
    ) -> Result<(), Error> {
        let (access, tile) = (&self.routine.accesses[site], self.tile);
        let (base, size) = (self.run.base(access.buffer), access.size);
        let source = &self.routine.code.nodes[node.args[0]];
        // SAFETY: as for a gather; and a step that scatters runs on one thread.
        unsafe {
            let [offsets, values] = [0, 1].map(|spare| self.room(spare, (true, true)).0);
            (source.copy)(values, self.view(node.args[0]), tile.rows, tile.columns);
            if let Some(Combine { widen: None, function, narrow: None }) = combine
                && !self.positions_vary(&node.args[1..]).1
                && access.view(base, Tile { rows: 1, ..tile }).is_some_and(|row| row.column == 1)
            {
                // Whole rows are looked up, as in an embedding's gradient, and each is combined where it lies.
                let (shifts, listed) = self.room(0, (true, false));
                shifts.start.cast::<i64>().write_bytes(0, listed.rows);
                self.add_lookups(site, &node.args[1..], listed, shifts)?;
                for row in 0..tile.rows {
                    let start = access.address::<u8>(base, tile.outer, tile.row + row, tile.column);
                    let shift = shifts.at::<i64>(row, 0).read() as isize * size as isize;
                    let [out, new] = [start.wrapping_offset(shift), values.from(row, 0, size).start]
                        .map(|start| View::rows(start, 0));
                    let (columns, meaning) = (tile.columns, function.meaning);
                    (function.kernel)(&Call { rows: 1, columns, out, args: [out, new, new], meaning });
                }
                return Ok(());
            }
            access.index.tabulate(tile, offsets);
            self.add_lookups(site, &node.args[1..], tile, offsets)?;
            let (offsets, count) = (offsets.start.cast::<i64>(), tile.rows * tile.columns);
            let Some(Combine { widen, function, narrow }) = combine else {
                move_elements::<true>(size, base, offsets, values.start, count);
                return Ok(());
            };

            // Addresses that only rise are distinct, so a run of them is combined at once.
            const RUN: usize = 256;
            let (stored, spare) = (self.slot(2), self.slot(2).add(8 * RUN));
            let held = if widen.is_some() { spare } else { stored };
            let offsets = std::slice::from_raw_parts(offsets, count);
            let mut done = 0;
            for rising in offsets.chunk_by(|a, b| a < b) {
                for run in chunks(done..done + rising.len(), RUN) {
                    let (offsets, columns) = (offsets[run.clone()].as_ptr(), run.len());
                    let new = View::rows(values.start.add(run.start * source.dtype.size()), 0);
                    let [stored, held] = [stored, held].map(|start| View::rows(start, 0));
                    move_elements::<false>(size, base, offsets, stored.start, columns);
                    widen.inspect(|widen| widen(&Call::unary(held, stored, 1, columns)));
                    (function.kernel)(&Call {
                        rows: 1,
                        columns,
                        out: held,
                        args: [held, new, new],
                        meaning: function.meaning,
                    });
                    narrow.inspect(|narrow| narrow(&Call::unary(stored, held, 1, columns)));
                    move_elements::<true>(size, base, offsets, stored.start, columns);
                }
                done += rising.len();
            }
        }
        Ok(())
    }
}

/// Moves elements of `size` bytes between a contiguous run and the given offsets in a buffer.
unsafe fn move_elements<const TO_BUFFER: bool>(
    size: usize,
    base: *mut u8,
    offsets: *const i64,
    run: *mut u8,
    count: usize,
) {
    macro_rules! each {
        ($element:ty) => {
            for i in 0..count {
                let far = base.cast::<$element>().wrapping_offset(offsets.add(i).read() as isize);
                let near = run.cast::<$element>().add(i);
                if TO_BUFFER { far.write_unaligned(near.read()) } else { near.write(far.read_unaligned()) }
            }
        };
    }
    // SAFETY: the caller vouches for the offsets and the run.
    unsafe {
        match size {
            1 => each!(u8),
            2 => each!(u16),
            4 => each!(u32),
            _ => each!(u64),
        }
    }
}
