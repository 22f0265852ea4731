//! Runs that do not wait. The simulator fails any work that races, or whose memory or kernels are freed under it.

use einfuse::{DType, Error, Graph, Model, Session, Tensor, shape};
use einfuse_simulator::control::{count, set};

use crate::{LOOKUP, lookup_inputs, on, simulated};

/// Several launches: `Y` is a running sum of a running sum along each row of `X + B`, and `Z` is twice `B`.
fn steps() -> Model {
    let graph = Graph::new();
    let x = graph.input("X", DType::F32, shape!["n", 2]);
    let b = graph.input("B", DType::F32, shape![2]);
    graph.output("Y", &(&x + &b).cumulative_sum(-1).cumulative_sum(-1));
    graph.output("Z", &(&b * 2.0));
    graph.build().unwrap()
}

/// What `steps` makes of a row.
fn step([first, second]: [f32; 2], b: f32) -> [f32; 2] {
    [first + b, 2.0 * (first + b) + second + b]
}

fn filled(shape: &[usize], value: f32) -> Tensor {
    Tensor::new(shape, vec![value; shape.iter().product()]).unwrap()
}

/// From now on, the device has never caught up when it is asked.
fn fall_behind() {
    set("LAG", "1000000");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_chain_of_runs_neither_waits_nor_allocates_and_overlaps_where_it_can() {
    for (arch, overlaps) in [("sm_80", false), ("sm_90", true)] {
        let session = on(arch, None)(&steps());
        let (mut x, mut row) = (session.upload(&filled(&[3, 2], 0.0)).unwrap(), [0.0; 2]);
        let mut advance = |b: f32| {
            x = session.enqueue([("X", &x), ("B", &filled(&[2], b))]).unwrap()["Y"].clone();
            row = step(row, b);
        };
        fall_behind();
        (0..3).for_each(|_| advance(1.0));
        let counts = || ["host_waits", "allocations", "graphs_instantiated", "graph_launches"].map(count);
        let (before, dependent) = (counts(), count("dependent_launches"));
        (0..10).for_each(|b| advance(b as f32));
        assert_eq!([0, 1, 2, 3].map(|n| counts()[n] - before[n]), [0, 0, 0, 10]);
        assert_eq!(count("dependent_launches") >= dependent + 20, overlaps);
        assert_eq!(x.values::<f32>().unwrap(), row.repeat(3));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn small_tensors_on_the_host_travel_together() {
    let session = on("sm_90", None)(&steps());
    let run = || session.run([("X", filled(&[3, 2], 1.0)), ("B", filled(&[2], 2.0))]);
    run().unwrap();
    set("FAIL", "cuMemcpy:3");
    let outputs = run().unwrap();
    assert_eq!(outputs["Y"].values::<f32>().unwrap(), step([1.0; 2], 2.0).repeat(3));
    assert_eq!(*outputs["Z"].values::<f32>().unwrap(), [4.0; 2]);
}

#[test]
#[ignore = "needs NVRTC"]
fn queued_work_outlives_its_arena_its_inputs_and_its_session() {
    let (session, handles) =
        (on("sm_90", None)(&steps()), || count("handles_created") - count("handles_destroyed"));
    fall_behind();
    let queue = |rows: usize| {
        let x = session.upload(&filled(&[rows, 2], rows as f32)).unwrap();
        (rows, session.enqueue([("X", x), ("B", filled(&[2], 1.0))]).unwrap()["Y"].clone())
    };
    let results = [1, 40, 200, 2].map(queue);
    drop(session);
    for (rows, y) in results {
        assert_eq!(y.values::<f32>().unwrap(), step([rows as f32; 2], 1.0).repeat(rows));
    }
    assert_eq!((handles(), count("faults")), (0, 0));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_plan_that_is_evicted_finishes_its_queued_runs() {
    // A divisor that leaves a remainder fixes the length.
    let text = "dim n\ninput X: f32[n]\nindex i < (n * n + 1) // (2 * n)\noutput Y[i] = 2 * X[i]";
    let model = Model::from_ein(text).unwrap();
    let session = Session::with_options(&model, &simulated("sm_90").max_plans(1)).unwrap();
    fall_behind();
    let queue = |n: usize| (n, session.enqueue([("X", filled(&[n], 3.0))]).unwrap()["Y"].clone());
    let results = [5, 5, 7].map(queue);
    assert_eq!((session.counters().plans_made, session.counters().plans_kept), (2, 1));
    for (n, y) in results {
        assert_eq!(y.values::<f32>().unwrap(), vec![6.0; n / 2]);
    }
    assert_eq!(count("faults"), 0);
}

#[test]
#[ignore = "needs NVRTC"]
fn two_sessions_pass_each_other_results_that_are_not_ready() {
    let sessions = [0, 1].map(|_| on("sm_90", None)(&steps()));
    let (mut x, mut row) = (filled(&[3, 2], 0.0), [0.0; 2]);
    fall_behind();
    // Each session writes again the buffer that the other has just been given to read.
    for session in sessions.iter().cycle().take(8) {
        x = session.enqueue([("X", &x), ("B", &filled(&[2], 1.0))]).unwrap()["Y"].clone();
        row = step(row, 1.0);
    }
    assert_eq!(x.values::<f32>().unwrap(), row.repeat(3));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_bad_index_fails_the_next_run_read_or_wait_once() {
    let session = on("sm_90", None)(&Model::from_ein(LOOKUP).unwrap());
    let good = || session.run(lookup_inputs(&[1]));
    type Report<'a> = &'a dyn Fn(&Tensor) -> einfuse::Result<()>;
    let reports: [Report; 4] =
        [&|_| session.wait(), &|y| y.to_host().map(drop), &|_| good().map(drop), &|_| {
            session.enqueue(lookup_inputs(&[1])).map(drop)
        }];
    for report in reports {
        let y = session.enqueue(lookup_inputs(&[0, 7])).unwrap()["Y"].clone();
        assert!(matches!(report(&y), Err(Error::IndexOutOfRange(message)) if message.contains('7')));
        let values = y.values::<f32>().unwrap();
        assert!(values[0] == 2.0 && values[1].is_nan(), "{values:?}");
        assert_eq!(*good().unwrap()["Y"].values::<f32>().unwrap(), [4.0]);
    }
    let y = session.enqueue(lookup_inputs(&[-4])).unwrap()["Y"].clone();
    drop(session);
    assert!(matches!(y.to_host(), Err(Error::IndexOutOfRange(_))));
}
