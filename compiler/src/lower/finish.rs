//! Turns the groups into a plan: drops what nothing reads, numbers axes and buffers, and writes recipes.

use std::sync::Arc;

use einfuse_ir::{Binding, NodeId, Op, Space};
use einfuse_plan::{
    Axis, Buffer, Dim, Encoded, Form, Func, Kernel, Loop, Place, Plan, Port, Program, Step, Symbol, Target,
    Weight,
};
use indexmap::IndexSet;

use super::Lowering;
use super::code::Code;
use super::group::{Group, Kind};
use super::storage::Storage;
use crate::options::Options;
use crate::rebuild::{Rebuild, separate_outputs};

impl Lowering<'_> {
    pub(super) fn finish(mut self) -> Plan {
        let graph = self.graph;
        let mut is_read: Vec<bool> = (0..graph.node_count()).map(|id| self.uses.is_output(id)).collect();
        let mut steps = Vec::new();
        for mut group in std::mem::take(&mut self.groups).into_iter().rev() {
            group.stores.retain(|store| is_read[store.buffer]);
            if let Kind::Kernel(Kernel::Attention(kernel)) = &mut group.kind {
                kernel.row_max.take_if(|to| !is_read[to.buffer]);
                kernel.row_log_sum.take_if(|to| !is_read[to.buffer]);
            }
            let step = self.step(group);
            if step.writes().into_iter().any(|id| is_read[id]) {
                step.reads().into_iter().for_each(|id| is_read[id] = true);
                steps.push(step);
            }
        }
        steps.reverse();

        let mut nodes: IndexSet<NodeId> =
            graph.inputs.iter().chain(&graph.outputs).map(|port| port.node).collect();
        for step in &mut steps {
            step.buffers_mut().into_iter().for_each(|buffer| *buffer = nodes.insert_full(*buffer).0);
        }
        let ports = |bindings: &[Binding], first: usize| {
            bindings
                .iter()
                .zip(first..)
                .map(|(port, buffer)| Port::new(port.name, port.shape.clone(), buffer))
                .collect()
        };
        Plan {
            target: self.options.target,
            is_deterministic: self.options.deterministic,
            dims: graph.dims.clone(),
            guards: graph.facts.guards().to_vec(),
            inputs: ports(&graph.inputs, 0),
            outputs: ports(&graph.outputs, graph.inputs.len()),
            buffers: nodes.into_iter().enumerate().map(|(number, id)| self.buffer(number, id)).collect(),
            steps,
        }
    }

    fn buffer(&self, number: usize, id: NodeId) -> Buffer {
        let (graph, node) = (self.graph, &self.graph[id]);
        let port = graph.inputs.iter().chain(&graph.outputs).nth(number);
        let place = match (&node.op, port) {
            (Op::Input(_), _) => Place::Input(number),
            (_, Some(_)) => Place::Output(number - graph.inputs.len()),
            _ if self.storage[id] == Storage::Given => Place::Weight(self.weight(id)),
            _ => Place::Arena,
        };
        let name = port
            .map(|port| port.name)
            .or(graph.name_of(id))
            .or(graph.origin_of(id).map(|origin| origin.name));
        Buffer {
            name: name.unwrap_or_else(|| Symbol::new("value")),
            dtype: node.dtype,
            len: node.len.clone(),
            place,
        }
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
        let mut program = group.code.program(group.stores, None);
        let space = &group.space;
        let (extents, kernel) = match group.kind {
            Kind::Generated | Kind::Scatter => {
                let has_reductions = program.insts.iter().any(|inst| inst.op.is_reduction());
                let all = [&group.rows[..], &group.columns].concat();
                let per_row = program.stores.iter().any(|store| {
                    !space.leaves(&group.columns).iter().all(|&c| space.normal(&store.index).varies_along(c))
                });
                let roles: [&[Axis]; 2] =
                    if has_reductions || per_row { [&group.rows, &group.columns] } else { [&all, &[]] };
                let axes = space.compact(roles, &mut program.affines_mut(), true);
                let [rows, columns] = axes.roles;
                (axes.extents, Kernel::Loop(Loop { rows, columns, program: shared(&program) }))
            }
            Kind::Scan(scan, extents) => (extents.into(), Kernel::Scan(scan)),
            Kind::Kernel(mut kernel) => (number_axes(&mut kernel, program, space), kernel),
        };
        Step { extents, kernel, sources: group.sources }
    }
}

/// Gives a product or an attention its epilogue, moves it from digits to axes, and gives their extents.
fn number_axes(kernel: &mut Kernel, mut epilogue: Program, space: &Space) -> Vec<Dim> {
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

/// The program with equal values shared, now that its indices are in normal form.
fn shared(program: &Program) -> Program {
    let mut code = Code::default();
    let regs = code.import(program);
    let mut stores = program.stores.clone();
    for store in &mut stores {
        store.value = regs[store.value];
        store.lookups.iter_mut().for_each(|lookup| lookup.position = regs[lookup.position]);
    }
    code.program(stores, None)
}
