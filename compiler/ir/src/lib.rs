//! The intermediate representation, its builder, and the float64 reference interpreter.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! A [`Node`] is a flat row-major sequence with a type and a length, so reshaping is the identity, and every
//! other rearrangement is one [`Access`]. A front end is a [`Source`]: it sees shapes, through the [`Builder`].

mod access;
mod builder;
mod error;
mod facts;
mod fold;
mod graph;
mod grouped;
pub mod limits;
mod node;
mod phases;
pub mod reference;
pub mod rounding;
mod source;
mod space;

pub use access::{Access, fit_digits};
pub use builder::{Builder, ConvAxis, Coordinate, Moments, SEED_INPUT, Value};
pub use error::{Error, Result};
pub use facts::Facts;
pub use fold::{Attention, AttentionGrad, Given, Part, RowSum, ScoreOp};
pub use graph::{Binding, Graph, Origin};
pub use grouped::GroupedProduct;
pub use node::{Addressing, Contraction, Fold, Node, NodeId, Op, Read};
pub use phases::Phases;
pub use source::{Argument, Cuts, InputSpec, Request, Signature, Source, build, build_with};
pub use space::{Compacted, Space};
