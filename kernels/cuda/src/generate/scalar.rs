//! Types, constants and functions, as CUDA C++.

use einfuse_plan::{DType, Func, Reduction, Scalar};

/// A boolean is stored as a byte, of which any value but 0 is true.
pub(super) fn stored_type(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "u8" } else { dtype.name() }
}

/// An expression of exactly the computed type.
pub(super) fn constant(value: Scalar, dtype: DType) -> String {
    let (dtype, float) = (dtype.computed(), value.to_f64());
    match dtype {
        DType::F32 if (float as f32).is_finite() => format!("({:e}f)", float as f32),
        DType::F32 => format!("__uint_as_float({:#x})", (float as f32).to_bits()),
        DType::F64 if float.is_finite() => format!("({float:e})"),
        DType::F64 => format!("bit_cast<f64>({:#x}ull)", float.to_bits()),
        _ if i32::try_from(value.to_i64()).is_ok() => format!("{dtype}({})", value.to_i64()),
        _ => format!("{dtype}({:#x}ull)", value.to_i64()),
    }
}

/// The arguments are names, perhaps with a subscript.
pub(super) fn apply(func: Func, args: &[String]) -> String {
    let (first, last) = (&args[0], &args[args.len() - 1]);
    let call = |name: &str| format!("{name}({})", args.join(", "));
    let infix = |operator: &str| format!("{first} {operator} {last}");
    match func {
        Func::Cast(to) if to != to.computed() => format!("convert<f32>(convert<{to}>({first}))"),
        Func::Cast(to) => format!("convert<{to}>({first})"),
        Func::Select => format!("{first} ? {} : {last}", args[1]),
        Func::IsNan => infix("!="),
        Func::Detach => first.clone(),
        Func::And => infix("&"),
        Func::Or => infix("|"),
        Func::Xor => infix("^"),
        Func::Eq => infix("=="),
        Func::Lt => infix("<"),
        Func::Le => infix("<="),
        Func::Not => call("op::complement"),
        Func::Round => call("rint"),
        Func::Neg
        | Func::Abs
        | Func::Log10
        | Func::Gelu
        | Func::GeluTanh
        | Func::Sigmoid
        | Func::Add
        | Func::Sub
        | Func::Mul
        | Func::Div
        | Func::Rem
        | Func::Pow
        | Func::Max
        | Func::Min
        | Func::Shl
        | Func::Shr => call(&format!("op::{}", func.name())),
        Func::Floor
        | Func::Ceil
        | Func::Sqrt
        | Func::Exp
        | Func::Expm1
        | Func::Log
        | Func::Log1p
        | Func::Log2
        | Func::Erf
        | Func::Sin
        | Func::Cos
        | Func::Tan
        | Func::Asin
        | Func::Acos
        | Func::Atan
        | Func::Sinh
        | Func::Cosh
        | Func::Tanh
        | Func::Asinh
        | Func::Acosh
        | Func::Atanh => call(&func.name()),
    }
}

/// A function object from `fold.cuh`.
pub(super) fn fold(reduction: Reduction) -> &'static str {
    match reduction {
        Reduction::Sum => "Sum()",
        Reduction::Product => "Product()",
        Reduction::Max => "Max()",
        Reduction::Min => "Min()",
    }
}
