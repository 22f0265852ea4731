//! The plan: plain data, and all that a back end sees.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! A [`Plan`] is a list of [`Step`]s over flat [`Buffer`]s. A step loops over numbered axes, reaches memory
//! through [`Affine`] functions of them, and does its scalar work in a [`Program`]. Every length is a [`Dim`],
//! a polynomial in the model's named dimensions, so one plan serves all the [`Sizes`] that it admits.

mod access;
mod affine;
mod arena;
mod dim;
mod dtype;
mod fault;
mod func;
mod json;
mod plan;
mod program;
mod step;
mod symbol;
mod tensor;
mod text;
mod work;

pub use affine::{Affine, Axis, Bound};
pub use arena::{ARENA_ALIGNMENT, Arena};
pub use dim::{Dim, Guard, Sizes};
pub use dtype::{DType, Scalar};
pub use fault::Fault;
pub use func::{Func, Reduction};
pub use plan::{Buffer, BufferId, Place, Plan, Port, Stored, Target, Weight};
pub use program::{Inst, Lookup, Op, Operand, Program, Reg, Store};
pub use step::{
    Attention, AttentionGrad, Band, ClearedRows, Conv, Form, Grads, Kernel, KeyRange, Loop, Math, Matmul,
    Pass, Scan, Step, Window,
};
pub use symbol::Symbol;
pub use tensor::{Element, Tensor};
pub use text::{human_bytes, printable};
