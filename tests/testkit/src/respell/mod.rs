//! The same few computations, spelled at random. A seeded one should compile to one step of its kind, and
//! no other product.

mod attention;
mod products;
mod transformer;

pub use self::attention::attention;
pub use self::products::{conv, head_matmul};
pub use self::transformer::transformer;
