//! The instruction set. Each family turns its instructions into closures once, when a module is loaded.
//!
//! An opcode or a modifier that nothing here claims is a fault, never a guess.

pub mod async_copy;
mod atomic;
mod bulk_copy;
mod compare;
mod convert;
mod decoder;
mod fast;
mod float;
mod integer;
mod mbarrier;
mod mma;
mod operands;
mod order;
pub mod rounding;
mod synchronise;
#[cfg(test)]
mod tests;
mod transfer;
mod wgmma;

use crate::fault::{Result, fail};
use crate::machine::Op;
use crate::ptx::Type;
use decoder::Decoder;
pub use decoder::{Globals, decode};
pub use operands::literal;

impl Decoder<'_> {
    /// The general form of the current instruction.
    fn general(&mut self, name: &str) -> Result<Op> {
        let is_float = self.modifiers.iter().any(|word| Type::named(word).is_some_and(Type::is_float));
        match name {
            "mov" => self.mov(),
            "cvta" => self.cvta(),
            "isspacep" => self.isspacep(),
            "ld" | "ldu" => self.load(),
            "st" => self.store(),
            "prefetch" => self.prefetch(),
            "createpolicy" => self.create_policy(),
            "atom" | "red" => self.atomic(name == "atom"),
            "cvt" => self.convert(),
            "setp" | "set" => self.compare(name == "setp"),
            "selp" => self.select(),
            "testp" => self.test_class(),
            "bar" | "barrier" => self.barrier(),
            "shfl" => self.shuffle(),
            "vote" => self.vote(),
            "match" => self.match_any(),
            "redux" => self.reduce_lanes(),
            "elect" => self.elect(),
            "activemask" => self.active_mask(),
            "membar" | "fence" => self.fence(),
            "griddepcontrol" => self.grid_dependency(),
            "nanosleep" if self.take("u32") => self.source(0, Type::U32).map(|_| Op::Sleep),
            "trap" => Ok(Op::Effect(Box::new(|_, _, _| fail!(LaunchFailed, "the kernel trapped")))),
            "mma" => self.mma(),
            "ldmatrix" => self.load_matrices(),
            "stmatrix" => self.store_matrices(),
            "movmatrix" => self.transpose_matrix(),
            "cp" if self.take("async") => {
                if self.take("bulk") {
                    self.bulk_copy()
                } else {
                    self.async_copy()
                }
            }
            "mbarrier" => self.mbarrier(),
            "wgmma" => self.wgmma(),
            "setmaxnreg" => self.set_register_count(),
            _ if is_float => self.float(name),
            _ => self.integer(name),
        }
    }
}

fn nothing() -> Op {
    Op::Compute(Box::new(|_, _| {}))
}

fn unknown<T>() -> Result<T> {
    fail!(InvalidPtx, "unknown instruction")
}
