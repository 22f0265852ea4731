//! Parses statements, resolving names as it goes: each is declared before it is used.

mod declarations;
mod expressions;

use einfuse_core::{Dim, Symbol};
use indexmap::IndexMap;

use crate::diagnostic::{At, Diagnostic, Result, Span};
use crate::lexer::{self, Token};
use crate::syntax::{Definition, Expr, Function, Index, LengthId, Module, Statement, TensorId};

const KEYWORDS: [&str; 4] = ["dim", "input", "index", "output"];

pub fn module(text: &str) -> Result<Module> {
    let mut parser = Parser { tokens: lexer::tokens(text)?, functions: Function::all(), ..Parser::default() };
    while parser.peek() != Token::End {
        if parser.peek() != Token::Newline {
            parser.statement()?;
        }
        parser.end_of_line()?;
    }
    if parser.module.outputs.is_empty() {
        let error = parser.span().error("the program has no output");
        return Err(error.help("put `output` before a definition, as in `output Y[i] = 2 * X[i]`"));
    }
    Ok(parser.module)
}

#[derive(Clone, Copy)]
enum Meaning {
    Dim,
    /// A dimension that follows from others.
    Derived(LengthId),
    Index(LengthId),
    Tensor {
        id: TensorId,
        rank: usize,
    },
}

/// What it means to mention an index that is not in scope.
#[derive(Clone, Copy, Default)]
enum Context {
    #[default]
    Length,
    LeftSide,
    RightSide,
}

#[derive(Default)]
struct Parser<'s> {
    tokens: Vec<(Token<'s>, Span)>,
    position: usize,
    functions: Vec<(String, Function)>,
    names: IndexMap<&'s str, (Meaning, Span)>,
    /// Each length as a polynomial in the dimensions, if it is one.
    lengths: Vec<Option<Dim>>,
    tensors: usize,
    module: Module,

    context: Context,
    scope: Vec<Index>,
    /// Positions in the scope that a reduction of the current statement has hidden.
    hidden: Vec<(usize, Span)>,
    depth: usize,
}

impl<'s> Parser<'s> {
    fn statement(&mut self) -> Result<()> {
        self.context = Context::Length;
        self.scope.clear();
        self.hidden.clear();
        if self.peek() == Token::Sign("//") {
            return Err(self.expected("a statement").help("a comment starts with `#`"));
        }
        let (word, span) = self.name("a statement")?;
        match (word, self.peek()) {
            (_, Token::Sign("[" | "=")) => self.definition(word, span).map(drop),
            ("dim", _) => self.list(Self::dim).map(drop),
            ("index", _) => self.list(Self::indices).map(drop),
            ("input", _) => self.list(Self::inputs).map(drop),
            ("output", _) => self.list(Self::output).map(drop),
            _ => Err(span
                .error(format!("`{word}` does not start a statement"))
                .help("start with `dim`, `input`, `index`, `output`, or a definition such as `Y[i] = ...`")
                .suggest(word, KEYWORDS)),
        }
    }

    fn output(&mut self) -> Result<()> {
        let (name, span) = self.name("the output's name")?;
        let id = match (self.peek(), self.names.get(name)) {
            (Token::Sign("[" | "="), _) => self.definition(name, span)?,
            (_, Some(&(Meaning::Tensor { id, .. }, _))) => id,
            _ => return Err(self.unknown_tensor(name, span)),
        };
        if let Some(&(_, earlier)) = self.module.outputs.iter().find(|output| output.0 == id) {
            return Err(span.error(format!("`{name}` is already an output")).related(earlier, "since here"));
        }
        self.module.signature.outputs.push(name.into());
        self.module.outputs.push((id, span));
        Ok(())
    }

    fn definition(&mut self, name: &'s str, name_span: Span) -> Result<TensorId> {
        self.scope.clear();
        self.context = Context::LeftSide;
        let subscripts = self.subscripts()?;
        let span = name_span.to(self.previous());
        if self.peek() == Token::Sign("+") {
            return Err(self.expected("`=`").help("to add over an index, write `= sum(k) ...`"));
        }
        self.expect("=")?;
        self.context = Context::RightSide;
        let value = self.expression()?;
        let idle = |&&(index, _): &&(usize, Span)| index < self.scope.len() && !value.mentions(index);
        if let Some(&(index, reduced)) = self.hidden.iter().find(idle) {
            let index = self.scope[index].name;
            return Err(reduced
                .error(format!("`{index}` is reduced away, but is also on the left side"))
                .help(format!("remove `{index}` from the left side, or reduce over another index")));
        }
        let (rank, indices) = (subscripts.len(), std::mem::take(&mut self.scope));
        let definition = Definition { name: Symbol::new(name), span, indices, subscripts, value };
        self.tensor(name, name_span, rank, Statement::Define(definition))
    }

    fn tensor(&mut self, name: &'s str, span: Span, rank: usize, statement: Statement) -> Result<TensorId> {
        let id = self.tensors;
        self.declare(name, span, Meaning::Tensor { id, rank })?;
        self.tensors += 1;
        self.module.statements.push(statement);
        Ok(id)
    }

    fn declare(&mut self, name: &'s str, span: Span, meaning: Meaning) -> Result<()> {
        match self.names.insert(name, (meaning, span)) {
            Some((_, earlier)) => Err(span
                .error(format!("`{name}` is declared twice"))
                .related(earlier, "first declared here")
                .help("give one of them another name")),
            None => Ok(()),
        }
    }

    fn names_where(&self, wanted: fn(&Meaning) -> bool) -> impl Iterator<Item = &'s str> {
        self.names.iter().filter(move |(_, (meaning, _))| wanted(meaning)).map(|(name, _)| *name)
    }

    fn unknown_tensor(&self, name: &str, span: Span) -> Box<Diagnostic> {
        span.error(format!("there is no tensor `{name}`"))
            .help(format!("define it on an earlier line, or declare it with `input {name}: f32[...]`"))
            .suggest(name, self.names_where(|meaning| matches!(meaning, Meaning::Tensor { .. })))
    }

    /// A list in square brackets, which may be empty or left out.
    fn subscripts(&mut self) -> Result<Vec<Expr>> {
        if self.eat("[") { self.arguments("]") } else { Ok(Vec::new()) }
    }

    fn arguments(&mut self, closer: &'static str) -> Result<Vec<Expr>> {
        let mut arguments = Vec::new();
        while !self.eat(closer) {
            arguments.push(self.expression()?);
            if !self.eat(",") && self.peek() != Token::Sign(closer) {
                return Err(self.after_expression(&format!("`,` or `{closer}`")));
            }
        }
        Ok(arguments)
    }

    /// One or more items with commas between them.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            self.check_limits()?;
            items.push(item(self)?);
        }
        self.check_limits().map(|()| items)
    }

    fn check_limits(&self) -> Result<()> {
        self.module.signature.check_limits().at(self.previous())
    }

    fn end_of_line(&mut self) -> Result<()> {
        if self.peek() != Token::Newline {
            return Err(self.after_expression("the end of the line"));
        }
        self.advance();
        Ok(())
    }

    fn after_expression(&self, wanted: &str) -> Box<Diagnostic> {
        let error = self.expected(wanted);
        match self.peek() {
            Token::Name(_) | Token::Number(_) | Token::Sign("(") => {
                error.help("an operator or a comma is missing before this; a product is written `a * b`")
            }
            Token::Sign("=") => error.help("a comparison is written `==`"),
            Token::Sign("[") => error.help("subscripts follow a tensor's name, in one list: `X[i, j]`"),
            _ => error,
        }
    }

    fn peek(&self) -> Token<'s> {
        self.tokens[self.position].0
    }

    fn span(&self) -> Span {
        self.tokens[self.position].1
    }

    fn previous(&self) -> Span {
        self.tokens[self.position.saturating_sub(1)].1
    }

    fn advance(&mut self) {
        self.position = (self.position + 1).min(self.tokens.len() - 1);
    }

    fn eat(&mut self, sign: &'static str) -> bool {
        let found = self.peek() == Token::Sign(sign);
        if found {
            self.advance();
        }
        found
    }

    fn expect(&mut self, sign: &'static str) -> Result<()> {
        if self.eat(sign) { Ok(()) } else { Err(self.expected(&format!("`{sign}`"))) }
    }

    fn name(&mut self, wanted: &str) -> Result<(&'s str, Span)> {
        let Token::Name(name) = self.peek() else { return Err(self.expected(wanted)) };
        self.advance();
        Ok((name, self.previous()))
    }

    fn expected(&self, wanted: &str) -> Box<Diagnostic> {
        self.span().error(format!("expected {wanted}, found {}", self.peek()))
    }
}
