//! Recurrences, however the threads divide them, against the float64 reference.

use einfuse_compiler::{Options, compile_with};
use einfuse_cpu::{Engine, Isa};
use einfuse_ir::Request;
use einfuse_plan::{DType, Target};
use einfuse_testkit::{Recurrent, check_run, random_inputs};

/// Gives the number of tasks at each size, on four threads.
fn check(layer: Recurrent, all_sizes: &[[i64; 2]]) -> Vec<usize> {
    let request = Request { sizes: Recurrent::sizes(all_sizes[0]), ..Request::default() };
    let compiled = compile_with(&request, &Options::new(Target::Cpu), |b| layer.build(b)).unwrap();
    let tolerance = match layer.dtype {
        DType::F64 => 1e-12,
        _ => 2e-5,
    };
    let mut tasks = Vec::new();
    for isa in Isa::available() {
        let executable = Engine::with_isa(4, isa).load(compiled.plan.clone()).unwrap();
        tasks.clear();
        for sizes in all_sizes.iter().copied().map(Recurrent::sizes) {
            let inputs = random_inputs(&compiled.graph, &sizes, 0);
            let outcome =
                check_run(&compiled.graph, &compiled.plan, &sizes, &inputs, tolerance, |inputs, outputs| {
                    executable.run(&sizes, inputs, outputs).map_err(|error| error.to_string())
                });
            assert_eq!(outcome, Ok(()), "{layer:?} at {sizes:?}, {isa}");
            tasks.extend(executable.schedule(&sizes).0.pop().flatten().and_then(|launch| launch.tasks));
        }
    }
    tasks
}

#[test]
fn every_form_of_cell_takes_any_frames_and_rows() {
    for (n, hidden) in [1, 7, 16, 33, 64, 70, 3, 20].into_iter().enumerate() {
        let layer = Recurrent {
            dtype: [DType::F32, DType::F16, DType::F64, DType::F32, DType::Bf16][n % 5],
            directions: 1 + n % 2,
            has_two_stages: n & 2 != 0,
            has_lengths: n % 3 != 0,
            is_fed_weights: [2, 3, 5].contains(&n),
            ..Recurrent::new(hidden)
        };
        check(layer, &[[4, 7], [1, 1], [3, 2], [2, 75]]);
    }
}

#[test]
fn threads_take_shares_of_large_weights_and_rows_of_small_ones() {
    let large = Recurrent { has_two_stages: true, has_lengths: true, ..Recurrent::new(300) };
    assert_eq!(check(large, &[[4, 2], [1, 1], [2, 5]]), [4, 2, 4]);
    assert_eq!(check(Recurrent::new(48), &[[30, 9], [2, 9]]), [4, 1]);
}
