//! Matrix products and convolutions.

mod depthwise;
mod fused;
mod gemm;
mod grid;
pub(crate) mod packed;
mod streamed;
mod winograd;

use std::cmp::Reverse;
use std::sync::Arc;

use einfuse_plan::{DType, Func, Loop, Matmul, Op, Program, Reduction, Scalar, Step};

use self::depthwise::Depthwise;
use self::fused::Fused;
use self::gemm::Gemm;
use self::packed::Packed;
use self::winograd::{Guarded, Winograd};
use crate::Error;
use crate::access::{Access, Piece, Tile};
use crate::loops::LoadedLoop;
use crate::multiply::Multiplier;
use crate::program::{Ending, lower};
use crate::simd::portable::{Portable, Ring};
use crate::simd::{Lanes, dispatch};
use crate::step::Loaded;
use crate::weights::Loader;

/// The most depth in one product of register tiles, and the most channels in a depthwise one.
const MAX_RUN: usize = 1024;
/// What padding is read from.
static ZEROS: [u64; MAX_RUN] = [0; MAX_RUN];

/// The loaded step, and whether it has packed `b` and needs no other copy of it.
pub(crate) fn load(
    step: &Step,
    kernel: &Matmul,
    loader: &mut Loader,
) -> Result<(Box<dyn Loaded>, bool), Error> {
    let (buffers, isa) = (loader.buffers, loader.isa);
    // With no columns there is nothing to reuse, and a register tile would fill one lane.
    if kernel.columns.is_empty() {
        let loaded: Box<dyn Loaded> = match Depthwise::new(step, kernel, buffers, isa) {
            Some(depthwise) => Box::new(depthwise),
            None => Box::new(LoadedLoop::new(&as_loop(kernel), &step.extents, buffers, isa)),
        };
        return Ok((loaded, false));
    }
    match kernel.math.accumulator() {
        DType::F32 => {
            let winograd = Winograd::new(step, kernel, loader)?;
            // Winograd's method seldom falls back, so the direct product then reads the filters as they are stored.
            let (direct, is_packed) =
                dispatch!(isa, V => load_gemm::<V>(step, kernel, winograd.is_none(), loader))?;
            let Some(winograd) = winograd else { return Ok((direct, is_packed)) };
            Ok((Box::new(Guarded(winograd, direct)), false))
        }
        DType::F64 => load_gemm::<Portable<f64>>(step, kernel, true, loader),
        _ => load_gemm::<Portable<i64>>(step, kernel, true, loader),
    }
}

fn load_gemm<V: Lanes<Element: Ring>>(
    step: &Step,
    kernel: &Matmul,
    may_pack: bool,
    loader: &mut Loader,
) -> Result<(Box<dyn Loaded>, bool), Error> {
    let (mut kernel, multiplier) = (kernel.clone(), Multiplier::new::<V>());
    // The sum may go in any order, so it goes in that of `a` in memory, which gives the longest runs.
    kernel.depth.sort_by_key(|&axis| Reverse(kernel.a.index.stride(axis).generous().unsigned_abs()));
    let packed = if may_pack { Packed::new(step, &kernel, &multiplier, loader)? } else { None };
    let is_packed = packed.is_some();
    let epilogue = lower(&kernel.epilogue, loader.buffers, loader.isa, Ending::Stores);
    let fused = Fused::new(&kernel.epilogue, loader.buffers, kernel.math.accumulator());
    let streams = streamed::kernels::<V>();
    let gemm = Gemm { kernel, fused, multiplier, streams, packed, epilogue, isa: loader.isa };
    Ok((Box::new(Arc::new(gemm)), is_packed))
}

/// The same work as a row kernel.
fn as_loop(kernel: &Matmul) -> Loop {
    let (mut program, dtype) = (Program::default(), kernel.math.accumulator());
    let load = |from| Op::Load { from, lookups: Vec::new(), fill: Scalar::of(dtype, 0.0) };
    let factors = [&kernel.a, &kernel.b].map(|operand| program.push(dtype, load(operand.clone())));
    let mut product = program.push(dtype, Op::Apply(Func::Mul, factors[..].into()));
    if !kernel.depth.is_empty() {
        product = program.push(dtype, Op::Reduce(Reduction::Sum, product));
    }
    let mut registers = Vec::new();
    for inst in &kernel.epilogue.insts {
        let mut op = inst.op.clone();
        op.args_mut().into_iter().for_each(|arg| *arg = registers[*arg]);
        registers.push(if op == Op::Product { product } else { program.push(inst.dtype, op) });
    }
    program.stores = kernel.epilogue.stores.clone();
    program.stores.iter_mut().for_each(|store| store.value = registers[store.value]);
    Loop { rows: [&kernel.batch[..], &kernel.rows].concat(), columns: kernel.depth.clone(), program }
}

/// Fills `pointers[run · tile.rows + row]` with where each run of a tile's depth starts, or with zeros for one
/// that is padding. A run that is only partly padding is put together in `spare`, which has room for the tile.
unsafe fn point_at_runs<T: Copy + Default>(
    a: &Access,
    base: *mut u8,
    tile: Tile,
    run: usize,
    pointers: *mut *const T,
    spare: *mut T,
) {
    // SAFETY: the caller vouches for the table, the spare room and the tile.
    a.pieces(base, tile, &mut |Piece { rows, columns, view }| unsafe {
        let first = columns.start / run;
        let entries = |number: usize| {
            std::slice::from_raw_parts_mut(pointers.add(number * tile.rows + rows.start), rows.len())
        };
        if columns.len() < run {
            for (row, entry) in entries(first).iter_mut().enumerate() {
                let to = spare.add((rows.start + row) * tile.columns);
                for (i, column) in columns.clone().enumerate() {
                    to.add(column)
                        .write(view.map_or(T::default(), |view| view.at::<T>(row, i).read_unaligned()));
                }
                *entry = to.add(first * run);
            }
            return;
        }
        for number in 0..columns.len() / run {
            let (start, pitch) = view.map_or((ZEROS.as_ptr().cast(), 0), |view| {
                (view.at::<T>(0, number * run).cast_const(), view.row)
            });
            for (row, entry) in entries(first + number).iter_mut().enumerate() {
                *entry = start.wrapping_offset(row as isize * pitch);
            }
        }
    });
}
