//! Checks a product's descriptors, offers algorithms for it, and computes it on checked memory.

use crate::fault::{Result, ensure, fail};
use crate::isa::rounding::Format;
use crate::memory::Memory;
use crate::settings;

/// Of a `cudaDataType_t`.
pub fn format(dtype: u32) -> Result<Format> {
    Ok(match dtype {
        0 => Format::F32,
        2 => Format::F16,
        14 => Format::BF16,
        _ => fail!(NotSupported, "data type {dtype} is not simulated"),
    })
}

fn rounded(format: Format, value: f32) -> f32 {
    if format == Format::F32 { value } else { format.value(format.nearest(value.into())) as f32 }
}

#[derive(Clone, Copy, Default)]
pub struct Operation {
    is_tf32: bool,
    pub transposed: [bool; 2],
    has_bias: bool,
    has_gelu: bool,
    pub bias: u64,
}

impl Operation {
    pub fn new(compute: u32) -> Result<Self> {
        ensure!(matches!(compute, 68 | 77), NotSupported, "compute type {compute} is not simulated");
        Ok(Self { is_tf32: compute == 77, ..Self::default() })
    }

    pub fn set_epilogue(&mut self, epilogue: u32) -> Result {
        ensure!(matches!(epilogue, 1 | 4 | 32 | 36), NotSupported, "epilogue {epilogue} is not simulated");
        (self.has_bias, self.has_gelu) = (epilogue & 4 != 0, epilogue & 32 != 0);
        Ok(())
    }
}

/// Column-major.
#[derive(Clone, Copy)]
pub struct Layout {
    format: Format,
    rows: usize,
    columns: usize,
    pitch: usize,
}

impl Layout {
    pub fn new(dtype: u32, rows: u64, columns: u64, pitch: i64) -> Result<Self> {
        let is_valid = [rows, columns, pitch as u64].iter().all(|length| (1..1 << 31).contains(length));
        ensure!(
            is_valid && rows <= pitch as u64,
            InvalidValue,
            "{rows} by {columns} with a pitch of {pitch}"
        );
        Ok(Self {
            format: format(dtype)?,
            rows: rows as usize,
            columns: columns as usize,
            pitch: pitch as usize,
        })
    }

    fn element_bytes(&self) -> usize {
        if self.format == Format::F32 { 4 } else { 2 }
    }

    /// The address of each column. Gaps between them are never touched.
    fn starts(&self, address: u64) -> impl Iterator<Item = u64> {
        (0..self.columns).map(move |column| address + (column * self.pitch * self.element_bytes()) as u64)
    }

    fn read(&self, name: &str, address: u64, memory: &mut Memory) -> Result<Vec<f32>> {
        let (mut values, mut column) = (Vec::new(), vec![0; self.rows * self.element_bytes()]);
        for start in self.starts(address) {
            memory.read(start, &mut column).map_err(|fault| fault.at(name))?;
            let bits = |bytes: &[u8]| bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
            values.extend(
                column.chunks(self.element_bytes()).map(|bytes| self.format.value(bits(bytes)) as f32),
            );
        }
        Ok(values)
    }

    fn transpose(&self, values: &[f32]) -> Vec<f32> {
        (0..self.rows).flat_map(|row| values[row..].iter().step_by(self.rows).copied()).collect()
    }
}

pub struct Preference {
    pub workspace_bytes: usize,
    /// A mask of `cublasLtReductionScheme_t`.
    pub reductions: u32,
    pub alignments: [u32; 4],
}

impl Default for Preference {
    fn default() -> Self {
        Self { workspace_bytes: 0, reductions: 7, alignments: [256; 4] }
    }
}

/// Descriptors that agree with each other.
pub struct Product {
    operation: Operation,
    layouts: [Layout; 4],
    depth: usize,
}

impl Product {
    pub fn new(operation: Operation, layouts: [Layout; 4]) -> Result<Self> {
        let [a, b, c, d] = layouts;
        let shape =
            |x: Layout, is_transposed| if is_transposed { (x.columns, x.rows) } else { (x.rows, x.columns) };
        let ((m, depth), (k, n)) = (shape(a, operation.transposed[0]), shape(b, operation.transposed[1]));
        let agree = depth == k && [c, d].iter().all(|&result| shape(result, false) == (m, n));
        ensure!(agree, InvalidValue, "{m} by {depth} times {k} by {n} is not {} by {}", d.rows, d.columns);
        let is_listed =
            a.format == b.format && c.format == d.format && [a.format, Format::F32].contains(&d.format);
        ensure!(is_listed, NotSupported, "the matrices' types do not go together");
        ensure!(!operation.is_tf32 || a.format == Format::F32, NotSupported, "TF32 takes f32 operands");
        ensure!(!operation.has_bias || operation.bias != 0, InvalidValue, "the bias has no pointer");
        Ok(Self { operation, layouts, depth })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Algorithm {
    /// Rounds partial sums to the result's type. It and the next come first, unless a preference rules them out.
    RoundsSums,
    /// Needs pointers aligned to 256 bytes.
    Aligned,
    /// Needs a workspace.
    Split,
    Plain,
    /// Leaves the last term out of the last element.
    Wrong,
    /// Cannot be launched.
    Failing,
}

impl Algorithm {
    const ALL: [Self; 6] =
        [Self::RoundsSums, Self::Aligned, Self::Split, Self::Plain, Self::Wrong, Self::Failing];
    const MARK: u64 = 0x616c_676f;

    pub fn offered(product: &Product, preference: &Preference) -> Result<Vec<Self>> {
        let mut offered = match settings::get("CUBLASLT").as_deref() {
            None | Some("sound") => Self::ALL[..4].to_vec(),
            Some("faulty") => vec![Self::Wrong, Self::Failing, Self::Plain],
            Some("none") => Vec::new(),
            Some(other) => {
                fail!(InvalidValue, "EINFUSE_SIMULATOR_CUBLASLT is `{other}`; use sound, faulty or none")
            }
        };
        offered.retain(|algorithm| match algorithm {
            Self::RoundsSums => preference.reductions & 5 != 0,
            Self::Aligned => preference.alignments.iter().all(|&bytes| bytes >= 256),
            _ => algorithm.workspace_bytes(product) <= preference.workspace_bytes,
        });
        Ok(offered)
    }

    pub fn encoded(self) -> [u64; 8] {
        [Self::MARK, 0, 0, 0, 0, 0, 0, self as u64]
    }

    pub fn decoded(words: Option<&[u64; 8]>) -> Result<Self> {
        let Some(algorithm) = Self::ALL.into_iter().find(|algorithm| Some(&algorithm.encoded()) == words)
        else {
            fail!(InvalidValue, "the algorithm is not one that the heuristic gives")
        };
        Ok(algorithm)
    }

    pub fn workspace_bytes(self, product: &Product) -> usize {
        if self == Self::Split { 8 * product.layouts[3].rows * product.layouts[3].columns } else { 0 }
    }
}

/// One call, with all that it takes from the host.
pub struct Run {
    pub product: Product,
    pub algorithm: Algorithm,
    /// A, B, C and D.
    pub matrices: [u64; 4],
    pub scales: [f32; 2],
    pub workspace: u64,
}

impl Run {
    pub fn check(&self, workspace_bytes: usize) -> Result {
        let (Product { operation, layouts, .. }, needed) =
            (&self.product, self.algorithm.workspace_bytes(&self.product));
        ensure!(self.algorithm != Algorithm::Failing, LaunchFailed, "this algorithm was planted to fail");
        ensure!(needed <= workspace_bytes, InvalidValue, "the algorithm needs {needed} bytes of workspace");
        ensure!(
            needed == 0 || self.workspace.is_multiple_of(256),
            InvalidValue,
            "the workspace is not aligned"
        );
        let alignment = if self.algorithm == Algorithm::Aligned { 256 } else { 16 };
        let pitches = layouts.iter().map(|layout| (layout.pitch * layout.element_bytes()) as u64);
        let is_aligned = self.matrices.iter().all(|address| address.is_multiple_of(alignment))
            && pitches.chain([operation.bias]).all(|bytes| bytes.is_multiple_of(16));
        ensure!(is_aligned, NotSupported, "a pointer or a pitch is not aligned as the algorithm needs");
        Ok(())
    }

    pub fn evaluate(&self, memory: &mut Memory) -> Result {
        let Product { operation, layouts: [a, b, c, d], depth } = self.product;
        let ([a_start, b_start, c_start, d_start], [alpha, beta]) = (self.matrices, self.scales);
        let residual = (beta != 0.0).then(|| c.read("C", c_start, memory)).transpose()?;
        // It may write its workspace and its result before it has read its operands, so none may overlap.
        if let bytes @ 1.. = self.algorithm.workspace_bytes(&self.product) {
            memory.mark_unwritten(self.workspace, bytes).map_err(|fault| fault.at("the workspace"))?;
        }
        for start in d.starts(d_start) {
            memory.mark_unwritten(start, d.rows * d.element_bytes()).map_err(|fault| fault.at("D"))?;
        }
        let bias =
            operation.has_bias.then(|| Layout { columns: 1, ..d }.read("the bias", operation.bias, memory));
        let bias = bias.transpose()?;
        let operand_format = if operation.is_tf32 { Format::TF32 } else { Format::F32 };
        let mut along_depth = |name, layout: Layout, start, is_so: bool| -> Result<Vec<f32>> {
            let values = layout.read(name, start, memory)?;
            let values = if is_so { values } else { layout.transpose(&values) };
            Ok(values.into_iter().map(|value| rounded(operand_format, value)).collect())
        };
        let left = along_depth("A", a, a_start, operation.transposed[0])?;
        let right = along_depth("B", b, b_start, !operation.transposed[1])?;
        let sum_format = if self.algorithm == Algorithm::RoundsSums { d.format } else { Format::F32 };

        for (j, (start, right)) in d.starts(d_start).zip(right.chunks(depth)).enumerate() {
            let mut column = Vec::new();
            for (i, left) in left.chunks(depth).enumerate() {
                let is_spoilt = self.algorithm == Algorithm::Wrong && (i + 1, j + 1) == (d.rows, d.columns);
                let terms = left.iter().zip(right).take(depth - usize::from(is_spoilt));
                let mut x = alpha * terms.fold(0.0, |sum, (a, b)| rounded(sum_format, sum + a * b));
                x += residual.as_ref().map_or(0.0, |values| beta * values[j * d.rows + i]);
                x += bias.as_ref().map_or(0.0, |values| values[i]);
                if operation.has_gelu {
                    x *= 0.5 * (1.0 + (0.797_884_6 * (x + 0.044715 * x * x * x)).tanh());
                }
                column.extend(&d.format.nearest(x.into()).to_le_bytes()[..d.element_bytes()]);
            }
            memory.write(start, &column)?;
        }
        Ok(())
    }
}
