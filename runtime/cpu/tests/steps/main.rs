//! Each kind of step, on every instruction set that the machine has, against the plan's definition of it.

mod attention;
mod case;
mod compiled;
mod definition;
mod engine;
mod folds;
mod functions;
mod gradients;
mod grouped;
mod loops;
mod merged;
mod products;
mod quantised;
mod recurrences;
mod sorting;
