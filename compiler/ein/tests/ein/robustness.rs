//! Files as editors save them, and text that is no program at all.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{evaluate, lower, values};

const PROGRAM: &str = "# Carré.\ndim n = 3\ninput X: f32[n]\nindex i < n\n\noutput Y[i] = (X[i] ×\n  X[i])\n";

#[test]
fn a_file_means_the_same_however_it_was_saved_or_says_how_to_save_it() {
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let latin1 = |text: &str| text.chars().map(|letter| letter as u8).collect::<Vec<u8>>();
    for unreadable in [latin1(PROGRAM), utf16(PROGRAM, u16::to_le_bytes), utf16(PROGRAM, u16::to_be_bytes)] {
        assert!(lower(&unreadable, &[]).unwrap_err().to_string().contains("save the file as UTF-8"));
    }
    let windows = format!("\u{FEFF}{}", PROGRAM.replace('\n', "\r\n"));
    for contents in [
        PROGRAM.into(),
        PROGRAM.trim_end().into(),
        PROGRAM.replace(' ', "\t").into(),
        PROGRAM.replace(' ', "\u{A0}").into(),
        PROGRAM.replace('\n', "\r").into(),
        latin1(&PROGRAM.replace('×', "*")),
        windows.clone().into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
    ] {
        let (graph, sizes) = lower(&contents, &[]).unwrap();
        assert_eq!(values(&evaluate(&graph, &sizes).unwrap()), [0.0, 1.0, 4.0]);
    }
}

#[test]
fn an_integer_divided_by_zero_is_an_error() {
    for operator in ["//", "%"] {
        let program = format!("input X: i64[3]\nindex i < 3\noutput Y[i] = 7 {operator} X[i]");
        let (graph, sizes) = lower(program.as_bytes(), &[]).unwrap();
        assert!(evaluate(&graph, &sizes).unwrap_err().to_string().contains("zero"));
    }
}

#[test]
fn nesting_is_bounded() {
    for (open, close) in [("(", ")"), ("-", ""), ("not ", ""), ("exp(", ")"), ("2 ** ", ""), ("X[", "]")] {
        let program =
            format!("input X: i64[1]\noutput Y = {}1{}", open.repeat(100_000), close.repeat(100_000));
        let error = lower(program.as_bytes(), &[]).unwrap_err().to_string();
        assert!(error.contains("limit of 64 levels") && error.len() < 1000, "{open}");
    }
}

#[test]
fn a_long_sum_is_not_deep() {
    let (graph, sizes) = lower(format!("output Y = 0{}", " + 1".repeat(20_000)).as_bytes(), &[]).unwrap();
    assert_eq!(values(&evaluate(&graph, &sizes).unwrap()), [20_000.0]);
}

#[test]
fn repeated_squaring_of_a_length_is_refused() {
    let squares: String = (0..60).map(|n| format!("dim s{} = s{n} * s{n}\n", n + 1)).collect();
    let error = lower(format!("dim a, b\ndim s0 = a + b\n{squares}").as_bytes(), &[]).unwrap_err();
    assert!(error.to_string().contains("too large or too involved"), "{error}");
}

fn subscript() -> impl Strategy<Value = (String, Vec<i64>)> {
    let points = || (0..6).flat_map(|i| (0..4).map(move |j| (i, j)));
    let leaves = prop_oneof![
        Just(("i".to_owned(), points().map(|(i, _)| i).collect::<Vec<i64>>())),
        Just(("j".to_owned(), points().map(|(_, j)| j).collect())),
        (0..5_i64).prop_map(|number| (number.to_string(), vec![number; 24])),
    ];
    leaves.prop_recursive(4, 12, 2, |inner| {
        (inner.clone(), inner, 0..5, 1..5_i64).prop_map(|((a, xs), (b, ys), operator, by)| {
            let apply = |f: &dyn Fn(i64, i64) -> i64| xs.iter().zip(&ys).map(|(&x, &y)| f(x, y)).collect();
            match operator {
                0 => (format!("({a} + {b})"), apply(&|x, y| x + y)),
                1 => (format!("({a} - {b})"), apply(&|x, y| x - y)),
                2 => (format!("({a} * {by})"), apply(&|x, _| x * by)),
                3 => (format!("({a} // {by})"), apply(&|x, _| x.div_euclid(by))),
                _ => (format!("({a} % {by})"), apply(&|x, _| x.rem_euclid(by))),
            }
        })
    })
}

const WORDS: &[&str] = &[
    "dim",
    "input",
    "index",
    "output",
    "pad",
    "sum",
    "max",
    "where",
    "exp",
    "u8",
    "not",
    "and",
    "X",
    "Y",
    "n",
    "i",
    "j",
    "X[i]",
    "X[",
    "(",
    ")",
    "[",
    "]",
    ",",
    ":",
    "=",
    "+",
    "-",
    "*",
    "/",
    "//",
    "%",
    "**",
    "<",
    "0",
    "1",
    "2",
    "0.5",
    "9223372036854775807",
    "281474976710656",
    "inf",
    "\n",
    "#",
    "Σ",
    "\u{1b}",
    "字",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_read_agrees_with_plain_arithmetic((a, rows) in subscript(), (b, columns) in subscript(), padded: bool) {
        let pad = if padded { "pad -1" } else { "" };
        let program = format!("dim n\ninput X: f32[7, 5] {pad}\nindex i < 6, j < n\noutput Y[i, j] = X[{a}, {b}]");
        let read = |(row, column): (&i64, &i64)| {
            if (0..7).contains(row) && (0..5).contains(column) { (row * 5 + column) as f64 } else { -1.0 }
        };
        let expected: Vec<f64> = rows.iter().zip(&columns).map(read).collect();
        match lower(program.as_bytes(), &[("n", 4)]) {
            Ok((graph, sizes)) => prop_assert_eq!(values(&evaluate(&graph, &sizes).unwrap()), expected),
            Err(error) => prop_assert!(!padded && expected.contains(&-1.0), "{}", error),
        }
    }

    #[test]
    fn any_text_is_accepted_or_pointed_at(
        start in prop::sample::select(&["", "output Y[i] = ", "output Y[i] = X[i ", "output Y[i ", "index k < "][..]),
        words in prop::collection::vec(prop::sample::select(WORDS), 0..7),
        end in prop::sample::select(&["", "]", "] = 1", "\noutput Z = 1"][..]),
    ) {
        let program = format!("dim n\ninput X: f32[n]\nindex i, j < n\n{start}{}{end}", words.join(" "));
        if let Err(error) = lower(program.as_bytes(), &[]) {
            prop_assert!(error.to_string().contains("--> test.ein:"), "{}", error);
        }
    }

    #[test]
    fn any_bytes_are_refused(bytes: Vec<u8>) {
        prop_assert!(lower(&bytes, &[]).is_err());
    }
}

#[test]
fn a_negative_number_is_below_every_unsigned_one() {
    for dtype in ["u8", "u64"] {
        let program = format!("input X: {dtype}[2]\nindex i < 2\noutput Y[i] = X[i] > -1");
        let (graph, sizes) = lower(program.as_bytes(), &[]).unwrap();
        assert_eq!(values(&evaluate(&graph, &sizes).unwrap()), [1.0, 1.0], "{dtype}");
    }
}
