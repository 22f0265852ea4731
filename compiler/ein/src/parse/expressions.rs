//! Expressions, from the loosest operator to the tightest.

use einfuse_core::{Func, Reduction, Scalar};

use super::{Context, Meaning, Parser};
use crate::diagnostic::{At, Diagnostic, Result, Span};
use crate::lexer::Token;
use crate::limits;
use crate::syntax::{Expr, Function, Index, Kind, LengthId, Operator, REDUCERS, Reducer};

type Level = [(&'static str, Operator)];

const COMPARISONS: &Level = &[
    ("<", Operator::Plain(Func::Lt)),
    ("<=", Operator::Plain(Func::Le)),
    (">", Operator::Swapped(Func::Lt)),
    (">=", Operator::Swapped(Func::Le)),
    ("==", Operator::Plain(Func::Eq)),
    ("!=", Operator::NotEqual),
];
const SUMS: &Level = &[("+", Operator::Plain(Func::Add)), ("-", Operator::Plain(Func::Sub))];
const PRODUCTS: &Level = &[
    ("*", Operator::Plain(Func::Mul)),
    ("/", Operator::Plain(Func::Div)),
    ("//", Operator::FloorDivide),
    ("%", Operator::Modulo),
];

impl<'s> Parser<'s> {
    pub(super) fn expression(&mut self) -> Result<Expr> {
        self.nested(|parser| parser.chain(&[("or", Operator::Plain(Func::Or))], Self::conjunction))
    }

    fn conjunction(&mut self) -> Result<Expr> {
        self.chain(&[("and", Operator::Plain(Func::And))], Self::comparison)
    }

    fn comparison(&mut self) -> Result<Expr> {
        if self.eat("not") {
            return self.prefixed(Func::Not, Self::comparison);
        }
        let left = self.sum()?;
        let Some(operator) = self.operator(COMPARISONS) else { return Ok(left) };
        let right = self.sum()?;
        if self.operator(COMPARISONS).is_some() {
            return Err(self.previous().error("comparisons do not chain").help("write `a < b and b < c`"));
        }
        Ok(Expr { span: left.span.to(right.span), kind: Kind::Chain(left.into(), vec![(operator, right)]) })
    }

    pub(super) fn sum(&mut self) -> Result<Expr> {
        self.chain(SUMS, Self::product)
    }

    fn product(&mut self) -> Result<Expr> {
        self.chain(PRODUCTS, Self::factor)
    }

    fn factor(&mut self) -> Result<Expr> {
        if self.eat("-") {
            return self.prefixed(Func::Neg, Self::factor);
        }
        let base = self.primary()?;
        if !self.eat("**") {
            return Ok(base);
        }
        let exponent = self.nested(Self::factor)?;
        let span = base.span.to(exponent.span);
        Ok(Expr { kind: Kind::Call(Function::Plain(Func::Pow), vec![base, exponent]), span })
    }

    pub(super) fn primary(&mut self) -> Result<Expr> {
        let (token, start) = (self.peek(), self.span());
        if !matches!(token, Token::Number(_) | Token::Name(_) | Token::Sign("(")) {
            let error = self.expected("a value");
            let help = "a statement goes on to the next line only inside brackets";
            return Err(if token == Token::Newline { error.help(help) } else { error });
        }
        self.advance();
        let kind = match token {
            Token::Number(number) => Kind::Number(number),
            Token::Name(name) if self.eat("(") => self.call(name, start)?,
            Token::Name(name) => self.named(name, start)?,
            _ => {
                let inner = self.expression()?;
                if !self.eat(")") {
                    return Err(self.after_expression("`)`"));
                }
                inner.kind
            }
        };
        Ok(Expr { kind, span: start.to(self.previous()) })
    }

    fn named(&mut self, name: &'s str, span: Span) -> Result<Kind> {
        let meaning = self.names.get(name).copied();
        if let Some((Meaning::Tensor { id, rank }, declared)) = meaning {
            let subscripts = self.subscripts()?;
            if subscripts.len() != rank {
                let message = format!("`{name}` has rank {rank}, but is read with rank {}", subscripts.len());
                let error = span.to(self.previous()).error(message).related(declared, "declared here");
                return Err(error.help("give one subscript for each axis"));
            }
            return Ok(Kind::Read(id, subscripts));
        }
        if self.peek() == Token::Sign("[") {
            return Err(self.unknown_tensor(name, span));
        }
        Ok(match (meaning.map(|found| found.0), name) {
            (Some(Meaning::Derived(id)), _) => Kind::Length(id),
            (Some(Meaning::Index(extent)), _) => Kind::Index(self.index(name, extent, span)?),
            (Some(_), _) => Kind::Dim(name.into()),
            (None, "inf") => Kind::Number(Scalar::Float(f64::INFINITY)),
            (None, "nan") => Kind::Number(Scalar::Float(f64::NAN)),
            (None, "pi") => Kind::Number(Scalar::Float(std::f64::consts::PI)),
            (None, "true" | "false") => Kind::Bool(name == "true"),
            (None, _) => return Err(self.unknown_name(name, span)),
        })
    }

    fn unknown_name(&self, name: &str, span: Span) -> Box<Diagnostic> {
        let help = match self.context {
            Context::Length => format!("declare it on an earlier line: `dim {name}`"),
            _ => format!("declare it on an earlier line: `index {name} < n` or `dim {name}`"),
        };
        let names = self.names.keys().copied().chain(["inf"]);
        span.error(format!("`{name}` is not declared")).help(help).suggest(name, names)
    }

    /// The position of an index in the scope. The left side puts it there.
    fn index(&mut self, name: &str, extent: LengthId, span: Span) -> Result<usize> {
        let symbol = name.into();
        match (self.scope.iter().rposition(|index| index.name == symbol), self.context) {
            (Some(position), _) => Ok(position),
            (None, Context::LeftSide) => self.bind(Index { name: symbol, extent }, span),
            (None, Context::Length) => Err(span
                .error(format!("a length cannot depend on the index `{name}`"))
                .help("use the full range, and mask with `where`")),
            (None, Context::RightSide) => Err(span
                .error(format!("index `{name}` is neither on the left side nor reduced"))
                .help(format!("add it to the left side, or put `sum({name})` before this product"))),
        }
    }

    fn bind(&mut self, index: Index, span: Span) -> Result<usize> {
        limits::INDICES.check(self.scope.len() + 1).at(span)?;
        self.scope.push(index);
        Ok(self.scope.len() - 1)
    }

    fn call(&mut self, name: &'s str, span: Span) -> Result<Kind> {
        if let Some(&(_, reducer)) = REDUCERS.iter().find(|reducer| reducer.0 == name) {
            return self.reduction(name, reducer);
        }
        let Some(&(_, function)) = self.functions.iter().find(|function| function.0 == name) else {
            return Err(self.unknown_function(name, span));
        };
        let arguments = self.arguments(")")?;
        if arguments.len() != function.arity() {
            let wanted = ["one argument", "two arguments", "three arguments"][function.arity() - 1];
            return Err(span
                .to(self.previous())
                .error(format!("`{name}` takes {wanted}, not {}", arguments.len())));
        }
        Ok(Kind::Call(function, arguments))
    }

    fn unknown_function(&self, name: &str, span: Span) -> Box<Diagnostic> {
        let error = span.error(format!("there is no function `{name}`"));
        match self.names.get(name) {
            Some((Meaning::Tensor { .. }, _)) => {
                error.help(format!("read a tensor with square brackets: `{name}[...]`"))
            }
            Some(_) => error.help(format!("a product is written `{name} * (...)`")),
            None if name == "softmax" => error.help("write it out: `exp(S[i, j] - logsumexp(j) S[i, j])`"),
            None => {
                let functions = self.functions.iter().map(|function| function.0.as_str());
                error.suggest(name, functions.chain(REDUCERS.map(|reducer| reducer.0)))
            }
        }
    }

    fn reduction(&mut self, name: &str, reducer: Reducer) -> Result<Kind> {
        let extremum = matches!(reducer, Reducer::Plain(Reduction::Max | Reduction::Min));
        let mut usage = format!("`{name}` takes indices, then what it reduces: `{name}(j) X[i, j]`");
        if extremum {
            usage += &format!("; of two values, write `{name}imum(a, b)`");
        }
        let outer = self.scope.len();
        let spans = self.list(|parser| parser.reduced_index(outer, &usage))?;
        self.expect(")").map_err(|error| error.help(&usage))?;
        if !matches!(self.peek(), Token::Number(_) | Token::Name(_) | Token::Sign("(" | "-")) {
            return Err(self.expected("a value to reduce").help(usage));
        }
        let operand = self.nested(Self::product)?;
        // Else `max(i, j) - 1` would quietly mean the greatest of many −1s.
        if let Some(idle) = (0..spans.len()).find(|n| extremum && !operand.mentions(outer + n)) {
            let index = self.scope[outer + idle].name;
            return Err(spans[idle].error(format!("what follows does not depend on `{index}`")).help(usage));
        }
        Ok(Kind::Reduce(reducer, self.scope.split_off(outer), operand.into()))
    }

    fn reduced_index(&mut self, outer: usize, usage: &str) -> Result<Span> {
        let (name, span) = self.name("an index").map_err(|error| error.help(usage))?;
        let index = match self.names.get(name) {
            Some(&(Meaning::Index(extent), _)) => Index { name: name.into(), extent },
            Some(_) => return Err(span.error(format!("`{name}` is not an index")).help(usage)),
            None if self.peek() == Token::Sign("(") => {
                return Err(span.error("expected an index").help(usage));
            }
            None => return Err(self.unknown_name(name, span)),
        };
        match self.scope.iter().rposition(|other| other.name == index.name) {
            Some(position) if position >= outer => {
                return Err(span.error(format!("`{name}` is listed twice")));
            }
            Some(position) => self.hidden.push((position, span)),
            None => {}
        }
        self.bind(index, span).map(|_| span)
    }

    fn chain(&mut self, level: &Level, operand: fn(&mut Self) -> Result<Expr>) -> Result<Expr> {
        let (first, mut rest) = (operand(self)?, Vec::new());
        while let Some(operator) = self.operator(level) {
            rest.push((operator, operand(self)?));
        }
        let span = first.span.to(self.previous());
        Ok(if rest.is_empty() { first } else { Expr { kind: Kind::Chain(first.into(), rest), span } })
    }

    fn operator(&mut self, level: &Level) -> Option<Operator> {
        level.iter().find(|(sign, _)| self.eat(sign)).map(|found| found.1)
    }

    fn prefixed(&mut self, func: Func, operand: fn(&mut Self) -> Result<Expr>) -> Result<Expr> {
        let start = self.previous();
        let operand = self.nested(operand)?;
        Ok(Expr { span: start.to(operand.span), kind: Kind::Call(Function::Plain(func), vec![operand]) })
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Result<Expr>) -> Result<Expr> {
        limits::NESTING.check(self.depth + 1).at(self.span())?;
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }
}
