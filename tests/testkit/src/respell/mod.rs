//! The same few computations, spelled at random. Each should compile to the same kinds of step, whatever its
//! seed. Between them, they and the random graphs must make every rule fire.

mod attention;
mod folds;
mod layers;
mod products;
mod projections;
mod transformer;

pub use self::attention::{attention, attention_variant};
pub use self::folds::{extreme_fold, fold, fold_look_alike, linear_chain, one_hot_product};
pub use self::layers::{gelu, norm};
pub use self::products::{conv, head_matmul};
pub use self::projections::{column_sums, projections, square_matrices};
pub use self::transformer::transformer;
