//! Prints a scalar program. Value `r` is the variable `v<r>`: a pack if it changes along the thread's run.

use std::cell::OnceCell;

use einfuse_plan::{Affine, Axis, Bound, BufferId, Lookup, Op, Program, Reg, Scalar, Store};

use super::index::{Role, Run, access_width};
use super::scalar::{apply, constant, fold};
use super::slack::{Slack, approximation, slacks};
use super::writer::{Scope, Writer, emit};

/// The longest run. A longer one would only serve byte-sized types, and costs registers for all the others.
const LONGEST_RUN: usize = 8;

pub(super) struct Printer<'a> {
    pub program: &'a Program,
    pub roles: Vec<Role<'a>>,
    pub run: Run,
    /// By value: whether it is a pack.
    pub packed: Vec<bool>,
    /// By value: whether it is an array, declared ahead, with an element for each `item` of a row.
    pub held: Vec<bool>,
    /// If there is one, runs start where this index is a multiple of their length, rather than where their position is.
    pub aligned_with: Option<&'a Affine>,
    /// A value that is used without being stored, such as a score, and the error that its use can bear.
    pub result: Option<(Reg, Slack)>,
    slacks: OnceCell<Vec<Slack>>,
}

/// A load or a store.
pub(super) struct Access<'a> {
    pub buffer: BufferId,
    pub index: &'a Affine,
    bounds: &'a [Bound],
    lookups: &'a [Lookup],
}

/// Every store, then every load.
pub(super) fn accesses(program: &Program) -> impl Iterator<Item = Access<'_>> {
    let loads = program.insts.iter().filter_map(|inst| match &inst.op {
        Op::Load { from, lookups, .. } => {
            Some(Access { buffer: from.buffer, index: &from.index, bounds: &from.bounds, lookups })
        }
        _ => None,
    });
    program.stores.iter().map(Access::of_store).chain(loads)
}

impl<'a> Access<'a> {
    pub fn of_store(store: &'a Store) -> Self {
        Self { buffer: store.buffer, index: &store.index, bounds: &store.bounds, lookups: &store.lookups }
    }

    pub fn width(&self, axis: Axis, most: usize) -> usize {
        let most = super::index::common_factor(most, self.lookups.iter().map(|lookup| &lookup.stride));
        access_width(self.index, self.bounds, axis, most)
    }

    /// The same, for runs that start where `other`, which is contiguous along `axis`, is aligned.
    pub fn width_beside(&self, other: &Affine, axis: Axis, most: usize) -> usize {
        if self.bounds.iter().any(|bound| bound.coordinate.varies_along(axis)) {
            return 1;
        }
        Access { index: &(self.index.clone() - other + &Affine::axis(axis)), ..*self }.width(axis, most)
    }
}

/// The longest useful run of a buffer's elements.
pub(super) fn in_16_bytes(scope: &Scope, buffer: BufferId) -> usize {
    LONGEST_RUN.min(16 / scope.dtype(buffer).size())
}

/// The store of the odd elements, if `even` stores every other one along `axis`, as a rotation of neighbours does.
fn odd_partner<'a>(program: &'a Program, even: &Store, axis: Axis) -> Option<&'a Store> {
    (even.index.stride(axis).as_const() == Some(2) && even.combine.is_none()).then_some(())?;
    let index = even.index.clone() + &Affine::constant(1);
    program
        .stores
        .iter()
        .find(|odd| **odd == Store { value: odd.value, index: index.clone(), ..even.clone() })
}

/// How many elements of such a store, up to `most`, one aligned access can take together with the odd ones.
fn pairs_at_once(even: &Store, axis: Axis, most: usize) -> usize {
    let index = even.index.clone() - &Affine::axis(axis);
    Access { index: &index, ..Access::of_store(even) }.width(axis, 2 * most) / 2
}

/// The run along `axis` that makes accesses 16 bytes, as far as their alignment allows.
pub(super) fn best_run_length(scope: &Scope, program: &Program, axis: Axis) -> usize {
    let in_16_bytes = |buffer| in_16_bytes(scope, buffer);
    let widest = accesses(program).map(|access| access.width(axis, in_16_bytes(access.buffer))).max();
    let interleaved = program.stores.iter().filter(|store| odd_partner(program, store, axis).is_some());
    let widest =
        widest.max(interleaved.map(|even| pairs_at_once(even, axis, in_16_bytes(even.buffer) / 2)).max());
    // A run that took two stores would write half of each sector at a time. The cache mends that only for loads.
    let contiguous = program.stores.iter().filter(|store| store.index.stride(axis).is_one());
    contiguous.map(|store| in_16_bytes(store.buffer)).fold(widest.unwrap_or(1), usize::min)
}

/// The best run along a role's innermost axis that divides its extent.
pub(super) fn best_run(scope: &Scope, program: &Program, role: &[Axis]) -> Run {
    role.last().map_or(Run::SINGLE, |&axis| {
        Run::new(axis, scope.whole_runs(best_run_length(scope, program, axis), axis))
    })
}

impl<'a> Printer<'a> {
    /// For a program without reductions, or one whose run lies along what they fold.
    pub fn new(program: &'a Program, roles: &[Role<'a>], run: Run) -> Self {
        let mut packed = program.varies_along(run.axis.as_slice());
        packed.iter_mut().for_each(|packed| *packed &= run.length > 1);
        let (held, slacks) = (vec![false; packed.len()], OnceCell::new());
        Self { program, roles: roles.to_vec(), run, packed, held, aligned_with: None, result: None, slacks }
    }

    /// Prints every value and store.
    pub fn all(&self, out: &mut Writer) {
        self.values(out);
        self.stores(out);
    }

    /// Prints every store. Two that take the elements of a run in turn become one.
    pub fn stores(&self, out: &mut Writer) {
        let (stores, length) = (&self.program.stores, self.run.length);
        let with_partner = |even: &'a Store| {
            let (axis, one_address) =
                (self.run.axis?, !even.lookups.iter().any(|lookup| self.packed[lookup.position]));
            let odd = odd_partner(self.program, even, axis)?;
            (one_address && pairs_at_once(even, axis, length) == length).then_some([even, odd])
        };
        let pairs: Vec<_> = stores.iter().filter_map(with_partner).collect();
        for [even, odd] in &pairs {
            let (pointer, collides) = (out.target(even.buffer), !even.lookups.is_empty());
            let (dtype, values) =
                (self.program.insts[even.value].dtype, [even, odd].map(|store| self.element(store.value)));
            out.line("{");
            emit!(out, "Pack<{dtype}, {}> both;", 2 * length);
            emit!(out, "EACH({length}) both[2 * e] = {}, both[2 * e + 1] = {};", values[0], values[1]);
            self.at_address(out, &Access::of_store(even), false, |index, condition| {
                let statement = format!("store<{}, {collides}>({pointer} + ({index}), both);", 2 * length);
                condition.map_or(String::new(), |condition| format!("if ({condition}) ")) + &statement
            });
            out.line("}");
        }
        let is_alone = |store: &&Store| !pairs.as_flattened().contains(store);
        stores.iter().filter(is_alone).for_each(|store| self.store(out, store));
    }

    pub fn values(&self, out: &mut Writer) {
        (0..self.program.insts.len()).for_each(|reg| self.value(out, reg));
    }

    pub fn name(&self, reg: Reg) -> String {
        format!("v{reg}{}", if self.held[reg] { "[item]" } else { "" })
    }

    /// The value at point `e` of the run.
    pub fn element(&self, reg: Reg) -> String {
        self.name(reg) + if self.packed[reg] { "[e]" } else { "" }
    }

    /// The type of a variable that holds a `scalar` for each point at which the value differs.
    pub fn shaped_like(&self, reg: Reg, scalar: &str) -> String {
        if self.packed[reg] { format!("Pack<{scalar}, {}>", self.run.length) } else { scalar.into() }
    }

    pub fn type_of(&self, reg: Reg) -> String {
        self.shaped_like(reg, self.program.insts[reg].dtype.name())
    }

    /// What makes a statement run at each point of the run, if `packed`.
    pub fn each(&self, packed: bool) -> String {
        if packed { format!("EACH({}) ", self.run.length) } else { String::new() }
    }

    /// Defines a value as an expression in `e`.
    pub fn define(&self, out: &mut Writer, reg: Reg, expression: &str) {
        if !self.held[reg] && !self.packed[reg] {
            return emit!(out, "const {} v{reg} = {expression};", self.type_of(reg));
        }
        self.declare(out, reg);
        emit!(out, "{}{} = {expression};", self.each(self.packed[reg]), self.element(reg));
    }

    fn declare(&self, out: &mut Writer, reg: Reg) {
        if !self.held[reg] {
            emit!(out, "{} v{reg};", self.type_of(reg));
        }
    }

    /// Prints one value that is not a reduction. The accumulator is the pack `product`.
    pub fn value(&self, out: &mut Writer, reg: Reg) {
        let inst = &self.program.insts[reg];
        let expression = match &inst.op {
            Op::Const(value) => constant(*value, inst.dtype),
            Op::Index(index) => out.affine(index, &self.roles, self.run),
            Op::Apply(func, args) => {
                let elements = |args: &[Reg]| args.iter().map(|&arg| self.element(arg)).collect::<Vec<_>>();
                let slack = self.slacks.get_or_init(|| slacks(out.scope, self.program, self.result))[reg];
                match approximation(self.program, reg, slack) {
                    Some((function, args)) => format!("{function}({})", elements(&args).join(", ")),
                    None => apply(*func, &elements(args)),
                }
            }
            Op::Product => format!("product[{}]", if self.packed[reg] { "e" } else { "0" }),
            Op::PairedProduct => format!("paired[{}]", if self.packed[reg] { "e" } else { "0" }),
            Op::Load { from, lookups, fill } => {
                let access =
                    Access { buffer: from.buffer, index: &from.index, bounds: &from.bounds, lookups };
                // The run fails later, and until then a position out of range must not pass for a result.
                let is_poisoned = !lookups.is_empty() && inst.dtype.is_float();
                let fill = if is_poisoned { Scalar::Float(f64::NAN) } else { *fill };
                return self.load(out, reg, &access, &constant(fill, inst.dtype));
            }
            Op::Reduce(..) | Op::SumExp { .. } => return,
        };
        self.define(out, reg, &expression);
    }

    fn load(&self, out: &mut Writer, reg: Reg, access: &Access, fill: &str) {
        let (dtype, length, width) = (self.program.insts[reg].dtype, self.run.length, self.width(access));
        let pointer = out.source(access.buffer);
        let by_element = self.packed[reg] && width == 1;
        self.declare(out, reg);
        self.at_address(out, access, by_element, |index, condition| {
            let (target, loaded, absent) = if width > 1 {
                let loaded = format!("load<{dtype}, {length}, {width}>({pointer} + ({index}))");
                (self.name(reg), loaded, format!("splat<{length}>({fill})"))
            } else {
                (self.element(reg), format!("convert<{dtype}>({pointer}[{index}])"), fill.into())
            };
            match condition {
                Some(condition) => format!("{target} = {condition} ? {loaded} : {absent};"),
                None => format!("{target} = {loaded};"),
            }
        });
    }

    pub fn store(&self, out: &mut Writer, store: &Store) {
        let access = Access::of_store(store);
        let width = if store.combine.is_some() { 1 } else { self.width(&access) };
        let (pointer, value, length) = (out.target(store.buffer), store.value, self.run.length);
        let stored = super::scalar::stored_type(out.scope.dtype(store.buffer));
        let is_bounded = store.bounds.iter().any(|bound| self.run.moves(&bound.coordinate));
        let differs =
            self.run.moves(&store.index) || is_bounded || !store.lookups.is_empty() || self.packed[value];
        self.at_address(out, &access, length > 1 && width == 1 && differs, |index, condition| {
            let statement = match store.combine {
                Some(by) => {
                    format!("fold_into({pointer} + ({index}), {}, {});", self.element(value), fold(by))
                }
                None if !store.lookups.is_empty() => {
                    let pack = match width > 1 && self.packed[value] {
                        true => self.name(value),
                        false => {
                            format!("splat<{}>({})", if width > 1 { length } else { 1 }, self.element(value))
                        }
                    };
                    format!("store<{width}, true>({pointer} + ({index}), {pack});")
                }
                None if width == 1 => {
                    format!("{pointer}[{index}] = convert<{stored}>({});", self.element(value))
                }
                None if self.packed[value] => {
                    format!("store<{width}>({pointer} + ({index}), {});", self.name(value))
                }
                None => {
                    format!("store<{width}>({pointer} + ({index}), splat<{length}>({}));", self.name(value))
                }
            };
            condition.map_or(String::new(), |condition| format!("if ({condition}) ")) + &statement
        });
    }

    /// Adds `term` to the element that a store names, which other threads may be adding to.
    pub fn add_atomically(&self, out: &mut Writer, store: &Store, term: &str) {
        let pointer = out.target(store.buffer);
        self.at_address(out, &Access::of_store(store), false, |index, condition| {
            let statement = format!("fold_into({pointer} + ({index}), {term}, Sum());");
            condition.map_or(String::new(), |condition| format!("if ({condition}) ")) + &statement
        });
    }

    /// Returns the element at which a store's run starts, or -1 if it is out of range.
    pub fn return_address(&self, out: &mut Writer, store: &Store) {
        self.at_address(out, &Access::of_store(store), false, |index, condition| {
            format!("return {} ? {index} : -1;", condition.unwrap_or("true"))
        });
    }

    /// How many of the run's elements one instruction moves.
    fn width(&self, access: &Access) -> usize {
        let one_address = !access.lookups.iter().any(|lookup| self.packed[lookup.position]);
        self.run.axis.filter(|_| one_address).map_or(1, |axis| match self.aligned_with {
            Some(index) => access.width_beside(index, axis, self.run.length),
            None => access.width(axis, self.run.length),
        })
    }

    /// Prints a statement that is made from an element's index and the condition for touching it: at each point
    /// of the run, or else once, at its start.
    fn at_address(
        &self,
        out: &mut Writer,
        access: &Access,
        by_element: bool,
        statement: impl FnOnce(&str, Option<&str>) -> String,
    ) {
        let run = if by_element { self.run } else { Run::SINGLE };
        let mut index = out.affine(access.index, &self.roles, run);
        let mut conditions = out.bounds(access.bounds, &self.roles, run);
        let mut prefix = self.each(by_element);
        if !access.lookups.is_empty() {
            emit!(out, "{}{{", std::mem::take(&mut prefix));
        }
        for (n, Lookup { position, extent, stride }) in access.lookups.iter().enumerate() {
            let found = format!("look_up({}, {}, {})", self.element(*position), out.dim(extent), out.fault());
            // Outside a store's bounds its positions mean nothing, and so cannot be wrong.
            match access.bounds.len() {
                0 => emit!(out, "const i64 p{n} = {found};"),
                bounds => {
                    emit!(out, "const i64 p{n} = {} ? {found} : -1;", conditions[..bounds].join(" && "))
                }
            }
            conditions.push(format!("p{n} >= 0"));
            index += &format!(" + p{n} * {}", out.dim(stride));
        }
        let condition = conditions.join(" && ");
        emit!(out, "{prefix}{}", statement(&index, (!condition.is_empty()).then_some(&condition)));
        if !access.lookups.is_empty() {
            out.line("}");
        }
    }
}
