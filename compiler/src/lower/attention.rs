//! Starts the steps for an attention and for its gradient.

use einfuse_ir::{self as ir, NodeId, Part, Read, ScoreOp};
use einfuse_plan::{Affine, Attention, AttentionGrad, DType, Dim, Grads, Kernel, Op, Operand, Program, Reg};

use super::emit::{Emitter, Refusal};
use super::group::{Group, Kind};
use super::storage::Storage;
use super::{Lowering, masks};

/// Grouped heads join the queries, and so share the keys that are loaded, only when there are fewer than this.
const FEW_QUERIES: i64 = 64;

impl<'g> Lowering<'g> {
    pub(super) fn place_attention(
        &mut self,
        id: NodeId,
        attention: &ir::Attention,
    ) -> Result<usize, Refusal> {
        let mut group = self.new_group(&attention.extents);
        let (mut kernel, _) = self.forward(id, attention, &attention.code, &mut group)?;
        group.code = Default::default();
        group.rows = attention.digits_of(Part::Output);
        let longest = kernel.queries.iter().copied().max_by_key(|&digit| attention.extents[digit].generous());
        if let Some(longest) = longest.filter(|&digit| attention.extents[digit].generous() >= FEW_QUERIES) {
            kernel.batch.extend(kernel.queries.extract_if(.., |digit| *digit != longest));
            kernel.batch.sort_unstable();
        }
        masks::simplify_score(&mut kernel, &group.space, true);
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
        let (mut forward, regs) = self.forward(id, attention, &attention.code, &mut group)?;
        let parts = [Part::Output, Part::RowMax, Part::RowMax, Part::RowMax, Part::Output];
        let reads = parts.map(|part| Read::new(group.space.position(&attention.digits_of(part))));
        let mut emitter = self.emitter(&mut group, self.groups.len());
        let saved = graph[id].args[attention.reads.len()..].iter().zip(reads);
        let mut saved: Vec<Operand> =
            saved.map(|(&arg, read)| emitter.operand(arg, read, false)).collect::<Result<_, _>>()?;
        let output = saved.split_off(4).pop();
        let Ok([output_grad, row_dot, row_max, row_log_sum]) = <[Operand; 4]>::try_from(saved) else {
            unreachable!("a gradient has four operands more than its attention");
        };

        let to = |n: usize| {
            let get =
                self.uses.readers(id).iter().find(|&&get| graph[get].op == ir::Op::Get(Part::Grad(n)))?;
            let apart = || Operand::new(*get, group.space.position(&attention.digits_of(Part::Grad(n))));
            Some(self.place_in_whole(*get).unwrap_or_else(apart))
        };
        let program = |value: usize| group.code.program(Vec::new(), Some(regs[value]));
        let operands: Vec<_> = gradient
            .operand_slopes
            .iter()
            .filter_map(|&(n, slope)| Some((program(slope), to(attention.code[n].0.operand()?)?)))
            .collect();
        masks::simplify_score(&mut forward, &group.space, operands.is_empty());
        let (slope, q, k, v) = (program(gradient.slope), to(0), to(1), to(2));
        let for_queries = (q.is_some() || !operands.is_empty()).then_some(Grads::Queries { q, operands });
        let for_keys = (k.is_some() || v.is_some()).then_some(Grads::Keys { k, v });
        group.code = Default::default();
        let shared = AttentionGrad {
            forward,
            slope,
            output_grad: Some(output_grad),
            row_max: Some(row_max),
            row_log_sum: Some(row_log_sum),
            row_dot: Some(row_dot),
            reductions: Program::default(),
            output,
            grads: Grads::Keys { k: None, v: None },
        };
        for grads in for_queries.into_iter().chain(for_keys) {
            let kernel = Kernel::AttentionGrad(Box::new(AttentionGrad { grads, ..shared.clone() }));
            self.push(Group { kind: Kind::Kernel(kernel), ..group.clone() });
        }
        Ok(self.groups.len() - 1)
    }

    /// Where an attention's gradient of Q, K or V goes, if its only use is as a piece of a concatenation.
    pub(super) fn place_in_whole(&self, piece: NodeId) -> Option<Operand> {
        let graph = self.graph;
        let ir::Op::Get(part @ Part::Grad(0..3)) = graph[piece].op else { return None };
        let whole = self.uses.sole_reader(piece)?;
        let (ir::Op::AttentionGrad(gradient), ir::Op::Concat(rows)) =
            (&graph[graph[piece].args[0]].op, &graph[whole].op)
        else {
            return None;
        };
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
                _ => {
                    let output = group.code.push(self.graph[id].dtype.computed(), Op::Product);
                    group.hold(id, index, output);
                }
            }
        }
        home
    }

    /// The forward kernel, and the register in the group's code of each of `ops`, which start with the score's.
    fn forward(
        &self,
        id: NodeId,
        attention: &ir::Attention,
        ops: &[(ScoreOp, DType)],
        group: &mut Group<'g>,
    ) -> Result<(Attention, Vec<Reg>), Refusal> {
        let (args, math) = (&self.graph[id].args, self.options.math_of(self.graph, id));
        let mut emitter = self.emitter(group, self.groups.len());
        emitter.add_source(id);
        let mut operand = |n: usize| emitter.operand(args[n], Read::new(attention.reads[n].clone()), false);
        let (q, k, v) = (operand(0)?, operand(1)?, operand(2)?);
        let read = |emitter: &mut Emitter, n: usize| emitter.read(args[n], &attention.reads[n]);
        let mut regs: Vec<Reg> = Vec::new();
        for (op, dtype) in ops {
            regs.push(match op {
                ScoreOp::Product => emitter.group.code.push(math.accumulator(), Op::Product),
                ScoreOp::Number(number) => emitter.group.code.constant(*dtype, *number),
                ScoreOp::Operand(n) | ScoreOp::Lookup(n, ..) => read(&mut emitter, *n)?,
                ScoreOp::Apply(func, of) => {
                    emitter.group.code.apply(*func, &of.iter().map(|&n| regs[n]).collect::<Vec<_>>())
                }
            });
        }
        let dropout = attention.dropout.map(|n| read(&mut emitter, n)).transpose()?;
        group.loads.clear();
        let program = |reg: Reg| group.code.program(Vec::new(), Some(reg));
        let kernel = Attention {
            batch: attention.batch.clone(),
            queries: attention.queries.clone(),
            keys: attention.keys.clone(),
            depth: attention.depth.clone(),
            width: attention.width.clone(),
            q,
            k,
            v: Some(v),
            fold: attention.fold,
            visible: None,
            row_argmax: None,
            row_sums: Vec::new(),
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
