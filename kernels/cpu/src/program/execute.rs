//! Runs bound code on a tile.

use super::fold::Direction;
use super::kernel::Call;
use super::{
    Action, Function, Instruction, KEPT_BYTES, MAX_KEPT, MAX_TILE, Node, Routine, SLOT_BYTES, TILE, Value,
};
use crate::Error;
use crate::access::{Tile, chunks};
use crate::scratch::Scratch;
use crate::step::Run;
use crate::view::View;

/// A routine at work on one tile. Its unsafe methods rely on what [`Routine::run_pass`] is promised.
pub(super) struct Frame<'a> {
    pub routine: &'a Routine,
    pub run: &'a Run<'a>,
    pub tile: Tile,
    product: View,
    /// Whether this is the first tile of its rows in this pass.
    first: bool,
    views: *mut View,
    slots: *mut u8,
    totals: *mut f64,
    /// The first kept tile, and the element of each where this tile starts.
    kept: (*mut u8, usize),
}

impl Routine {
    /// Runs code with no reductions on a tile of any size, whose accumulators of type `T` are `product`.
    pub unsafe fn run_on<T>(
        &self,
        run: &Run,
        scratch: Scratch,
        tile: Tile,
        product: View,
    ) -> Result<(), Error> {
        assert!(self.code.kept == 0 || tile.rows * product.row as usize <= MAX_KEPT);
        let width = tile.columns.min(TILE);
        for rows in chunks(0..tile.rows, TILE / width) {
            for columns in chunks(0..tile.columns, width) {
                let corner = rows.start.wrapping_mul(product.row as usize).wrapping_add(columns.start);
                let product = product.from(rows.start, columns.start, size_of::<T>());
                let (row, column) = (tile.row + rows.start, tile.column + columns.start);
                let part = Tile { outer: tile.outer, row, rows: rows.len(), column, columns: columns.len() };
                // SAFETY: the part lies within the tile that the caller vouches for.
                unsafe { self.frame(run, scratch, part, product, corner, true).run_pass(0)? };
            }
        }
        Ok(())
    }

    /// Runs one pass on a tile that lies within the step's axes, and that no other thread is storing to. The
    /// scratch memory must have the layout that the routine was bound with, and be kept from pass to pass.
    pub unsafe fn run_pass(
        &self,
        run: &Run,
        scratch: Scratch,
        tile: Tile,
        product: View,
        pass: usize,
        first: bool,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.frame(run, scratch, tile, product, 0, first).run_pass(pass) }
    }

    #[inline(always)]
    fn frame<'a>(
        &'a self,
        run: &'a Run,
        scratch: Scratch,
        tile: Tile,
        product: View,
        corner: usize,
        first: bool,
    ) -> Frame<'a> {
        assert!(tile.rows * tile.columns <= MAX_TILE);
        let (views, slots, totals) =
            (scratch.at(self.views), scratch.at(self.slots), self.totals(scratch).cast());
        Frame {
            routine: self,
            run,
            tile,
            product,
            first,
            views,
            slots,
            totals,
            kept: (self.kept(scratch, 0), corner),
        }
    }

    /// A value that the code keeps, as [`run_on`](Self::run_on) last left it. Its rows have the product's pitch.
    pub fn kept<T>(&self, scratch: Scratch, number: usize) -> *mut T {
        scratch.at(self.kept + number * KEPT_BYTES)
    }

    /// The running sums of one total after another. Passes add to them, and nothing here clears them.
    pub fn totals(&self, scratch: Scratch) -> *mut [f64] {
        std::ptr::slice_from_raw_parts_mut(scratch.at(self.totals.0), self.code.totals * self.totals.1)
    }

    /// The tile in each buffer where it has contiguous rows of its own, and so is worth fetching early.
    pub fn touched(&self, run: &Run, tile: Tile) -> impl Iterator<Item = View> {
        let whole = self.accesses.iter().filter(|access| access.varies == (true, true));
        whole
            .filter_map(move |access| access.view(run.base(access.buffer), tile))
            .filter(|view| view.column == 1)
    }

    /// Where a tile of the product goes, if the code does nothing but store it as one rectangle.
    pub fn plain_destination(&self, run: &Run, tile: Tile) -> Option<View> {
        let [product, store] = &self.code.nodes[..] else { return None };
        let (Action::Product, &Action::Store { site }) = (&product.action, &store.action) else {
            return None;
        };
        let access = &self.accesses[site];
        access.view(run.base(access.buffer), tile).filter(|_| access.varies == (true, true))
    }

    /// Whether some store changes along what is reduced.
    pub fn stores_vary(&self) -> bool {
        self.code.nodes.iter().any(|node| match (&node.action, self.direction) {
            (&Action::Store { site }, Direction::Along) => self.accesses[site].varies.1,
            (&Action::Store { site }, Direction::Across) => self.accesses[site].varies.0,
            (action, _) => matches!(action, Action::Total { .. }),
        })
    }
}

impl Frame<'_> {
    unsafe fn run_pass(&self, pass: usize) -> Result<(), Error> {
        for instruction in &self.routine.code.passes[pass] {
            // SAFETY: the caller vouches for the frame, and the schedule makes each value before its readers.
            let (view, kept) =
                unsafe { (self.execute(instruction)?, &mut *self.views.add(instruction.value)) };
            // Field by field: a wide copy of values that were just written waits for all earlier stores.
            (kept.start, kept.row, kept.column) = (view.start, view.row, view.column);
        }
        Ok(())
    }

    /// Where a keep or a yield puts its value.
    #[inline(always)]
    fn result(&self, node: &Node) -> View {
        let Action::Keep { number } = node.action else { return self.product };
        View {
            start: self.kept.0.wrapping_add(number * KEPT_BYTES + self.kept.1 * node.dtype.size()),
            ..self.product
        }
    }

    pub unsafe fn view(&self, value: Value) -> View {
        // SAFETY: the value has been made.
        let view = unsafe { &*self.views.add(value) };
        View { start: view.start, row: view.row, column: view.column }
    }

    pub fn slot(&self, slot: usize) -> *mut u8 {
        self.slots.wrapping_add(slot * SLOT_BYTES)
    }

    /// A slot laid out for a value, and the part of the tile that has to be computed for it.
    pub fn room(&self, slot: usize, varies: (bool, bool)) -> (View, Tile) {
        let part = self.tile.reduced(varies);
        let row = if varies.0 { part.columns as isize } else { 0 };
        (View { start: self.slot(slot), row, column: varies.1.into() }, part)
    }

    /// As [`room`](Self::room), but where the value is to be stored, if it can be made there.
    #[inline(always)]
    fn destination(&self, instruction: &Instruction, varies: (bool, bool)) -> (View, Tile) {
        let (room, part) = self.room(instruction.slot, varies);
        let Some(store) = instruction.writes_for.filter(|_| varies.1 && part.rows == self.tile.rows) else {
            return (room, part);
        };
        let target = match self.routine.code.nodes[store].action {
            Action::Store { site } => {
                let access = &self.routine.accesses[site];
                access.view(self.run.base(access.buffer), part).unwrap_or(room)
            }
            _ => self.result(&self.routine.code.nodes[store]),
        };
        (if target.column == 1 && (target.row != 0 || part.rows == 1) { target } else { room }, part)
    }

    #[inline(always)]
    unsafe fn execute(&self, instruction: &Instruction) -> Result<View, Error> {
        let Self { routine, run, tile, .. } = *self;
        let node = &routine.code.nodes[instruction.value];
        // SAFETY: slots hold a tile of any type, accesses are valid within the step's axes, and a node's
        // kernels and copy are for the types of its values.
        unsafe {
            Ok(match node.action {
                Action::Const(ref bytes) => View::uniform(bytes),
                Action::Product => self.product,
                Action::Index(index) => {
                    let (out, part) = self.room(instruction.slot, routine.indices[index].varies());
                    routine.indices[index].tabulate(part, out);
                    out
                }
                Action::Load { site, ref fill } => {
                    let access = &routine.accesses[site];
                    let base = run.base(access.buffer);
                    match access.view(base, tile) {
                        Some(view) if matches!(view.column, 0 | 1) => view,
                        _ => {
                            let (out, part) = self.destination(instruction, access.varies);
                            access.read(base, part, out, fill, node.copy);
                            out
                        }
                    }
                }
                Action::Gather { site } => self.gather(node, site, instruction.slot)?,
                Action::Apply(function) => self.apply(instruction, node, function),
                Action::Fold { along, across } => {
                    let (out, kernel) = match routine.direction {
                        Direction::Along => (self.room(instruction.slot, (true, false)).0, along),
                        Direction::Across => (self.room(instruction.slot, (false, true)).0, across),
                    };
                    let x = self.spread(self.view(node.args[0]), node.args[0], 0, tile.rows, tile.columns);
                    kernel(&Call::unary(out, x, tile.rows, tile.columns));
                    if routine.group > 1 {
                        let (groups, count) =
                            (View::rows(out.start, routine.group), tile.columns / routine.group);
                        let joined = View { start: self.slot(1), row: 1, column: 0 };
                        along(&Call::unary(joined, groups, count, routine.group));
                        (node.copy)(groups, joined, count, routine.group);
                    }
                    out
                }
                Action::Carry { function, .. } => self.carry(node, function, instruction.slot),
                Action::CarrySumExp { .. } => self.carry_sum_exp(node, instruction.slot),
                Action::Store { site } => {
                    let (access, value) = (&routine.accesses[site], self.view(node.args[0]));
                    let (base, part) = (run.base(access.buffer), tile.reduced(access.varies));
                    match access.view(base, part) {
                        Some(to) if to.start == value.start => {}
                        Some(to) => (node.copy)(to, value, part.rows, part.columns),
                        None => access.write(base, part, value, node.copy),
                    }
                    value
                }
                Action::Scatter { site, combine } => {
                    self.scatter(node, site, combine)?;
                    self.view(node.args[0])
                }
                Action::Total { number, fold } => {
                    let x = self.spread(self.view(node.args[0]), node.args[0], 0, tile.rows, tile.columns);
                    let (sums, _) = self.room(1, (false, true));
                    fold(&Call::unary(sums, x, tile.rows, tile.columns));
                    let totals = self.totals.add(number * routine.totals.1 + tile.column);
                    let totals = std::slice::from_raw_parts_mut(totals, tile.columns);
                    let parts = std::slice::from_raw_parts(sums.start.cast::<f32>(), tile.columns);
                    totals.iter_mut().zip(parts).for_each(|(total, &part)| *total += f64::from(part));
                    x
                }
                Action::Keep { .. } | Action::Yield => {
                    let (value, to) = (self.view(node.args[0]), self.result(node));
                    if value.start != to.start {
                        (node.copy)(to, value, tile.rows, tile.columns);
                    }
                    value
                }
            })
        }
    }

    /// Makes a value's rows contiguous, in a spare slot if it has one element for each.
    unsafe fn spread(&self, view: View, value: Value, spare: usize, rows: usize, columns: usize) -> View {
        if view.column != 0 || columns == 1 {
            return view;
        }
        let (rows, pitch) = if view.row == 0 { (1, 0) } else { (rows, columns) };
        let spread = View::rows(self.slot(spare), pitch);
        // SAFETY: the slot holds a tile.
        unsafe { (self.routine.code.nodes[value].copy)(spread, view, rows, columns) };
        spread
    }

    #[inline(always)]
    unsafe fn apply(&self, instruction: &Instruction, node: &Node, function: Function) -> View {
        // SAFETY: operands come before their readers, and the call is within their rectangles.
        unsafe {
            let arity = node.args.len();
            let arg = |i: usize| self.view(node.args[if i < arity { i } else { 0 }]);
            let args = [arg(0), arg(1), arg(2)];
            let varies = (args.iter().any(|arg| arg.row != 0), args.iter().any(|arg| arg.column != 0));
            let (out, Tile { rows, columns, .. }) = self.destination(instruction, varies);
            let mut call = Call { rows, columns, out, args, meaning: function.meaning };

            let dense = |view: &View| view.row == columns as isize && (view.column == 1 || columns == 1);
            if rows > 1 && dense(&out) && args.iter().all(|arg| dense(arg) || (arg.row, arg.column) == (0, 0))
            {
                (call.rows, call.columns, call.out.column) = (1, rows * columns, 1);
                call.args.iter_mut().for_each(|arg| arg.column = (arg.row != 0).into());
            }
            if !function.broadcasts {
                for (i, &arg) in node.args.iter().enumerate() {
                    call.args[i] = self.spread(call.args[i], arg, i, call.rows, call.columns);
                }
            }
            (function.kernel)(&call);
            out
        }
    }

    /// The slot that holds one value for each of the tile's rows (or columns), and their number.
    fn kept(&self, slot: usize) -> (View, usize) {
        let along = self.routine.direction == Direction::Along;
        let (view, part) = self.room(slot, (along, !along));
        (view, part.rows * part.columns)
    }

    unsafe fn carry(&self, node: &Node, function: Function, slot: usize) -> View {
        let (out, count) = self.kept(slot);
        // SAFETY: the operand is a fold's contiguous results.
        unsafe {
            let [total, part] = [out, self.view(node.args[0])].map(|view| View::rows(view.start, 0));
            if self.first {
                (node.copy)(total, part, 1, count);
            } else {
                let args = [total, part, part];
                (function.kernel)(&Call {
                    rows: 1,
                    columns: count,
                    out: total,
                    args,
                    meaning: function.meaning,
                });
            }
        }
        out
    }

    unsafe fn carry_sum_exp(&self, node: &Node, slot: usize) -> View {
        let (out, count) = self.kept(slot);
        // SAFETY: the operands are contiguous `f64`, and the node has two slots.
        unsafe {
            let [totals, seen] = [slot, slot + 1]
                .map(|slot| std::slice::from_raw_parts_mut(self.slot(slot).cast::<f64>(), count));
            let [parts, maxima] = [0, 1].map(|i| self.view(node.args[i]).start.cast::<f64>());
            for (i, (total, seen)) in totals.iter_mut().zip(seen).enumerate() {
                let max = maxima.add(i).read_unaligned();
                let earlier =
                    if self.first || *seen == f64::NEG_INFINITY { 0.0 } else { *total * (*seen - max).exp() };
                (*total, *seen) = (earlier + parts.add(i).read_unaligned(), max);
            }
        }
        out
    }
}
