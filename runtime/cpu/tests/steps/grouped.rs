//! Grouped products and their gradients, through the compiler, against the float64 reference.

use einfuse_compiler::{Options, compile_gradients_with};
use einfuse_cpu::{Engine, Isa};
use einfuse_plan::{DType, Target};
use einfuse_testkit::{Experts, check_run, request};

#[test]
fn experts_take_their_own_tokens_wherever_the_groups_end() {
    let cases: [(_, _, &[i64]); 4] = [
        (Experts { dtype: DType::F32, count: 9, width: 70, hidden: 37 }, 1e-5, &[1, 5, 90]),
        // A group is then several tasks high, and its gradient several slices deep.
        (Experts { dtype: DType::F64, count: 3, width: 5, hidden: 3 }, 1e-12, &[2100]),
        (Experts { dtype: DType::F32, count: 1, width: 2100, hidden: 1 }, 1e-4, &[2, 9]),
        (Experts { dtype: DType::Bf16, count: 4, width: 24, hidden: 16 }, 3e-2, &[3, 20]),
    ];
    for (layer, tolerance, lengths) in cases {
        let (options, wrt) = (Options::new(Target::Cpu), Experts::floats());
        let compiled = compile_gradients_with(&request(7), &options, &wrt, |b| layer.emit(b)).unwrap();
        for isa in Isa::available() {
            let executable = Engine::with_isa(2, isa).load(compiled.plan.clone()).unwrap();
            for (tokens, ends) in lengths.iter().flat_map(|&n| layer.routings(n).map(|ends| (n, ends))) {
                let sizes = &request(tokens).sizes;
                let inputs = layer.inputs(&compiled.graph, sizes, &ends);
                let outcome =
                    check_run(&compiled.graph, &compiled.plan, sizes, &inputs, tolerance, |from, to| {
                        executable.run(sizes, from, to).map_err(|error| error.to_string())
                    });
                assert_eq!(outcome, Ok(()), "{layer:?} with {ends:?} of {tokens} on {isa}");
            }
        }
    }
}
