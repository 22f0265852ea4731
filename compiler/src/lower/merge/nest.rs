//! A host's loop nest, and the programs that run at its points.

use einfuse_ir::{Graph, NodeId, Space};
use einfuse_plan::{
    Affine, Axis, Bound, DType, Dim, Func, Kernel, Loop, Matmul, Op, Program, Reg, Step, Store,
};

use super::sums::Sums;
use crate::lower::code::{Code, PROGRAM_LIMIT, renumbered};
use crate::lower::finish::{loop_step, number_axes};

/// The columns of a loop that keeps totals. Fewer would idle most lanes, and each thread or block keeps a sum for each.
const TOTALLED_COLUMNS: std::ops::RangeInclusive<i64> = 16..=16384;
/// The least columns of a paired product that fill a tile.
const PAIRED_COLUMNS: i64 = 8;

#[derive(Clone)]
pub struct Nest<'g> {
    graph: &'g Graph,
    /// Its first digits are the host's axes.
    space: Space<'g>,
    /// The host, without its program.
    host: Step,
    /// A column digit of extent 2, whose two sums an epilogue needs together. The programs are written out for each.
    halves: Option<Axis>,
    /// The host's program comes first.
    parts: Vec<Part>,
}

#[derive(Clone)]
struct Part {
    program: Program,
    /// The coordinate and the extent of each of the program's axes. It runs only where all these bounds hold.
    axes: Vec<Bound>,
    /// What its [`Op::Product`] stands for.
    sum: Op,
}

impl Part {
    fn new(program: Program, coordinates: Vec<Affine>, extents: &[Dim]) -> Self {
        let axes = coordinates.into_iter().zip(extents.iter().cloned());
        Self {
            program,
            axes: axes.map(|(coordinate, limit)| Bound { coordinate, limit }).collect(),
            sum: Op::Product,
        }
    }

    fn on_digits(&self, affine: &Affine) -> Affine {
        affine.substitute(|axis| self.axes[axis].coordinate.clone())
    }
}

impl<'g> Nest<'g> {
    /// For a loop or a product.
    pub fn new(graph: &'g Graph, step: &Step) -> Self {
        let mut host = step.clone();
        let program = super::sums::program_mut(&mut host).map(std::mem::take).unwrap_or_default();
        let parts =
            vec![Part::new(program, (0..step.extents.len()).map(Affine::axis).collect(), &step.extents)];
        Self { graph, space: graph.space(&step.extents), host, halves: None, parts }
    }

    pub fn add_sources(&mut self, guest: &Step) {
        for source in &guest.sources {
            if !self.host.sources.contains(source) {
                self.host.sources.push(*source);
            }
        }
    }

    /// With pointwise work of the same shape.
    pub fn with_sibling(mut self, guest: &Step) -> Option<Self> {
        let Kernel::Loop(Loop { program, .. }) = &guest.kernel else { return None };
        self.parts.push(Part { program: program.clone(), ..self.parts[0].clone() });
        (guest.extents == self.host.extents).then_some(self)
    }

    /// With another product of the same `a`.
    pub fn with_paired(mut self, guest: &Step) -> Option<Self> {
        let (Kernel::Matmul(own), Kernel::Matmul(other)) = (&self.host.kernel, &guest.kernel) else {
            return None;
        };
        (!self.is_paired() && other.paired.is_none() && own.math == other.math).then_some(())?;
        let mut coordinates = vec![Affine::default(); guest.extents.len()];
        let roles = |product: &Matmul| {
            [&product.batch, &product.rows, &product.columns, &product.depth].map(Vec::clone)
        };
        for (ours, theirs) in roles(own).into_iter().zip(roles(other)) {
            (self.space.size(&ours) == guest.extent(&theirs)).then_some(())?;
            let extents: Vec<Dim> = theirs.iter().map(|&axis| guest.extents[axis].clone()).collect();
            let split = self.space.split(&self.space.position(&ours), &extents)?;
            theirs.into_iter().zip(split).for_each(|(axis, coordinate)| coordinates[axis] = coordinate);
        }
        let part =
            Part { sum: Op::PairedProduct, ..Part::new(other.epilogue.clone(), coordinates, &guest.extents) };
        let [mut a, mut b] = [other.a.clone(), other.b.clone()];
        a.affines_mut()
            .chain(b.affines_mut())
            .for_each(|affine| *affine = self.space.normal(&part.on_digits(affine)));
        let own_ends =
            own.groups.as_ref().map(|groups| (groups.ends.buffer, self.space.normal(&groups.ends.index)));
        let ends = other.groups.as_ref().map(|groups| &groups.ends);
        let is_alike = [&a, &b, &own.a, &own.b].iter().all(|operand| operand.bounds.is_empty())
            && own.grouped() == other.grouped()
            && own_ends == ends.map(|ends| (ends.buffer, self.space.normal(&part.on_digits(&ends.index))))
            && (a.buffer, &a.index) == (own.a.buffer, &self.space.normal(&own.a.index))
            && b.index.terms() == self.space.normal(&own.b.index).terms()
            && self.format(b.buffer) == self.format(own.b.buffer)
            && self.space.size(&own.columns).generous() >= PAIRED_COLUMNS;
        self.host.kernel = Kernel::Matmul(Box::new(Matmul { paired: Some(b), ..(**own).clone() }));
        self.parts.push(part);
        is_alike.then_some(self)
    }

    /// With pointwise work on a product's results. It may take only some of the columns, and may mix two of them.
    pub fn with_epilogue(mut self, guest: &Step) -> Option<Self> {
        let (Kernel::Loop(Loop { program, .. }), Kernel::Matmul(product)) =
            (&guest.kernel, &self.host.kernel)
        else {
            return None;
        };
        let (columns, is_padded) = (product.columns.clone(), !product.b.bounds.is_empty());
        program.stores.iter().all(|store| store.combine.is_none()).then_some(())?;
        let (anchor, index) = self.add(guest, program, false)?;
        let along_columns = |bound: &Bound| {
            let columns = self.space.leaves(&columns);
            self.space.normal(&bound.coordinate).axes().all(|digit| columns.contains(&digit))
        };
        self.parts.last()?.axes.iter().all(|bound| self.holds(bound) || along_columns(bound)).then_some(())?;
        if self.program().is_some() {
            return Some(self);
        }
        (!self.is_paired() && !is_padded).then_some(())?;
        // The halves are as far apart as two of the guest's loads, or as the ends of an axis that chooses between them.
        let loads = program.loads().filter(|load| self.writes(load.buffer));
        let apart = loads.map(|load| &load.index.offset - &anchor.offset);
        let sides = anchor
            .terms()
            .iter()
            .filter(|term| guest.extents[term.0] == Dim::new(2))
            .map(|term| term.1.clone());
        let distances =
            sides.chain(apart).filter_map(|distance| distance.as_const()).filter(|&distance| distance != 0);
        distances.map(|distance| Dim::new(distance.abs())).find_map(|distance| {
            let mut nest = self.clone();
            nest.space.divide(&index, &(&distance * 2))?;
            nest.space.divide(&index, &distance)?;
            let (space, index) = (&nest.space, nest.space.normal(&index));
            let is_half =
                |&digit: &Axis| index.stride(digit) == distance && *space.extent(digit) == Dim::new(2);
            nest.halves = Some(space.leaves(&columns).into_iter().find(is_half)?);
            (space.size(&columns).generous() >= 2 * PAIRED_COLUMNS && nest.program().is_some())
                .then_some(nest)
        })
    }

    /// With sums over all its rows, or, in a product, over all its columns.
    pub fn with_totals(mut self, guest: &Step, sums: &Sums) -> Option<Self> {
        let Kernel::Loop(Loop { rows: kept, .. }) = &guest.kernel else { return None };
        let (_, index) = self.add(guest, &sums.program, true)?;
        let part = self.parts.last()?;
        (!self.is_paired() && part.axes.iter().all(|bound| self.holds(bound))).then_some(())?;
        let position = Affine::row_major(kept.iter().map(|&axis| (axis, &guest.extents[axis])));
        let (space, position) = (&self.space, self.space.normal(&part.on_digits(&position)));
        let is_kept = |role: &[Axis]| {
            let digits = space.leaves(role);
            digits.len() == position.terms().len() && digits.iter().all(|&digit| position.varies_along(digit))
        };
        let fits = match &mut self.host.kernel {
            Kernel::Matmul(product) => {
                product.batch.is_empty()
                    && product.groups.is_none()
                    && !product.columns.is_empty()
                    && (is_kept(&product.rows) || is_kept(&product.columns))
            }
            Kernel::Loop(Loop { rows, columns, .. }) => {
                if columns.is_empty() {
                    *rows = space.leaves(rows);
                    *columns = rows.split_off(rows.len().checked_sub(position.terms().len())?);
                }
                let is_contiguous =
                    space.leaves(columns).last().is_some_and(|&c| space.normal(&index).stride(c).is_one());
                let width = space.size(columns).as_const();
                is_kept(columns)
                    && is_contiguous
                    && width.is_some_and(|width| TOTALLED_COLUMNS.contains(&width))
            }
            _ => false,
        };
        fits.then_some(self)
    }

    /// Adds a guest's program. The two nests are matched through a buffer that the guest loads, and that the host stores
    /// or, if `may_share_load`, loads. Gives the guest's index into that buffer, and the host's.
    fn add(&mut self, guest: &Step, program: &Program, may_share_load: bool) -> Option<(Affine, Affine)> {
        let mut anchors: Vec<(NodeId, Affine)> = Vec::new();
        for part in self.parts.iter().filter(|part| part.axes.iter().all(|bound| self.holds(bound))) {
            let stores = plain_stores(&part.program).map(|store| (store.buffer, &store.index));
            let loads = plain_loads(&part.program).filter(|_| may_share_load);
            anchors.extend(stores.chain(loads).map(|(buffer, index)| (buffer, part.on_digits(index))));
        }
        let points = self.points();
        anchors.retain(|(buffer, index)| {
            self.space
                .as_permutation(index, &self.graph[*buffer].len)
                .is_some_and(|digits| digits.len() == points.len())
        });
        let (space, axes, anchor, index) = plain_loads(program).find_map(|(buffer, anchor)| {
            let (_, index) = anchors.iter().find(|anchor| anchor.0 == buffer)?;
            let mut space = self.space.clone();
            let is_side = |axis: Axis| {
                let differs =
                    |load: (NodeId, &Affine)| load.0 == buffer && load.1.stride(axis) != anchor.stride(axis);
                guest.extents[axis] == Dim::new(2) && plain_loads(program).any(differs)
            };
            let axes = locate(&mut space, index, &guest.extents, anchor, is_side)?;
            Some((space, axes, anchor.clone(), index.clone()))
        })?;
        self.space = space;
        self.parts.push(Part { program: program.clone(), axes, sum: Op::Product });
        Some((anchor, index))
    }

    /// The digits that the programs run over.
    fn points(&self) -> Vec<Axis> {
        self.space.leaves(&match &self.host.kernel {
            Kernel::Matmul(product) => product.kept(),
            _ => (0..self.host.extents.len()).collect(),
        })
    }

    /// How a buffer's elements are kept: their type, any encoding, and the types of its parts.
    fn format(&self, buffer: NodeId) -> impl PartialEq {
        let node = &self.graph[buffer];
        let parts = || node.args.iter().map(|&part| self.graph[part].dtype).collect::<Vec<_>>();
        (
            node.dtype,
            if let einfuse_ir::Op::Decode(encoding) = node.op { Some((encoding, parts())) } else { None },
        )
    }

    fn is_paired(&self) -> bool {
        self.halves.is_some()
            || matches!(&self.host.kernel, Kernel::Matmul(product) if product.paired.is_some())
    }

    fn writes(&self, buffer: NodeId) -> bool {
        self.parts.iter().flat_map(|part| part.program.writes()).any(|store| store.buffer == buffer)
    }

    fn holds(&self, bound: &Bound) -> bool {
        self.space.proves_within(&bound.coordinate, &bound.limit)
    }

    fn fails(&self, bound: &Bound) -> bool {
        let facts = self.space.facts();
        self.space.range(&bound.coordinate).is_some_and(|(least, greatest)| {
            facts.proves_less(&greatest, &Dim::ZERO) || facts.proves_non_negative(&(least - &bound.limit))
        })
    }

    /// A function of the digits, in normal form, in one of the halves.
    fn in_half(&self, affine: &Affine, half: i64) -> Affine {
        let digit =
            |digit| if Some(digit) == self.halves { Affine::constant(half) } else { Affine::axis(digit) };
        self.space.normal(affine).substitute(digit)
    }

    /// All the parts as one program. `None` if one of them loads a result that is made at another point.
    fn program(&self) -> Option<Program> {
        let (mut code, mut stores, mut totals) = (Code::default(), Vec::new(), Vec::new());
        for part in &self.parts {
            for half in 0..=i64::from(self.halves.is_some()) {
                let bounds: Vec<Bound> =
                    part.axes.iter().map(|bound| bound.map(|at| self.in_half(at, half))).collect();
                if bounds.iter().any(|bound| self.fails(bound)) {
                    continue;
                }
                let open: Vec<Axis> = (0..bounds.len()).filter(|&axis| !self.holds(&bounds[axis])).collect();
                let mut program = guarded(&part.program, &open, &part.axes)?;
                for affine in program.affines_mut() {
                    *affine = affine.substitute(|axis| bounds[axis].coordinate.clone());
                }
                let open: Vec<&Bound> = open.iter().map(|&axis| &bounds[axis]).collect();
                let regs = code.import_with(&program, |code, dtype, op| match &op {
                    Op::Product => {
                        Some(code.push(dtype, if half == 1 { Op::PairedProduct } else { part.sum.clone() }))
                    }
                    Op::Load { from, lookups, .. } if self.writes(from.buffer) => {
                        let is_own = |bounds: &[Bound]| bounds.iter().all(|bound| open.contains(&bound));
                        let store = stores.iter().find(|store: &&Store| {
                            store.buffer == from.buffer
                                && store.lookups.is_empty()
                                && are_equal(&store.index, &from.index, &open)
                        })?;
                        (lookups.is_empty() && is_own(&from.bounds) && is_own(&store.bounds))
                            .then(|| rounded(code, store.value, self.graph[from.buffer].dtype))
                    }
                    _ => Some(code.push(dtype, op)),
                })?;
                stores.extend(program.stores.iter().map(|store| renumbered(store, &regs)));
                totals.extend(program.totals.iter().map(|total| renumbered(total, &regs)));
            }
        }
        (code.work() <= PROGRAM_LIMIT && (totals.is_empty() || !self.is_paired()))
            .then(|| code.with_totals(stores, totals))
    }

    pub fn step(&self) -> Option<Step> {
        let (program, Step { mut kernel, sources, .. }) = (self.program()?, self.host.clone());
        let extents = match &mut kernel {
            Kernel::Loop(Loop { rows, columns, .. }) => {
                return Some(loop_step(&self.space, [rows, columns], program, sources));
            }
            Kernel::Matmul(product) if let Some(halves) = self.halves => {
                let mut paired = product.b.clone();
                [product.b.index, paired.index] = [0, 1].map(|half| self.in_half(&product.b.index, half));
                product.paired = Some(paired);
                product.columns = self.space.leaves(&product.columns);
                product.columns.retain(|&digit| digit != halves);
                number_axes(&mut kernel, program, &self.space)
            }
            _ => number_axes(&mut kernel, program, &self.space),
        };
        Some(Step { extents, kernel, sources })
    }
}

fn plain_stores(program: &Program) -> impl Iterator<Item = &Store> {
    program.stores.iter().filter(|store| store.bounds.is_empty() && store.lookups.is_empty())
}

fn plain_loads(program: &Program) -> impl Iterator<Item = (NodeId, &Affine)> {
    program.insts.iter().filter_map(|inst| match &inst.op {
        Op::Load { from, lookups, .. } if from.bounds.is_empty() && lookups.is_empty() => {
            Some((from.buffer, &from.index))
        }
        _ => None,
    })
}

/// Whether two functions in normal form are equal wherever the bounds hold. Under a limit of 1, a coordinate is 0.
fn are_equal(a: &Affine, b: &Affine, bounds: &[&Bound]) -> bool {
    let mut difference = a.clone() - b;
    for bound in bounds.iter().filter(|bound| bound.limit.is_one()) {
        if let Some((digit, stride)) = bound.coordinate.terms().first()
            && let Some(times) = difference.stride(*digit).div_exact(stride)
        {
            difference.add_scaled(&bound.coordinate, &-times);
        }
    }
    difference == Affine::default()
}

/// A stored value as loading it would give it.
fn rounded(code: &mut Code, value: Reg, stored: DType) -> Reg {
    if stored.is_half() { code.apply(Func::Cast(stored), &[value]) } else { value }
}

/// Where a guest that reads a buffer at `anchor` is, when its host is at `index` in that buffer: a bound for each of its
/// axes, and more that hold where it reads that element at all.
///
/// Both indices are divided by the guest's strides, largest first. That the guest's own division has no carry shows
/// that each of its points is met once.
fn locate(
    space: &mut Space,
    index: &Affine,
    extents: &[Dim],
    anchor: &Affine,
    is_side: impl Fn(Axis) -> bool,
) -> Option<Vec<Bound>> {
    let mut own = Space::new(space.facts());
    own.add_all(extents);
    let order = own.by_stride(anchor);
    (order.len() == extents.len()).then_some(())?;
    let (mut index, mut anchor) = (index.clone(), anchor.clone());
    let mut axes = vec![Bound { coordinate: Affine::default(), limit: Dim::ONE }; extents.len() + 1];
    for axis in order {
        let stride = anchor.stride(axis);
        space.facts().proves_less(&Dim::ZERO, &stride).then_some(())?;
        // Two sides may be those of the only head that the guest takes, which then has no axis.
        let both = &stride * 2;
        if is_side(axis)
            && let Some((head, within)) = own.divide(&anchor, &both).filter(|(head, _)| head.is_constant())
            && let Some((heads, rest)) = space.divide(&index, &both)
        {
            axes.push(Bound { coordinate: heads - &head, limit: Dim::ONE });
            (anchor, index) = (within, rest);
        }
        let (start, coordinate);
        (start, anchor) = own.divide(&anchor, &stride)?;
        (coordinate, index) = space.divide(&index, &stride)?;
        (start.terms() == [(axis, Dim::ONE)]).then_some(())?;
        axes[axis] =
            Bound { coordinate: coordinate - &Affine::constant(start.offset), limit: extents[axis].clone() };
    }
    axes[extents.len()].coordinate = index - &anchor;
    Some(axes)
}

/// The program, made safe at points that lie outside these of its axes.
fn guarded(program: &Program, open: &[Axis], axes: &[Bound]) -> Option<Program> {
    let within = |&axis: &Axis| Bound { coordinate: Affine::axis(axis), limit: axes[axis].limit.clone() };
    let (mut program, is_wild) = (program.clone(), program.varies_along(open));
    for inst in &mut program.insts {
        if let Op::Load { from, lookups, .. } = &mut inst.op {
            let bounds: Vec<Bound> =
                open.iter().filter(|&&axis| from.varies_along(axis)).map(within).collect();
            // A position is checked even where it is not used.
            lookups
                .iter()
                .all(|lookup| bounds.is_empty() && (open.is_empty() || !is_wild[lookup.position]))
                .then_some(())?;
            from.bounds.extend(bounds);
        }
    }
    for store in &mut program.stores {
        store.lookups.iter().all(|lookup| open.is_empty() || !is_wild[lookup.position]).then_some(())?;
        store.bounds.extend(open.iter().map(within));
    }
    Some(program)
}
