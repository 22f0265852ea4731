//! Gradients of grouped products, which are grouped products with the digits in other roles.

use std::sync::Arc;

use einfuse_ir::{GroupedProduct, NodeId, Op, Read};
use einfuse_plan::{Axis, Grouped};

use super::Tape;
use super::partials::Algebra;
use super::views::{Backflow, position};

const GROUP: Axis = GroupedProduct::GROUP;
const ROW: Axis = GroupedProduct::ROW;
const COLUMN: Axis = GroupedProduct::COLUMN;
const DEPTH: Axis = GroupedProduct::DEPTH;

impl Tape<'_> {
    /// The gradient of one of the two matrices.
    pub(super) fn through_grouped(
        &mut self,
        id: NodeId,
        product: &GroupedProduct,
        side: usize,
        gradient: NodeId,
    ) -> Backflow {
        let (args, extents, own) = (self.graph[id].args.clone(), &product.extents, &product.reads[side]);
        let (mut matrix, summed) = [([ROW, DEPTH], COLUMN), ([DEPTH, COLUMN], ROW)][side];
        // The ragged digit must be the rows, if it is kept. Otherwise the result lies as the operand does.
        let stride = |digit: Axis| own.stride(digit).generous().unsigned_abs();
        matrix.sort_by_key(|&digit| std::cmp::Reverse((digit == product.ragged(), stride(digit))));
        let digits = [GROUP, matrix[0], matrix[1], summed];

        let mut operands = [
            (gradient, position(extents, product.kept())),
            (args[1 - side], product.reads[1 - side].clone()),
        ];
        if matrix[0] == DEPTH {
            operands.swap(0, 1);
        }
        let in_role = |digit: Axis| digits.iter().position(|&other| other == digit);
        let backward = GroupedProduct {
            along: if summed == product.ragged() { Grouped::Depth } else { Grouped::Rows },
            extents: digits.map(|digit| extents[digit].clone()),
            reads: operands.each_ref().map(|(_, index)| index.renumber(in_role)),
        };
        let kept: Vec<Axis> = backward.kept().iter().map(|&role| digits[role]).collect();
        let (args, dtype, len) = ([operands[0].0, operands[1].0, args[2]], self.dtype(id), backward.size());
        let result = self.graph.add(Op::Grouped(Arc::new(backward)), &args, dtype, len);
        Backflow::new(extents, &kept, result, Read::new(own.clone()))
    }
}
