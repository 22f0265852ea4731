//! Recursive descent over the tokens.

use super::lexer::{Token, tokens};
use super::{Function, Instruction, Module, Operand, Space, Statement, Type, Variable};
use crate::fault::{Result, ensure, fail};

pub fn parse(source: &str) -> Result<Module<'_>> {
    let mut parser = Parser { tokens: tokens(source), next: 0 };
    parser.module().map_err(|fault| {
        parser.next = parser.next.saturating_sub(1);
        fault.at(format_args!("PTX line {}", parser.line()))
    })
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    next: usize,
}

fn space(word: &str) -> Option<Space> {
    Some(match word {
        ".reg" => Space::Register,
        ".global" => Space::Global,
        ".const" => Space::Const,
        ".shared" => Space::Shared,
        ".local" => Space::Local,
        ".param" => Space::Param,
        _ => return None,
    })
}

fn number(text: &str) -> Option<Operand<'static>> {
    let digits = text.strip_suffix('U').unwrap_or(text);
    let integer = |digits, radix| u64::from_str_radix(digits, radix).ok().map(|n| Operand::Integer(n as i64));
    match digits.split_at_checked(2) {
        Some(("0x" | "0X", hex)) => integer(hex, 16),
        Some(("0b" | "0B", binary)) => integer(binary, 2),
        Some(("0f" | "0F", hex)) => u32::from_str_radix(hex, 16).ok().map(Operand::F32),
        Some(("0d" | "0D", hex)) => u64::from_str_radix(hex, 16).ok().map(Operand::F64),
        _ if digits.contains('.') => digits.parse().ok().map(|value: f64| Operand::F64(value.to_bits())),
        _ => integer(digits, if digits.starts_with('0') { 8 } else { 10 }),
    }
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &'a str {
        self.tokens.get(self.next).map_or("", |token| token.text)
    }

    fn line(&self) -> u32 {
        self.tokens.get(self.next).map_or(0, |token| token.line)
    }

    fn take(&mut self) -> Result<&'a str> {
        let text = self.peek();
        ensure!(!text.is_empty(), InvalidPtx, "the text ends too soon");
        self.next += 1;
        Ok(text)
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.peek() == text;
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result {
        let found = self.take()?;
        ensure!(found == text, InvalidPtx, "expected `{text}`, found `{found}`");
        Ok(())
    }

    fn skip_through(&mut self, end: &str) -> Result {
        while self.take()? != end {}
        Ok(())
    }

    fn skip_line(&mut self) {
        let line = self.line();
        while self.line() == line {
            self.next += 1;
        }
    }

    fn count(&mut self) -> Result<u32> {
        let text = self.take()?;
        match number(text) {
            Some(Operand::Integer(value @ 0..=0x7fff_ffff)) => Ok(value as u32),
            _ => fail!(InvalidPtx, "expected a count, found `{text}`"),
        }
    }

    fn module(&mut self) -> Result<Module<'a>> {
        let mut module = Module::default();
        while self.next < self.tokens.len() {
            match self.peek() {
                ".file" => self.skip_line(),
                word if space(word).is_some() => module.variables.extend(self.declaration()?),
                _ => match self.take()? {
                    ".version" => {
                        let (major, minor) = self.take()?.split_once('.').unwrap_or_default();
                        module.version = (major.parse().unwrap_or(0), minor.parse().unwrap_or(0));
                    }
                    ".target" => {
                        module.target = self.peek();
                        self.skip_line();
                    }
                    ".address_size" => self.expect("64")?,
                    ".section" => self.skip_through("}")?,
                    ".pragma" => self.skip_through(";")?,
                    ".visible" | ".extern" | ".weak" | ".common" => {}
                    kind @ (".entry" | ".func") => module.functions.extend(self.function(kind == ".entry")?),
                    other => fail!(InvalidPtx, "unknown directive `{other}`"),
                },
            }
        }
        Ok(module)
    }

    /// Gives nothing for a prototype.
    fn function(&mut self, is_entry: bool) -> Result<Option<Function<'a>>> {
        let (results, name, parameters) = (self.parameters()?, self.take()?, self.parameters()?);
        let mut directives = Vec::new();
        while self.peek().starts_with('.') {
            let (directive, mut values) = (self.take()?, Vec::new());
            while self.peek().starts_with(|c: char| c.is_ascii_digit()) {
                values.push(self.count()?);
                self.eat(",");
            }
            directives.push((directive, values));
        }
        if self.eat(";") {
            return Ok(None);
        }
        self.expect("{")?;
        Ok(Some(Function { name, is_entry, results, parameters, directives, body: self.scope()? }))
    }

    fn parameters(&mut self) -> Result<Vec<Variable<'a>>> {
        let mut parameters = Vec::new();
        if self.eat("(") {
            while !self.eat(")") {
                let (space, ty, align) = self.variable_type()?;
                parameters.push(self.variable(space, ty, align)?);
                self.eat(",");
            }
        }
        Ok(parameters)
    }

    fn variable_type(&mut self) -> Result<(Space, Type, u32)> {
        let word = self.take()?;
        let Some(space) = space(word) else { fail!(InvalidPtx, "expected a state space, found `{word}`") };
        let (mut ty, mut align, mut pointer) = (None, 1, false);
        while self.peek().starts_with('.') {
            for word in self.take()?.split('.').skip(1) {
                match word {
                    // After `.ptr` the words describe what is pointed at.
                    "align" if pointer => _ = self.count()?,
                    "align" => align = self.count()?,
                    "ptr" => pointer = true,
                    _ if pointer => {}
                    _ if Type::named(word).is_some() => ty = Type::named(word),
                    _ => fail!(InvalidPtx, "unknown `.{word}` in a declaration"),
                }
            }
        }
        let Some(ty) = ty else { fail!(InvalidPtx, "a declaration has no type") };
        Ok((space, ty, align.max(ty.bytes())))
    }

    fn variable(&mut self, space: Space, ty: Type, align: u32) -> Result<Variable<'a>> {
        let name = self.take()?;
        let mut variable = Variable { name, space, ty, align, length: 1, family: None, initial: Vec::new() };
        if self.eat("<") {
            variable.family = Some(self.count()?);
            self.expect(">")?;
        }
        while self.eat("[") {
            let length = if self.peek() == "]" { 0 } else { self.count()? };
            variable.length = variable.length.saturating_mul(length);
            self.expect("]")?;
        }
        if self.eat("=") {
            variable.initial = match self.operand()? {
                Operand::List(values) => values,
                value => vec![value],
            };
            variable.length = variable.length.max(variable.initial.len() as u32);
        }
        Ok(variable)
    }

    fn declaration(&mut self) -> Result<Vec<Variable<'a>>> {
        let (space, ty, align) = self.variable_type()?;
        let mut variables = vec![self.variable(space, ty, align)?];
        while self.eat(",") {
            variables.push(self.variable(space, ty, align)?);
        }
        self.expect(";")?;
        Ok(variables)
    }

    fn scope(&mut self) -> Result<Vec<Statement<'a>>> {
        let mut body = Vec::new();
        while !self.eat("}") {
            match self.peek() {
                ".loc" => self.skip_line(),
                ".pragma" | ";" => self.skip_through(";")?,
                word if space(word).is_some() => {
                    body.extend(self.declaration()?.into_iter().map(Statement::Declare))
                }
                _ => body.push(self.statement()?),
            }
        }
        Ok(body)
    }

    fn statement(&mut self) -> Result<Statement<'a>> {
        if self.eat("{") {
            return Ok(Statement::Scope(self.scope()?));
        }
        let line = self.line();
        let guard = if self.eat("@") { Some(self.operand()?) } else { None };
        let word = self.take()?;
        Ok(if !self.eat(":") {
            Statement::Instruction(Instruction { line, guard, opcode: word, operands: self.list(";")? })
        } else if self.eat(".branchtargets") {
            Statement::BranchTargets(word, self.list(";")?)
        } else {
            Statement::Label(word)
        })
    }

    fn list(&mut self, end: &str) -> Result<Vec<Operand<'a>>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            let item = self.operand()?;
            items.push(if self.eat("|") { Operand::List(vec![item, self.operand()?]) } else { item });
        }
        Ok(items)
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        Ok(match self.take()? {
            "{" => Operand::List(self.list("}")?),
            "(" => Operand::List(self.list(")")?),
            "[" => Operand::Address(self.list("]")?),
            "!" => Operand::Not(self.take()?),
            "-" => match self.operand()? {
                Operand::Integer(value) => Operand::Integer(value.wrapping_neg()),
                Operand::F32(bits) => Operand::F32(bits ^ 1 << 31),
                Operand::F64(bits) => Operand::F64(bits ^ 1 << 63),
                _ => fail!(InvalidPtx, "only a number can be negated"),
            },
            // Addresses of global variables are generic already.
            "generic" if self.eat("(") => {
                let name = self.take()?;
                self.expect(")")?;
                Operand::Name(name, self.offset()?)
            }
            text if text.starts_with(|c: char| c.is_ascii_digit()) => match number(text) {
                Some(Operand::Integer(value)) => Operand::Integer(value.wrapping_add(self.offset()?)),
                Some(value) => value,
                None => fail!(InvalidPtx, "`{text}` is not a number"),
            },
            name => Operand::Name(name, self.offset()?),
        })
    }

    fn offset(&mut self) -> Result<i64> {
        if !self.eat("+") && self.peek() != "-" {
            return Ok(0);
        }
        let Operand::Integer(offset) = self.operand()? else {
            fail!(InvalidPtx, "an offset must be a constant")
        };
        Ok(offset)
    }
}
