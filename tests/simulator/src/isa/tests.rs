use half::{bf16, f16};

use super::decoder::{Decoder, Globals};
use super::rounding::{Exact, Format, Rounding};
use crate::machine::Op;
use crate::machine::registers::{Register, Registers, each_lane};
use crate::ptx::{self, Type};

/// Edge cases of every type, mixed with noise.
fn samples(mut state: u64) -> impl FnMut() -> u64 {
    let floats =
        [0.0, -0.0, 1.0, -1.5, 65520.0, 6e-8, 3e-5, 1e-40, -130.0, f32::MAX, f32::INFINITY, f32::NAN];
    move || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        let noise = (state ^ state >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(23);
        let float = floats[(noise >> 8) as usize % floats.len()];
        match state >> 61 {
            0 => float.to_bits().into(),
            1 => f64::from(float).to_bits(),
            2 => noise % 70,
            3 => (noise % 3).wrapping_neg(),
            // Ties for the narrow formats.
            4 => noise & !0xfff,
            _ => noise,
        }
    }
}

/// The results of one instruction on many operands, or nothing if it cannot be decoded.
fn results(instruction: &str, uses_fast_forms: bool) -> Option<Vec<u64>> {
    let text = format!(".entry k {{ .reg .b32 narrow; .reg .b64 wide, a, b, c; {instruction}; }}");
    let (module, globals) = (ptx::parse(&text).unwrap(), Globals::new());
    let mut decoder = Decoder::new(&module, &globals);
    decoder.uses_fast_forms = uses_fast_forms;
    decoder.entry(&module.functions[0]).ok()?;
    let (kernel, mut sample) = (decoder.kernel, samples(1));
    let (instruction, bits) = (&kernel.code[0], if instruction.contains(" wide") { 64 } else { 32 });
    let Op::Compute(compute) = &instruction.op else { panic!("a fast form touches only registers") };
    let mut registers = Registers::new(kernel.slots);
    kernel.constants.iter().for_each(|&(slot, value)| registers[slot] = [value; 32]);
    let rounds = (0..200).flat_map(|_| {
        for name in 0..3 {
            // The three sources are the last registers declared, after the carry, the sink and the results.
            registers.set(6 + 2 * name, u32::MAX, each_lane(|_| sample()));
        }
        compute(&mut registers, u32::MAX);
        Register { slot: instruction.writes[0], bits }.read(&registers)
    });
    Some(rounds.collect())
}

#[test]
fn fast_forms_agree_with_general_ones() {
    let quoted = include_str!("fast.rs").split('"').skip(1).step_by(2);
    let listed = quoted.filter(|text| text.contains('.')).map(str::to_owned);
    let comparisons = ["u32", "s32", "u64", "s64", "f32"]
        .map(|ty| ["eq", "ne", "lt", "ge"].map(|how| format!("setp.{how}.{ty}")));
    for opcode in listed.chain(comparisons.into_iter().flatten()).chain(["setp.ltu.f32".to_owned()]) {
        let result = match opcode.split('.').find_map(Type::named).unwrap() {
            _ if opcode.starts_with("setp") => Type::Pred,
            _ if opcode.contains("wide") => Type::U64,
            ty => ty,
        };
        let to = if result.bits() == 64 { "wide" } else { "narrow" };
        let forms = ["a", "a, b", "a, b, c"].map(|sources| format!("{opcode} {to}, {sources}"));
        let found = forms.iter().find_map(|form| Some((results(form, false)?, results(form, true)?)));
        let (general, fast) = found.unwrap_or_else(|| panic!("{opcode} has no general form"));
        for (general, fast) in general.into_iter().zip(fast) {
            let both_nan = matches!(result, Type::F32 | Type::F64 | Type::F16 | Type::Bf16)
                && [general, fast].iter().all(|&bits| Format::of(result).unwrap().value(bits).is_nan());
            let same = (general ^ fast) << (64 - result.bits()) == 0;
            assert!(same || both_nan, "{opcode}: {general:#x} in general, {fast:#x} fast");
        }
    }
}

#[test]
fn nearest_rounding_matches_other_implementations() {
    let mut sample = samples(2);
    for _ in 0..100_000 {
        let (single, double) = (f32::from_bits(sample() as u32), f64::from_bits(sample()));
        let product = f64::from(single) * f64::from(f32::from_bits(sample() as u32));
        for value in [double, product].into_iter().filter(|value| !value.is_nan()) {
            assert_eq!(Format::F32.nearest(value), (value as f32).to_bits().into(), "{value:e}");
        }
        if !single.is_nan() {
            assert_eq!(
                Format::F16.nearest(single.into()),
                f16::from_f32(single).to_bits().into(),
                "{single:e}"
            );
            assert_eq!(
                Format::BF16.nearest(single.into()),
                bf16::from_f32(single).to_bits().into(),
                "{single:e}"
            );
        }
    }
    for value in (0..=u16::MAX).map(f16::from_bits).filter(|value| !value.is_nan()) {
        assert_eq!(Format::F16.value(value.to_bits().into()).to_bits(), value.to_f64().to_bits());
    }
}

#[test]
fn directed_rounding_brackets_the_exact_result() {
    let mut sample = samples(3);
    for _ in 0..100_000 {
        let [a, b, c] = [10, 12, 0].map(|shift| sample() as i64 >> 11 >> shift);
        let exact = i128::from(a) * i128::from(b) + i128::from(c);
        for format in [Format::BF16, Format::F32, Format::F64] {
            let [down, up, zero] = [Rounding::Down, Rounding::Up, Rounding::Zero]
                .map(|mode| format.round(Exact::fma(a as f64, b as f64, c as f64, mode), mode));
            let [below, above] = [down, up].map(|bits| format.value(bits) as i128);
            let tight =
                if below == exact || above == exact { below == above } else { down.abs_diff(up) == 1 };
            assert!(below <= exact && exact <= above && tight, "{a} * {b} + {c} in {format:?}");
            assert_eq!(zero, if exact > 0 { down } else { up });
        }
    }
}
