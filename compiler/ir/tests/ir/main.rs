//! The builder and the reference, on their own.

mod layout;
mod rounding;
mod space;
