//! The generated parts that all the Hopper kernels have.

use einfuse_plan::{Axis, DType, Func, Inst, Math, Op, Program, Reg, Scalar};

use super::mapped::Mapped;
use crate::generate::epilogue::Finish;
use crate::generate::program::Printer;
use crate::generate::scalar::constant;
use crate::generate::writer::{Writer, emit};

/// Room for the barriers of all a kernel's rings.
pub(super) const BARRIER_BYTES: usize = 256;

/// Each operand comes with its name, and its tile's outer side and depth.
pub(super) fn write_operands(out: &mut Writer, operands: &[(&Mapped, &str, usize, usize)]) {
    let maps: Vec<_> = operands
        .iter()
        .map(|&(operand, name, outer, depth)| operand.write(out, name, outer, depth))
        .collect();
    out.waits_itself = true;
    out.line("DEVICE void prefetch_maps() const {");
    maps.iter().for_each(|map| emit!(out, "prefetch_map({map});"));
    out.line("}");
}

/// Adds the type `name` of an epilogue over batch, row and column axes, and its functions.
pub(super) fn write_epilogue(out: &mut Writer, name: &str, program: &Program, roles: [&[Axis]; 3]) {
    Finish::in_registers(out.scope, program, roles).write_as(out, DType::F32, name, write_value);
}

/// Adds one value of an epilogue or a score modifier.
pub(super) fn write_value(printer: &Printer, out: &mut Writer, reg: Reg) {
    match scaled(printer.program, reg) {
        Some((value, factor)) => printer.define(out, reg, &format!("{} * {factor}", printer.element(value))),
        None => printer.value(out, reg),
    }
}

/// A division of the product, or what comes of it, by a constant, as a value and a factor. A true division costs
/// more than all of a softmax, and its last bit is far below the rounding of the product's operands.
fn scaled(program: &Program, reg: Reg) -> Option<(Reg, String)> {
    let Op::Apply(Func::Div, args) = &program.insts[reg].op else { return None };
    let Op::Const(Scalar::Float(divisor)) = program.insts[args[1]].op else { return None };
    let is_inexact = program.varies_along(&[]);
    // A last bit does matter to what is then compared, or rounded to an integer.
    let is_abrupt = |inst: &Inst| {
        !inst.dtype.is_float()
            || matches!(inst.op, Op::Apply(Func::Floor | Func::Ceil | Func::Round | Func::Rem, _))
    };
    let is_smooth = !program.insts.iter().zip(&is_inexact).skip(reg).any(|(inst, &is)| is && is_abrupt(inst));
    let factor = constant(Scalar::Float(1.0 / divisor), program.insts[reg].dtype);
    (is_inexact[args[0]] && is_smooth && (1e-20..1e20).contains(&divisor.abs())).then_some((args[0], factor))
}

/// Where a product's first operand is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum First {
    Shared,
    Registers,
}

/// Adds the `wgmma` that `GroupSums` needs for so many columns.
pub(super) fn write_wgmma(out: &mut Writer, math: Math, first: First, columns: usize) {
    let (count, element) = (columns / 2, math.storage());
    let list = |range: std::ops::Range<usize>| range.map(|n| format!("%{n}")).collect::<Vec<_>>().join(", ");
    let (flags, parameter, inputs, a) = match first {
        First::Shared => (&["A", "B"][..], "u64 a", vec![r#""l"(a)"#.to_owned()], format!("%{count}")),
        First::Registers => {
            let words = (0..4).map(|word| format!(r#""r"(a[{word}])"#)).collect();
            (&["B"][..], "const Pack<u32, 4>& a", words, format!("{{{}}}", list(count..count + 4)))
        }
    };
    let each_flag =
        |item: &dyn Fn(&str) -> String| flags.iter().map(|flag| item(flag)).collect::<Vec<_>>().join(", ");
    let (b, sums) = (count + inputs.len(), list(0..count));
    let outputs: Vec<_> =
        (0..count).map(|n| format!(r#""+f"(d[{}][{}])"#, n / 2 % 2, n / 4 * 2 + n % 2)).collect();

    emit!(out, "template <{}>", each_flag(&|flag| format!("int {flag}_TRANSPOSED")));
    emit!(
        out,
        "static DEVICE void wgmma(f32 (&d)[2][{}], {parameter}, u64 b, bool accumulate) {{",
        count / 2
    );
    emit!(out, r#"asm volatile("{{ .reg .pred p; setp.ne.u32 p, %{}, 0; ""#, b + 1);
    emit!(out, r#"    "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element} ""#);
    emit!(out, r#"    "{{{sums}}}, {a}, %{b}, p, 1, 1, {}; }}""#, list(b + 2..b + 2 + flags.len()));
    emit!(out, "    : {}", outputs.join(", "));
    let transposes = each_flag(&|flag| format!(r#""n"({flag}_TRANSPOSED)"#));
    emit!(out, r#"    : {}, "l"(b), "r"(u32(accumulate)), {transposes});"#, inputs.join(", "));
    out.line("}");
}
