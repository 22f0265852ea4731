//! Writes out a reduction over a few points, such as a pooling window, as pointwise work.
//!
//! Its tiles then span two of the image's axes, rather than one and the window.

use einfuse_plan::{Affine, Axis, Dim, Op, Program, Reg};

const MOST_POINTS: i64 = 49;
const MOST_INSTRUCTIONS: usize = 256;

/// `None` unless the columns are few at all sizes, and only per-row values are stored.
pub(crate) fn unroll(program: &Program, columns: &[Axis], extents: &[Dim]) -> Option<Program> {
    let extents = columns.iter().map(|&axis| extents[axis].as_const()).collect::<Option<Vec<i64>>>()?;
    let points = extents.iter().try_fold(1, |points: i64, &extent| points.checked_mul(extent))?;
    let varies = program.varies_along(columns);
    let stores_vary =
        program.stores.iter().any(|store| columns.iter().any(|&axis| store.index.varies_along(axis)));
    if stores_vary || !program.totals.is_empty() || !(1..=MOST_POINTS).contains(&points) {
        return None;
    }

    let (mut unrolled, mut registers) = (Program::default(), vec![0; program.insts.len()]);
    let copy = |unrolled: &mut Program, registers: &[Reg], register: Reg, mut point: i64| {
        let mut one = Program { insts: vec![program.insts[register].clone()], ..Program::default() };
        one.insts[0].op.args_mut().into_iter().for_each(|arg| *arg = registers[*arg]);
        for (&held, &extent) in columns.iter().zip(&extents).rev() {
            let coordinate =
                |axis| if axis == held { Affine::constant(point % extent) } else { Affine::axis(axis) };
            one.affines_mut().into_iter().for_each(|affine| *affine = affine.substitute(coordinate));
            point /= extent;
        }
        unrolled.insts.append(&mut one.insts);
        unrolled.insts.len() - 1
    };
    for (register, inst) in program.insts.iter().enumerate().filter(|&(register, _)| !varies[register]) {
        registers[register] = match inst.op {
            Op::SumExp { .. } => return None,
            // Each term is folded in as soon as it is made, so that few are live at once.
            Op::Reduce(reduction, x) => {
                let mut total = None;
                for point in 0..points {
                    for term in (0..=x).filter(|&term| varies[term]) {
                        registers[term] = copy(&mut unrolled, &registers, term, point);
                    }
                    let fold = |total| {
                        unrolled
                            .push(inst.dtype, Op::Apply(reduction.func(), [total, registers[x]][..].into()))
                    };
                    total = Some(total.map_or(registers[x], fold));
                }
                total?
            }
            _ => copy(&mut unrolled, &registers, register, 0),
        };
    }
    unrolled.stores = program.stores.clone();
    unrolled.stores.iter_mut().for_each(|store| store.value = registers[store.value]);
    (unrolled.insts.len() <= MOST_INSTRUCTIONS).then_some(unrolled)
}
