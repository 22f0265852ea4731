//! Generated graphs, through the compiler, against the float64 reference.

use einfuse_compiler::{Options, compile_with};
use einfuse_cpu::{Engine, Isa};
use einfuse_plan::Target;
use einfuse_testkit::{check_run, random_graph, random_inputs, request, respell};

#[test]
fn compiled_plans_agree_with_the_reference_at_two_sizes() {
    let engines: Vec<_> = Isa::available().into_iter().map(|isa| Engine::with_isa(2, isa)).collect();
    let generators =
        [random_graph, respell::attention, respell::head_matmul, respell::conv, respell::column_sums];
    for (kind, generate) in generators.into_iter().enumerate() {
        for seed in 0..60 {
            let compiled =
                compile_with(&request(3), &Options::new(Target::Cpu), |builder| generate(builder, seed))
                    .unwrap();
            for engine in &engines {
                let executable = engine.load(compiled.plan.clone()).unwrap();
                for sizes in [3, 12]
                    .map(|length| request(length).sizes)
                    .iter()
                    .filter(|sizes| compiled.plan.admits(sizes))
                {
                    let inputs = random_inputs(&compiled.graph, sizes, seed);
                    let outcome = check_run(
                        &compiled.graph,
                        &compiled.plan,
                        sizes,
                        &inputs,
                        1e-4,
                        |inputs, outputs| {
                            executable.run(sizes, inputs, outputs).map_err(|error| error.to_string())
                        },
                    );
                    assert_eq!(outcome, Ok(()), "generator {kind}, seed {seed}, {}", engine.isa());
                }
            }
        }
    }
}
