//! States on the GPU.

use einfuse_simulator::control;

use crate::common::state::{self, empty_state, model, step};
use crate::on;

#[test]
#[ignore = "needs NVRTC"]
fn a_state_grows_and_carries_every_kind_of_tensor() {
    state::check_growing(&on("sm_90", None));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_state_can_be_copied_cut_and_reordered() {
    state::check_branching(&on("sm_90", None));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_failed_run_leaves_its_state_as_it_was() {
    state::check_failing(&on("sm_90", None));
}

#[test]
#[ignore = "needs NVRTC"]
fn queued_tokens_wait_for_nothing_and_need_no_new_graph() {
    let session = on("sm_90", None)(&model());
    let mut state = empty_state(&session);
    let mut advance = || {
        session.enqueue_with_state(&step(&[&[1]], 0, 0), &mut state).unwrap();
        (session.counters().graphs_captured, control::count("host_waits"))
    };
    let counts: Vec<_> = (0..12).map(|_| advance()).collect();
    assert!(counts[4].0 > 0 && counts[4..].iter().all(|later| *later == counts[4]), "{counts:?}");
    assert_eq!(state.read().unwrap()["past.total"].values::<f32>().unwrap()[..], [12.0, 120.0]);
}
