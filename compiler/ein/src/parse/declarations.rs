//! `dim`, `index` and `input`.

use einfuse_core::{DType, Dim, Func, Scalar};
use einfuse_ir::{InputSpec, limits};

use super::{Meaning, Parser};
use crate::diagnostic::{At, Result, Span};
use crate::lexer::Token;
use crate::syntax::{Expr, Function, Kind, LengthId, Operator, Statement, check_length};

impl Parser<'_> {
    pub(super) fn dim(&mut self) -> Result<()> {
        let (name, span) = self.name("a dimension's name")?;
        let mut value = None;
        if self.eat("=") {
            let length = self.sum()?;
            value = self.polynomial(&length)?.and_then(|length| length.as_const());
            match value {
                Some(..0) => return Err(length.span.error("a dimension cannot be negative")),
                Some(_) => {}
                None => {
                    let derived = self.length(length)?;
                    return self.declare(name, span, Meaning::Derived(derived));
                }
            }
        }
        self.module.signature.dims.push((name.into(), value));
        self.declare(name, span, Meaning::Dim)
    }

    /// `i, j < n`.
    pub(super) fn indices(&mut self) -> Result<()> {
        let names = self.list(|parser| parser.name("an index's name"))?;
        if !self.eat("<") {
            let help = format!("an index counts from 0 to below a length: `index {} < n`", names[0].0);
            return Err(self.expected("`<`").help(help));
        }
        let extent = self.sum()?;
        let extent = self.length(extent)?;
        names.into_iter().try_for_each(|(name, span)| self.declare(name, span, Meaning::Index(extent)))
    }

    /// `K, V: f32[n, d] pad 0`.
    pub(super) fn inputs(&mut self) -> Result<()> {
        let names = self.list(|parser| parser.name("an input's name"))?;
        if !self.eat(":") {
            let help = format!("give a type and a shape: `input {}: f32[rows, columns]`", names[0].0);
            return Err(self.expected("`:`").help(help));
        }
        let dtype = self.dtype()?;
        let extents = self.subscripts()?;
        limits::RANK.check(extents.len()).at(self.previous())?;
        let shape: Vec<Dim> =
            extents.iter().map(|extent| self.input_extent(extent)).collect::<Result<_>>()?;
        let pad = if self.peek() == Token::Name("pad") { Some(self.pad(dtype)?) } else { None };
        for (name, span) in names {
            let position = self.module.signature.inputs.len();
            self.tensor(name, span, shape.len(), Statement::Input { position, pad })?;
            self.module.signature.inputs.push(InputSpec { name: name.into(), dtype, shape: shape.clone() });
            self.check_limits()?;
        }
        Ok(())
    }

    fn dtype(&mut self) -> Result<DType> {
        let (name, span) = self.name("a type, such as `f32`")?;
        DType::ALL.into_iter().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let names = DType::ALL.map(DType::name);
            let short = name.replace("float", "f").replace("uint", "u").replace("int", "i");
            span.error(format!("there is no type `{name}`"))
                .help(format!("the types are {}", names.join(", ")))
                .suggest(&short, names.into_iter().rev())
        })
    }

    fn pad(&mut self, dtype: DType) -> Result<Scalar> {
        self.advance();
        let sign = if self.eat("-") { -1 } else { 1 };
        let operand = self.primary()?;
        let value = match operand.kind {
            Kind::Number(Scalar::Int(value)) => Scalar::Int(sign * value),
            Kind::Number(Scalar::Float(value)) => Scalar::Float(sign as f64 * value),
            Kind::Bool(value) if sign == 1 => value.into(),
            _ => {
                return Err(operand
                    .span
                    .error("padding must be a number")
                    .help("write `pad 0` or `pad -inf`"));
            }
        };
        let held = value.cast(DType::I64, dtype);
        if !dtype.is_float() && held.to_f64() != value.to_f64() {
            return Err(operand.span.error(format!("{dtype} cannot hold {value}")));
        }
        Ok(held)
    }

    fn input_extent(&self, extent: &Expr) -> Result<Dim> {
        let length = self.polynomial(extent)?.ok_or_else(|| {
            let error = extent.span.error("an input's shape cannot divide a dimension");
            error.help("make the quotient a dimension, and write the whole as a product of it")
        })?;
        if length.as_const().is_some_and(i64::is_negative) {
            let error = extent.span.error("a length cannot be negative");
            return Err(error.help("for a length that varies, declare a dimension with `dim`"));
        }
        Ok(length)
    }

    fn length(&mut self, length: Expr) -> Result<LengthId> {
        self.lengths.push(self.polynomial(&length)?);
        self.module.statements.push(Statement::Length(length));
        Ok(self.lengths.len() - 1)
    }

    /// Checks that this is a length. It is `None` if its division has to wait for the sizes.
    fn polynomial(&self, expr: &Expr) -> Result<Option<Dim>> {
        let refusal = |span: Span| {
            let error = span.error("a length must be a whole number");
            error.help("build it from integers and dimensions with `+`, `-`, `*`, `//` and `%`")
        };
        let length = match &expr.kind {
            Kind::Number(Scalar::Int(number)) => Some(Dim::new(*number)),
            Kind::Dim(name) => Some(Dim::named(*name)),
            Kind::Length(id) => self.lengths[*id].clone(),
            Kind::Call(Function::Plain(Func::Neg), operand) => self.polynomial(&operand[0])?.map(|dim| -dim),
            Kind::Chain(first, rest) => {
                rest.iter().try_fold(self.polynomial(first)?, |left, (operator, next)| {
                    let pair = left.zip(self.polynomial(next)?);
                    let numbers =
                        pair.as_ref().and_then(|(a, b)| a.as_const().zip(b.as_const().filter(|&b| b > 0)));
                    let result = match operator {
                        Operator::Plain(Func::Add) => pair.map(|(a, b)| a + b),
                        Operator::Plain(Func::Sub) => pair.map(|(a, b)| a - b),
                        Operator::Plain(Func::Mul) => pair.map(|(a, b)| a * b),
                        Operator::FloorDivide => numbers.map(|(a, b)| Dim::new(a.div_euclid(b))),
                        Operator::Modulo => numbers.map(|(a, b)| Dim::new(a.rem_euclid(b))),
                        _ => return Err(refusal(expr.span)),
                    };
                    result.iter().try_for_each(|length| check_length(length, expr.span)).map(|()| result)
                })?
            }
            _ => return Err(refusal(expr.span)),
        };
        length.iter().try_for_each(|length| check_length(length, expr.span)).map(|()| length)
    }
}
