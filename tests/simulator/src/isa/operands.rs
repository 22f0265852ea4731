//! Reads the current instruction's modifiers and operands.

use super::decoder::{Binding, Decoder};
use super::unknown;
use crate::fault::{Result, ensure, fail};
use crate::machine::access::Address;
use crate::machine::handover::Fence;
use crate::machine::registers::{Register, Slot, lanes};
use crate::machine::{Condition, Op, Special};
use crate::ptx::{Operand, Space, Type};

/// Up to two results from up to four sources, in one lane.
type LaneFunction = Box<dyn Fn([u64; 4]) -> [u64; 2] + Send + Sync>;

/// The bits of a number written for an operand of the given type.
pub fn literal(operand: &Operand<'_>, ty: Type) -> Option<u64> {
    Some(match (operand, ty) {
        (&Operand::Integer(value), Type::Pred) => u64::from(value != 0).wrapping_neg(),
        (&Operand::Integer(value), Type::F32) => (value as f32).to_bits().into(),
        (&Operand::Integer(value), Type::F64) => (value as f64).to_bits(),
        (&Operand::Integer(value), _) => value as u64,
        (&Operand::F32(bits), Type::F64) => f64::from(f32::from_bits(bits)).to_bits(),
        (&Operand::F32(bits), _) => bits.into(),
        (&Operand::F64(bits), Type::F32) => (f64::from_bits(bits) as f32).to_bits().into(),
        (&Operand::F64(bits), _) => bits,
        _ => return None,
    })
}

pub(super) fn special(name: &str) -> Option<Special> {
    Some(match name {
        "%tid.x" => |launch, _, thread| launch.thread_coordinates(thread)[0],
        "%tid.y" => |launch, _, thread| launch.thread_coordinates(thread)[1],
        "%tid.z" => |launch, _, thread| launch.thread_coordinates(thread)[2],
        "%ntid.x" => |launch, _, _| launch.block[0],
        "%ntid.y" => |launch, _, _| launch.block[1],
        "%ntid.z" => |launch, _, _| launch.block[2],
        "%ctaid.x" => |_, block, _| block[0],
        "%ctaid.y" => |_, block, _| block[1],
        "%ctaid.z" => |_, block, _| block[2],
        "%nctaid.x" => |launch, _, _| launch.grid[0],
        "%nctaid.y" => |launch, _, _| launch.grid[1],
        "%nctaid.z" => |launch, _, _| launch.grid[2],
        "%laneid" => |_, _, thread| thread % 32,
        "%warpid" => |_, _, thread| thread / 32,
        "%lanemask_eq" => |_, _, thread| 1 << (thread % 32),
        "%lanemask_lt" => |_, _, thread| !(u32::MAX << (thread % 32)),
        "%lanemask_le" => |_, _, thread| u32::MAX >> (31 - thread % 32),
        "%lanemask_gt" => |_, _, thread| !(u32::MAX >> (31 - thread % 32)),
        "%lanemask_ge" => |_, _, thread| u32::MAX << (thread % 32),
        "%dynamic_smem_size" => |launch, _, _| launch.dynamic_shared_bytes,
        "WARP_SZ" => |_, _, _| 32,
        _ => return None,
    })
}

impl<'a> Decoder<'a> {
    /// Claims a modifier, if the opcode has it.
    pub fn take(&mut self, word: &str) -> bool {
        self.take_one(&[word]).is_some()
    }

    /// Claims the first modifier that is one of these.
    pub fn take_one(&mut self, words: &[&str]) -> Option<&'a str> {
        self.take_parsed(|word| words.contains(&word).then_some(word))
    }

    pub fn take_parsed<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, parsed) =
            self.modifiers.iter().enumerate().find_map(|(i, word)| Some((i, parse(word)?)))?;
        self.modifiers.remove(index);
        Some(parsed)
    }

    /// Claims modifiers that the instruction cannot do without.
    pub fn expect(&mut self, words: &[&str]) -> Result {
        if words.iter().all(|word| self.take(word)) { Ok(()) } else { unknown() }
    }

    pub fn take_type(&mut self) -> Result<Type> {
        self.take_parsed(Type::named).map_or_else(unknown, Ok)
    }

    pub fn take_space(&mut self) -> Space {
        let space = self.take_parsed(|word| match word {
            "global" => Some(Space::Global),
            "const" => Some(Space::Const),
            // A cluster is one block here.
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" | "param::func" => Some(Space::Param),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    /// Claims the scope and the memory order, and gives what they order among blocks. `implied` is the order of
    /// an instruction that states none.
    pub fn take_fence(&mut self, implied: &'a str) -> Fence {
        let order = self.take_one(&["acquire", "release", "acq_rel", "sc"]).unwrap_or(implied);
        let has = |half| order == half || matches!(order, "acq_rel" | "sc");
        match self.take_one(&["cta", "cluster"]) {
            Some(_) => Fence::default(),
            None => Fence { releases: has("release"), acquires: has("acquire") },
        }
    }

    /// Claims the last operand of an access that has a cache policy.
    pub fn take_cache_policy(&mut self) -> Result {
        if self.take("L2::cache_hint") {
            self.source(self.operands_used, Type::U64)?;
        }
        Ok(())
    }

    /// Claims the modifiers that choose a cache or a memory order. Neither changes a value here, where every
    /// access takes effect at once.
    pub fn take_hints(&mut self) {
        const CACHES: [&str; 8] = ["nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"];
        const ORDERS: [&str; 7] = ["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"];
        const SCOPES: [&str; 5] = ["cta", "cluster", "gpu", "gl", "sys"];
        self.modifiers.retain(|word| {
            let cache_level =
                word.starts_with("L1::") || word.starts_with("L2::") && *word != "L2::cache_hint";
            !(cache_level || CACHES.contains(word) || ORDERS.contains(word) || SCOPES.contains(word))
        });
    }

    pub fn operand(&mut self, index: usize) -> Result<&'a Operand<'a>> {
        let Some(operand) = self.operands.get(index) else { fail!(InvalidPtx, "too few operands") };
        self.operands_used = self.operands_used.max(index + 1);
        Ok(operand)
    }

    /// The parts of `{a, b}` or `a|b`, or a lone operand.
    pub fn parts(&mut self, index: usize) -> Result<&'a [Operand<'a>]> {
        Ok(match self.operand(index)? {
            Operand::List(parts) => parts,
            lone => std::slice::from_ref(lone),
        })
    }

    pub fn immediate(&mut self, index: usize) -> Result<i64> {
        let &Operand::Integer(value) = self.operand(index)? else { fail!(InvalidPtx, "expected a constant") };
        Ok(value)
    }

    pub fn source_of(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Register> {
        if let Some(bits) = literal(operand, ty) {
            return Ok(self.constant(bits));
        }
        let &Operand::Name(name, offset) = operand else { fail!(InvalidPtx, "expected a value") };
        match self.lookup(name)? {
            Binding::Register(register, _) if offset == 0 && register.bits >= ty.bits() => {
                self.reads.push(register.slot);
                Ok(register)
            }
            Binding::Variable(_, address) => Ok(self.constant(address.wrapping_add_signed(offset))),
            Binding::DynamicShared => Ok(self.dynamic_shared(offset)),
            _ => fail!(InvalidPtx, "`{name}` is not a value of {} bits", ty.bits()),
        }
    }

    pub fn source(&mut self, index: usize, ty: Type) -> Result<Register> {
        self.operand(index).and_then(|operand| self.source_of(operand, ty))
    }

    /// A register at least as wide as the type.
    pub fn destination_of(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Register> {
        match operand {
            Operand::Name("_", 0) => Ok(self.sink),
            &Operand::Name(name, 0) if special(name).is_none() => match self.lookup(name)? {
                Binding::Register(register, _) if register.bits >= ty.bits() => {
                    self.writes.push(register.slot);
                    Ok(register)
                }
                _ => fail!(InvalidPtx, "`{name}` is not a register of {} bits", ty.bits()),
            },
            _ => fail!(InvalidPtx, "expected a register"),
        }
    }

    pub fn destination(&mut self, index: usize, ty: Type) -> Result<Register> {
        self.operand(index).and_then(|operand| self.destination_of(operand, ty))
    }

    /// The slots of a list of `count` 32-bit registers, which the instruction writes or reads.
    pub fn words(&mut self, index: usize, count: usize, written: bool) -> Result<Vec<Slot>> {
        let parts = self.parts(index)?;
        ensure!(parts.len() == count, InvalidPtx, "operand {index} must have {count} registers");
        let register = if written { Self::destination_of } else { Self::source_of };
        parts.iter().map(|part| Ok(register(self, part, Type::Bits(32))?.slot)).collect()
    }

    /// The two destinations of `d|p`, of which the second is optional.
    pub fn destination_and_predicate(&mut self, ty: Type) -> Result<[Register; 2]> {
        match self.parts(0)? {
            [value] => Ok([self.destination_of(value, ty)?, self.sink]),
            [value, predicate] => {
                Ok([self.destination_of(value, ty)?, self.destination_of(predicate, Type::Pred)?])
            }
            _ => fail!(InvalidPtx, "expected one or two destinations"),
        }
    }

    pub fn is_predicate(&mut self, index: usize) -> Result<bool> {
        let Operand::Name(name, _) = self.operand(index)? else { return Ok(false) };
        Ok(matches!(self.lookup(name)?, Binding::Register(_, Type::Pred)))
    }

    pub fn condition_of(&mut self, operand: &Operand<'a>) -> Result<Condition> {
        let (register, negated) = match operand {
            Operand::Not(name) => (self.source_of(&Operand::Name(name, 0), Type::Pred)?, true),
            _ => (self.source_of(operand, Type::Pred)?, false),
        };
        Ok(Condition { slot: register.slot, negated })
    }

    pub fn condition(&mut self, index: usize) -> Result<Condition> {
        self.operand(index).and_then(|operand| self.condition_of(operand))
    }

    /// The address of an access of `size` bytes.
    pub fn address(&mut self, index: usize, space: Space, size: u32) -> Result<Address> {
        match self.operand(index)? {
            Operand::Address(parts) if parts.len() == 1 => self.address_of(&parts[0], space, size),
            _ => fail!(InvalidPtx, "expected an address"),
        }
    }

    pub fn address_of(&mut self, operand: &Operand<'a>, mut space: Space, size: u32) -> Result<Address> {
        let (base, offset) = match *operand {
            Operand::Name(name, offset) => {
                let home = match self.lookup(name)? {
                    Binding::Variable(home, _) => home,
                    Binding::DynamicShared => Space::Shared,
                    _ => space,
                };
                let agrees = matches!((space, home), (Space::Generic, _) | (Space::Param, Space::Local));
                ensure!(agrees || space == home, InvalidPtx, "`{name}` is in another state space");
                space = home;
                (self.source_of(&Operand::Name(name, 0), Type::U32)?, offset)
            }
            _ => (self.source_of(operand, Type::U64)?, 0),
        };
        if matches!(space, Space::Shared | Space::Generic) {
            self.kernel.shared_grain = self.kernel.shared_grain.min(size);
        }
        Ok(Address { space, base, offset })
    }

    /// The operands from the second on.
    pub fn sources(&mut self, types: &[Type]) -> Result<Vec<Register>> {
        types.iter().enumerate().map(|(index, &ty)| self.source(index + 1, ty)).collect()
    }

    /// An instruction with one result, from its definition for one lane.
    pub fn lanewise(
        &mut self,
        result: Type,
        sources: &[Type],
        function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Result<Op> {
        let results = vec![self.destination(0, result)?];
        Ok(per_lane(results, self.sources(sources)?, Box::new(move |values| [function(values), 0])))
    }
}

pub(super) fn per_lane(results: Vec<Register>, sources: Vec<Register>, function: LaneFunction) -> Op {
    Op::Compute(Box::new(move |registers, mask| {
        let (mut inputs, mut outputs) = ([[0; 32]; 4], [[0; 32]; 2]);
        inputs.iter_mut().zip(&sources).for_each(|(input, source)| *input = source.read(registers));
        for lane in lanes(mask) {
            let values = [inputs[0][lane], inputs[1][lane], inputs[2][lane], inputs[3][lane]];
            [outputs[0][lane], outputs[1][lane]] = function(values);
        }
        results.iter().zip(outputs).for_each(|(result, output)| result.write(registers, mask, output));
    }))
}
