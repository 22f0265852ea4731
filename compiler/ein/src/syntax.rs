//! A program with its names resolved.

use einfuse_core::{Atom, DType, Dim, Func, Reduction, Scalar, Symbol};
use einfuse_ir::Signature;

use crate::diagnostic::{Result, Span};

/// The number of a [`Statement::Length`], among those.
pub type LengthId = usize;
/// The number of a [`Statement::Input`] or [`Statement::Define`], among those.
pub type TensorId = usize;

#[derive(Debug, Default)]
pub struct Module {
    pub signature: Signature,
    pub statements: Vec<Statement>,
    /// In the signature's order.
    pub outputs: Vec<(TensorId, Span)>,
}

#[derive(Debug)]
pub enum Statement {
    /// The extent of an index, or a dimension that follows from others.
    Length(Expr),
    Input {
        position: usize,
        pad: Option<Scalar>,
    },
    Define(Definition),
}

#[derive(Debug)]
pub struct Definition {
    pub name: Symbol,
    /// The left side.
    pub span: Span,
    /// The indices on the left side, which are the first in scope.
    pub indices: Vec<Index>,
    pub subscripts: Vec<Expr>,
    pub value: Expr,
}

#[derive(Clone, Copy, Debug)]
pub struct Index {
    pub name: Symbol,
    pub extent: LengthId,
}

#[derive(Debug)]
pub struct Expr {
    pub kind: Kind,
    pub span: Span,
}

#[derive(Debug)]
pub enum Kind {
    Number(Scalar),
    Bool(bool),
    Dim(Symbol),
    Length(LengthId),
    /// A position among the indices in scope, outermost first.
    Index(usize),
    Read(TensorId, Vec<Expr>),
    Call(Function, Vec<Expr>),
    /// Applied from the left. It is flat, so that a long sum does not make a deep tree.
    Chain(Box<Expr>, Vec<(Operator, Expr)>),
    /// Brings the indices into scope for its operand.
    Reduce(Reducer, Vec<Index>, Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Plain(Func),
    /// The function is applied with its operands exchanged.
    Swapped(Func),
    NotEqual,
    FloorDivide,
    Modulo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Plain(Func),
    Relu,
    Rsqrt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reducer {
    Plain(Reduction),
    Mean,
    LogSumExp,
}

pub const REDUCERS: [(&str, Reducer); 6] = [
    ("sum", Reducer::Plain(Reduction::Sum)),
    ("prod", Reducer::Plain(Reduction::Product)),
    ("max", Reducer::Plain(Reduction::Max)),
    ("min", Reducer::Plain(Reduction::Min)),
    ("mean", Reducer::Mean),
    ("logsumexp", Reducer::LogSumExp),
];

impl Function {
    /// Every function, by name. A type's name converts to it.
    pub fn all() -> Vec<(String, Self)> {
        use Func::*;
        let named = [
            Abs, IsNan, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Erf, Sigmoid, Sin, Cos, Tan, Asin,
            Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh, Pow,
        ];
        let others = [
            ("where", Self::Plain(Select)),
            ("maximum", Self::Plain(Max)),
            ("minimum", Self::Plain(Min)),
            ("relu", Self::Relu),
            ("rsqrt", Self::Rsqrt),
        ];
        let named =
            named.into_iter().chain(DType::ALL.map(Cast)).map(|func| (func.name(), Self::Plain(func)));
        named.chain(others.map(|(name, function)| (name.into(), function))).collect()
    }

    pub fn arity(self) -> usize {
        if let Self::Plain(func) = self { func.arity() } else { 1 }
    }
}

impl Expr {
    /// Whether the index at this position in the scope is mentioned.
    pub fn mentions(&self, index: usize) -> bool {
        match &self.kind {
            Kind::Number(_) | Kind::Bool(_) | Kind::Dim(_) | Kind::Length(_) => false,
            Kind::Index(other) => *other == index,
            Kind::Read(_, operands) | Kind::Call(_, operands) => operands.iter().any(|x| x.mentions(index)),
            Kind::Chain(first, rest) => first.mentions(index) || rest.iter().any(|(_, x)| x.mentions(index)),
            Kind::Reduce(_, _, operand) => operand.mentions(index),
        }
    }
}

/// Refuses a length that has grown absurd, as repeated squaring would make it, before it grows further.
pub fn check_length(length: &Dim, span: Span) -> Result<()> {
    const MOST_TERMS: usize = 32;
    const HIGHEST_DEGREE: usize = 8;
    let plain = |(names, coefficient): (&[Atom], i64)| {
        names.len() <= HIGHEST_DEGREE && coefficient.unsigned_abs() <= 1 << 48
    };
    if length.terms().count() > MOST_TERMS || !length.terms().all(plain) {
        return Err(span.error("this length is too large or too involved"));
    }
    Ok(())
}
