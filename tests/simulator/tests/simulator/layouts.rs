//! Fragment layouts, matrix descriptors and tensor maps, checked by running PTX that Triton generated.

use std::collections::HashMap;

use einfuse_simulator::control::{last_fault, set};
use half::{bf16, f16};

use crate::harness::*;

const DEPTH: usize = 128;

struct Matrix {
    rows: usize,
    columns: usize,
    values: Vec<f32>,
}

impl Matrix {
    fn new(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f32) -> Self {
        Self {
            rows,
            columns,
            values: (0..rows * columns).map(|at| value(at / columns, at % columns)).collect(),
        }
    }

    /// Of -1, 0 and 1, so that every product is exact in every type.
    fn scrambled(rows: usize, columns: usize, seed: u64) -> Self {
        Self::new(rows, columns, |row, column| {
            let mixed = (seed << 32 | (row * columns + column) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 % 3.0 - 1.0
        })
    }

    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.columns + column]
    }

    fn times(&self, other: &Self) -> Self {
        let dot =
            |row, column| (0..self.columns).fold(0.0, |sum, k| sum + self.at(row, k) * other.at(k, column));
        Self::new(self.rows, other.columns, dot)
    }

    fn bytes(&self, ty: &str, by_columns: bool) -> Vec<u8> {
        if by_columns {
            return Self::new(self.columns, self.rows, |column, row| self.at(row, column)).bytes(ty, false);
        }
        let encode = |&value: &f32| match ty {
            "fp16" => f16::from_f32(value).to_le_bytes().to_vec(),
            "bf16" => bf16::from_f32(value).to_le_bytes().to_vec(),
            "i8" => vec![value as i8 as u8],
            _ => value.to_le_bytes().to_vec(),
        };
        self.values.iter().flat_map(encode).collect()
    }
}

#[repr(align(64))]
struct TensorMap([u8; 128]);

/// Maps 16-bit elements with the widest swizzle, which is what Triton assumes.
fn encode(
    address: u64,
    [rows, columns]: [usize; 2],
    [tile_rows, tile_columns]: [usize; 2],
) -> Result<TensorMap, u32> {
    let (lengths, strides) = ([columns as u64, rows as u64], [2 * columns as u64]);
    let (tile, steps, swizzle) =
        ([tile_columns as u32, tile_rows as u32], [1u32; 2], (tile_columns / 8).ilog2());
    let mut map = TensorMap([0; 128]);
    let (lengths, strides, tile, steps) = (lengths.as_ptr(), strides.as_ptr(), tile.as_ptr(), steps.as_ptr());
    match status!(cuTensorMapEncodeTiled(
        &raw mut map,
        6,
        2,
        address,
        lengths,
        strides,
        tile,
        steps,
        0,
        swizzle,
        0,
        0
    )) {
        0 => Ok(map),
        status => Err(status),
    }
}

fn check(ptx: &str) {
    start();
    // Triton leaves out two fences that strict mode asks for.
    set("STRICT", "0");
    let facts: HashMap<_, _> =
        ptx.lines().next().unwrap().split(' ').filter_map(|word| word.split_once('=')).collect();
    let [m, n, step, threads, shared] =
        ["m", "n", "step", "threads", "shared"].map(|key| facts[key].parse().unwrap());
    let (ty, form) = (facts["type"], facts["form"]);
    // Tensor maps fill in what a ragged tile lacks, and clip what it has too much.
    let (rows, depth) = if form == "tma" { (m - 5, DEPTH - 8) } else { (m, DEPTH) };
    let (a, b) = (Matrix::scrambled(rows, depth, 1), Matrix::scrambled(depth, n, 2));
    let expected = if form == "chain" { a.times(&b).times(&b) } else { a.times(&b) }.bytes(ty, false);
    let buffers =
        [upload(&a.bytes(ty, form == "tn")), upload(&b.bytes(ty, form == "nt")), allocate(expected.len())];

    let mut arguments = Vec::new();
    let shapes = [([rows, depth], [m, step]), ([depth, n], [step, n]), ([rows, n], [m, n])];
    for (address, (shape, tile)) in buffers.into_iter().zip(shapes) {
        if form == "tma" {
            arguments.push(encode(address, shape, tile).unwrap().0.to_vec());
            arguments.extend([shape[0], shape[1], shape[1], 1].map(|number| number.to_le_bytes().to_vec()));
        } else {
            arguments.push(address.to_le_bytes().to_vec());
        }
    }
    // The depth, and two scratch buffers that go unused.
    arguments.extend([DEPTH, 0, 0].map(|number| number.to_le_bytes().to_vec()));
    let kernel = Kernel::load(ptx, facts["entry"]).unwrap();
    let arguments: Vec<_> = arguments.iter().map(Vec::as_slice).collect();
    assert_eq!(kernel.launch([1, threads as u32, shared as u32], NULL, &arguments), 0, "{}", last_fault());
    assert_eq!(download::<u8>(buffers[2], expected.len()), expected);
}

macro_rules! cases {
    ($($name:ident)+) => {$(
        #[test]
        fn $name() {
            check(include_str!(concat!("triton/", stringify!($name), ".ptx")));
        }
    )+};
}

cases! {
    sm_80_fp16_nn sm_80_fp16_tn sm_80_bf16_nt sm_80_fp32_nt sm_80_fp16_chain sm_80_i8_nt
    sm_90_fp16_nt sm_90_bf16_tn sm_90_fp32_nt sm_90_fp16_chain sm_90_fp16_tma sm_90_bf16_tma
}

#[test]
fn tensor_maps_are_held_to_the_drivers_rules() {
    start();
    let address = allocate(4096);
    let refused = |address, shape, tile| encode(address, shape, tile).err().unwrap_or(0);
    assert_eq!(refused(address, [8, 64], [8, 64]), 0);
    assert_fault(refused(address + 8, [8, 64], [8, 64]), INVALID_VALUE, "not a multiple of 16");
    assert_fault(refused(address, [8, 60], [8, 64]), INVALID_VALUE, "strides [120]");
    assert_fault(refused(address, [8, 64], [257, 64]), INVALID_VALUE, "within 1 to 256");
    assert_fault(refused(address, [8, 64], [8, 72]), INVALID_VALUE, "wider than its swizzle");
    set("ARCH", "sm_80");
    assert_fault(refused(address, [8, 64], [8, 64]), 801, "need sm_90");
}
