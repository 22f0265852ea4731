//! Evaluates small constants and shape arithmetic while the graph is built.

use std::rc::Rc;

use einfuse_core::{Affine, DType, Dim, Func, Guard, Reduction, Scalar, Sizes, Tensor};

use super::checks::degree;
use super::ratios::Ratio;
use super::{Builder, Value};
use crate::{Access, Fold, NodeId, Op, fit_digits, reference};

/// The longest node that is evaluated as it is made.
const EAGER_LIMIT: i64 = 64;

/// An element that depends on no input.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Known {
    Number(Scalar),
    /// This length always has a named dimension in it, because a constant one is a `Number`. As a truth
    /// value it is 0 or 1.
    Length(Dim),
    /// A float that was computed from lengths.
    Ratio(Box<Ratio>),
}

impl From<Scalar> for Known {
    fn from(number: Scalar) -> Self {
        Self::Number(number)
    }
}

impl From<Dim> for Known {
    fn from(dim: Dim) -> Self {
        dim.as_const().map_or(Self::Length(dim), |constant| Self::Number(Scalar::Int(constant)))
    }
}

impl Known {
    fn number(&self) -> Option<Scalar> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Length(_) | Self::Ratio(_) => None,
        }
    }

    pub(super) fn to_dim(&self) -> Dim {
        match self {
            Self::Number(number) => Dim::new(number.to_i64()),
            Self::Length(dim) => dim.clone(),
            Self::Ratio(_) => unreachable!("only floats are ratios"),
        }
    }
}

/// Whether arithmetic on this is far from saturating, and so agrees with wrapping arithmetic, and whether its
/// products stay small polynomials.
pub(super) fn is_moderate(dim: &Dim) -> bool {
    let is_small = degree(dim) <= 5 && dim.terms().count() <= 16;
    is_small && dim.terms().all(|(_, coefficient)| coefficient.unsigned_abs() < 1 << 30)
}

impl Builder<'_> {
    /// The contents of a tensor, if they are at hand with no guard or specialisation.
    pub fn as_constant(&self, value: &Value) -> Option<Tensor> {
        let shape = value.shape.iter().map(|extent| usize::try_from(extent.as_const()?).ok());
        let shape: Vec<usize> = shape.collect::<Option<_>>()?;
        if let Op::Const(stored) = &self.graph[value.id].op {
            return stored.0.reshaped(shape);
        }
        let elements = self.known.get(&value.id)?.iter().map(Known::number).collect::<Option<_>>()?;
        Some(self.tensor_of(value, elements))
    }

    /// The value that every element has, if that is plain from how the tensor was made.
    pub fn as_scalar(&self, value: &Value) -> Option<Scalar> {
        self.uniform(value.id).filter(|_| !value.is_empty())
    }

    pub(super) fn uniform(&self, id: NodeId) -> Option<Scalar> {
        // Views of a scalar always compose, so there is at most one.
        let source = match &self.graph[id].op {
            Op::View(access) if !access.is_padded() => self.graph[id].args[0],
            _ => id,
        };
        if let Op::Scalar(scalar) = self.graph[source].op { Some(scalar) } else { None }
    }

    pub(super) fn tensor_of(&self, value: &Value, elements: Vec<Scalar>) -> Tensor {
        let flat = Tensor::from_scalars(value.dtype, elements);
        flat.reshaped(self.sizes_of(&value.shape).into_iter().map(|size| size as usize).collect())
            .unwrap_or(flat)
    }

    /// The node as a value, in its plainest form: one number repeated, or a range, wherever it is one.
    pub(super) fn folded(&mut self, id: NodeId, shape: Vec<Dim>) -> Value {
        let dtype = self.graph[id].dtype;
        let Some(elements) = self.record(id) else { return Value { id, dtype, shape } };
        if let Some(number) = elements.first().and_then(Known::number)
            && elements.iter().all(|element| *element == elements[0])
        {
            return self.splat(dtype, number, shape);
        }
        let range = Some(dtype)
            .filter(|dtype| matches!(dtype, DType::I32 | DType::I64))
            .and_then(|_| fit_digits(elements.len(), |position| elements[position].to_dim()))
            .filter(|range| range.index.dims().all(is_moderate))
            .filter(|range| range.index.terms().iter().all(|(_, stride)| stride.as_const().is_some()));
        let id =
            range.map_or(id, |range| self.graph.add(Op::Index(range), &[], dtype, shape.iter().product()));
        self.known.insert(id, elements);
        Value { id, dtype, shape }
    }

    /// Works out and remembers a small node's elements.
    pub(super) fn record(&mut self, id: NodeId) -> Option<Rc<[Known]>> {
        if let Some(elements) = self.known.get(&id) {
            return Some(elements.clone());
        }
        let node = &self.graph[id];
        let len = node.len.as_const().filter(|&len| len <= EAGER_LIMIT)?;
        let args: Vec<Rc<[Known]>> =
            node.args.iter().map(|arg| self.known.get(arg).cloned()).collect::<Option<_>>()?;
        let elements: Rc<[Known]> = if len == 0 { Rc::new([]) } else { self.evaluate(id, &args)?.into() };
        self.known.insert(id, elements.clone());
        Some(elements)
    }

    fn evaluate(&mut self, id: NodeId, args: &[Rc<[Known]>]) -> Option<Vec<Known>> {
        let node = self.graph[id].clone();
        let (len, sizes) = (node.len.as_const()? as usize, Sizes::default());
        let is_static = node.op.dims().iter().all(|dim| dim.as_const().is_some());
        let args: Vec<&[Known]> = args.iter().map(|arg| &arg[..]).collect();
        match &node.op {
            Op::Input(_) => None,
            Op::Index(access) => Some((0..len).map(|position| element_of(access, position).into()).collect()),
            _ if !is_static => None,
            Op::View(access) => Some(reference::view(access, args[0], &sizes)),
            Op::Concat(rows) => Some(reference::concat(rows.eval(&sizes) as usize, &args)),
            Op::Gather(addressing) => {
                let positions: Vec<Vec<Scalar>> =
                    args[1..].iter().map(|arg| numbers(arg)).collect::<Option<_>>()?;
                let positions: Vec<&[Scalar]> = positions.iter().map(Vec::as_slice).collect();
                let addresses = reference::addresses(addressing, &positions, &sizes).ok()?;
                Some(addresses.into_iter().map(|address| args[0][address].clone()).collect())
            }
            Op::Map(func) => {
                let operand = self.graph[*node.args.last()?].dtype;
                let at = |position: usize| args.iter().map(|arg| arg[position].clone()).collect::<Vec<_>>();
                (0..len).map(|position| self.apply(*func, operand, &at(position))).collect()
            }
            Op::Reduce(Fold::Plain(reduction), n) if node.dtype.is_integer() => args[0]
                .chunks(n.as_const()? as usize)
                .map(|row| self.fold(*reduction, node.dtype, row))
                .collect(),
            _ => {
                let args: Vec<Vec<Scalar>> = args.iter().map(|arg| numbers(arg)).collect::<Option<_>>()?;
                let args: Vec<&[Scalar]> = args.iter().map(Vec::as_slice).collect();
                let elements = reference::evaluate_node(&self.graph, id, &args, &sizes).ok()?;
                Some(elements.into_iter().map(|element| rounded(element, node.dtype).into()).collect())
            }
        }
    }

    fn fold(&mut self, reduction: Reduction, dtype: DType, row: &[Known]) -> Option<Known> {
        let (first, rest) = row.split_first()?;
        rest.iter().try_fold(first.clone(), |total, next| {
            self.apply(reduction.func(), dtype, &[total, next.clone()])
        })
    }

    /// A guard on a remainder would come and go as a dimension grows, and take several plans. So a result that needs
    /// one is left to run time, unless a shape turns out to depend on it.
    fn apply(&mut self, func: Func, operand: DType, args: &[Known]) -> Option<Known> {
        let is_rounded = |arg: &Known| matches!(arg, Known::Length(dim) if !dim.is_polynomial());
        if self.lessons.guards_remainders || !args.iter().any(is_rounded) {
            return self.apply_with_guards(func, operand, args);
        }
        let before = self.graph.facts.clone();
        let result = self.apply_with_guards(func, operand, args);
        let mut added = self.graph.facts.guards().iter().filter(|guard| !before.guards().contains(guard));
        if added.all(|(Guard::Zero(dim) | Guard::NonNegative(dim))| dim.is_rising() || (-dim).is_rising()) {
            return result;
        }
        (self.graph.facts, self.has_deferred) = (before, true);
        None
    }

    fn apply_with_guards(&mut self, func: Func, operand: DType, args: &[Known]) -> Option<Known> {
        if let Some(mut numbers) = numbers(args) {
            if operand.is_half() && func.is_discontinuous() {
                numbers.iter_mut().for_each(|number| *number = number.cast(operand, operand));
            }
            return Some(rounded(func.eval(operand, &numbers), func.result_type(operand)).into());
        }
        if func == Func::Select {
            return self.choose(operand, args);
        } else if operand.is_float() {
            return self.apply_to_ratios(func, operand, args);
        }
        let (a, b) = (args[0].to_dim(), args[args.len() - 1].to_dim());
        let logical =
            |dim: Dim| dim.as_const().map_or(Known::Length(dim), |n| Known::Number((n != 0).into()));
        let truth = |holds: bool| Known::Number(holds.into());
        let arithmetic = is_moderate(&a) && is_moderate(&b);
        Some(match func {
            Func::Cast(DType::I32 | DType::I64) => a.into(),
            Func::Cast(to) if to.is_float() => Known::Ratio(Box::new(Ratio::of_length(a, to)?)),
            Func::Not if operand == DType::Bool => logical(Dim::ONE - a),
            Func::And | Func::Or | Func::Xor | Func::Eq if operand == DType::Bool && arithmetic => {
                // A truth value is its own square.
                let both = if a == b {
                    a.clone()
                } else if (&a + &b).is_one() {
                    Dim::ZERO
                } else {
                    &a * &b
                };
                logical(match func {
                    Func::And => both,
                    Func::Or => a + b - both,
                    Func::Xor => a + b - both * 2,
                    _ => both * 2 + 1 - a - b,
                })
            }
            Func::Neg => (-a).into(),
            Func::Abs => if self.is_at_most(&Dim::ZERO, &a) { a } else { -a }.into(),
            Func::Add if arithmetic => (a + b).into(),
            Func::Sub if arithmetic => (a - b).into(),
            Func::Mul if arithmetic => (a * b).into(),
            Func::Div if arithmetic => self.div_towards_zero(&a, &b)?.into(),
            Func::Rem if arithmetic => (&a - self.div_towards_zero(&a, &b)? * b).into(),
            Func::Max | Func::Min
                if !(&a - &b).is_polynomial()
                    && let Some(extreme) = self.proved_extreme(func, &a, &b) =>
            {
                extreme.into()
            }
            Func::Max | Func::Min => {
                // On a tie keep the length: it is the usual case, and the constant is the limit.
                let (length, other) = if a.as_const().is_some() { (b, a) } else { (a, b) };
                let (low, high) = if func == Func::Max { (&other, &length) } else { (&length, &other) };
                if self.is_at_most(low, high) { length } else { other }.into()
            }
            Func::Lt if let Some(is_left) = self.is_left_over(&(&b - &a)) => logical(is_left),
            Func::Le if let Some(is_left) = self.is_left_over(&(&a - &b)) => logical(Dim::ONE - is_left),
            Func::Eq if let Some(is_left) = self.differ_by_remainder(&a, &b) => logical(Dim::ONE - is_left),
            Func::Cast(DType::Bool) if let Some(is_left) = self.differ_by_remainder(&a, &Dim::ZERO) => {
                logical(is_left)
            }
            Func::Lt => truth(self.is_less(&a, &b)),
            Func::Le => truth(self.is_at_most(&a, &b)),
            Func::Eq => truth(self.is_equal(&a, &b)),
            Func::Cast(DType::Bool) => truth(!self.is_equal(&a, &Dim::ZERO)),
            _ => return None,
        })
    }

    fn choose(&mut self, dtype: DType, args: &[Known]) -> Option<Known> {
        let [condition, if_true, if_false] = args else { return None };
        let condition = condition.to_dim();
        if condition.as_const().is_none() {
            dtype.is_integer().then_some(())?;
            let step = if_true.to_dim() - if_false.to_dim();
            if step.as_const().is_some() && is_moderate(&step) && !dtype.is_unsigned() {
                return Some((condition * step + if_false.to_dim()).into());
            }
        }
        Some(if self.is_less(&Dim::ZERO, &condition) { if_true } else { if_false }.clone())
    }

    fn div_towards_zero(&mut self, a: &Dim, b: &Dim) -> Option<Dim> {
        a.div_exact(b).or_else(|| {
            // A shift or a position is often reduced by a length that it never reaches.
            if b.as_const().is_none() && (0..self.size_of(b)).contains(&self.size_of(a)) {
                return (self.is_at_most(&Dim::ZERO, a) && self.is_less(a, b)).then_some(Dim::ZERO);
            }
            let divisor = b.as_const().filter(|&divisor| divisor != 0)?;
            let sign = if self.is_at_most(&Dim::ZERO, a) { 1 } else { -1 };
            Some(self.quotient(&(a * sign), divisor.abs())? * (sign * divisor.signum()))
        })
    }

    /// For a remainder: the length that is 0 where it is, and otherwise 1. A guard would need a plan for each case.
    fn is_left_over(&self, rest: &Dim) -> Option<Dim> {
        (!rest.is_polynomial() && is_moderate(rest)).then_some(())?;
        let divisor = rest.terms().map(|term| term.1.abs()).max()?;
        let is_remainder =
            self.proves_at_most(&Dim::ZERO, rest) && self.proves_at_most(rest, &Dim::new(divisor - 1));
        (is_remainder && !self.proves_at_most(&Dim::ONE, rest))
            .then(|| self.quotient(&(rest + divisor - 1), divisor))?
    }

    fn differ_by_remainder(&self, a: &Dim, b: &Dim) -> Option<Dim> {
        self.is_left_over(&(a - b)).or_else(|| self.is_left_over(&(b - a)))
    }

    fn is_equal(&mut self, a: &Dim, b: &Dim) -> bool {
        match self.size_of(a).cmp(&self.size_of(b)) {
            std::cmp::Ordering::Less => !self.is_less(a, b),
            std::cmp::Ordering::Greater => !self.is_less(b, a),
            std::cmp::Ordering::Equal => {
                if a != b {
                    self.graph.facts.assume(Guard::Zero(a - b));
                }
                true
            }
        }
    }
}

fn numbers(elements: &[Known]) -> Option<Vec<Scalar>> {
    elements.iter().map(Known::number).collect()
}

fn rounded(number: Scalar, dtype: DType) -> Scalar {
    number.cast(dtype, dtype.computed())
}

/// The index of a static access at a row-major position.
fn element_of(access: &Access, mut position: usize) -> Dim {
    let mut coordinates = vec![0; access.extents.len()];
    for (coordinate, extent) in coordinates.iter_mut().zip(&access.extents).rev() {
        let extent = extent.as_const().unwrap_or(1) as usize;
        (position, *coordinate) = (position / extent, position % extent);
    }
    access.index.substitute(|digit| Affine::constant(coordinates[digit] as i64)).offset
}
