//! Operators and functions, and the types that they compute in.

use einfuse_core::{DType, Func, Scalar};
use einfuse_ir::{Result, Value, ensure};

use super::Lowering;
use crate::syntax::{Function, Operator};

#[derive(Clone)]
pub struct Term {
    pub value: Value,
    /// Made of numbers, indices and dimensions only, so it takes the type of a tensor that it meets.
    pub weak: bool,
}

impl Term {
    pub fn weak(value: Value) -> Self {
        Self { value, weak: true }
    }

    pub fn strong(value: Value) -> Self {
        Self { value, weak: false }
    }
}

impl Lowering<'_, '_> {
    pub(super) fn number(&mut self, number: Scalar) -> Result<Term> {
        let dtype = if let Scalar::Int(_) = number { DType::I64 } else { DType::F64 };
        self.builder.full(dtype, number, &[]).map(Term::weak)
    }

    pub(super) fn operate(&mut self, operator: Operator, a: &Term, b: &Term) -> Result<Term> {
        match operator {
            Operator::Plain(func) => self.apply(func, &[a, b]),
            Operator::Swapped(func) => self.apply(func, &[b, a]),
            Operator::NotEqual => {
                let equal = self.apply(Func::Eq, &[a, b])?;
                self.apply(Func::Not, &[&equal])
            }
            Operator::FloorDivide | Operator::Modulo => self.divide(operator, a, b),
        }
    }

    pub(super) fn call(&mut self, function: Function, arguments: &[Term]) -> Result<Term> {
        match function {
            Function::Plain(func) => self.apply(func, &arguments.iter().collect::<Vec<_>>()),
            Function::Relu => {
                let zero = self.number(Scalar::Int(0))?;
                self.apply(Func::Max, &[&arguments[0], &zero])
            }
            Function::Rsqrt => {
                let (one, root) = (self.number(Scalar::Int(1))?, self.apply(Func::Sqrt, &[&arguments[0]])?);
                self.apply(Func::Div, &[&one, &root])
            }
        }
    }

    fn apply(&mut self, func: Func, operands: &[&Term]) -> Result<Term> {
        let conditions = match func {
            Func::Cast(to) => return self.builder.cast(&operands[0].value, to).map(Term::strong),
            Func::Not | Func::And | Func::Or => operands.len(),
            Func::Select => 1,
            _ => 0,
        };
        let (conditions, rest) = operands.split_at(conditions);
        let mut values = Vec::new();
        for Term { value, .. } in conditions {
            ensure!(
                value.dtype == DType::Bool,
                "a condition must be bool, not {}: compare it, as in `x != 0`",
                value.dtype
            );
            values.push(value.clone());
        }
        // As in NumPy, `/` and `**` on integers give fractions.
        let fractional = !func.accepts(DType::I64) || matches!(func, Func::Div | Func::Pow);
        let logical = func.accepts(DType::Bool) && rest.iter().all(|term| term.value.dtype == DType::Bool);
        let prepared = rest.iter().map(|&term| if logical { Ok(term.clone()) } else { self.numeric(term) });
        let mut rest: Vec<Term> = prepared.collect::<Result<_>>()?;
        if fractional && !rest.iter().any(|term| term.value.dtype.is_float()) {
            rest[0] = self.fractional(&rest[0])?;
        }
        let constant = operands.iter().all(|term| self.builder.as_scalar(&term.value).is_some());
        let dtype = self.common_type(&rest.iter().collect::<Vec<_>>(), constant);
        for term in &rest {
            values.push(self.convert(term, dtype)?);
        }
        let value = self.builder.map(func, &values.iter().collect::<Vec<_>>())?;
        Ok(Term { value, weak: rest.iter().all(|term| term.weak) })
    }

    /// `//` and `%`, which round down as Python's do. The IR's round towards zero.
    fn divide(&mut self, operator: Operator, a: &Term, b: &Term) -> Result<Term> {
        let (a, b) = (self.numeric(a)?, self.numeric(b)?);
        let divisor = self.builder.as_scalar(&b.value).map(Scalar::to_f64);
        ensure!(divisor != Some(0.0), "this divides by zero");
        let (dtype, weak) = (self.common_type(&[&a, &b], false), a.weak && b.weak);
        let (a, b) = (self.convert(&a, dtype)?, self.convert(&b, dtype)?);
        let builder = &mut *self.builder;
        let b = builder.divisor(&b)?;
        if operator == Operator::FloorDivide && dtype.is_float() {
            let quotient = builder.binary(Func::Div, &a, &b)?;
            return Ok(Term { value: builder.unary(Func::Floor, &quotient)?, weak });
        }
        let (zero, rest) = (builder.scalar(dtype, 0.0), builder.binary(Func::Rem, &a, &b)?);
        let (below, above) =
            (builder.binary(Func::Lt, &rest, &zero)?, builder.binary(Func::Lt, &zero, &rest)?);
        let negative = builder.binary(Func::Lt, &b, &zero)?;
        let rounded_up = builder.select(&negative, &above, &below)?;
        let (truncated, mended) = if operator == Operator::Modulo {
            (rest.clone(), builder.binary(Func::Add, &rest, &b)?)
        } else {
            let quotient = builder.binary(Func::Div, &a, &b)?;
            (quotient.clone(), builder.with_scalar(Func::Sub, &quotient, 1.0)?)
        };
        Ok(Term { value: builder.select(&rounded_up, &mended, &truncated)?, weak })
    }

    /// In arithmetic, a truth value is 0 or 1.
    pub(super) fn numeric(&mut self, term: &Term) -> Result<Term> {
        match term.value.dtype {
            DType::Bool => self.builder.cast(&term.value, DType::I64).map(Term::weak),
            _ => Ok(term.clone()),
        }
    }

    pub(super) fn fractional(&mut self, term: &Term) -> Result<Term> {
        if term.value.dtype.is_float() {
            return Ok(term.clone());
        }
        let dtype = if self.builder.as_scalar(&term.value).is_some() { DType::F64 } else { self.real };
        self.convert(term, dtype).map(Term::weak)
    }

    /// The type in which operands meet. Arithmetic on `constant` ones is exact, and rounded where it is used.
    pub(super) fn common_type(&self, terms: &[&Term], constant: bool) -> DType {
        let strong = terms.iter().filter(|term| !term.weak).map(|term| term.value.dtype);
        let widest = |a: DType, b: DType| if a == b { a } else { a.max(b).computed() };
        if let Some(float) = strong.clone().filter(|dtype| dtype.is_float()).reduce(widest) {
            return float;
        }
        if terms.iter().any(|term| term.value.dtype.is_float()) {
            return if constant { DType::F64 } else { self.real };
        }
        let holds = |dtype: DType, term: &Term| {
            let is_kept = |number: i64| dtype.wrap(number) == number && (number >= 0 || !dtype.is_unsigned());
            let fits = |number: Scalar| term.weak && is_kept(number.to_i64());
            term.value.dtype == dtype || self.builder.as_scalar(&term.value).is_some_and(fits)
        };
        let mut candidates = strong.chain(terms.iter().map(|term| term.value.dtype));
        candidates.find(|&dtype| terms.iter().all(|term| holds(dtype, term))).unwrap_or(DType::I64)
    }

    /// A plain number keeps the precision that it is computed in, rather than rounding to a 16-bit float.
    pub(super) fn convert(&mut self, term: &Term, dtype: DType) -> Result<Value> {
        match self.builder.as_scalar(&term.value).filter(|_| term.weak) {
            Some(number) => {
                self.builder.full(dtype, number.cast(term.value.dtype, dtype.computed()), &term.value.shape)
            }
            None => self.builder.cast(&term.value, dtype),
        }
    }
}
