//! The ONNX front end.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! Opening a [`Model`] maps a copy of the file, decodes its tensors in place, orders the nodes and
//! refuses what cannot run. Each [`emit`](einfuse_ir::Source::emit) then walks the nodes, and the table in `ops`
//! lowers each one to calls of the builder. No other place knows an operator.

mod attribute;
mod call;
mod census;
mod contents;
mod emit;
mod expr;
mod external_files;
mod graph;
mod header;
pub mod limits;
mod model;
mod ops;
mod order;
pub mod program;
pub mod proto;
mod signature;
mod storage;
mod support;
mod tensor;

pub use contents::Access;
pub use external_files::external_files;
pub use header::{Declaration, Header, Length};
pub use model::Model;
pub use ops::operator_manual;
pub use storage::failed_download;
