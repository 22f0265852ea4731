//! The form of an operation on a tile, and the loops that such kernels are made of.

use einfuse_plan::{DType, Func};

use crate::simd::{Vector, inlined};
use crate::view::View;

/// The type that a value is held in between operations: integers are all widened to 64 bits.
pub(crate) fn held(dtype: DType) -> DType {
    if dtype.is_integer() { DType::I64 } else { dtype.computed() }
}

/// One operation on a rectangle. Rows are contiguous, and the result may lie exactly on an operand.
pub(crate) struct Call {
    pub rows: usize,
    pub columns: usize,
    pub out: View,
    pub args: [View; 3],
    /// What to compute, and on which type, for the kernels that serve many functions.
    pub meaning: (Func, DType),
}

impl Call {
    /// A call to a kernel of one operand that knows its own meaning.
    pub fn unary(out: View, arg: View, rows: usize, columns: usize) -> Self {
        Self { rows, columns, out, args: [arg; 3], meaning: (Func::Neg, DType::F32) }
    }
}

/// The call's views must be valid for its rectangle and the kernel's types.
pub(crate) type Kernel = unsafe fn(&Call);

/// A kernel from a scalar function, which the compiler vectorises with the instructions of `$vector`.
macro_rules! elementwise {
    ($vector:ty, |$a:ident: $first:ty| $value:expr) => {
        elementwise!($vector, |$a: $first, _b: (), _c: ()| $value)
    };
    ($vector:ty, |$a:ident: $first:ty, $b:ident: $second:ty| $value:expr) => {
        elementwise!($vector, |$a: $first, $b: $second, _c: ()| $value)
    };
    ($vector:ty, |$a:ident: $first:ty, $b:ident: $second:ty, $c:ident: $third:ty| $value:expr) => {
        (|call| {
            let function = inlined!(|$a: $first, $b: $second, $c: $third| $value);
            // SAFETY: the kernel's caller vouches for the call.
            <$vector>::enable(inlined!(move || unsafe { $crate::program::kernel::each(call, function) }))
        }) as Kernel
    };
}
pub(crate) use elementwise;

#[inline(always)]
pub(crate) unsafe fn each<A: Copy, B: Copy, C: Copy, R: Copy + Default>(
    call: &Call,
    function: impl Fn(A, B, C) -> R,
) {
    // Whole groups are read before they are written, so they are vectorised even when done in place.
    const GROUP: usize = 16;
    let &Call { rows, columns, out, args, .. } = call;
    for row in 0..rows {
        let (a, b, c) = (args[0].at::<A>(row, 0), args[1].at::<B>(row, 0), args[2].at::<C>(row, 0));
        let out = out.at::<R>(row, 0);
        // SAFETY: the caller vouches for the call.
        unsafe {
            let value = inlined!(|i: usize| function(
                a.add(i).read_unaligned(),
                b.add(i).read_unaligned(),
                c.add(i).read_unaligned()
            ));
            for start in (0..columns - columns % GROUP).step_by(GROUP) {
                let mut group = [R::default(); GROUP];
                for (i, result) in group.iter_mut().enumerate() {
                    *result = value(start + i);
                }
                out.add(start).cast::<[R; GROUP]>().write_unaligned(group);
                // Otherwise the compiler puts a group in each lane, and gathers 64-bit operands ten times slower.
                std::hint::black_box(());
            }
            for i in 0..columns % GROUP {
                out.add(columns - 1 - i).write_unaligned(value(columns - 1 - i));
            }
        }
    }
}

/// Applies a function of two vectors. An operand may be one value for each row, with a column stride of 0.
#[inline(always)]
pub(crate) unsafe fn vectors<V: Vector>(call: &Call, function: impl Fn(V, V) -> V + Copy) {
    // SAFETY: the caller vouches for the call.
    V::enable(inlined!(move || unsafe {
        match (call.args[0].column, call.args[1].column) {
            (1, 0) => light_rows::<V, true, false>(call, function),
            (0, 1) => light_rows::<V, false, true>(call, function),
            _ => light_rows::<V, true, true>(call, function),
        }
    }))
}

#[inline(always)]
pub(crate) unsafe fn vector<V: Vector>(call: &Call, function: impl Fn(V) -> V + Copy) {
    // SAFETY: the caller vouches for the call, whose spare operands repeat the first.
    V::enable(inlined!(move || unsafe {
        vector_rows::<V, true, false, 1>(call, call.columns, inlined!(|a: V, _: V| function(a)))
    }))
}

/// For a function that costs less than the loop around it: that is unrolled, and a product's panel has none.
#[inline(always)]
pub(crate) unsafe fn light_rows<V: Vector, const A: bool, const B: bool>(
    call: &Call,
    function: impl Fn(V, V) -> V + Copy,
) {
    let panel = V::TILE_VECTORS * V::LANES;
    // SAFETY: the caller vouches for the call.
    unsafe {
        if call.columns == panel {
            vector_rows::<V, A, B, 1>(call, panel, function)
        } else {
            vector_rows::<V, A, B, 4>(call, call.columns, function)
        }
    }
}

#[inline(always)]
unsafe fn vector_rows<V: Vector, const A: bool, const B: bool, const UNROLL: usize>(
    call: &Call,
    columns: usize,
    function: impl Fn(V, V) -> V + Copy,
) {
    let &Call { rows, out, args, .. } = call;
    let (whole, rest) = (columns / V::LANES, columns % V::LANES);
    let unrolled = if UNROLL > 1 { whole / UNROLL } else { 0 };
    for row in 0..rows {
        let (out, a, b) = (out.at::<f32>(row, 0), args[0].at::<f32>(row, 0), args[1].at::<f32>(row, 0));
        // SAFETY: the caller vouches for the call.
        unsafe {
            let (first_a, first_b) = (V::splat(a.read_unaligned()), V::splat(b.read_unaligned()));
            let apply = inlined!(|vector: usize| {
                let a = if A { V::load(a.add(vector * V::LANES)) } else { first_a };
                let b = if B { V::load(b.add(vector * V::LANES)) } else { first_b };
                function(a, b).store(out.add(vector * V::LANES));
            });
            for group in 0..unrolled {
                for i in 0..UNROLL {
                    apply(group * UNROLL + i);
                }
            }
            for vector in unrolled * UNROLL..whole {
                apply(vector);
            }
            if rest > 0 {
                let done = whole * V::LANES;
                let a = if A { V::load_first(a.add(done), rest) } else { first_a };
                let b = if B { V::load_first(b.add(done), rest) } else { first_b };
                function(a, b).store_first(out.add(done), rest);
            }
        }
    }
}
