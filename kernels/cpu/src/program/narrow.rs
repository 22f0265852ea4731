//! Short cuts for bytes and `i32`, of which quantised models are made.
//!
//! Such a value is held as an `i64`, but the widening runs only if something reads it. These operations read the narrow
//! form instead. Quantising and dequantising by one scale and zero point are each a single kernel.

use einfuse_plan::{DType, Func, Op, Reg, Scalar};

use super::kernel::{Call, Kernel, each, elementwise, held};
use super::lower::Lowering;
use super::{Action, Function, Value, convert};
use crate::simd::{Vector, dispatch, inlined};

impl Lowering<'_> {
    /// A held value as a buffer of type `to` stores it, if that needs no `i64`.
    pub(super) fn cast_directly(&mut self, mut value: Value, to: DType) -> Option<Value> {
        let node = &self.code.nodes[value];
        if let Action::Apply(Function { meaning: (Func::Cast(DType::I64), from), .. }) = node.action
            && from.is_integer()
        {
            value = node.args[0];
        }
        let from = self.code.nodes[value].dtype;
        if from == to {
            return Some(value);
        }
        let kernel = dispatch!(self.isa, V => convert::direct::<V>(from, to))?;
        Some(self.convert(Some(kernel), value, to))
    }

    /// A function of some registers, if there is a short cut to it.
    pub(super) fn apply_narrowly(&mut self, func: Func, args: &[Reg]) -> Option<Value> {
        let dtype = self.program.insts[args[0]].dtype;
        let (kernel, args, broadcasts) = match (func, dtype) {
            (Func::Cast(to @ (DType::U8 | DType::I8)), DType::F32) => {
                let (x, [scale, zero]) = self.as_quantised(args[0], to)?;
                let kernel = dispatch!(self.isa, V => if to == DType::U8 { quantise::<V, 0> } else { quantise::<V, -128> });
                (
                    kernel,
                    vec![self.values[x], self.or_constant(scale, 1.0), self.or_constant(zero, 0.0)],
                    true,
                )
            }
            (Func::Mul, DType::F32) => {
                let (converted, zero) = self.with_uniform(Func::Sub, args[0]);
                let codes = self
                    .operand_of(Func::Cast(DType::F32), converted)
                    .filter(|_| self.is_uniform(args[1]))?;
                let from = self.program.insts[codes].dtype;
                let kernel = dispatch!(self.isa, V => match from {
                    DType::U8 => dequantise::<V, u8>,
                    DType::I8 => dequantise::<V, i8>,
                    _ => return None,
                });
                (kernel, vec![self.stored(codes), self.values[args[1]], self.or_constant(zero, 0.0)], true)
            }
            _ => {
                let kernel = dispatch!(self.isa, V => on_narrow::<V>(func, dtype))?;
                (kernel, args.iter().map(|&arg| self.stored(arg)).collect(), false)
            }
        };
        let to = func.result_type(dtype);
        let result =
            self.push(Action::Apply(Function { kernel, meaning: (func, dtype), broadcasts }), &args, to);
        Some(self.convert(dispatch!(self.isa, V => convert::widen::<V>(to)), result, held(to)))
    }

    fn stored(&mut self, register: Reg) -> Value {
        let dtype = self.program.insts[register].dtype;
        self.cast_to_stored(self.values[register], dtype, dtype)
    }

    fn or_constant(&mut self, register: Option<Reg>, otherwise: f64) -> Value {
        match register {
            Some(register) => self.values[register],
            None => self.constant(Scalar::Float(otherwise), DType::F32),
        }
    }

    /// `x`, and any scale and zero point, if a register is `round(x / scale) + zero` held within the range of a type.
    fn as_quantised(&self, register: Reg, to: DType) -> Option<(Reg, [Option<Reg>; 2])> {
        let (floored, ceiling) = self.program.with_constant(Func::Min, register)?;
        let (moved, floor) = self.program.with_constant(Func::Max, floored)?;
        let (least, greatest) = to.range();
        ([floor, ceiling].map(Scalar::to_f64) == [least, greatest].map(Scalar::to_f64)).then_some(())?;
        let (whole, zero) = self.with_uniform(Func::Add, moved);
        let (x, scale) = self.with_uniform(Func::Div, self.operand_of(Func::Round, whole)?);
        Some((x, [scale, zero]))
    }

    fn operand_of(&self, func: Func, register: Reg) -> Option<Reg> {
        match &self.program.insts[register].op {
            Op::Apply(own, args) if *own == func => Some(args[0]),
            _ => None,
        }
    }

    /// Both operands if a register is `func` of something and a uniform value, and otherwise the register itself.
    fn with_uniform(&self, func: Func, register: Reg) -> (Reg, Option<Reg>) {
        match &self.program.insts[register].op {
            Op::Apply(own, args) if *own == func && self.is_uniform(args[1]) => (args[0], Some(args[1])),
            _ => (register, None),
        }
    }

    /// Whether a register plainly has one value at all points.
    fn is_uniform(&self, register: Reg) -> bool {
        match &self.program.insts[register].op {
            Op::Const(_) => true,
            Op::Load { from, lookups, .. } => {
                lookups.is_empty() && from.affines().all(|affine| affine.is_constant())
            }
            Op::Apply(Func::Cast(_), args) => self.is_uniform(args[0]),
            _ => false,
        }
    }
}

fn on_narrow<V: Vector>(func: Func, dtype: DType) -> Option<Kernel> {
    Some(match (func, dtype) {
        (Func::Add, DType::I32) => elementwise!(V, |a: i32, b: i32| a.wrapping_add(b)),
        (Func::Sub, DType::I32) => elementwise!(V, |a: i32, b: i32| a.wrapping_sub(b)),
        (Func::Mul, DType::I32) => elementwise!(V, |a: i32, b: i32| a.wrapping_mul(b)),
        (Func::Add, DType::U8 | DType::I8) => elementwise!(V, |a: u8, b: u8| a.wrapping_add(b)),
        (Func::Sub, DType::U8 | DType::I8) => elementwise!(V, |a: u8, b: u8| a.wrapping_sub(b)),
        (Func::Mul, DType::U8 | DType::I8) => elementwise!(V, |a: u8, b: u8| a.wrapping_mul(b)),
        (Func::And, DType::U8 | DType::I8) => elementwise!(V, |a: u8, b: u8| a & b),
        (Func::Xor, DType::U8 | DType::I8) => elementwise!(V, |a: u8, b: u8| a ^ b),
        (Func::Shr, DType::U8) => elementwise!(V, |a: u8, b: u8| (u32::from(a) >> b.min(8)) as u8),
        (Func::Max, DType::U8) => elementwise!(V, |a: u8, b: u8| a.max(b)),
        _ => return None,
    })
}

/// The second and third operands, which are uniform.
unsafe fn scale_and_zero(call: &Call) -> [f32; 2] {
    // SAFETY: the caller vouches for the call.
    [1, 2].map(|arg| unsafe { call.args[arg].at::<f32>(0, 0).read_unaligned() })
}

unsafe fn quantise<V: Vector, const LEAST: i32>(call: &Call) {
    // SAFETY: the caller vouches for the call, and what is converted is a number within the range of a byte.
    V::enable(inlined!(move || unsafe {
        let ([scale, zero], least, greatest) = (scale_and_zero(call), LEAST as f32, (LEAST + 255) as f32);
        let code = inlined!(|steps: f32| {
            let moved = steps.round_ties_even() + zero;
            let moved = if LEAST < 0 && moved.is_nan() { 0.0 } else { moved };
            let floored = if moved > least { moved } else { least };
            (if floored < greatest { floored } else { greatest }).to_int_unchecked::<i32>() as u8
        });
        match scale {
            1.0 => each(call, inlined!(|x: f32, (): (), (): ()| code(x))),
            _ => each(call, inlined!(|x: f32, (): (), (): ()| code(x / scale))),
        }
    }))
}

unsafe fn dequantise<V: Vector, T: Copy + Into<f32>>(call: &Call) {
    // SAFETY: the caller vouches for the call.
    V::enable(inlined!(move || unsafe {
        let [scale, zero] = scale_and_zero(call);
        each(call, inlined!(|code: T, (): (), (): ()| (code.into() - zero) * scale))
    }))
}
