//! Lowers statements to the IR.
//!
//! A value has one axis for each index in scope, of length 1 if it does not mention that index. Broadcasting
//! then computes each subexpression over only its own indices.

mod arithmetic;
mod left_side;
mod reads;
mod subscripts;

use einfuse_core::{Affine, DType, Dim, Reduction, Scalar, Symbol};
use einfuse_ir::{Builder, Origin, Value};

use self::arithmetic::Term;
use crate::diagnostic::{At, Result, Span};
use crate::syntax::{Definition, Expr, Index, Kind, Module, Reducer, Statement};

pub fn module(module: &Module, builder: &mut Builder, inputs: &[Value]) -> Result<Vec<Value>> {
    let real = if inputs.iter().any(|input| input.dtype == DType::F64) { DType::F64 } else { DType::F32 };
    let mut lowering =
        Lowering { builder, real, lengths: Vec::new(), tensors: Vec::new(), scope: Vec::new() };
    for statement in &module.statements {
        match statement {
            Statement::Length(length) => lowering.declare_length(length)?,
            &Statement::Input { position, pad } => {
                let name = module.signature.inputs[position].name;
                let term = Term::strong(inputs[position].clone());
                lowering.tensors.push(Named { name, term, pad, is_input: true });
            }
            Statement::Define(definition) => lowering.define(definition)?,
        }
    }
    let outputs = module.outputs.iter().map(|&(id, span)| {
        let term = lowering.tensors[id].term.clone();
        let dtype = if term.weak && term.value.dtype.is_float() { real } else { term.value.dtype };
        lowering.convert(&term, dtype).at(span)
    });
    outputs.collect()
}

#[derive(Clone)]
struct Named {
    name: Symbol,
    term: Term,
    pad: Option<Scalar>,
    is_input: bool,
}

struct Lowering<'b, 'r> {
    builder: &'b mut Builder<'r>,
    /// The type of a fraction that no tensor gives a type to.
    real: DType,
    lengths: Vec<Dim>,
    tensors: Vec<Named>,
    scope: Vec<Index>,
}

impl Lowering<'_, '_> {
    fn declare_length(&mut self, expr: &Expr) -> Result<()> {
        let length = self.length(expr)?;
        if !self.builder.equate(&length, &Dim::ZERO).at(expr.span)?
            && !self.builder.is_less(&Dim::ZERO, &length)
        {
            let size = self.builder.size_of(&length);
            return Err(expr.span.error(format!("this length is {size}, and cannot be negative")));
        }
        self.lengths.push(length);
        Ok(())
    }

    fn define(&mut self, definition: &Definition) -> Result<()> {
        let name = definition.name;
        self.builder.set_origin(Origin { name, operator: "definition".into(), scope: None });
        self.scope.clone_from(&definition.indices);
        let Term { value, weak } = self.term(&definition.value)?;
        let value = self.arrange(definition, &value)?;
        self.builder.name(&value, name);
        self.tensors.push(Named { name, term: Term { value, weak }, pad: None, is_input: false });
        self.scope.clear();
        Ok(())
    }

    fn term(&mut self, expr: &Expr) -> Result<Term> {
        let span = expr.span;
        match &expr.kind {
            Kind::Number(number) => self.number(*number).at(span),
            Kind::Bool(truth) => {
                self.builder.full(DType::Bool, (*truth).into(), &[]).map(Term::strong).at(span)
            }
            Kind::Dim(_) | Kind::Length(_) => {
                let length = self.length(expr)?;
                Ok(Term::weak(self.builder.length(&length)))
            }
            Kind::Index(index) => {
                let shape = self.shape_where(|other| other == *index);
                self.builder.index(&shape, &Affine::axis(*index)).map(Term::weak).at(span)
            }
            Kind::Read(tensor, subscripts) => self.read(&self.tensors[*tensor].clone(), subscripts, span),
            Kind::Call(function, arguments) => {
                let arguments: Vec<Term> = arguments.iter().map(|x| self.term(x)).collect::<Result<_>>()?;
                self.call(*function, &arguments).at(span)
            }
            Kind::Chain(first, rest) => rest.iter().try_fold(self.term(first)?, |left, (operator, next)| {
                let right = self.term(next)?;
                self.operate(*operator, &left, &right).at(first.span.to(next.span))
            }),
            Kind::Reduce(reducer, indices, operand) => self.reduce(*reducer, indices, operand, span),
        }
    }

    fn reduce(&mut self, reducer: Reducer, indices: &[Index], operand: &Expr, span: Span) -> Result<Term> {
        let outer = self.scope.len();
        self.scope.extend(indices);
        let term = self.term(operand)?;
        let shape = self.shape_where(|index| index >= outer || operand.mentions(index));
        self.scope.truncate(outer);

        let term = match reducer {
            Reducer::Plain(Reduction::Max | Reduction::Min) => Ok(term),
            Reducer::Plain(_) => self.numeric(&term),
            Reducer::Mean | Reducer::LogSumExp => self.fractional(&term),
        };
        let axes: Vec<usize> = (outer..shape.len()).collect();
        let reduced = term.and_then(|term| {
            let dtype = self.common_type(&[&term], false);
            let value = self.convert(&term, dtype)?;
            let spread = self.builder.broadcast(&value, &shape)?;
            let reduced = match reducer {
                Reducer::Plain(reduction) => self.builder.reduce(reduction, &spread, &axes),
                Reducer::Mean => self.builder.mean(&spread, &axes),
                Reducer::LogSumExp => self.builder.log_sum_exp(&spread, &axes),
            };
            Ok(Term { value: self.builder.reshape(&reduced?, &shape[..outer])?, weak: term.weak })
        });
        reduced.at(span)
    }

    /// The shape of a value that varies along these indices only.
    fn shape_where(&self, varies: impl Fn(usize) -> bool) -> Vec<Dim> {
        let extent = |n: usize| if varies(n) { self.lengths[self.scope[n].extent].clone() } else { Dim::ONE };
        (0..self.scope.len()).map(extent).collect()
    }
}
