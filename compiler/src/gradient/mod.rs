//! Reverse-mode differentiation. It runs after recognition, so an attention gives a fused gradient.

mod fold;
mod grouped;
mod lookups;
mod partials;
mod passes;
mod products;
mod prune;
mod rows;
mod saved;
mod slices;
mod split;
mod views;

use std::fmt::Display;

use einfuse_ir::{Access, Binding, Error, Fold, Graph, NodeId, Op, Part, Result, ensure};
use einfuse_plan::{DType, Dim, Func, Routine, Scalar, Symbol};
use rustc_hash::FxHashMap;

use self::partials::{Algebra, partial};
use self::passes::Pass;
pub use self::prune::prune;
use self::slices::Slice;
pub use self::split::split;
use self::views::Backflow;
use crate::options::Options;
use crate::uses::Uses;

/// What the name of an output's gradient starts with.
pub const OUTPUT_GRADIENT: &str = "grad_output.";

/// Adds an input `grad_output.Y` for each float output `Y`, and an output `grad.A` for each of `wrt`.
///
/// One that no output depends on is an error or, if the options allow that, is left out.
pub fn differentiate(graph: &mut Graph, wrt: &[Symbol], options: &Options) -> Result<()> {
    let (uses, count) = (Uses::new(graph), graph.node_count());
    let (live, (parts, slices, passes)) = (uses.live.clone(), Default::default());
    let mut tape = Tape {
        graph,
        options,
        uses,
        adjoints: vec![None; count],
        is_wanted: vec![false; count],
        parts,
        slices,
        passes,
    };
    let variables: Vec<Binding> =
        wrt.iter().map(|&name| variable(tape.graph, name)).collect::<Result<_>>()?;
    for variable in &variables {
        ensure!(!tape.is_wanted[variable.node], "the gradient of `{}` is asked for twice", variable.name);
        tape.is_wanted[variable.node] = true;
    }
    for &id in &live {
        let node = &tape.graph[id];
        let has_slope = node.dtype.is_float() && node.op != Op::Map(Func::Detach);
        tape.is_wanted[id] |= has_slope && node.args.iter().any(|&arg| tape.is_wanted[arg]);
    }

    for output in tape.graph.outputs.clone() {
        let (dtype, len) = (tape.graph[output.node].dtype, tape.graph[output.node].len.clone());
        if dtype.is_float() {
            let name = unused_name(&tape.graph.inputs, format!("{OUTPUT_GRADIENT}{}", output.name))?;
            tape.graph.origin = None;
            let node = tape.graph.add(Op::Input(name), &[], dtype, len);
            tape.graph.name(node, name);
            tape.graph.inputs.push(Binding::new(name, output.shape, node));
            tape.accumulate(output.node, |_| node);
        }
    }
    for &id in live.iter().rev() {
        tape.graph.origin = tape.graph.origin_of(id);
        tape.propagate(id)?;
    }
    // Work on an empty batch is not in the graph, so what only that work reads has a gradient of zero.
    let mut ports = tape.graph.inputs.iter().chain(&tape.graph.outputs);
    let has_empty_port = ports.any(|port| tape.graph[port.node].len.is_zero());
    for Binding { name, shape, node, .. } in variables {
        ensure!(
            tape.graph.fixed_inputs.iter().all(|fixed| fixed.0 != name),
            "`{name}` has no gradient: a shape or a branch depends on its values, which the plan takes as fixed"
        );
        let adjoint = tape.adjoints[node].filter(|_| !tape.graph[node].len.is_zero());
        let Some(node) = adjoint.or_else(|| has_empty_port.then(|| tape.number(node, 0.0))) else {
            ensure!(
                options.allow_unused,
                "`{name}` has no gradient: no float output depends on it in a differentiable way"
            );
            continue;
        };
        let name = unused_name(&tape.graph.outputs, format!("grad.{name}"))?;
        tape.graph.outputs.push(Binding::new(name, shape, node));
    }
    Ok(())
}

fn variable(graph: &Graph, name: Symbol) -> Result<Binding> {
    let floats = graph.inputs.iter().filter(|input| graph[input.node].dtype.is_float());
    let Some(input) = graph.inputs.iter().find(|input| input.name == name) else {
        let names: Vec<String> = floats.map(|input| format!("`{}`", input.name)).collect();
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        return Err(Error::Invalid(format!(
            "there is no input or weight `{name}` to differentiate by; float inputs: {known}"
        )));
    };
    let dtype = graph[input.node].dtype;
    ensure!(dtype.is_float(), "`{name}` is {dtype}, and only floats have gradients");
    Ok(input.clone())
}

fn unused_name(taken: &[Binding], name: String) -> Result<Symbol> {
    let name = Symbol::new(&name);
    ensure!(
        taken.iter().all(|port| port.name != name),
        "the model already uses the name `{name}`, which gradients need"
    );
    Ok(name)
}

fn splat(graph: &mut Graph, dtype: DType, len: Dim, value: f64) -> NodeId {
    let scalar = graph.add(Op::Scalar(Scalar::of(dtype.computed(), value)), &[], dtype, Dim::ONE);
    graph.view(scalar, Access::splat(len))
}

struct Tape<'g> {
    graph: &'g mut Graph,
    options: &'g Options,
    /// Of the forward graph.
    uses: Uses,
    /// By node of the forward graph: the gradient gathered so far.
    adjoints: Vec<Option<NodeId>>,
    /// By node of the forward graph: whether it is a float that depends on a variable.
    is_wanted: Vec<bool>,
    /// By fold: the gradients of its results.
    parts: FxHashMap<NodeId, FxHashMap<Part, NodeId>>,
    /// By node of the forward graph: the gradients of its slices, which are not yet in its own.
    slices: FxHashMap<NodeId, Vec<Slice>>,
    /// The backward passes of folds that are not yet in the graph.
    passes: Vec<Pass>,
}

impl Algebra for Tape<'_> {
    fn apply(&mut self, func: Func, args: &[NodeId]) -> NodeId {
        self.graph.map(func, args)
    }

    fn number(&mut self, like: NodeId, value: f64) -> NodeId {
        let (dtype, len) = (self.graph[like].dtype, self.graph[like].len.clone());
        self.splat(dtype, len, value)
    }

    fn dtype(&self, value: NodeId) -> DType {
        self.graph[value].dtype
    }
}

impl Tape<'_> {
    fn splat(&mut self, dtype: DType, len: Dim, value: f64) -> NodeId {
        splat(self.graph, dtype, len, value)
    }

    /// A node like `like`, from other operands.
    fn add_like(&mut self, like: NodeId, op: Op, args: &[NodeId]) -> NodeId {
        let (dtype, len) = (self.graph[like].dtype, self.graph[like].len.clone());
        self.graph.add(op, args, dtype, len)
    }

    fn convert(&mut self, id: NodeId, dtype: DType) -> NodeId {
        if self.dtype(id) == dtype { id } else { self.apply(Func::Cast(dtype), &[id]) }
    }

    /// Converts a gradient where that costs least. A sum is taken in the wider type, so that its `f32` total is stored
    /// as it is, and a concatenation is made in the narrower one.
    fn through_cast(&mut self, gradient: NodeId, to: DType) -> NodeId {
        let node = self.graph[gradient].clone();
        let args = match &node.op {
            Op::Reduce(Fold::SUM, _) if to.size() > node.dtype.size() => {
                vec![self.convert(node.args[0], to)]
            }
            Op::Concat(_) if to.size() < node.dtype.size() => {
                node.args.iter().map(|&piece| self.convert(piece, to)).collect()
            }
            _ => return self.convert(gradient, to),
        };
        self.graph.add(node.op, &args, to, node.len)
    }

    /// Adds to a node's gradient, if anything wants it.
    fn accumulate(&mut self, id: NodeId, gradient: impl FnOnce(&mut Self) -> NodeId) {
        if self.is_wanted[id] {
            let gradient = gradient(self);
            self.adjoints[id] =
                Some(self.adjoints[id].map_or(gradient, |sum| self.apply(Func::Add, &[sum, gradient])));
        }
    }

    /// Passes a node's gradient, which is now complete, on to its operands.
    fn propagate(&mut self, id: NodeId) -> Result<()> {
        let node = self.graph[id].clone();
        self.launch_passes_for(id);
        self.join_slices(id);
        if let Op::Attention(attention) = &node.op {
            self.through_streamed_fold(id, attention);
        }
        let (Some(gradient), args) = (self.adjoints[id].filter(|_| !node.len.is_zero()), &node.args[..])
        else {
            return Ok(());
        };
        match &node.op {
            Op::Input(_)
            | Op::Const(_)
            | Op::Decode(_)
            | Op::Scalar(_)
            | Op::Index(_)
            | Op::Attention(_)
            | Op::AttentionGrad(_) => {}
            Op::View(access) => self.send_back(args[0], |_| Backflow::of_view(access, gradient)),
            Op::Map(Func::Cast(_)) => {
                self.accumulate(args[0], |tape| tape.through_cast(gradient, tape.dtype(args[0])))
            }
            Op::Map(Func::Sub) if let Some((x, length)) = self.as_log_softmax(id) => {
                self.accumulate(x, |tape| tape.through_log_softmax(id, &length, gradient))
            }
            Op::Map(func) => {
                let is_shared = args.iter().all(|&arg| self.is_wanted[arg]);
                for (position, &arg) in
                    args.iter().enumerate().filter(|(_, arg)| self.is_wanted[**arg]).collect::<Vec<_>>()
                {
                    if let Some(gradient) = partial(self, *func, args, id, position, is_shared, gradient) {
                        self.accumulate(arg, |_| gradient);
                    }
                }
            }
            Op::Reduce(fold, length) => {
                self.accumulate(args[0], |tape| tape.through_fold(id, *fold, length, gradient))
            }
            Op::Softmax(length) => {
                self.accumulate(args[0], |tape| tape.through_softmax(id, length, gradient))
            }
            Op::Routine(Routine::Scan(scan))
                if let Some(gradient) = self.through_scan(id, scan, gradient) =>
            {
                self.accumulate(args[0], |_| gradient)
            }
            Op::Routine(routine) => return Err(self.unsupported(id, routine)),
            Op::Contract(product) => {
                (0..2).for_each(|side| {
                    self.send_back(args[side], |tape| tape.through_product(id, product, side, gradient))
                });
            }
            Op::Grouped(product) => {
                (0..2).for_each(|side| {
                    self.send_back(args[side], |tape| tape.through_grouped(id, product, side, gradient))
                });
            }
            Op::Concat(rows) => self.through_concat(id, rows, gradient),
            Op::Gather(addressing) => self.through_gather(id, addressing, gradient),
            Op::Scatter(addressing, combine) => self.through_scatter(id, addressing, *combine, gradient)?,
            Op::Get(part) => _ = self.parts.entry(args[0]).or_default().insert(*part, gradient),
        }
        Ok(())
    }

    /// 1 where a comparison holds and 0 elsewhere, in its operands' type.
    fn indicator(&mut self, comparison: Func, operands: [NodeId; 2]) -> NodeId {
        let holds = self.apply(comparison, &operands);
        self.convert(holds, self.dtype(operands[0]))
    }

    fn unsupported(&self, id: NodeId, operation: impl Display) -> Error {
        let error = Error::Unsupported(format!("gradients through a {operation} are not supported"));
        match self.graph.origin_of(id) {
            Some(origin) => error.at(format!("node `{}`", origin.name)),
            None => error,
        }
    }
}
