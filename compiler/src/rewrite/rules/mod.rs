//! The rules. Each stands above its function, with its identity.
//!
//! A rule is directed and local, and only adds an equality: cost chooses later. A rule that makes a kernel knows
//! one canonical form, and other spellings reach it through the rest. A rule may change rounding, never
//! meaning. `docs/extending.md` says how to add one.
//!
//! An identity holds through views and conversions between floats, and with the operands of a sum or a product in
//! either order. In it, `c` is a scalar or a condition, `lse` is log-sum-exp, and a factor may also be a divisor.

pub mod association;
pub mod attention;
mod choices;
pub mod conv;
pub mod depths;
mod exponentials;
pub mod folds;
mod gelu;
mod guards;
pub mod heads;
mod joins;
pub mod norms;
mod one_hot;
mod parts;
mod probabilities;
mod products;
mod scores;
mod softmax;
mod stacks;

use super::rule::Rule;

/// In the order that they are tried.
pub static RULES: &[&Rule] = &[
    &products::SUM_OF_PRODUCTS,
    &products::NO_SUM,
    &products::SCALAR_OUT,
    &one_hot::ONE_HOT,
    &heads::BLOCK_DIAGONAL,
    &gelu::GELU,
    &norms::SUM_OF_SQUARES,
    &norms::NORM,
    &exponentials::CHOICE,
    &exponentials::PRODUCT,
    &exponentials::WEIGHT,
    &exponentials::MAGNITUDE,
    &exponentials::POWER,
    &softmax::BY_HAND,
    &softmax::NORMALISE_FIRST,
    &softmax::FROM_LOG_SPACE,
    &softmax::LOG_SUM_EXP,
    &softmax::LOG_OF_SOFTMAX,
    &softmax::UNSHIFT_LOG_SUM_EXP,
    &softmax::UNSHIFT,
    &probabilities::MASK_OUT,
    &probabilities::GATE_OUT,
    &probabilities::DISTRIBUTE,
    &parts::SOFTMAX_BY_PARTS,
    &probabilities::KEYS_FIRST,
    &stacks::CONCAT_DOWN,
    &stacks::SHIFTED_SUM,
    &conv::CONV,
    &heads::HEAD_MATMUL,
    &depths::JOIN_DEPTHS,
    &attention::ATTENTION,
    &folds::FOLD_VALUES,
    &folds::FOLD_SUM,
    &folds::FOLD_LOG_SUM_EXP,
    &folds::FOLD_EXTREME,
    &folds::FOLD_PICK,
    &folds::FOLD_SLICE,
    &association::ASSOCIATE,
];
