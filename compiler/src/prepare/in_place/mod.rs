//! Puts outputs in the memory of inputs, so that a run writes only what changes.
//!
//! It runs on the graph as the model states it. An output that is its input with something appended or overwritten
//! becomes a chain of scatters on that input, and whatever read a step on the way reads a view of the chain. An input
//! that is appended to gains room to spare: its axis becomes a capacity. The caller keeps that room filled with zeros.

mod journal;
mod splices;
mod trace;

use einfuse_ir::{Access, Binding, Graph, Node, NodeId, Op, Request};
use einfuse_plan::{Affine, DType, Dim, Func, Guard, InPlace, Sizes, Symbol};
use rustc_hash::FxHashMap;

pub use self::journal::Journal;
pub use self::splices::as_scatters;
pub use self::trace::unconverted;
use self::trace::{Effect, Trace, Write, through};
use crate::arguments::add_dimension;
use crate::rebuild::Rebuild;

/// The memory that an input and an output share.
struct Buffer {
    input: Binding,
    /// A position among the graph's outputs.
    output: usize,
    /// The input's shape, with the capacity on the axis that grows.
    shape: Vec<Dim>,
    filled: Option<(usize, Dim)>,
    trace: Trace,
}

/// Serves the pairs of [`Request::in_place`]. Each capacity is added to the sizes, at the least that will do.
pub fn apply(mut graph: Graph, request: &Request, sizes: &mut Sizes) -> (Graph, Option<Journal<Graph>>) {
    let (mut buffers, mut capacities) = (Vec::new(), Vec::new());
    for &(input, output) in &request.in_place {
        let input = graph.inputs.iter().find(|port| port.name == input).cloned();
        let output = graph.outputs.iter().position(|port| port.name == output);
        let Some((input, output)) = input.zip(output) else { continue };
        let filled = growth(&graph, &input, &graph.outputs[output]);
        let mut shape = graph.outputs[output].shape.clone();
        if graph[input.node].dtype != graph[graph.outputs[output].node].dtype
            || (filled.is_none() && shape != input.shape)
        {
            continue;
        }
        // The capacity is kept only if the pair can be served.
        let (mut named, mut extended) = (capacities.clone(), sizes.clone());
        if let Some((axis, length)) = &filled {
            shape[*axis] = capacity(length, &mut named, &mut extended);
        }
        let trace = Trace::new(&mut graph, &input, output, &shape);
        match trace.filter(|trace| !request.is_state || journal::can_undo(&graph, trace)) {
            Some(trace) => {
                (capacities, *sizes) = (named, extended);
                buffers.push(Buffer { input, output, shape, filled, trace });
            }
            // A state swaps two buffers instead, which spares lowering a copy.
            None if request.is_state => {}
            None => graph.outputs[output].in_place = Some(InPlace { input: input.name, filled: None }),
        }
    }
    if buffers.is_empty() {
        return (graph, None);
    }
    for (filled, name) in capacities {
        graph.dims.push(name);
        graph.facts.assume(Guard::NonNegative(Dim::named(name) - filled));
    }
    let (graph, overwrites) = Rewriter::run(&graph, &buffers);
    let journal = (request.is_state && !overwrites.is_empty()).then(|| Journal::new(&graph, &overwrites));
    (graph, journal)
}

/// The axis along which the output is longer than the input, and its length there.
fn growth(graph: &Graph, input: &Binding, output: &Binding) -> Option<(usize, Dim)> {
    let (before, after) = (&input.shape, &output.shape);
    (before.len() == after.len() && !graph[output.node].len.is_zero()).then_some(())?;
    let changed: Vec<usize> = (0..before.len()).filter(|&axis| before[axis] != after[axis]).collect();
    let axis = match changed[..] {
        [axis] => axis,
        // An empty cache need not know the width of its heads, which is then the constant one of the two.
        _ if graph[input.node].len.is_zero() => {
            changed.into_iter().min_by_key(|&axis| after[axis].as_const().is_some())?
        }
        _ => return None,
    };
    graph.facts.proves_less(&before[axis], &after[axis]).then(|| (axis, after[axis].clone()))
}

/// The capacity of the buffers that are filled this far.
fn capacity(filled: &Dim, named: &mut Vec<(Dim, Symbol)>, sizes: &mut Sizes) -> Dim {
    if let Some((_, name)) = named.iter().find(|(length, _)| length == filled) {
        return Dim::named(*name);
    }
    let least = filled.eval(sizes);
    let name = add_dimension(sizes, "capacity", least);
    named.push((filled.clone(), name));
    Dim::named(name)
}

/// Where the elements of a tensor lie in a buffer that is at least as long on each axis.
fn corner(graph: &Graph, shape: &[Dim], buffer: &[Dim]) -> Access {
    let digits: Vec<usize> = (0..shape.len()).collect();
    graph.space(shape).access(&digits, &Affine::row_major(buffer.iter().enumerate()))
}

fn converted(graph: &mut Graph, id: NodeId, to: DType) -> NodeId {
    if graph[id].dtype == to { id } else { graph.map(Func::Cast(to), &[id]) }
}

struct Rewriter<'g> {
    rebuild: Rebuild<'g>,
    /// By buffer: the node for its contents after the writes so far.
    tables: Vec<NodeId>,
    /// The old nodes that those still hold, each with its buffer and its place there.
    held: FxHashMap<NodeId, (usize, Access)>,
    /// The scatters that overwrite what the input held, each with its buffer's input.
    overwrites: Vec<(NodeId, NodeId)>,
}

impl<'g> Rewriter<'g> {
    fn run(old: &'g Graph, buffers: &[Buffer]) -> (Graph, Vec<(NodeId, NodeId)>) {
        let mut rebuild = Rebuild::new(old);
        let mut inputs: Vec<Binding> =
            old.inputs.iter().map(|port| Binding { node: rebuild.copy(port.node), ..port.clone() }).collect();
        let mut this =
            Self { rebuild, tables: Vec::new(), held: FxHashMap::default(), overwrites: Vec::new() };
        let mut writes: FxHashMap<NodeId, Vec<(usize, &Write)>> = FxHashMap::default();
        let mut places: FxHashMap<NodeId, (usize, Access)> = FxHashMap::default();
        for (number, Buffer { input, shape, trace, .. }) in buffers.iter().enumerate() {
            let (new, dtype) = (&mut this.rebuild.new, old[input.node].dtype);
            let table = new.add(Op::Input(input.name), &[], dtype, shape.iter().product());
            new.name(table, input.name);
            for port in inputs.iter_mut().filter(|port| port.name == input.name) {
                *port = Binding::new(input.name, shape.clone(), table);
            }
            this.tables.push(table);
            if !old[input.node].len.is_zero() {
                this.held.insert(input.node, (number, corner(old, &input.shape, shape)));
            }
            trace.writes.iter().for_each(|write| writes.entry(write.at).or_default().push((number, write)));
            places.extend(trace.places.iter().map(|(id, place)| (*id, (number, place.clone()))));
        }

        let first_tables = this.tables.clone();
        for id in old.live() {
            old[id].args.iter().for_each(|&arg| this.refresh(arg));
            this.copy(id);
            for (number, write) in writes.remove(&id).unwrap_or_default() {
                this.write(number, write, first_tables[number]);
            }
            this.held.extend(places.remove(&id).map(|place| (id, place)));
            this.refresh(id);
        }

        let mut outputs = old.outputs.clone();
        for output in &mut outputs {
            this.refresh(output.node);
            output.node = this.rebuild.of(output.node);
        }
        for (Buffer { input, output, shape, filled, .. }, &node) in buffers.iter().zip(&this.tables) {
            let in_place = Some(InPlace { input: input.name, filled: filled.clone() });
            outputs[*output] = Binding { name: outputs[*output].name, shape: shape.clone(), node, in_place };
        }
        let mut new = this.rebuild.new;
        (new.inputs, new.outputs) = (inputs, outputs);
        (new.parameters, new.limit_reached) = (old.parameters.clone(), old.limit_reached);
        (new, this.overwrites)
    }

    /// A lookup reads only from memory, so one in a view of a buffer must go to the buffer itself, or it would need a copy.
    fn copy(&mut self, id: NodeId) {
        let copy = self.rebuild.copy(id);
        let new = &mut self.rebuild.new;
        let Node { op: Op::Gather(from), mut args, dtype, len } = new[copy].clone() else { return };
        if let Op::View(view) = &new[args[0]].op
            && !view.is_padded()
            && let Some(from) = through(new, &from, view)
        {
            args[0] = new[args[0]].args[0];
            let direct = new.add(Op::Gather(from), &args, dtype, len);
            self.rebuild.record(id, direct);
        }
    }

    /// Has later readers of a node take it from the latest contents of its buffer. Reading earlier contents would keep
    /// them alive, and so cost a copy.
    fn refresh(&mut self, id: NodeId) {
        let old = self.rebuild.old;
        if let Some((number, place)) = self.held.get(&id) {
            let view = self.rebuild.new.view(self.tables[*number], place.clone());
            let view = converted(&mut self.rebuild.new, view, old[id].dtype);
            self.rebuild.record(id, view);
        } else if let Op::View(_) = old[id].op {
            self.refresh(old[id].args[0]);
            self.rebuild.copy(id);
        }
    }

    fn write(&mut self, number: usize, write: &Write, input: NodeId) {
        let table = self.tables[number];
        let operands = write.operands.iter().map(|&operand| self.rebuild.of(operand));
        let mut args: Vec<NodeId> = std::iter::once(table).chain(operands).collect();
        let new = &mut self.rebuild.new;
        let (dtype, len) = (new[table].dtype, new[table].len.clone());
        args[1] = converted(new, args[1], dtype);
        self.tables[number] = new.add(Op::Scatter(write.to.clone(), write.combine), &args, dtype, len);
        if write.effect != Effect::Appends {
            self.held.retain(|_, (holder, _)| *holder != number);
        }
        if write.effect == Effect::Overwrites {
            self.overwrites.push((self.tables[number], input));
        }
    }
}
