//! What every layer speaks of: element types, symbolic lengths, affine indices and scalar functions.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.

mod affine;
mod dim;
mod dtype;
mod encoding;
mod fault;
mod form;
mod func;
mod in_place;
mod recurrence;
mod routine;
mod stored;
mod symbol;
mod tensor;

pub use affine::{Affine, Axis, Bound};
pub use dim::{Atom, Dim, Guard, Nesting, Quotient, Sizes, greatest_common_divisor};
pub use dtype::{DType, Scalar};
pub use encoding::Encoding;
pub use fault::Fault;
pub use form::{ClearedRows, Conv, ConvPass, FoldKind, Form, Grouped, Window};
pub use func::{Func, Reduction};
pub use in_place::InPlace;
pub use recurrence::{Direction, Recurrence, RecurrenceOperands, Stage, Term};
pub use routine::{DeltaRule, Routine, Scan, Sort, Suppression};
pub use stored::Stored;
pub use symbol::Symbol;
pub use tensor::{Element, Tensor};
