//! Turns the groups into a plan: drops what nothing reads, numbers axes and buffers, and writes recipes.

use std::sync::Arc;

use einfuse_ir::{Binding, NodeId, Op, Space};
use einfuse_plan::{
    Axis, Buffer, Dim, Encoded, Form, Func, Kernel, Loop, Place, Plan, Port, Program, Step, Store, Symbol,
    Target, Weight,
};
use indexmap::IndexSet;

use super::Lowering;
use super::code::shared;
use super::group::{Group, Kind};
use super::in_place::replaced_input;
use super::merge::Merger;
use super::storage::Storage;
use crate::options::Options;
use crate::rebuild::{Rebuild, separate_outputs};

impl Lowering<'_> {
    pub(super) fn finish(mut self) -> Plan {
        let graph = self.graph;
        let mut steps = self.live_steps();
        let outputs = self.settle_outputs(&mut steps);
        let scatters = self.uses.live.iter().filter(|&&id| matches!(graph[id].op, Op::Scatter(..)));
        let replaced = || (0..graph.outputs.len()).filter_map(|n| replaced_input(graph, n));
        let overwritten = scatters.map(|&id| self.memory_of(id)).chain(replaced()).collect();
        let merger =
            Merger { graph, options: self.options, outputs: outputs.iter().copied().collect(), overwritten };
        let mut steps = merger.run(steps);

        let inputs: Vec<&Binding> =
            graph.inputs.iter().filter(|input| !merger.outputs.contains(&input.node)).collect();
        let mut nodes: IndexSet<NodeId> = inputs.iter().map(|input| input.node).chain(outputs).collect();
        for step in &mut steps {
            step.buffers_mut().into_iter().for_each(|buffer| *buffer = nodes.insert_full(*buffer).0);
        }
        let bindings = inputs.iter().copied().chain(&graph.outputs).enumerate();
        let mut ports: Vec<Port> = bindings
            .map(|(buffer, port)| Port {
                in_place: port.in_place.clone(),
                ..Port::new(port.name, port.shape.clone(), buffer)
            })
            .collect();
        let buffers = nodes.into_iter().enumerate().map(|(number, id)| {
            let place = match number.checked_sub(inputs.len()) {
                None => Place::Input(number),
                Some(output) if output < graph.outputs.len() => Place::Output(output),
                _ if self.storage[id] == Storage::Given => Place::Weight(self.weight(id)),
                _ => Place::Arena,
            };
            let name = ports.get(number).map(|port| port.name).or(graph.name_of(id));
            let name = name
                .or(graph.origin_of(id).map(|origin| origin.name))
                .unwrap_or_else(|| Symbol::new("value"));
            Buffer { name, dtype: graph[id].dtype, len: graph[id].len.clone(), place }
        });
        Plan {
            target: self.options.target,
            is_deterministic: self.options.deterministic,
            dims: graph.dims.clone(),
            guards: graph.facts.guards().to_vec(),
            buffers: buffers.collect(),
            outputs: ports.split_off(inputs.len()),
            inputs: ports,
            steps,
        }
    }

    /// The groups as steps, without what nothing reads.
    fn live_steps(&mut self) -> Vec<Step> {
        let mut is_read = vec![false; self.graph.node_count()];
        self.graph.outputs.iter().for_each(|output| is_read[self.memory_of(output.node)] = true);
        let mut steps = Vec::new();
        for mut group in std::mem::take(&mut self.groups).into_iter().rev() {
            group.stores.retain(|store| is_read[self.memory_of(store.buffer)]);
            if let Kind::Kernel(Kernel::Attention(kernel)) = &mut group.kind {
                for statistic in [&mut kernel.row_max, &mut kernel.row_log_sum, &mut kernel.row_argmax] {
                    statistic.take_if(|to| !is_read[to.buffer]);
                }
                kernel.row_sums.retain(|sum| is_read[sum.to.buffer]);
            }
            let mut step = self.step(group);
            step.buffers_mut().into_iter().for_each(|buffer| *buffer = self.memory_of(*buffer));
            if step.writes().into_iter().any(|id| is_read[id]) {
                step.reads().into_iter().for_each(|id| is_read[id] = true);
                steps.push(step);
            }
        }
        steps.reverse();
        steps
    }

    fn weight(&self, id: NodeId) -> Weight {
        let node = &self.graph[id];
        match &node.op {
            Op::Const(stored) => Weight::Stored(stored.clone()),
            &Op::Decode(encoding) => {
                let [codes, scales] = [0, 1].map(|part| self.weight(node.args[part]));
                let zeros = node.args.get(2).map(|&zeros| self.weight(zeros));
                Weight::Encoded(Arc::new(Encoded { encoding, dtype: node.dtype, codes, scales, zeros }))
            }
            _ => Weight::Derived(Arc::new(self.recipe(id))),
        }
    }

    /// A plan that computes a constant node.
    fn recipe(&self, id: NodeId) -> Plan {
        let mut ancestors = Rebuild::new(self.graph);
        ancestors.new = einfuse_ir::Graph::default();
        self.graph.reachable([id]).into_iter().for_each(|id| _ = ancestors.copy(id));
        let (node, mut graph) = (ancestors.of(id), ancestors.new);
        graph.outputs.push(Binding::new(Symbol::new("weight"), vec![graph[node].len.clone()], node));
        if matches!(graph[node].op, Op::Const(_)) {
            separate_outputs(&mut graph);
        }
        Lowering::run(&graph, &Options::new(Target::Cpu), self.sizes, false)
    }

    fn step(&self, mut group: Group) -> Step {
        // A store rounds by itself.
        for store in &mut group.stores {
            let to = self.graph[store.buffer].dtype;
            let unrounded = group.code.as_apply(Func::Cast(to), store.value);
            if let Some([value]) = unrounded
                .filter(|&[value]| store.combine.is_none() && group.code.dtype(value) == to.computed())
            {
                store.value = value;
            }
        }
        let (program, space) = (group.code.program(group.stores, None), &group.space);
        let (extents, kernel) = match group.kind {
            Kind::Generated | Kind::Scatter => {
                return loop_step(space, [&group.rows, &group.columns], program, group.sources);
            }
            Kind::Routine(routine, inputs, output) => {
                (routine.extents(), Kernel::Routine { routine, inputs, output })
            }
            Kind::Kernel(mut kernel) => (number_axes(&mut kernel, program, space), kernel),
        };
        Step { extents, kernel, sources: group.sources }
    }
}

/// A loop over these digits. It has columns only if its program tells them from the rows.
pub(super) fn loop_step(
    space: &Space,
    [rows, columns]: [&[Axis]; 2],
    mut program: Program,
    sources: Vec<Symbol>,
) -> Step {
    let is_per_row =
        |store: &Store| !space.leaves(columns).iter().all(|&c| space.normal(&store.index).varies_along(c));
    let has_columns = program.insts.iter().any(|inst| inst.op.is_reduction())
        || program.stores.iter().any(is_per_row)
        || !program.totals.is_empty();
    let all = [rows, columns].concat();
    let axes = space.compact(
        if has_columns { [rows, columns] } else { [&all, &[]] },
        &mut program.affines_mut(),
        true,
    );
    let [rows, columns] = axes.roles;
    Step {
        extents: axes.extents,
        kernel: Kernel::Loop(Loop { rows, columns, program: shared(&program) }),
        sources,
    }
}

/// Gives a product or an attention its epilogue, moves it from digits to axes, and gives their extents.
pub(super) fn number_axes(kernel: &mut Kernel, mut epilogue: Program, space: &Space) -> Vec<Dim> {
    let mut band = kernel.attention_mut().and_then(|attention| attention.band.take());
    let roles = roles(kernel);
    let is_conv = matches!(kernel, Kernel::Matmul(product) if matches!(product.form, Form::Conv(_)));
    let mut affines = kernel.affines_mut();
    affines.extend(epilogue.affines_mut());
    affines.extend(band.iter_mut().flat_map(|band| band.first.iter_mut().chain(&mut band.last)));
    let axes = space.compact(roles.each_ref().map(Vec::as_slice), &mut affines, !is_conv);

    if let Kernel::Matmul(product) = kernel {
        if let Form::Conv(conv) = &mut product.form {
            let digits = conv.windows.iter_mut().flat_map(|window| [&mut window.output, &mut window.tap]);
            digits.for_each(|digit| *digit = roles.iter().flatten().position(|&other| Some(other) == *digit));
        }
        [product.batch, product.rows, product.columns, product.depth, _] = axes.roles;
        product.epilogue = shared(&epilogue);
    } else if let Some(attention) = kernel.attention_mut() {
        [attention.batch, attention.queries, attention.keys, attention.depth, attention.width] = axes.roles;
        (attention.band, attention.epilogue) = (band, shared(&epilogue));
    }
    axes.extents
}

fn roles(kernel: &Kernel) -> [Vec<Axis>; 5] {
    match (kernel, kernel.attention()) {
        (Kernel::Matmul(product), _) => {
            [&product.batch, &product.rows, &product.columns, &product.depth, &Vec::new()].map(Vec::clone)
        }
        (_, Some(attention)) => {
            [&attention.batch, &attention.queries, &attention.keys, &attention.depth, &attention.width]
                .map(Vec::clone)
        }
        _ => Default::default(),
    }
}
