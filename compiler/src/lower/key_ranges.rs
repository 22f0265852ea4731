//! Lets attention skip the keys that a mask hides when the mask is data, as in language models.
//!
//! One small step finds each row's first and last key that is not hidden. Layers that share a mask share it. For the
//! hidden tiles between those keys, the fold is given the mask's condition.

use einfuse_plan::{
    Affine, Attention, Axis, Buffer, BufferId, DType, Dim, Func, Grads, Inst, Kernel, KeyRange, Loop, Op,
    Operand, Place, Plan, Program, Reduction, Reg, RowSum, Sizes, Step, Store, Symbol,
};
use rustc_hash::FxHashMap;

use super::code::Code;
use super::hiding;
use super::masks::{HIDDEN, Layer, Layers};

/// With no more keys than this, too few tiles can be skipped to pay for a step that serves one attention.
const FEW_KEYS: i64 = 256;
/// One tile: nothing can be skipped at all.
const ONE_TILE: i64 = 64;
/// From this many keys on, it pays to look for hidden tiles among those in range.
const MANY_KEYS: i64 = 1024;
/// A key whose bias is above this outweighs every hidden one.
const SURELY_VISIBLE: f64 = -1e30;

/// A step that stores the first and last keys to buffers 0 and 1, and where the attention finds its row in them.
struct Finder {
    step: Step,
    row: Affine,
}

pub fn add_key_ranges(plan: &mut Plan, sizes: &Sizes) {
    let finders: Vec<Option<Finder>> = plan.steps.iter().map(finder).collect();
    let mut users: FxHashMap<&Step, usize> = FxHashMap::default();
    finders.iter().flatten().for_each(|finder| *users.entry(&finder.step).or_default() += 1);

    let mut found: FxHashMap<&Step, [BufferId; 2]> = FxHashMap::default();
    for (mut step, finder) in std::mem::take(&mut plan.steps).into_iter().zip(&finders) {
        if let (Some(kernel), Some(Finder { step: search, row })) = (step.kernel.attention_mut(), finder)
            && let Kernel::Loop(Loop { rows, columns, .. }) = &search.kernel
            && (users[search] > 1 || search.extent(columns).eval(sizes) > FEW_KEYS)
        {
            let ends =
                *found.entry(search).or_insert_with(|| add_step(plan, search.clone(), search.extent(rows)));
            let [first, last] = ends.map(|buffer| Operand::new(buffer, row.clone()));
            kernel.key_range = Some(KeyRange { first, last });
        }
        if let Some(visible) = visible_tiles(&step, sizes)
            && let Some(kernel) = step.kernel.attention_mut()
        {
            kernel.visible = Some(visible);
        }
        plan.steps.push(step);
    }
}

/// The fold of a step, if that may skip hidden keys.
fn skipping(step: &Step) -> Option<&Attention> {
    let stores_matrix = matches!(&step.kernel, Kernel::AttentionGrad(gradient)
        if matches!(&gradient.grads, Grads::Queries { operands, .. } if !operands.is_empty()));
    let is_normaliser =
        |sum: &RowSum| sum.is_weighted && matches!(sum.term.insts[..], [Inst { op: Op::Const(_), .. }]);
    step.kernel.attention().filter(|kernel| !stores_matrix && kernel.row_sums.iter().all(is_normaliser))
}

fn visible_tiles(step: &Step, sizes: &Sizes) -> Option<Program> {
    let kernel = skipping(step).filter(|kernel| step.extent(&kernel.keys).eval(sizes) >= MANY_KEYS)?;
    let mut code = Code::default();
    let condition = hiding::visibility(&mut code, kernel)?;
    let program = code.program(Vec::new(), Some(condition));
    let varies = |side: &[Axis]| program.varies_along(side).pop() == Some(true);
    (varies(&kernel.queries) && varies(&kernel.keys)).then_some(program)
}

fn add_step(plan: &mut Plan, mut step: Step, rows: Dim) -> [BufferId; 2] {
    let ends = ["first key", "last key"].map(|name| {
        plan.buffers.push(Buffer {
            name: Symbol::new(name),
            dtype: DType::I32,
            len: rows.clone(),
            place: Place::Arena,
        });
        plan.buffers.len() - 1
    });
    if let Kernel::Loop(kernel) = &mut step.kernel {
        kernel.program.stores.iter_mut().for_each(|store| store.buffer = ends[store.buffer]);
    }
    plan.steps.push(step);
    ends
}

fn finder(step: &Step) -> Option<Finder> {
    let kernel = skipping(step).filter(|kernel| kernel.key_range.is_none())?;
    let keys = step.extent(&kernel.keys);
    (keys.generous() > ONE_TILE).then_some(())?;
    let (mut code, layers) = if kernel.is_softmax_attention() {
        outer_layers(kernel)?
    } else {
        let mut code = Code::default();
        let visible = hiding::visibility(&mut code, kernel)?;
        code.program(Vec::new(), Some(visible)).varies_along(&kernel.keys).pop()?.then_some(())?;
        (code, vec![Layer::Mask { visible, fill: f64::NEG_INFINITY, adds: false }])
    };
    let key = code.index(Affine::row_major(kernel.keys.iter().map(|&axis| (axis, &step.extents[axis]))));
    let (may_count, surely_counts) = visibility(&mut code, kernel, &layers, key)?;

    // A row without a key that surely counts may be uniform or NaN, so it keeps all of them.
    let has_visible_key = code.reduce(Reduction::Max, surely_counts);
    let [start, end] = [Dim::ZERO, keys - 1].map(|end| code.index(Affine::constant(end)));
    let ends =
        [(Reduction::Min, end, start), (Reduction::Max, start, end)].map(|(reduction, neutral, whole)| {
            let candidate = code.apply(Func::Select, &[may_count, key, neutral]);
            let found = code.reduce(reduction, candidate);
            let chosen = code.apply(Func::Select, &[has_visible_key, found, whole]);
            code.apply(Func::Cast(DType::I32), &[chosen])
        });
    let mut program = code.program((0..2).map(|n| Store::new(ends[n], n, Affine::default())).collect(), None);

    let mut rows: Vec<Axis> = [&kernel.batch[..], &kernel.queries].concat();
    rows.retain(|&axis| program.affines_mut().iter().any(|affine| affine.varies_along(axis)));
    let row = Affine::row_major(rows.iter().map(|&axis| (axis, &step.extents[axis])));
    program.stores.iter_mut().for_each(|store| store.index = row.clone());
    let axes = [&rows[..], &kernel.keys].concat();
    let number = |axis: Axis| axes.iter().position(|&other| other == axis);
    program.affines_mut().into_iter().for_each(|affine| *affine = affine.renumber(number));
    let search =
        Loop { rows: (0..rows.len()).collect(), columns: (rows.len()..axes.len()).collect(), program };
    let extents = axes.iter().map(|&axis| step.extents[axis].clone()).collect();
    Some(Finder { step: Step { extents, kernel: Kernel::Loop(search), sources: Vec::new() }, row })
}

/// The masks and biases of softmax attention, if they may hide keys, and nothing else does.
fn outer_layers(kernel: &Attention) -> Option<(Code, Vec<Layer>)> {
    let Layers { code, layers, core } = Layers::new(&kernel.score);
    // A bias that is worked out from positions, as ALiBi is, hides nothing, and searching it would cost a pass.
    let may_hide = |inst: &Inst| match &inst.op {
        Op::Const(number) => number.to_f64().abs() >= -HIDDEN,
        Op::Load { from, .. } => kernel.keys.iter().any(|&axis| from.varies_along(axis)),
        _ => false,
    };
    kernel.score.insts.iter().any(may_hide).then_some(())?;
    // A key masked by the lowest float is negligible only beside a visible key. Another mask, inside the core where
    // the search cannot see it, could hide that visible key.
    let is_exact =
        |layer: &Layer| matches!(layer, Layer::Scale(_) | Layer::Mask { fill: f64::NEG_INFINITY, .. });
    (layers.iter().all(is_exact) || !code.program(Vec::new(), Some(core)).insts.iter().any(may_hide))
        .then_some((code, layers))
}

/// Whether a key may have any weight, and whether it surely outweighs all those that have none.
fn visibility(code: &mut Code, kernel: &Attention, layers: &[Layer], key: Reg) -> Option<(Reg, Reg)> {
    let join = |code: &mut Code, func: Func, so_far: Option<Reg>, next: Reg| {
        Some(so_far.map_or(next, |reg| code.apply(func, &[reg, next])))
    };
    let (mut shown, mut bias) = (None, None);
    for layer in layers {
        match *layer {
            Layer::Mask { visible, .. } => shown = join(code, Func::And, shown, visible),
            Layer::Bias(term) => bias = join(code, Func::Add, bias, term),
            Layer::Scale(_) | Layer::Floor(_) => {}
        }
    }
    shown.or(bias)?;
    let ends = kernel.band.iter().flat_map(|band| [(&band.first, true), (&band.last, false)]);
    for (end, is_first) in ends.filter_map(|(end, is_first)| Some((end.clone()?, is_first))) {
        let end = code.index(end);
        let within = code.apply(Func::Le, &if is_first { [end, key] } else { [key, end] });
        shown = join(code, Func::And, shown, within);
    }
    let Some(bias) = bias else { return shown.zip(shown) };
    let [hidden, visible] = [HIDDEN, SURELY_VISIBLE].map(|limit| code.number(code.dtype(bias), limit));
    let is_hidden = code.apply(Func::Le, &[bias, hidden]);
    let (may_count, surely_counts) =
        (code.apply(Func::Not, &[is_hidden]), code.apply(Func::Lt, &[visible, bias]));
    join(code, Func::And, shown, may_count).zip(join(code, Func::And, shown, surely_counts))
}
