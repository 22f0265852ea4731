//! Turns an entry into flat code: resolves names and labels, lays out variables and inlines every call.

use std::collections::HashMap;

use super::order;
use crate::fault::{Result, ensure, fail};
use crate::machine::registers::{Register, Slot};
use crate::machine::shared::SHARED_START;
use crate::machine::{Condition, Instruction, Kernel, Op};
use crate::ptx::{self, Function, Module, Operand, Space, Statement, Type, Variable};

/// The addresses of a module's `.global` and `.const` variables.
pub type Globals = HashMap<String, u64>;

const MAX_CALL_DEPTH: usize = 16;

#[derive(Clone, Copy)]
pub(super) enum Binding<'a> {
    Register(Register, Type),
    /// `%r<N>`, whose members get slots when they are first used.
    Family(Type, u32),
    Variable(Space, u64),
    DynamicShared,
    Label(u32),
    BranchTargets(&'a [Operand<'a>]),
}

type Scope<'a> = HashMap<&'a str, Binding<'a>>;

pub(super) struct Decoder<'a> {
    module: &'a Module<'a>,
    globals: &'a Globals,
    pub kernel: Kernel,
    /// Module variables and special registers, as they are met.
    outermost: Scope<'a>,
    scopes: Vec<Scope<'a>>,
    /// The position of each label.
    labels: Vec<u32>,
    /// Where `ret` goes in each inlined call.
    returns: Vec<u32>,
    constants: HashMap<u64, Slot>,
    /// Slots that hold an offset into dynamic shared memory, whose start is known only at the end.
    dynamic_offsets: Vec<(Slot, i64)>,
    dynamic_align: u32,
    /// Off only in the test that compares the fast forms with the general ones.
    pub uses_fast_forms: bool,
    pub carry: Register,
    pub sink: Register,
    /// The current opcode's first word, and those of the others that nothing has claimed yet.
    pub name: &'a str,
    pub modifiers: Vec<&'a str>,
    pub operands: &'a [Operand<'a>],
    pub operands_used: usize,
    /// The registers that the current instruction has named so far.
    pub reads: Vec<Slot>,
    pub writes: Vec<Slot>,
    line: u32,
    pub guard: Option<Condition>,
}

pub fn decode(module: &Module<'_>, entry: &Function<'_>, globals: &Globals) -> Result<Kernel> {
    let mut decoder = Decoder::new(module, globals);
    decoder.entry(entry).map_err(|fault| fault.at(format_args!("kernel `{}`", entry.name)))?;
    Ok(decoder.kernel)
}

/// Makes room for a variable after `end`, and gives its offset.
fn place(end: &mut u32, variable: &Variable<'_>) -> Result<u32> {
    let offset = end.next_multiple_of(variable.align);
    *end = offset.saturating_add(variable.bytes());
    ensure!(*end <= 512 << 10, InvalidPtx, "`{}` is too large", variable.name);
    Ok(offset)
}

impl<'a> Decoder<'a> {
    pub fn new(module: &'a Module<'a>, globals: &'a Globals) -> Self {
        Self {
            module,
            globals,
            kernel: Kernel { slots: 3, shared_grain: 4, ..Kernel::default() },
            outermost: Scope::new(),
            scopes: Vec::new(),
            labels: Vec::new(),
            returns: Vec::new(),
            constants: HashMap::new(),
            dynamic_offsets: Vec::new(),
            dynamic_align: 1,
            uses_fast_forms: true,
            carry: Register { slot: 0, bits: 32 },
            sink: Register { slot: 1, bits: 64 },
            name: "",
            modifiers: Vec::new(),
            operands: &[],
            operands_used: 0,
            reads: Vec::new(),
            writes: Vec::new(),
            line: 0,
            guard: None,
        }
    }

    pub fn entry(&mut self, entry: &'a Function<'a>) -> Result {
        self.kernel.name = entry.name.to_owned();
        for (directive, values) in &entry.directives {
            let extent = std::array::from_fn(|axis| values.get(axis).copied().unwrap_or(1));
            match *directive {
                ".reqntid" => self.kernel.required_block = Some(extent),
                ".maxntid" => self.kernel.max_threads = Some(extent.into_iter().fold(1, u32::saturating_mul)),
                ".maxnreg" => self.kernel.max_registers = Some(extent[0]),
                ".minnctapersm" => self.kernel.min_blocks = extent[0],
                _ => fail!(InvalidPtx, "unknown directive `{directive}`"),
            }
        }
        let (mut scope, mut end) = (Scope::new(), 0);
        for parameter in &entry.parameters {
            let offset = place(&mut end, parameter)?;
            self.kernel.parameters.push((offset as usize, parameter.bytes() as usize));
            scope.insert(parameter.name, Binding::Variable(Space::Param, offset.into()));
        }
        ensure!(end <= 32764, InvalidPtx, "{end} bytes of parameters are past the limit of 32764");
        self.scope(scope, &entry.body)?;
        self.guard = None;
        self.emit(Op::Exit);
        self.finish()
    }

    fn finish(&mut self) -> Result {
        let kernel = &mut self.kernel;
        let bytes = kernel.shared_bytes;
        ensure!(
            bytes <= 48 << 10,
            InvalidPtx,
            "{bytes} bytes of static shared memory are past the limit of 48 KiB"
        );
        kernel.shared_bytes = bytes.next_multiple_of(self.dynamic_align);
        for &(slot, offset) in &self.dynamic_offsets {
            let address = (SHARED_START + kernel.shared_bytes).wrapping_add(offset as u32);
            kernel.constants.extend([(slot, address), (slot + 1, 0)]);
        }
        for instruction in &mut kernel.code {
            match &mut instruction.op {
                Op::Branch(target) => *target = self.labels[*target as usize],
                Op::Switch(_, targets) => {
                    targets.iter_mut().for_each(|target| *target = self.labels[*target as usize])
                }
                _ => {}
            }
        }
        order::rank(&mut kernel.code);
        Ok(())
    }

    fn new_label(&mut self) -> u32 {
        self.labels.push(0);
        self.labels.len() as u32 - 1
    }

    fn new_register(&mut self, bits: u32) -> Register {
        let slot = self.kernel.slots;
        self.kernel.slots += bits.div_ceil(32);
        Register { slot, bits }
    }

    pub fn constant(&mut self, value: u64) -> Register {
        if !self.constants.contains_key(&value) {
            let slot = self.new_register(64).slot;
            self.kernel.constants.extend([(slot, value as u32), (slot + 1, (value >> 32) as u32)]);
            self.constants.insert(value, slot);
        }
        Register { slot: self.constants[&value], bits: 64 }
    }

    pub fn dynamic_shared(&mut self, offset: i64) -> Register {
        let register = self.new_register(64);
        self.dynamic_offsets.push((register.slot, offset));
        register
    }

    /// Fails unless the module's target is at least `sm_<version>`.
    pub fn require(&self, version: u32) -> Result {
        let target = self.module.target;
        let number = target.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0);
        ensure!(number >= version, InvalidPtx, "needs sm_{version}, but the target is {target}");
        Ok(())
    }

    pub fn require_sm_90a(&self) -> Result {
        let target = self.module.target;
        ensure!(target == "sm_90a", InvalidPtx, "needs sm_90a, but the target is {target}");
        Ok(())
    }

    fn declare(&mut self, variable: &'a Variable<'a>) -> Result<Binding<'a>> {
        Ok(match (variable.space, variable.family) {
            (Space::Register, Some(count)) => Binding::Family(variable.ty, count),
            (Space::Register, None) => Binding::Register(self.new_register(variable.ty.bits()), variable.ty),
            (Space::Shared, _) if variable.length == 0 => {
                self.dynamic_align = self.dynamic_align.max(variable.align);
                Binding::DynamicShared
            }
            (Space::Shared, _) => {
                let offset = place(&mut self.kernel.shared_bytes, variable)?;
                Binding::Variable(Space::Shared, (SHARED_START + offset).into())
            }
            // The arguments of calls live in local memory too.
            (Space::Local | Space::Param, _) => {
                Binding::Variable(Space::Local, place(&mut self.kernel.local_bytes, variable)?.into())
            }
            (space, _) => match self.globals.get(variable.name) {
                Some(&address) => Binding::Variable(space, address),
                None => fail!(InvalidPtx, "`{}` must be declared outside the function", variable.name),
            },
        })
    }

    pub fn lookup(&mut self, name: &'a str) -> Result<Binding<'a>> {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        for depth in (0..self.scopes.len()).rev() {
            if let Some(&binding) = self.scopes[depth].get(name) {
                return Ok(binding);
            }
            if let Some(&Binding::Family(ty, count)) = self.scopes[depth].get(stem)
                && name[stem.len()..].parse().is_ok_and(|index: u32| index < count)
            {
                let binding = Binding::Register(self.new_register(ty.bits()), ty);
                self.scopes[depth].insert(name, binding);
                return Ok(binding);
            }
        }
        if let Some(&binding) = self.outermost.get(name) {
            return Ok(binding);
        }
        let binding =
            if let Some(variable) = self.module.variables.iter().find(|variable| variable.name == name) {
                self.declare(variable)?
            } else if let Some(special) = super::operands::special(name) {
                let register = self.new_register(32);
                self.kernel.specials.push((register.slot, special));
                Binding::Register(register, Type::U32)
            } else {
                fail!(InvalidPtx, "unknown name `{name}`")
            };
        self.outermost.insert(name, binding);
        Ok(binding)
    }

    fn scope(&mut self, mut scope: Scope<'a>, body: &'a [Statement<'a>]) -> Result {
        for statement in body {
            match statement {
                Statement::Label(name) => scope.insert(name, Binding::Label(self.new_label())),
                Statement::BranchTargets(name, targets) => {
                    scope.insert(name, Binding::BranchTargets(targets))
                }
                Statement::Declare(variable) => scope.insert(variable.name, self.declare(variable)?),
                _ => None,
            };
        }
        self.scopes.push(scope);
        for statement in body {
            match statement {
                Statement::Label(name) => {
                    let label = self.label(&Operand::Name(name, 0))?;
                    self.labels[label as usize] = self.kernel.code.len() as u32;
                }
                Statement::Scope(inner) => self.scope(Scope::new(), inner)?,
                Statement::Instruction(instruction) => self.instruction(instruction).map_err(|fault| {
                    fault.at(format_args!("PTX line {}, `{}`", instruction.line, instruction.opcode))
                })?,
                Statement::Declare(_) | Statement::BranchTargets(..) => {}
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn binding(&mut self, operand: &Operand<'a>) -> Result<Binding<'a>> {
        let Operand::Name(name, 0) = operand else { fail!(InvalidPtx, "expected a name") };
        self.lookup(name)
    }

    fn label(&mut self, operand: &Operand<'a>) -> Result<u32> {
        let Binding::Label(label) = self.binding(operand)? else { fail!(InvalidPtx, "expected a label") };
        Ok(label)
    }

    /// Adds an operation under the current instruction's guard.
    pub fn emit(&mut self, op: Op) {
        self.kernel.code.push(Instruction {
            op,
            guard: self.guard,
            rank: 0,
            in_loop: false,
            is_move: self.name == "mov" && self.reads.len() <= 1,
            reads: std::mem::take(&mut self.reads).into(),
            writes: std::mem::take(&mut self.writes).into(),
            line: self.line,
        });
    }

    fn instruction(&mut self, instruction: &'a ptx::Instruction<'a>) -> Result {
        self.line = instruction.line;
        self.guard = instruction.guard.as_ref().map(|guard| self.condition_of(guard)).transpose()?;
        self.reads.clear();
        (self.operands, self.operands_used) = (&instruction.operands, 0);
        self.modifiers = instruction.opcode.split('.').collect();
        let name = self.modifiers.remove(0);
        self.name = name;
        if matches!(name, "bra" | "brx" | "call" | "ret") {
            self.take("uni");
        }
        let op = match name {
            "call" => return self.call(),
            "bra" => Op::Branch(self.operand(0).and_then(|target| self.label(target))?),
            "brx" if self.take("idx") => self.switch()?,
            "ret" => self.returns.last().map_or(Op::Exit, |&label| Op::Branch(label)),
            "exit" => Op::Exit,
            _ => match self.fast(instruction.opcode)? {
                Some(op) => op,
                None => self.general(name)?,
            },
        };
        let left = self.modifiers.join(".");
        ensure!(left.is_empty(), InvalidPtx, "unknown instruction: `.{left}` is not understood");
        ensure!(self.operands_used == self.operands.len(), InvalidPtx, "too many operands");
        self.emit(op);
        Ok(())
    }

    fn switch(&mut self) -> Result<Op> {
        let index = self.source(0, Type::U32)?;
        let Binding::BranchTargets(targets) = self.operand(1).and_then(|table| self.binding(table))? else {
            fail!(InvalidPtx, "expected a list of branch targets")
        };
        Ok(Op::Switch(index.slot, targets.iter().map(|target| self.label(target)).collect::<Result<_>>()?))
    }

    /// Inlines the callee, whose parameters become other names for the caller's arguments.
    fn call(&mut self) -> Result {
        let (results, rest) = match self.operands {
            [Operand::List(results), rest @ ..] => (&results[..], rest),
            rest => (&[][..], rest),
        };
        let (name, arguments) = match rest {
            [Operand::Name(name, 0)] => (*name, &[][..]),
            [Operand::Name(name, 0), Operand::List(arguments)] => (*name, &arguments[..]),
            _ => fail!(InvalidPtx, "indirect calls are not simulated"),
        };
        let Some(callee) = self.module.functions.iter().find(|function| function.name == name) else {
            ensure!(name == "__assertfail", InvalidPtx, "`{name}` is not defined");
            self.emit(Op::Effect(Box::new(|_, _, _| fail!(LaunchFailed, "an assertion failed"))));
            return Ok(());
        };
        ensure!(self.returns.len() < MAX_CALL_DEPTH, InvalidPtx, "recursion is not simulated");
        let matching = results.len() == callee.results.len() && arguments.len() == callee.parameters.len();
        ensure!(matching, InvalidPtx, "wrong number of arguments for `{name}`");
        let mut scope = Scope::new();
        for (formal, actual) in
            callee.results.iter().chain(&callee.parameters).zip(results.iter().chain(arguments))
        {
            scope.insert(formal.name, self.binding(actual)?);
        }
        let end = self.new_label();
        if let Some(guard) = &mut self.guard {
            guard.negated ^= true;
            self.emit(Op::Branch(end));
        }
        let callers = std::mem::take(&mut self.scopes);
        self.returns.push(end);
        self.scope(scope, &callee.body)?;
        self.returns.pop();
        self.scopes = callers;
        self.labels[end as usize] = self.kernel.code.len() as u32;
        Ok(())
    }
}
