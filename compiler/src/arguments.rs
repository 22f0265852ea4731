//! Lets one plan serve every value of an input that gives a position or a length.
//!
//! The builder specialises a graph on the inputs whose values decide its shapes. For a few integers, the graph is
//! built again with a named dimension in place of each, and the usual guards then say which values it is right for.

use einfuse_ir::{Argument, Graph, Request};
use einfuse_plan::{DType, Sizes, Symbol};

/// Makes arguments of the graph's fixed inputs that can be, and says whether there were any.
pub fn promote(graph: &Graph, request: &mut Request) -> bool {
    let before = request.arguments.len();
    for (input, tensor) in &graph.fixed_inputs {
        let is_few =
            matches!(tensor.dtype(), DType::I32 | DType::I64) && tensor.len() <= Argument::MOST_ELEMENTS;
        let Some(values) = is_few.then(|| Argument::sizes(tensor)).flatten() else { continue };
        // A dimension below 1 is pinned, so nothing would be gained.
        if values.iter().any(|&value| value >= 1) {
            let name = |n| if values.len() == 1 { input.to_string() } else { format!("{input}[{n}]") };
            let dims =
                values.iter().enumerate().map(|(n, &size)| add_dimension(&mut request.sizes, &name(n), size));
            let argument = Argument { input: *input, dims: dims.collect() };
            request.arguments.push(argument);
        }
    }
    request.arguments.len() > before
}

/// Names a new dimension, with primes if the name is taken.
pub fn add_dimension(sizes: &mut Sizes, name: &str, size: i64) -> Symbol {
    let mut name = Symbol::new(name);
    while sizes.get(name).is_some() {
        name = Symbol::new(&format!("{name}'"));
    }
    sizes.set(name, size);
    name
}
