//! The forward pass: a block's products, a fold of each of their rows, and at last a fold of the blocks' results.

use einfuse_plan::{Attention, DType, FoldKind, Func, Kernel, Loop, Op, Program, Reduction, Reg, Scalar};

use super::cut::{Cut, last, like, scores, store};

/// The kernels for each block, and those that merge their results.
pub(super) fn kernels(cut: &mut Cut, fold: &Attention) -> (Vec<Kernel>, Vec<Kernel>) {
    let (dtype, rows) = (fold.math.accumulator(), [&fold.batch[..], &fold.queries].concat());
    let (mut epilogue, mut block, mut merge) = <[Program; 3]>::default().into();
    let product = epilogue.push(dtype, Op::Product);
    let products = cut.keep(fold, &mut epilogue, product, dtype);
    let product = block.push(dtype, Op::load(dtype, products));
    let score = cut.inline(fold, &mut block, product, last(&fold.score), fold.fold.hidden());

    // A softmax's weights within a block, and what they shrink by among the blocks.
    let (mut weight, mut shrink) = (score, None);
    if fold.fold != FoldKind::Sum {
        let own_max = reduce(&mut block, Reduction::Max, score);
        let maxima = cut.pass_on(&rows, &mut block, own_max, &mut merge);
        let max = reduce(&mut merge, Reduction::Max, maxima);
        fold.row_max.iter().for_each(|to| store(&mut merge, max, to));
        if let Some(to) = &fold.row_argmax {
            let key = block.push(DType::I64, Op::Index(cut.key(fold)));
            let own = winner(&mut block, score, own_max, key);
            let keys = cut.pass_on(&rows, &mut block, own, &mut merge);
            let key = winner(&mut merge, maxima, max, keys);
            store(&mut merge, key, to);
        }
        if fold.fold == FoldKind::Softmax {
            let own = block.push(dtype, Op::SumExp { x: score, max: own_max });
            let (sums, factor) =
                (cut.pass_on(&rows, &mut block, own, &mut merge), exp_below(&mut merge, maxima, max));
            let sum = weighted_sum(&mut merge, sums, factor);
            if let Some(to) = &fold.row_log_sum {
                let (infinity, zero) = (like(&mut merge, max, f64::INFINITY), like(&mut merge, max, 0.0));
                let (is_infinite, log) =
                    (merge.apply(Func::Eq, &[max, infinity]), merge.apply(Func::Log, &[sum]));
                let log_sum = merge.apply(Func::Select, &[is_infinite, zero, log]);
                store(&mut merge, log_sum, to);
            }
            if fold.row_sums.iter().any(|sum| sum.is_weighted) {
                (weight, shrink) = (exp_below(&mut block, score, own_max), Some((factor, sum)));
            }
        }
    }
    for sum in &fold.row_sums {
        let term = cut.inline(fold, &mut block, product, last(&sum.term), 0.0);
        let own = match sum.is_weighted {
            true => weighted_sum(&mut block, term, weight),
            false => reduce(&mut block, Reduction::Sum, term),
        };
        let parts = cut.pass_on(&rows, &mut block, own, &mut merge);
        let total = match shrink.filter(|_| sum.is_weighted) {
            Some((factor, normaliser)) => {
                let total = weighted_sum(&mut merge, parts, factor);
                merge.apply(Func::Div, &[total, normaliser])
            }
            None => reduce(&mut merge, Reduction::Sum, parts),
        };
        store(&mut merge, total, &sum.to);
    }
    let along = |columns, program| Kernel::Loop(Loop { rows: rows.clone(), columns, program });
    (
        vec![scores(fold, epilogue), along(fold.keys.clone(), block)],
        vec![along(vec![cut.across_blocks()], merge)],
    )
}

fn reduce(program: &mut Program, reduction: Reduction, x: Reg) -> Reg {
    program.push(program.insts[x].dtype, Op::Reduce(reduction, x))
}

fn weighted_sum(program: &mut Program, term: Reg, weight: Reg) -> Reg {
    let weighted = program.apply(Func::Mul, &[term, weight]);
    reduce(program, Reduction::Sum, weighted)
}

/// `exp(x − max)`, which is 0 under a maximum of −∞.
fn exp_below(program: &mut Program, x: Reg, max: Reg) -> Reg {
    let (lowest, zero) = (like(program, max, f64::NEG_INFINITY), like(program, max, 0.0));
    let is_empty = program.apply(Func::Eq, &[max, lowest]);
    let origin = program.apply(Func::Select, &[is_empty, zero, max]);
    let difference = program.apply(Func::Sub, &[x, origin]);
    program.apply(Func::Exp, &[difference])
}

/// The least key whose score is NaN or the maximum.
fn winner(program: &mut Program, score: Reg, max: Reg, key: Reg) -> Reg {
    let (is_max, is_nan) = (program.apply(Func::Eq, &[score, max]), program.apply(Func::IsNan, &[score]));
    let (wins, none) = (
        program.apply(Func::Or, &[is_max, is_nan]),
        program.push(DType::I64, Op::Const(Scalar::Int(i64::MAX))),
    );
    let candidate = program.apply(Func::Select, &[wins, key, none]);
    reduce(program, Reduction::Min, candidate)
}
