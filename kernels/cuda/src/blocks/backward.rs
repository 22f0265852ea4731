//! The gradient: a block's slopes, from the epilogue of its products, and then their products with K and with Q.

use einfuse_plan::{
    Affine, Attention, AttentionGrad, Axis, Bound, Dim, Func, Grads, Kernel, Loop, Op, Operand, Program,
    Reduction, Store,
};

use super::cut::{Cut, EARLIER, LATER, last, product, scores, store};

/// The kernels for each block, and those that merge their results, for one or both launches of a gradient.
pub(super) fn kernels(cut: &mut Cut, launches: &[&AttentionGrad]) -> (Vec<Kernel>, Vec<Kernel>) {
    let AttentionGrad { forward: first, slope, .. } = launches[0];
    let (dtype, mut epilogue) = (first.math.accumulator(), Program::default());
    let raw = epilogue.push(dtype, Op::Product);
    let (mut slopes, mut products, mut each_block, mut merges) = (None, None, Vec::new(), Vec::new());
    for AttentionGrad { forward: fold, grads, reductions, .. } in launches {
        let (to, own, streamed, factor) = match grads {
            Grads::Queries { q, operands } => {
                for (slope, to) in operands {
                    let value = cut.inline(fold, &mut epilogue, raw, last(slope), 0.0);
                    store(&mut epilogue, value, to);
                }
                (q, &fold.queries, &fold.keys, &fold.k)
            }
            Grads::Keys { k, .. } => (k, &fold.keys, &fold.queries, &fold.q),
        };
        let (rows, spans_blocks) = ([&fold.batch[..], own].concat(), streamed.contains(&cut.axis));
        if let Some(to) = to {
            let slopes = slopes.get_or_insert_with(|| {
                let value = cut.inline(first, &mut epilogue, raw, last(slope), 0.0);
                cut.keep(first, &mut epilogue, value, first.math.storage())
            });
            let finish = if spans_blocks {
                accumulate(cut, fold, &rows, to)
            } else {
                Program::store_product(dtype, None, to)
            };
            each_block.push(product(fold, [own, &fold.depth, streamed], [slopes, factor], finish));
        }
        if reductions.totals.is_empty() {
            continue;
        }
        let products = products.get_or_insert_with(|| cut.keep(first, &mut epilogue, raw, dtype));
        let (mut block, mut merge) = (Program::default(), Program::default());
        let loaded = block.push(dtype, Op::load(dtype, products.clone()));
        for total in &reductions.totals {
            let term = cut.inline(fold, &mut block, loaded, (reductions, total.value), 0.0);
            let value = block.push(dtype, Op::Reduce(Reduction::Sum, term));
            if spans_blocks {
                let parts = cut.pass_on(&rows, &mut block, value, &mut merge);
                let value = merge.push(dtype, Op::Reduce(Reduction::Sum, parts));
                merge.stores.push(Store { value, ..total.clone() });
            } else {
                block.stores.push(Store { value, ..total.clone() });
            }
        }
        let along = |columns, program| Kernel::Loop(Loop { rows: rows.clone(), columns, program });
        each_block.push(along(streamed.clone(), block));
        merges.extend(spans_blocks.then(|| along(vec![cut.across_blocks()], merge)));
    }
    each_block.insert(0, scores(first, epilogue));
    (each_block, merges)
}

/// The epilogue that adds a block's product to those of the earlier blocks. The last rounds the sum, if it must.
///
/// It loads what it stores, which is safe since one thread does both for each element.
fn accumulate(cut: &mut Cut, fold: &Attention, rows: &[Axis], to: &Operand) -> Program {
    let (dtype, mut program) = (fold.math.accumulator(), Program::default());
    let if_any =
        |blocks: &str| vec![Bound { coordinate: Affine::constant(0), limit: Dim::named(blocks.into()) }];
    let rounds = cut.scope.buffers[to.buffer].dtype != dtype;
    let sums = if rounds { cut.temporary(dtype, &[rows, &fold.depth].concat()) } else { to.clone() };
    let own = program.push(dtype, Op::Product);
    let earlier = program.push(dtype, Op::load(dtype, Operand { bounds: if_any(EARLIER), ..sums.clone() }));
    let sum = program.apply(Func::Add, &[earlier, own]);
    let bounded = |to: &Operand, bounds| Store { bounds, ..Store::new(sum, to.buffer, to.index.clone()) };
    let if_last = vec![Bound { coordinate: Affine::constant(Dim::named(LATER.into())), limit: Dim::ONE }];
    program.stores = match rounds {
        true => vec![bounded(&sums, if_any(LATER)), bounded(to, if_last)],
        false => vec![bounded(to, Vec::new())],
    };
    program
}
