//! The verifier: checks the bounds, types, liveness and aliasing that later passes and the back ends rely on.
//!
//! With debug assertions it runs after each pass of every compile, so it takes linear time. Lengths are evaluated,
//! rather than proved: at the request's sizes, and at larger ones if the guards admit them.

/// Returns a message from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod bounds;
mod graph;
mod plan;

use einfuse_ir::Graph;
use einfuse_plan::{DType, Dim, Func, Guard, Plan, Routine, Sizes};

/// An error says where the fault is, and what it is.
type Checked<T = ()> = Result<T, String>;

pub fn verify_graph(graph: &Graph, sizes: &Sizes) -> Checked {
    at_two_sizes(sizes, graph.facts.guards(), |sizes| graph::check(graph, sizes))
}

pub fn verify_plan(plan: &Plan, sizes: &Sizes) -> Checked {
    at_two_sizes(sizes, &plan.guards, |sizes| plan::check(plan, sizes))
}

/// With debug assertions, panics if `pass` has left a faulty graph.
pub(crate) fn graph_after(pass: &str, graph: &Graph, sizes: &Sizes) {
    if cfg!(debug_assertions)
        && let Err(fault) = verify_graph(graph, sizes)
    {
        panic!("the graph is faulty after {pass}: {fault}");
    }
}

/// With debug assertions, panics if `pass` has left a faulty plan.
pub(crate) fn plan_after(pass: &str, plan: &Plan, sizes: &Sizes) {
    if cfg!(debug_assertions)
        && let Err(fault) = verify_plan(plan, sizes)
    {
        panic!("the plan is faulty after {pass}: {fault}");
    }
}

fn at_two_sizes(sizes: &Sizes, guards: &[Guard], check: impl Fn(&Sizes) -> Checked) -> Checked {
    check(sizes)?;
    // Each dimension grows by its own amount, so that no two stay equal by chance.
    let larger: Sizes =
        sizes.iter().zip(1..).map(|((name, size), n)| (name, size.saturating_add(n))).collect();
    if larger != *sizes && guards.iter().all(|guard| guard.holds(&larger)) {
        check(&larger).map_err(|fault| format!("{fault}, at {larger:?}"))?;
    }
    Ok(())
}

/// The type of a function's result, if it takes these operands.
fn result_type(func: Func, operands: &[DType]) -> Checked<DType> {
    require!(operands.len() == func.arity(), "{} has {} operands", func.name(), operands.len());
    let last = operands[operands.len() - 1];
    let expected = |position| if func == Func::Select && position == 0 { DType::Bool } else { last };
    let agree = operands.iter().enumerate().all(|(position, &dtype)| dtype == expected(position));
    require!(agree && func.accepts(last), "{} does not take {operands:?}", func.name());
    Ok(func.result_type(last))
}

/// The type and length of a routine's result, if the operands are those that it asks for.
fn routine_result(routine: &Routine, operands: &[(DType, &Dim)], sizes: &Sizes) -> Checked<(DType, i64)> {
    let (element, _) = *operands.first().ok_or("a routine has no operands")?;
    let given: Vec<_> = operands.iter().map(|(dtype, len)| (*dtype, len.eval(sizes))).collect();
    let needed: Vec<_> =
        routine.operands(element).iter().map(|(dtype, len)| (*dtype, len.eval(sizes))).collect();
    require!(given == needed, "a {} needs {needed:?}, but has {given:?}", routine.name());
    let (dtype, len) = routine.result(element);
    Ok((dtype, len.eval(sizes)))
}
