//! Recognition: saturates an e-graph with a short list of directed rules, then picks the cheapest graph.

mod audit;
mod cost;
pub mod egraph;
mod extract;
pub mod matcher;
pub mod rule;
pub mod rules;
mod saturate;
pub mod streaming;
mod terms;

pub use self::audit::{Equalities, Equality};
pub use self::extract::Extraction;
pub use self::saturate::{Saturation, rules_at, saturate};
