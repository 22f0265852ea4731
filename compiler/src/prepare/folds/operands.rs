//! Moves the work that spreads vectors and tables out into a mask or a bias into the fold that reads it.
//!
//! The matrix is then neither stored nor saved, and nor is its gradient. Dear work that depends only on `query − key`, as
//! a relative bias or a decay does, is done once for each difference, and the fold reads that table.

use std::sync::Arc;

use einfuse_ir::{Access, Addressing, Attention, Graph, NodeId, Op, Part, RowSum, ScoreOp, Space};
use einfuse_plan::{Affine, Axis, DType, Dim, Func, Sizes, Symbol};
use rustc_hash::FxHashMap;

use crate::draft::Draft;
use crate::lower::is_costly;
use crate::options::{Options, enlarged};
use crate::rebuild::Rebuild;
use crate::uses::Uses;

/// The most terms that an operand may have, counting a shared one each time.
const MOST_TERMS: usize = 160;
/// A matrix of queries and keys is left alone below the first size, and from the second on its memory matters.
const SMALL: i64 = 1 << 12;
const LARGE: i64 = 1 << 20;
/// A mask that more attentions than this read, as a model's layers do, is cheaper to load than to compute in each.
const FEW_READERS: usize = 2;

/// An element of a matrix, as an expression of what is not one, or is not made pointwise.
enum Term {
    /// If it is a function of the coordinates, `value` says which.
    Leaf {
        node: NodeId,
        index: Affine,
        value: Option<Affine>,
    },
    Apply(Func, Vec<Term>),
    Lookup {
        table: NodeId,
        start: Affine,
        axes: Vec<(Dim, Dim)>,
        positions: Vec<Term>,
    },
}

impl Term {
    fn operands(&self) -> &[Term] {
        match self {
            Self::Leaf { .. } => &[],
            Self::Apply(_, operands) | Self::Lookup { positions: operands, .. } => operands,
        }
    }

    fn any(&self, holds: &impl Fn(&Term) -> bool) -> bool {
        holds(self) || self.operands().iter().any(|term| term.any(holds))
    }

    fn is_dear(&self) -> bool {
        matches!(self, Self::Lookup { .. }) || matches!(self, Self::Apply(func, _) if is_costly(*func))
    }

    /// What it depends on, other than through its operands.
    fn affine(&self) -> Option<&Affine> {
        match self {
            Self::Leaf { index, value, .. } => Some(value.as_ref().unwrap_or(index)),
            Self::Lookup { start, .. } => Some(start),
            Self::Apply(..) => None,
        }
    }
}

/// One fold's operands, on its digits.
struct Expansion<'g> {
    graph: &'g Graph,
    fold: &'g Attention,
    space: Space<'g>,
    /// By operand.
    terms: FxHashMap<usize, Term>,
}

/// `None` if nothing changes.
pub fn absorb(graph: &Graph, options: &Options, sizes: &Sizes, trained: &[Symbol]) -> Option<Graph> {
    let (uses, large) = (Uses::new(graph), enlarged(graph, sizes));
    let mut is_trained = vec![false; graph.node_count()];
    let mut expansions = FxHashMap::default();
    for &id in &uses.live {
        let node = &graph[id];
        is_trained[id] = matches!(node.op, Op::Input(name) if trained.contains(&name))
            || (node.dtype.is_float() && node.args.iter().any(|&arg| is_trained[arg]));
        let Op::Attention(fold) = &node.op else { continue };
        let matrix = fold.size(&fold.queries) * fold.size(&fold.keys);
        let mut expansion =
            Expansion { graph, fold, space: graph.space(&fold.extents), terms: Default::default() };
        for n in (fold.matrices()..node.args.len()).filter(|&n| fold.dropout != Some(n)) {
            let (arg, is_large) = (node.args[n], matrix.eval(sizes) >= LARGE);
            let needs_it = is_trained[arg] || !fold.is_softmax_attention();
            if !(is_large || (needs_it && matrix.eval(&large) >= SMALL)) || uses.is_output(arg) {
                continue;
            }
            let Some(term) = expansion.expand(arg, &fold.reads[n], &mut { MOST_TERMS }) else { continue };
            let reads_matrix = |term: &Term| matches!(term, Term::Leaf { index, value: None, .. } if expansion.is_matrix(index));
            let has_dear_work = term.any(&Term::is_dear);
            let pays = match is_large {
                true => needs_it || has_dear_work || uses.readers(arg).len() <= FEW_READERS,
                false => !term.any(&reads_matrix),
            };
            let can_reduce = !(is_trained[arg] && has_dear_work) || options.adds_to_tables();
            if pays && can_reduce && !matches!(term, Term::Leaf { .. }) {
                expansion.terms.insert(n, term);
            }
        }
        expansions.extend((!expansion.terms.is_empty()).then_some((id, expansion)));
    }
    (!expansions.is_empty())
        .then(|| Rebuild::run(graph, &uses, |rebuild, id| Some(expansions.remove(&id)?.build(rebuild, id))))
}

impl Expansion<'_> {
    fn is_matrix(&self, index: &Affine) -> bool {
        let index = self.space.normal(index);
        let varies = |role: &[Axis]| self.space.leaves(role).iter().any(|&digit| index.varies_along(digit));
        varies(&self.fold.queries) && varies(&self.fold.keys)
    }

    fn expand(&mut self, id: NodeId, index: &Affine, budget: &mut usize) -> Option<Term> {
        *budget = budget.checked_sub(1)?;
        let (id, index) = self.graph.look_through(&mut self.space, id, index.clone());
        let (node, value) = (&self.graph[id], self.as_affine(id, &index, 0));
        let mut expand_all = |this: &mut Self, args: &[NodeId]| {
            args.iter().map(|&arg| this.expand(arg, &index, budget)).collect::<Option<Vec<Term>>>()
        };
        Some(match &node.op {
            _ if value.is_some() || !self.is_matrix(&index) => Term::Leaf { node: id, index, value },
            Op::Map(func) => Term::Apply(*func, expand_all(self, &node.args)?),
            Op::Gather(Addressing { base, axes }) => {
                let (start, _) = self.space.pull(&index, base)?;
                let positions = expand_all(self, &node.args[1..])?;
                Term::Lookup { table: node.args[0], start, axes: axes.clone(), positions }
            }
            _ => Term::Leaf { node: id, index, value },
        })
    }

    /// The element as a function of the coordinates, in a type that holds any position exactly.
    fn as_affine(&mut self, id: NodeId, index: &Affine, depth: usize) -> Option<Affine> {
        let (id, index) = self.graph.look_through(&mut self.space, id, index.clone());
        let node = &self.graph[id];
        (depth < 4 && matches!(node.dtype, DType::I64 | DType::I32 | DType::F32 | DType::F64))
            .then_some(())?;
        let mut operand = |n: usize| self.as_affine(node.args[n], &index, depth + 1);
        match &node.op {
            Op::Map(Func::Cast(_)) => operand(0),
            Op::Map(Func::Neg) => Some(&operand(0)? * -1),
            Op::Map(Func::Add) => Some(operand(0)? + &operand(1)?),
            Op::Map(Func::Sub) => Some(operand(0)? - &operand(1)?),
            Op::Scalar(number) => {
                let number = number.to_f64();
                (number.fract() == 0.0 && number.abs() < 1e6).then(|| Affine::constant(number as i64))
            }
            Op::Index(access) => self.space.pull(&index, access).map(|(value, _)| value),
            _ => None,
        }
    }

    fn build(mut self, rebuild: &mut Rebuild, id: NodeId) -> NodeId {
        let (fold, node, terms) = (self.fold, &self.graph[id], std::mem::take(&mut self.terms));
        let args: Vec<NodeId> = node.args.iter().map(|&arg| rebuild.of(arg)).collect();
        let mut draft = Draft::bare(fold, &args);
        let moved = draft.import(&fold.code, |draft, n, dtype| match terms.get(&n) {
            Some(term) => self.emit(rebuild, draft, term),
            None => draft.read(args[n], fold.reads[n].clone(), dtype),
        });
        draft.fold.score = moved[fold.score];
        draft.fold.sums = fold.sums.iter().map(|sum| RowSum { term: moved[sum.term], ..*sum }).collect();
        draft.fold.dropout = fold.dropout.map(|n| draft.add_operand(args[n], fold.reads[n].clone()));
        let row = self.space.position(&fold.digits_of(Part::RowMax));
        draft.assign_roles(&self.space, [&fold.digits_of(Part::Output), &fold.keys, &fold.depth], row);
        rebuild.new.add(Op::Attention(Arc::new(draft.fold)), &draft.args, node.dtype, node.len.clone())
    }

    /// Adds a term to the fold's code.
    fn emit(&mut self, rebuild: &mut Rebuild, draft: &mut Draft<NodeId>, term: &Term) -> usize {
        if let Some((table, index)) = term.is_dear().then(|| self.tabulate(rebuild, term)).flatten() {
            return draft.read(table, index, rebuild.new[table].dtype);
        }
        let operands: Vec<usize> =
            term.operands().iter().map(|term| self.emit(rebuild, draft, term)).collect();
        match term {
            Term::Leaf { node, index, .. } => {
                draft.read(rebuild.of(*node), self.space.normal(index), self.graph[*node].dtype)
            }
            Term::Apply(func, _) => draft.apply(*func, &operands),
            Term::Lookup { table, start, axes, .. } => {
                let position = draft.add_operand(rebuild.of(*table), start.clone());
                draft.push(ScoreOp::Lookup(position, operands.into(), axes.clone()), self.graph[*table].dtype)
            }
        }
    }

    /// A table of the term at each difference of a query and a key, and where the fold reads it.
    fn tabulate(&mut self, rebuild: &mut Rebuild, term: &Term) -> Option<(NodeId, Affine)> {
        let space = &mut self.space;
        let [key] = space.leaves(&self.fold.keys)[..] else { return None };
        let queries = space.leaves(&self.fold.queries);
        let query = queries.into_iter().max_by_key(|&digit| space.extent(digit).generous())?;
        let holds = |test: &dyn Fn(Affine) -> bool| {
            term.any(&|term| term.affine().is_some_and(|own| test(space.normal(own))))
        };
        (!holds(&|affine| affine.stride(query) != -affine.stride(key))).then_some(())?;
        let mut digits = space.leaves(&self.fold.digits_of(Part::RowMax));
        digits.retain(|&digit| digit != query && holds(&|affine| affine.varies_along(digit)));

        let last_key = space.extent(key) - 1;
        let difference = space.add(space.extent(query) + &last_key);
        digits.push(difference);
        let space = &*space;
        let on_table = |affine: &Affine| {
            let moved = space.normal(affine).substitute(|digit| match digit {
                _ if digit == query => Affine::new(-&last_key, [(difference, Dim::ONE)]),
                _ if digit == key => Affine::default(),
                _ => Affine::axis(digit),
            });
            space.access(&digits, &moved)
        };
        let at = Affine::new(&last_key, [(query, Dim::ONE), (key, Dim::new(-1))]);
        let index = space
            .position(&digits)
            .substitute(|digit| if digit == difference { at.clone() } else { Affine::axis(digit) });
        Some((as_nodes(rebuild, term, &on_table), index))
    }
}

/// A term as nodes, whose elements are where `access` puts them.
fn as_nodes(rebuild: &mut Rebuild, term: &Term, access: &impl Fn(&Affine) -> Access) -> NodeId {
    let operands: Vec<NodeId> = term.operands().iter().map(|term| as_nodes(rebuild, term, access)).collect();
    match term {
        Term::Leaf { node, value: Some(value), .. } if !matches!(rebuild.old[*node].op, Op::Scalar(_)) => {
            let (access, dtype) = (access(value), rebuild.old[*node].dtype);
            let len = access.len();
            let whole = rebuild.new.add(Op::Index(access), &[], DType::I64, len);
            if dtype == DType::I64 { whole } else { rebuild.new.map(Func::Cast(dtype), &[whole]) }
        }
        Term::Leaf { node, index, .. } => rebuild.new.view(rebuild.of(*node), access(index)),
        Term::Apply(func, _) => rebuild.new.map(*func, &operands),
        Term::Lookup { table, start, axes, .. } => {
            let (addressing, dtype) =
                (Addressing { base: access(start), axes: axes.clone() }, rebuild.old[*table].dtype);
            let (args, len) = ([&[rebuild.of(*table)], &operands[..]].concat(), addressing.base.len());
            rebuild.new.add(Op::Gather(addressing), &args, dtype, len)
        }
    }
}
