//! The meaning of each routine.

mod scan;

use einfuse_core::{DType, Routine, Scalar, Sizes};

/// The result of a routine whose first operand is of type `element`.
pub fn evaluate_routine(routine: &Routine, element: DType, args: &[&[Scalar]], sizes: &Sizes) -> Vec<Scalar> {
    match routine {
        Routine::Scan(scan) => scan::evaluate(scan, element, args[0], sizes),
    }
}
