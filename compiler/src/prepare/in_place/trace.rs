//! Finds the writes that turn an input into an output.
//!
//! It walks down from the output with a window: the place of each element of the node at hand in the buffer. Beside
//! it goes a node for what the buffer holds there. Where the two nodes are the same, nothing need be written.

use einfuse_ir::{Access, Addressing, Binding, Graph, NodeId, Op};
use einfuse_plan::{Affine, Bound, DType, Dim, Func, Reduction, Scalar};

/// The walk is recursive, and a node may be met many times. What lies beyond these limits is written whole.
const DEEPEST: usize = 512;
const MOST_VISITS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It writes only to spare room.
    Appends,
    /// It writes at each sequence's own end, in a cache that has just been lengthened for it. That is spare room, or
    /// the padding behind a sequence that is shorter than others.
    AppendsRagged,
    Overwrites,
}

pub struct Write {
    /// The node whose work it does.
    pub at: NodeId,
    pub to: Addressing,
    pub combine: Option<Reduction>,
    /// The updates, and then the positions.
    pub operands: Vec<NodeId>,
    pub effect: Effect,
}

#[derive(Default)]
pub struct Trace {
    pub writes: Vec<Write>,
    /// The nodes that the buffer holds once their writes are done, and where.
    pub places: Vec<(NodeId, Access)>,
}

impl Trace {
    /// `None` if the output keeps no part of the input where it was.
    pub fn new(graph: &mut Graph, input: &Binding, output: usize, buffer: &[Dim]) -> Option<Self> {
        let Binding { node, shape, .. } = graph.outputs[output].clone();
        let window = super::corner(graph, &shape, buffer);
        if graph[input.node].len.is_zero() {
            let (to, operands) = (whole(window), vec![node]);
            let write = Write { at: node, to, combine: None, operands, effect: Effect::Appends };
            let writes = if graph[node].len.is_zero() { Vec::new() } else { vec![write] };
            return Some(Self { writes, places: Vec::new() });
        }
        let lengthened = (shape != input.shape).then(|| lengthen(graph, input, &shape));
        let mut walk = Walk { graph, trace: Self::default(), lengthened, depth: 0, visits: 0 };
        walk.keep(node, &window, lengthened.unwrap_or(input.node), 0)?;
        Some(walk.trace)
    }
}

/// The input with zeros after it, up to a shape.
fn lengthen(graph: &mut Graph, input: &Binding, shape: &[Dim]) -> NodeId {
    let digits: Vec<usize> = (0..shape.len()).collect();
    let longer = digits.iter().filter(|&&axis| shape[axis] != input.shape[axis]);
    let bounds =
        longer.map(|&axis| Bound { coordinate: Affine::axis(axis), limit: input.shape[axis].clone() });
    let (index, zero) =
        (Affine::row_major(input.shape.iter().enumerate()), Scalar::of(graph[input.node].dtype, 0.0));
    let access = graph.space(shape).padded_access(&digits, &index, bounds.collect(), zero);
    graph.view(input.node, access)
}

/// The same elements before any conversions among `f32` and the 16-bit floats.
pub fn unconverted(graph: &mut Graph, id: NodeId) -> NodeId {
    match graph[id].op.clone() {
        Op::View(access) => match unconverted(graph, graph[id].args[0]) {
            source if source == graph[id].args[0] => id,
            source => graph.view(source, access),
        },
        _ if converts(graph, id) => unconverted(graph, graph[id].args[0]),
        _ => id,
    }
}

fn converts(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    matches!(node.op, Op::Map(Func::Cast(to)) if [to, graph[node.args[0]].dtype].map(DType::computed) == [DType::F32; 2])
}

pub fn whole(base: Access) -> Addressing {
    Addressing { base, axes: Vec::new() }
}

/// Addresses in a view, as addresses in its source.
pub fn through(graph: &Graph, Addressing { base, axes }: &Addressing, view: &Access) -> Option<Addressing> {
    let (mut space, mut index) = (graph.space(&base.extents), base.index.clone());
    let looked_up: Vec<usize> = axes.iter().map(|(extent, _)| space.add(extent.clone())).collect();
    looked_up.iter().zip(axes).for_each(|(&digit, (_, stride))| index.add_term(digit, stride.clone()));
    let index = space.pull(&index, view)?.0;
    let index = space.normal(&index);
    looked_up.iter().all(|&digit| space.leaves(&[digit]).iter().all(|&leaf| leaf == digit)).then(|| {
        Addressing {
            base: space.access(&Vec::from_iter(0..base.extents.len()), &index),
            axes: looked_up.iter().map(|&digit| (space.extent(digit).clone(), index.stride(digit))).collect(),
        }
    })
}

/// Where each piece of a concatenation lies in it.
pub fn runs(graph: &Graph, concat: NodeId) -> Option<Vec<Access>> {
    let Op::Concat(rows) = &graph[concat].op else { return None };
    let (pitch, mut start) = (graph[concat].len.div_exact(rows)?, Dim::ZERO);
    let runs = graph[concat].args.iter().map(|&piece| {
        let width = graph[piece].len.div_exact(rows)?;
        let index = Affine::new(&start, [(0, pitch.clone()), (1, Dim::ONE)]);
        start = &start + &width;
        Some(graph.space(&[rows.clone(), width]).access(&[0, 1], &index))
    });
    runs.collect()
}

struct Walk<'g> {
    graph: &'g mut Graph,
    trace: Trace,
    /// The input with the zeros of its spare room, if the output is longer.
    lengthened: Option<NodeId>,
    depth: usize,
    visits: usize,
}

impl Walk<'_> {
    /// Adds the writes that turn `before` into `node`, unless they would keep nothing of it. Writes are done in the
    /// order of their nodes, and these must come after the node `since`.
    fn keep(&mut self, node: NodeId, window: &Access, before: NodeId, since: NodeId) -> Option<()> {
        if self.as_held(node) == before {
            return Some(());
        }
        self.visits += 1;
        (node > since && self.depth < DEEPEST && self.visits < MOST_VISITS).then_some(())?;
        let counts = (self.trace.writes.len(), self.trace.places.len());
        self.depth += 1;
        let kept = match self.graph[node].op.clone() {
            Op::View(access) => {
                self.keep_transposed(self.graph[node].args[0], &access, window, before, since)
            }
            Op::Concat(_) => self.keep_pieces(node, window, before, since),
            Op::Scatter(to, combine) => self.keep_table(node, (&to, combine), window, before, since),
            // What is appended then takes one conversion, to the buffer's type.
            _ if self.lengthened.is_some()
                && converts(self.graph, node)
                && self.graph[node].dtype == self.graph[before].dtype =>
            {
                self.keep(self.graph[node].args[0], window, before, since)
            }
            _ => None,
        };
        self.depth -= 1;
        if kept.is_none() {
            self.trace.writes.truncate(counts.0);
            self.trace.places.truncate(counts.1);
        } else if !matches!(self.graph[node].op, Op::View(_)) {
            self.trace.places.push((node, window.clone()));
        }
        kept
    }

    /// A cache may be converted to the type that a model computes in, and back. Its entries have been through that once
    /// already, so it changes nothing.
    fn as_held(&mut self, node: NodeId) -> NodeId {
        if self.lengthened.is_some() { unconverted(self.graph, node) } else { node }
    }

    fn keep_transposed(
        &mut self,
        source: NodeId,
        access: &Access,
        window: &Access,
        before: NodeId,
        since: NodeId,
    ) -> Option<()> {
        let (space, len) = (self.graph.space(&access.extents), &self.graph[source].len);
        let order = space.as_permutation(&access.index, len)?;
        (!access.is_padded() && access.len() == *len).then_some(())?;
        let inverse = space.access(&order, &Affine::row_major(access.extents.iter().enumerate()));
        let window = through(self.graph, &whole(inverse.clone()), window)?.base;
        let before = self.view(before, inverse).0;
        self.keep(source, &window, before, since)
    }

    fn keep_pieces(&mut self, node: NodeId, window: &Access, before: NodeId, since: NodeId) -> Option<()> {
        let mut kept = None;
        for (piece, run) in self.graph[node].args.clone().into_iter().zip(runs(self.graph, node)?) {
            let to = through(self.graph, &whole(run.clone()), window)?;
            let (before, effect) = self.view(before, run);
            match self.keep(piece, &to.base, before, since) {
                Some(()) => kept = Some(()),
                None => self.trace.writes.push(Write {
                    at: node,
                    to,
                    combine: None,
                    operands: vec![piece],
                    effect,
                }),
            }
        }
        kept
    }

    fn keep_table(
        &mut self,
        node: NodeId,
        (addressing, combine): (&Addressing, Option<Reduction>),
        window: &Access,
        before: NodeId,
        since: NodeId,
    ) -> Option<()> {
        let (args, earlier) = (self.graph[node].args.clone(), self.trace.places.len());
        (combine.is_none() || self.graph[node].dtype == self.graph[before].dtype).then_some(())?;
        self.keep(args[0], window, before, since)?;
        let to = through(self.graph, addressing, window)?;
        // A write through a view comes as a write to a copy of that part, which is then put back.
        if to.axes.is_empty() && combine.is_none() {
            let since = self.trace.places[earlier..].iter().map(|place| place.0).fold(since, NodeId::max);
            let part = self.view(args[0], addressing.base.clone()).0;
            if self.keep(args[1], &to.base, part, since).is_some() {
                return Some(());
            }
        }
        let is_ragged = Some(self.as_held(args[0])) == self.lengthened && combine.is_none();
        let effect = if is_ragged { Effect::AppendsRagged } else { Effect::Overwrites };
        self.trace.writes.push(Write { at: node, to, combine, operands: args[1..].into(), effect });
        Some(())
    }

    /// A part of what the buffer holds, and what writing to that part does.
    fn view(&mut self, contents: NodeId, access: Access) -> (NodeId, Effect) {
        let part = self.graph.view(contents, access);
        let graph = &*self.graph;
        let lengthened = self.lengthened.filter(|id| graph[part].args.first() == Some(id));
        let Some((lengthened, Op::View(access), Op::View(padding))) =
            lengthened.map(|id| (id, &graph[part].op, &graph[id].op))
        else {
            return (part, Effect::Overwrites);
        };
        let mut space = graph.space(&access.extents);
        match space.pull(&access.index, padding) {
            Some((index, bounds)) if bounds.is_empty() => {
                let access = space.access(&Vec::from_iter(0..access.extents.len()), &index);
                (self.graph.view(self.graph[lengthened].args[0], access), Effect::Overwrites)
            }
            Some((_, bounds))
                if space.range(&bounds[0].coordinate).is_some_and(|(least, _)| {
                    graph.facts.proves_non_negative(&(least - &bounds[0].limit))
                }) =>
            {
                (part, Effect::Appends)
            }
            _ => (part, Effect::Overwrites),
        }
    }
}
