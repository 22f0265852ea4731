//! The meaning of each routine.

mod compaction;
mod delta_rule;
mod recurrence;
mod scan;
mod sort;
mod suppression;

use einfuse_core::{DType, Routine, Scalar, Sizes};

/// The result of a routine whose first operand is of type `element`.
pub fn evaluate_routine(routine: &Routine, element: DType, args: &[&[Scalar]], sizes: &Sizes) -> Vec<Scalar> {
    match routine {
        Routine::Scan(scan) => scan::evaluate(scan, element, args[0], sizes),
        Routine::Recurrence(recurrence) => recurrence::evaluate(recurrence, args, sizes),
        Routine::DeltaRule(rule) => delta_rule::evaluate(rule, args, sizes),
        Routine::Sort(sort) => sort::evaluate(sort, element, args[0], sizes),
        Routine::Compaction(_) => compaction::evaluate(args[0]),
        Routine::Suppression(suppression) => suppression::evaluate(suppression, args, sizes),
    }
}
