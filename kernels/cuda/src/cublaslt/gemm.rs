//! A step as cuBLASLt would see it: column-major matrices, and an epilogue that it has.

use einfuse_plan::{
    Activation, Axis, DType, Dim, Form, Func, Kernel, LinearEpilogue, Math, Op, Operand, Plan, Sizes, Step,
};

use super::call::{ALIGNMENT, Algorithm, CublasltCall, MatrixLayout, Problem};
use crate::error::Refusal;
use crate::schedule::{Call, Launch, Pointer, Value, describe_epilogue};
use crate::source::Memory;
use crate::steps::is_ordinary;

/// Untuned, cuBLASLt gets a product with this many multiply-adds for each multiprocessor, and no side shorter than
/// the next. A smaller one takes a few microseconds whoever runs it.
const LARGE: i64 = 1 << 23;
const SHORTEST_SIDE: i64 = 128;

/// Column-major, in a buffer.
struct Matrix {
    memory: Memory,
    dtype: DType,
    offset: Dim,
    rows: Dim,
    columns: Dim,
    pitch: Dim,
}

impl Matrix {
    /// `None` unless the operand is contiguous along `rows`, and is aligned at some sizes.
    fn new(plan: &Plan, step: &Step, operand: &Operand, rows: Axis, columns: Option<Axis>) -> Option<Self> {
        let (buffer, index) = (&plan.buffers[operand.buffer], &operand.index);
        let matrix = Self {
            memory: Memory::of(operand.buffer, buffer),
            dtype: buffer.dtype,
            offset: index.offset.clone(),
            rows: step.extents[rows].clone(),
            columns: columns.map_or(Dim::ONE, |axis| step.extents[axis].clone()),
            pitch: columns.map_or(Dim::ZERO, |axis| index.stride(axis)),
        };
        let is_plain = operand.bounds.is_empty() && index.stride(rows).is_one();
        (is_plain && matrix.is_aligned(|dim| dim.as_const().unwrap_or(0))).then_some(matrix)
    }

    fn is_aligned(&self, size: impl Fn(&Dim) -> i64) -> bool {
        [&self.offset, &self.pitch]
            .into_iter()
            .all(|dim| size(dim) % (ALIGNMENT / self.dtype.size() as i64) == 0)
    }

    fn layout(&self, sizes: &Sizes) -> MatrixLayout {
        let [rows, columns, pitch] = [&self.rows, &self.columns, &self.pitch].map(|dim| dim.eval(sizes));
        MatrixLayout { dtype: self.dtype, rows, columns, pitch }
    }

    fn pointer(&self, sizes: &Sizes) -> Pointer {
        Pointer {
            memory: self.memory.clone(),
            offset: self.offset.eval(sizes) as u64 * self.dtype.size() as u64,
        }
    }
}

/// `D = activation(α·op(A)·op(B) + β·C + bias)`.
pub struct Gemm {
    math: Math,
    factors: [Matrix; 2],
    transposed: [bool; 2],
    residual: Option<Matrix>,
    result: Matrix,
    bias: Option<Matrix>,
    has_gelu: bool,
    /// α and β.
    scales: [f32; 2],
    sides: [Dim; 3],
}

impl Gemm {
    /// `None` unless one call does all of the step, with its meaning.
    pub fn new(plan: &Plan, step: &Step) -> Option<Self> {
        let Kernel::Matmul(product) = &step.kernel else { return None };
        let (program, math) = (&product.epilogue, product.math);
        let ([], &[rows], &[columns], &[depth], [store]) = (
            &product.batch[..],
            &product.rows[..],
            &product.columns[..],
            &product.depth[..],
            &program.stores[..],
        ) else {
            return None;
        };
        (product.form == Form::Plain && is_ordinary(product) && math.accumulator() == DType::F32)
            .then_some(())?;
        // It would need an encoded weight unpacked.
        product.encoded(&product.b, step, &plan.buffers).is_none().then_some(())?;
        let matrix = |operand: &Operand, rows, columns| Matrix::new(plan, step, operand, rows, columns);

        // A row-major result is the column-major transpose, which is the product of the operands the other way round.
        let (m, n, a, b) = match store.index.stride(columns).is_one() {
            true => (columns, rows, &product.b, &product.a),
            false => (rows, columns, &product.a, &product.b),
        };
        let either_way = |operand, rows, columns| {
            let as_stored = matrix(operand, rows, Some(columns)).map(|matrix| (matrix, false));
            let found = as_stored.or_else(|| Some((matrix(operand, columns, Some(rows))?, true)));
            found.filter(|(matrix, _)| matrix.dtype == math.storage())
        };
        let ((a, transposes_a), (b, transposes_b)) = (either_way(a, m, depth)?, either_way(b, depth, n)?);
        let result = matrix(&Operand::new(store.buffer, store.index.clone()), m, Some(n))?;
        [math.storage(), DType::F32].contains(&result.dtype).then_some(())?;

        let epilogue = LinearEpilogue::of(program, store.value, result.dtype)?;
        // Nothing promises that its tanh is good to more than 16 bits, nor that its ReLU keeps a NaN.
        let has_gelu =
            epilogue.activation == Some(Activation::Function(Func::GeluTanh)) && math.storage() != DType::F32;
        let pattern =
            epilogue.bias_and_residual(&[n]).filter(|_| has_gelu || epilogue.activation.is_none())?;
        let like_result = |operand, n| matrix(operand, m, n).filter(|matrix| matrix.dtype == result.dtype);
        let bias = match pattern.bias[..] {
            [Op::Load { from, .. }] => Some(like_result(from, None)?),
            [] => None,
            _ => return None,
        };
        let (scales, residual) = match pattern.blend {
            Some((alpha, beta, from)) => ([alpha, beta], Some(like_result(from, Some(n))?)),
            None => ([1.0, 0.0], None),
        };
        Some(Self {
            math,
            factors: [a, b],
            transposed: [transposes_a, transposes_b],
            residual,
            result,
            bias,
            has_gelu,
            scales,
            sides: [m, n, depth].map(|axis| step.extents[axis].clone()),
        })
    }

    /// A, B, C, D and the bias. C and the bias are D where they are not read.
    fn matrices(&self) -> [&Matrix; 5] {
        let [c, bias] = [&self.residual, &self.bias].map(|matrix| matrix.as_ref().unwrap_or(&self.result));
        [&self.factors[0], &self.factors[1], c, &self.result, bias]
    }

    pub(crate) fn memory(&self) -> impl Iterator<Item = &Memory> {
        self.matrices().into_iter().map(|matrix| &matrix.memory)
    }

    pub(crate) fn is_large(&self, sizes: &Sizes, multiprocessors: i64) -> bool {
        let sides = self.sides.each_ref().map(|side| side.eval(sizes));
        sides.iter().all(|&side| side >= SHORTEST_SIDE)
            && sides.into_iter().fold(1, i64::saturating_mul) >= LARGE * multiprocessors
    }

    pub fn problem(&self, sizes: &Sizes) -> Result<Problem, Refusal> {
        let all @ [a, b, c, d, _] = self.matrices();
        if !all.iter().all(|matrix| matrix.is_aligned(|dim| dim.eval(sizes))) {
            return Err(format!("a matrix is not aligned to {ALIGNMENT} bytes"));
        }
        let layouts = [a, b, c, d].map(|matrix| matrix.layout(sizes));
        let fits =
            |layout: &MatrixLayout| layout.rows <= layout.pitch && layout.pitch.max(layout.columns) < 1 << 31;
        if !layouts.iter().all(fits) {
            return Err("a matrix overlaps itself, runs backwards or is too long".into());
        }
        let Self { math, transposed, has_gelu, .. } = *self;
        Ok(Problem { math, layouts, transposed, has_bias: self.bias.is_some(), has_gelu })
    }

    pub(crate) fn launch(
        &self,
        sizes: &Sizes,
        algorithm: Option<Algorithm>,
        is_large: bool,
    ) -> Result<Launch, Refusal> {
        let call = CublasltCall { problem: self.problem(sizes)?, scales: self.scales, algorithm };
        let parts =
            [(self.residual.is_some(), "residual"), (self.bias.is_some(), "bias"), (self.has_gelu, "GELU")];
        let product = if is_large { "a large plain product" } else { "a plain product" };
        Ok(Launch {
            call: Call::Cublaslt(call.into()),
            arguments: self.matrices().map(|matrix| Value::Pointer(matrix.pointer(sizes))).into(),
            reason: format!("{product} in {}; {}", self.math.name(), describe_epilogue(parts)),
            helper_bytes: None,
        })
    }
}
