//! Subscripts as affine functions of the indices' digits.

use einfuse_core::{Affine, Axis, Dim, Func, Scalar};
use einfuse_ir::{Facts, Space};

use super::Lowering;
use crate::diagnostic::{At, Diagnostic, Result, Span};
use crate::syntax::{Expr, Function, Kind, Operator, check_length};

/// Subscripts over indices that have been split wherever `//` or `%` divides one evenly.
pub struct Digits {
    /// Row-major over these is row-major over the indices.
    pub extents: Vec<Dim>,
    /// The position in the scope of each digit's index.
    pub owners: Vec<usize>,
    pub coordinates: Vec<Affine>,
}

impl Lowering<'_, '_> {
    /// The value of an expression that mentions no index.
    pub(super) fn length(&mut self, expr: &Expr) -> Result<Dim> {
        let affine = self.affine(expr, &mut Space::new(&Facts::default()))?;
        affine.map(|affine| affine.offset).ok_or_else(|| not_affine(expr.span))
    }

    /// `None` if a subscript reads a tensor, or divides an index unevenly.
    pub(super) fn digits(&mut self, shape: &[Dim], subscripts: &[Expr]) -> Result<Option<Digits>> {
        let facts = self.builder.graph().facts.clone();
        let mut space = Space::new(&facts);
        let indices = space.add_all(shape);
        let affines = subscripts.iter().map(|subscript| self.affine(subscript, &mut space));
        let affines: Vec<Option<Affine>> = affines.collect::<Result<_>>()?;
        let leaves = space.leaves(&indices);
        let number = |leaf: Axis| leaves.iter().position(|&other| other == leaf);
        let coordinates = affines.into_iter().map(|affine| Some(space.normal(&affine?).renumber(number)));
        Ok(coordinates.collect::<Option<_>>().map(|coordinates| Digits {
            extents: leaves.iter().map(|&leaf| space.extent(leaf).clone()).collect(),
            owners: indices.iter().flat_map(|&index| vec![index; space.leaves(&[index]).len()]).collect(),
            coordinates,
        }))
    }

    fn affine(&mut self, expr: &Expr, space: &mut Space) -> Result<Option<Affine>> {
        let affine = match &expr.kind {
            Kind::Number(Scalar::Int(number)) => Some(Affine::constant(*number)),
            Kind::Dim(name) => Some(Affine::constant(self.builder.dim(&Dim::named(*name)))),
            Kind::Length(id) => Some(Affine::constant(&self.lengths[*id])),
            Kind::Index(index) => Some(Affine::axis(*index)),
            Kind::Read(..) => None,
            Kind::Call(Function::Plain(Func::Neg), operand) => {
                self.affine(&operand[0], space)?.map(|x| &x * -1)
            }
            Kind::Chain(first, rest) => {
                let mut left = self.affine(first, space)?;
                for (operator, next) in rest {
                    let (span, right) = (first.span.to(next.span), self.affine(next, space)?);
                    left = match left.zip(right) {
                        Some((left, right)) => self.combine(*operator, left, &right, space, span)?,
                        None => None,
                    };
                    check(&left, span)?;
                }
                left
            }
            _ => return Err(not_affine(expr.span)),
        };
        check(&affine, expr.span).map(|()| affine)
    }

    fn combine(
        &mut self,
        operator: Operator,
        left: Affine,
        right: &Affine,
        space: &mut Space,
        span: Span,
    ) -> Result<Option<Affine>> {
        Ok(match operator {
            Operator::Plain(Func::Add) => Some(left + right),
            Operator::Plain(Func::Sub) => Some(left - right),
            Operator::Plain(Func::Mul) if right.is_constant() => Some(&left * &right.offset),
            Operator::Plain(Func::Mul) if left.is_constant() => Some(right * &left.offset),
            Operator::Plain(Func::Div) => {
                return Err(span.error("`/` gives a fraction, not a subscript").help("write `//`"));
            }
            Operator::FloorDivide | Operator::Modulo if right.is_constant() => {
                let divisor = &right.offset;
                if !self.builder.is_less(&Dim::ZERO, divisor) {
                    let size = self.builder.size_of(divisor);
                    return Err(span.error(format!("the divisor is {size}, and must be positive")));
                }
                let parts = if left.is_constant() {
                    let quotient = self.builder.div_floor(&left.offset, divisor).at(span)?;
                    Some((Affine::constant(&quotient), Affine::constant(left.offset - quotient * divisor)))
                } else {
                    space.divide(&left, divisor)
                };
                parts.map(|(quotient, rest)| if operator == Operator::Modulo { rest } else { quotient })
            }
            _ => return Err(not_affine(span)),
        })
    }

    /// The least and greatest values at the requested sizes.
    pub(super) fn reach(&self, coordinate: &Affine, extents: &[Dim]) -> (i64, i64) {
        let offset = self.builder.size_of(&coordinate.offset);
        coordinate.terms().iter().fold((offset, offset), |(least, greatest), (digit, stride)| {
            let step = self.builder.size_of(&(stride * (&extents[*digit] - 1)));
            (least.saturating_add(step.min(0)), greatest.saturating_add(step.max(0)))
        })
    }
}

fn check(affine: &Option<Affine>, span: Span) -> Result<()> {
    affine.iter().flat_map(Affine::dims).try_for_each(|length| check_length(length, span))
}

fn not_affine(span: Span) -> Box<Diagnostic> {
    span.error("a subscript must be affine in the indices, with `//` and `%` by constants")
        .help("to read at other positions, define them as an integer tensor `P`, and write `X[P[i]]`")
}
