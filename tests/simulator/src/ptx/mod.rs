//! PTX text as a syntax tree. Nothing here knows what an instruction means.

mod lexer;
mod parser;

pub use parser::parse;

#[derive(Default)]
pub struct Module<'a> {
    /// Major and minor.
    pub version: (u32, u32),
    pub target: &'a str,
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

#[derive(Default)]
pub struct Function<'a> {
    pub name: &'a str,
    pub is_entry: bool,
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    /// Such as `.maxntid 128, 1, 1`.
    pub directives: Vec<(&'a str, Vec<u32>)>,
    pub body: Vec<Statement<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Register,
    Global,
    Const,
    Shared,
    Local,
    Param,
    Generic,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub ty: Type,
    pub align: u32,
    /// The number of elements; zero for `name[]`.
    pub length: u32,
    /// The `N` of `%r<N>`.
    pub family: Option<u32>,
    pub initial: Vec<Operand<'a>>,
}

impl Variable<'_> {
    pub fn bytes(&self) -> u32 {
        self.length.saturating_mul(self.ty.bytes())
    }
}

pub enum Statement<'a> {
    Label(&'a str),
    BranchTargets(&'a str, Vec<Operand<'a>>),
    Declare(Variable<'a>),
    Scope(Vec<Statement<'a>>),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// A register, variable or label, with an offset.
    Name(&'a str, i64),
    Not(&'a str),
    Integer(i64),
    F32(u32),
    F64(u64),
    /// `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Operand<'a>>),
    /// `[a]`, or `[map, {x, y}]`.
    Address(Vec<Operand<'a>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Pred,
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    F16,
    F16x2,
    Bf16,
    Bf16x2,
    Tf32,
    F32,
    F64,
}

impl Type {
    pub const U32: Self = Self::Unsigned(32);
    pub const U64: Self = Self::Unsigned(64);

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Pred,
            "f16" => Self::F16,
            "f16x2" => Self::F16x2,
            "bf16" => Self::Bf16,
            "bf16x2" => Self::Bf16x2,
            "tf32" => Self::Tf32,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => {
                let (class, bits) = name.split_at_checked(1)?;
                let bits = bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
                match class {
                    "b" => Self::Bits(bits),
                    "u" => Self::Unsigned(bits),
                    "s" => Self::Signed(bits),
                    _ => return None,
                }
            }
        })
    }

    /// A predicate is held as a word of zeros or of ones.
    pub fn bits(self) -> u32 {
        match self {
            Self::Bits(bits) | Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::Bf16 => 16,
            Self::Pred | Self::F16x2 | Self::Bf16x2 | Self::Tf32 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn bytes(self) -> u32 {
        self.bits() / 8
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_float(self) -> bool {
        !matches!(self, Self::Pred | Self::Bits(_) | Self::Unsigned(_) | Self::Signed(_))
    }

    /// The number that the low bits stand for in this integer type.
    pub fn integer(self, bits: u64) -> i128 {
        let spare = 64 - self.bits();
        if self.is_signed() {
            i128::from((bits << spare) as i64 >> spare)
        } else {
            i128::from(bits << spare >> spare)
        }
    }

    /// The nearest number that this integer type can hold.
    pub fn saturate(self, value: i128) -> i128 {
        let half = 1 << (self.bits() - 1);
        if self.is_signed() { value.clamp(-half, half - 1) } else { value.clamp(0, 2 * half - 1) }
    }
}
