//! The plan: plain data, and all that a back end sees.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! A [`Plan`] is a list of [`Step`]s over flat [`Buffer`]s. A step loops over numbered axes, reaches memory
//! through [`Affine`] functions of them, and does its scalar work in a [`Program`]. Every length is a [`Dim`],
//! a polynomial in the model's named dimensions, so one plan serves all the [`Sizes`] that it admits.

mod access;
mod arena;
mod encoded;
mod epilogue;
mod fold;
mod hardware;
mod json;
mod launch;
mod plan;
mod program;
mod score;
mod step;
mod text;
mod work;

pub use arena::{ARENA_ALIGNMENT, Arena, aligned};
pub use einfuse_core::*;
pub use encoded::Encoded;
pub use epilogue::{Activation, BiasAndResidual, LinearEpilogue};
pub use fold::{Attention, AttentionGrad, Band, Grads, KeyRange, RowSum};
pub use hardware::{Hardware, Work};
pub use launch::LaunchSummary;
pub use plan::{Buffer, BufferId, Place, Plan, Port, Target, Weight};
pub use program::{Inst, Lookup, Op, Operand, Program, Reg, Store};
pub use step::{Groups, Kernel, Loop, Math, Matmul, Step};
pub use text::{human_bytes, printable};
