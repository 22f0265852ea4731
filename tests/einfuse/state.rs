//! States on the CPU.

use einfuse::{DType, Error, Tensor, Tensors};

use crate::common::state::{self, contents, empty_state, model, step};
use crate::on_cpu;

#[test]
fn a_state_grows_and_carries_every_kind_of_tensor() {
    state::check_growing(&on_cpu);
}

#[test]
fn a_state_can_be_copied_cut_and_reordered() {
    state::check_branching(&on_cpu);
}

#[test]
fn a_failed_run_leaves_its_state_as_it_was() {
    state::check_failing(&on_cpu);
}

#[test]
fn a_run_that_is_stopped_at_any_step_leaves_its_state_as_it_was() {
    let session = on_cpu(&model());
    let mut state = empty_state(&session);
    session.run_with_state(&step(&[&[1, 2]], 0, 0), &mut state).unwrap();
    let before = contents(&state);
    let stopped = (0..).take_while(|&allowed| {
        let mut asked = 0..;
        let run = || session.run_with_state(&step(&[&[3]], 0, 0), &mut state);
        let is_stopped = einfuse::interruptible(move || asked.next() >= Some(allowed), run).is_err();
        assert_eq!(contents(&state) == before, is_stopped);
        is_stopped
    });
    assert!(stopped.count() > 2);
}

#[test]
fn misuse_of_a_state_is_named() {
    let (session, none) = (on_cpu(&model()), Tensors::new());
    let said = |error: Error, phrase: &str| {
        assert!(error.to_string().contains(phrase), "`{error}` lacks `{phrase}`")
    };
    for (pairs, phrase) in [
        (&[("old.*", "present.*")][..], "no input `old.*`"),
        (&[("past.*", "new.*")], "no output `new.cache`"),
        (&[("past.*", "sum")], "as many `*`"),
        (&[("past.*", "present.*"), ("pa*t.r*", "pre*ent.r*")], "matches two"),
        (&[("past.ring", "sum"), ("past.total", "sum")], "carried to two inputs"),
        (&[], "a state needs an input"),
    ] {
        said(session.state(pairs.iter().copied(), &none).unwrap_err(), phrase);
    }
    let (all, inputs) = ([("past.*", "present.*")], step(&[&[1]], 0, 0));
    let zeros = |shape: &[usize]| Tensor::zeros(DType::F32, shape).unwrap();
    said(session.state(all, &inputs).unwrap_err(), "`ids` has an initial value");
    said(session.state(all, [("past.total", zeros(&[1, 3]))]).unwrap_err(), "has shape [1, 3]");

    let mut state = empty_state(&session);
    said(on_cpu(&model()).run_with_state(&inputs, &mut state).unwrap_err(), "another session");
    said(session.run_with_state(&none, &mut state).unwrap_err(), "`ids` is missing");
    let mut more = inputs.clone();
    more.insert("past.total", zeros(&[1, 2]));
    said(
        session.run_with_state(&more, &mut state).unwrap_err(),
        "`past.total` is given, but the state carries it",
    );
    let mut crossed = session.state([("past.cache", "sum"), ("past.ring", "present.ring")], &none).unwrap();
    said(session.run_with_state(&more, &mut crossed).unwrap_err(), "cannot be carried to input `past.cache`");
}
