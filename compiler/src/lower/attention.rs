//! Starts the steps for a streamed fold and for its gradient.

use einfuse_ir::{self as ir, Given, NodeId, Part, Read, ScoreOp, Space};
use einfuse_plan::{
    Affine, Attention, AttentionGrad, Dim, Grads, Kernel, KeyRange, Lookup, Op, Operand, Program, Reduction,
    Reg, RowSum, Store,
};

use super::emit::{Emitter, Refusal};
use super::group::{Group, Kind};
use super::storage::Storage;
use super::{Lowering, hiding, masks};

/// Grouped heads join the queries, and so share the keys that are loaded, only when there are fewer than this.
const FEW_QUERIES: i64 = 64;

impl<'g> Lowering<'g> {
    pub(super) fn place_attention(
        &mut self,
        id: NodeId,
        attention: &ir::Attention,
    ) -> Result<usize, Refusal> {
        let mut group = self.new_group(&attention.extents);
        let (mut kernel, _) = self.forward(id, attention, &mut group)?;
        group.code = Default::default();
        group.rows = attention.digits_of(Part::Output);
        let longest = kernel.queries.iter().copied().max_by_key(|&digit| attention.extents[digit].generous());
        if let Some(longest) = longest.filter(|&digit| attention.extents[digit].generous() >= FEW_QUERIES) {
            kernel.batch.extend(kernel.queries.extract_if(.., |digit| *digit != longest));
            kernel.batch.sort_unstable();
        }
        simplify(&mut kernel, Vec::new(), &group.space, attention.may_skip());
        group.kind = Kind::Kernel(Kernel::Attention(Box::new(kernel)));
        Ok(self.push(group))
    }

    pub(super) fn place_attention_grad(
        &mut self,
        id: NodeId,
        gradient: &ir::AttentionGrad,
    ) -> Result<usize, Refusal> {
        let (graph, attention) = (self.graph, &*gradient.forward);
        let mut group = self.new_group(&attention.extents);
        let (mut forward, regs) = self.forward(id, attention, &mut group)?;
        let mut given = Vec::new();
        for (&what, &arg) in gradient.given.iter().zip(&graph[id].args[attention.reads.len()..]) {
            let part =
                if matches!(what, Given::OutputGrad | Given::Output) { Part::Output } else { Part::RowMax };
            let read = Read::new(group.space.position(&attention.digits_of(part)));
            given.push((what, self.emitter(&mut group, self.groups.len()).operand(arg, read, false)?));
        }
        let given = |what: Given| given.iter().find(|given| given.0 == what).map(|given| given.1.clone());
        let ends = given(Given::FirstKey).zip(given(Given::LastKey));

        let get = |part: Part| {
            self.uses.readers(id).iter().copied().find(|&get| graph[get].op == ir::Op::Get(part))
        };
        let to = |part: Part| {
            let apart = |get| Operand::new(get, group.space.position(&attention.digits_of(part)));
            get(part).map(|get| self.place_in_whole(get).unwrap_or_else(|| apart(get)))
        };
        let program = |value: usize| group.code.program(Vec::new(), Some(regs[value]));
        let (mut operands, mut totals, mut tables) = (Vec::new(), [Vec::new(), Vec::new()], Vec::new());
        for &(op, slope) in &gradient.operand_slopes {
            let op = &attention.code[op].0;
            let Some(n) = op.operand() else { continue };
            operands.extend(to(Part::Grad(n)).map(|to| (program(slope), to)));
            let total = to(Part::Total(n)).map(|to| Store::new(regs[slope], to.buffer, to.index));
            totals[usize::from(attention.sides_of(n)[1])].extend(total);
            tables.extend(get(Part::TableGrad(n)).map(|table| Store {
                lookups: lookups(op, &regs),
                combine: Some(Reduction::Sum),
                ..Store::new(regs[slope], table, attention.reads[n].clone())
            }));
        }
        let cleared: Vec<NodeId> = tables.iter().map(|store| store.buffer).collect();
        forward.key_range =
            ends.filter(|_| operands.is_empty()).map(|(first, last)| KeyRange { first, last });
        let [of_queries, of_keys] = totals;
        let mut reductions =
            [group.code.with_totals(tables, of_queries), group.code.with_totals(Vec::new(), of_keys)];
        let mut slope = program(gradient.slope);
        let others = [&mut slope].into_iter().chain(&mut reductions).collect();
        simplify(&mut forward, others, &group.space, operands.is_empty());

        let (q, k) = (to(Part::Grad(0)), to(Part::Grad(1)));
        let v = to(Part::Grad(2)).filter(|_| attention.has_values);
        let has_results = [q.is_some() || !operands.is_empty(), k.is_some() || v.is_some()];
        let launches = [Grads::Queries { q, operands }, Grads::Keys { k, v }].into_iter().zip(reductions);
        group.code = Default::default();
        cleared.into_iter().for_each(|table| self.clear(table));
        for ((grads, reductions), has_results) in launches.zip(has_results) {
            if has_results || reductions.writes().next().is_some() {
                let kernel = AttentionGrad {
                    forward: forward.clone(),
                    slope: slope.clone(),
                    output_grad: given(Given::OutputGrad),
                    row_max: given(Given::RowMax),
                    row_log_sum: given(Given::RowLogSum),
                    row_dot: given(Given::RowDot),
                    output: given(Given::Output),
                    grads,
                    reductions,
                };
                self.push(Group {
                    kind: Kind::Kernel(Kernel::AttentionGrad(Box::new(kernel))),
                    ..group.clone()
                });
            }
        }
        Ok(self.groups.len() - 1)
    }

    /// Starts a step that fills a node's buffer with zeros.
    fn clear(&mut self, id: NodeId) {
        let mut group = self.new_group(std::slice::from_ref(&self.graph[id].len));
        let zero = group.code.number(self.graph[id].dtype, 0.0);
        group.stores.push(Store::new(zero, id, Affine::axis(0)));
        self.push(group);
    }

    /// Where an attention's gradient of Q, K or V goes, if its only use is as a piece of a concatenation.
    pub(super) fn place_in_whole(&self, piece: NodeId) -> Option<Operand> {
        let graph = self.graph;
        let ir::Op::Get(part) = graph[piece].op else { return None };
        let whole = self.uses.sole_reader(piece)?;
        let (ir::Op::AttentionGrad(gradient), ir::Op::Concat(rows)) =
            (&graph[graph[piece].args[0]].op, &graph[whole].op)
        else {
            return None;
        };
        matches!(part, Part::Grad(n) if n < gradient.forward.matrices()).then_some(())?;
        let width = |id: NodeId| graph[id].len.div_rem(rows).0;
        let [before, _] = graph[whole].args.split(|&other| other == piece).collect::<Vec<_>>()[..] else {
            return None;
        };
        let (mut space, digits) = (graph.space(&gradient.forward.extents), gradient.forward.digits_of(part));
        let leaves = space.leaves(&digits);
        let (row, column) = space.divide(&space.position(&digits), &width(piece))?;
        let start = Affine::constant(before.iter().copied().map(width).sum::<Dim>());
        (space.leaves(&digits) == leaves).then(|| Operand::new(whole, &row * width(whole) + &column + &start))
    }

    pub(super) fn place_part(&mut self, id: NodeId, part: Part) -> usize {
        let source = self.graph[id].args[0];
        if !matches!(self.storage[source], Storage::Written(_)) {
            self.place(source);
        }
        let Storage::Written(home) = self.storage[source] else { unreachable!("the kernel was just placed") };
        let group = &mut self.groups[home];
        if let (Kind::Kernel(Kernel::Attention(kernel)), ir::Op::Attention(attention)) =
            (&mut group.kind, &self.graph[source].op)
        {
            let index = group.space.position(&attention.digits_of(part));
            match part {
                Part::RowMax => kernel.row_max = Some(Operand::new(id, index)),
                Part::RowLogSum => kernel.row_log_sum = Some(Operand::new(id, index)),
                Part::ArgMax => kernel.row_argmax = Some(Operand::new(id, index)),
                Part::Sum(n) => kernel.row_sums[n].to = Operand::new(id, index),
                _ => {
                    let output = group.code.push(self.graph[id].dtype.computed(), Op::Product);
                    group.hold(id, index, output);
                }
            }
        }
        home
    }

    /// The forward kernel, and the register in the group's code of each operation of the fold's.
    fn forward(
        &self,
        id: NodeId,
        attention: &ir::Attention,
        group: &mut Group<'g>,
    ) -> Result<(Attention, Vec<Reg>), Refusal> {
        let (args, math) = (&self.graph[id].args, self.options.math_of(self.graph, id));
        let mut emitter = self.emitter(group, self.groups.len());
        emitter.add_source(id);
        let mut operand = |n: usize| emitter.operand(args[n], Read::new(attention.reads[n].clone()), false);
        let (q, k, v) = (operand(0)?, operand(1)?, attention.has_values.then(|| operand(2)).transpose()?);
        let read = |emitter: &mut Emitter, n: usize| emitter.read(args[n], &attention.reads[n]);
        let mut regs: Vec<Reg> = Vec::new();
        for (op, dtype) in &attention.code {
            regs.push(match op {
                ScoreOp::Product => emitter.group.code.push(math.accumulator(), Op::Product),
                ScoreOp::Number(number) => emitter.group.code.constant(*dtype, *number),
                ScoreOp::Operand(n) => read(&mut emitter, *n)?,
                ScoreOp::Lookup(n, ..) => emitter.load(
                    Operand::new(args[*n], attention.reads[*n].clone()),
                    lookups(op, &regs),
                    None,
                )?,
                ScoreOp::Apply(func, of) => {
                    emitter.group.code.apply(*func, &of.iter().map(|&n| regs[n]).collect::<Vec<_>>())
                }
            });
        }
        let dropout = attention.dropout.map(|n| read(&mut emitter, n)).transpose()?;
        group.loads.clear();
        let program = |reg: Reg| group.code.program(Vec::new(), Some(reg));
        // Until something reads a sum, it goes to the fold's own node, which nothing does.
        let row_sum = |sum: &ir::RowSum| RowSum {
            term: program(regs[sum.term]),
            is_weighted: sum.is_weighted,
            to: Operand::new(id, Affine::default()),
        };
        let kernel = Attention {
            batch: attention.batch.clone(),
            queries: attention.queries.clone(),
            keys: attention.keys.clone(),
            depth: attention.depth.clone(),
            width: attention.width.clone(),
            q,
            k,
            v,
            fold: attention.fold,
            visible: None,
            row_argmax: None,
            row_sums: attention.sums.iter().map(row_sum).collect(),
            math,
            score: program(regs[attention.score]),
            band: None,
            key_range: None,
            cleared: attention.cleared,
            dropout: dropout.map(program),
            epilogue: Program::default(),
            row_max: None,
            row_log_sum: None,
        };
        Ok((kernel, regs))
    }
}

/// The parts of an operand's address that are looked up, given the register of each operation.
fn lookups(op: &ScoreOp, regs: &[Reg]) -> Vec<Lookup> {
    let ScoreOp::Lookup(_, positions, axes) = op else { return Vec::new() };
    let axes = positions.iter().zip(axes.iter().cloned());
    axes.map(|(&position, (extent, stride))| Lookup { position: regs[position], extent, stride }).collect()
}

/// Finds a fold's band, if it may skip keys. Only softmax attention's score is rearranged: in the other folds the slope
/// computes the score again, and must round it alike.
fn simplify(kernel: &mut Attention, others: Vec<&mut Program>, space: &Space, may_skip: bool) {
    if kernel.is_softmax_attention() {
        masks::simplify_score(kernel, space, may_skip);
    } else if may_skip {
        hiding::find_band(kernel, others, space);
    }
}
