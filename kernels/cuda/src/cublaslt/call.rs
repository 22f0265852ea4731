//! A call to cuBLASLt, as plain data.

use einfuse_plan::{DType, Math};

/// What every pointer and every column is aligned to, in bytes.
pub const ALIGNMENT: i64 = 16;

/// The words of a `cublasLtMatmulAlgo_t`, which may be saved and used again with the same version of the library.
pub type Algorithm = [u64; 8];

/// Its arguments point to A, B, C, D and the bias. C and the bias are D where they are not read.
#[derive(Clone, Debug)]
pub struct CublasltCall {
    pub problem: Problem,
    /// α and β.
    pub scales: [f32; 2],
    /// What tuning chose. Without one, the first that the library's heuristic offers is used.
    pub algorithm: Option<Algorithm>,
}

/// `D = activation(α·op(A)·op(B) + β·C + bias)`: all that the choice of an algorithm depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub math: Math,
    /// A, B, C and D.
    pub layouts: [MatrixLayout; 4],
    pub transposed: [bool; 2],
    pub has_bias: bool,
    pub has_gelu: bool,
}

/// A column-major matrix, as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixLayout {
    pub dtype: DType,
    pub rows: i64,
    pub columns: i64,
    /// Elements from one column to the next.
    pub pitch: i64,
}

impl Problem {
    /// For each argument, the bytes from its first element to the end of its last.
    pub fn spans(&self) -> [usize; 5] {
        let [a, b, c, d] = self.layouts;
        [a, b, c, d, MatrixLayout { columns: 1, ..d }].map(|MatrixLayout { dtype, rows, columns, pitch }| {
            ((columns - 1) * pitch + rows) as usize * dtype.size()
        })
    }
}
