//! What a state must do on any device.

use einfuse::{DType, Error, Graph, Model, Session, State, Tensor, Tensors, shape};

const VOCABULARY: i64 = 10;
const SLOTS: usize = 4;

/// Token `t` embeds as `[t, 10t]`, an element for each of two heads. The model appends that to a cache, writes it to a
/// slot of a ring, and adds it to a total. Its one other output is the sum of the cache, plus the embedding of `label`.
pub fn model() -> Model {
    let graph = Graph::new();
    let table = (0..VOCABULARY).flat_map(|token| [token as f32, 10.0 * token as f32]).collect();
    let table = graph.constant(&Tensor::new([VOCABULARY as usize, 2], table).unwrap());
    let new = table.take(0, &graph.input("ids", DType::I64, ["batch", "tokens"])).transpose(1, 2);
    let cache = graph.concat(&[&graph.input("past.cache", DType::F32, shape!["batch", 2, "past"]), &new], 2);
    graph.output("present.cache", &cache);
    graph.output("sum", &(cache.sum(2) + table.take(0, &graph.input("label", DType::I64, shape![1]))));

    let ring = graph.input("past.ring", DType::F32, shape!["batch", 2, SLOTS]);
    let slot = graph.input("slot", DType::I64, shape![1]);
    graph.output("present.ring", &ring.put(2, &slot, &new.slice(2, -1..)));
    graph.output("present.total", &(graph.input("past.total", DType::F32, shape!["batch", 2]) + new.sum(2)));
    graph.build().unwrap()
}

fn only_the_cache() -> Model {
    let graph = Graph::new();
    let new = graph.input("x", DType::F32, shape!["batch", 2, "tokens"]);
    let cache = graph.concat(&[&graph.input("past.cache", DType::F32, shape!["batch", 2, "past"]), &new], 2);
    graph.output("present.cache", &cache);
    graph.output("sum", &cache.sum(2));
    graph.build().unwrap()
}

/// The inputs for these tokens of each sequence.
pub fn step(ids: &[&[i64]], slot: i64, label: i64) -> Tensors {
    let single = |value: i64| Tensor::new([1], vec![value]).unwrap();
    let ids = Tensor::new([ids.len(), ids[0].len()], ids.concat()).unwrap();
    Tensors::from_iter([("ids", ids), ("slot", single(slot)), ("label", single(label))])
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.values::<f32>().unwrap().into_owned()
}

pub fn contents(state: &State) -> Vec<(Vec<usize>, Vec<f32>)> {
    state.read().unwrap().iter().map(|(_, tensor)| (tensor.shape().into(), floats(tensor))).collect()
}

pub fn empty_state(session: &Session) -> State {
    session.state([("past.*", "present.*")], &Tensors::new()).unwrap()
}

pub fn check_growing(open: &dyn Fn(&Model) -> Session) {
    let session = open(&model());
    let (mut state, mut tokens) = (empty_state(&session), Vec::new());
    // The cache outgrows its first capacity, and its second.
    for (run, count) in [3, 1, 60, 1, 1, 70, 1].into_iter().enumerate() {
        let new: Vec<i64> = (0..count).map(|n| (n + run as i64) % VOCABULARY).collect();
        let outputs = session.run_with_state(&step(&[&new], (run % SLOTS) as i64, 0), &mut state).unwrap();
        tokens.extend(new.iter().map(|&token| token as f32));
        let total: f32 = tokens.iter().sum();
        assert_eq!((outputs.len(), floats(&outputs["sum"])), (1, vec![total, 10.0 * total]));
        assert_eq!(state.length().unwrap(), tokens.len());
    }
    let (held, total) = (state.read().unwrap(), tokens.iter().sum::<f32>());
    let second_head = tokens.iter().map(|token| 10.0 * token).collect();
    assert_eq!(floats(&held["past.cache"]), [tokens, second_head].concat());
    assert_eq!(floats(&held["past.ring"]), [4.0, 4.0, 6.0, 3.0, 40.0, 40.0, 60.0, 30.0]);
    assert_eq!(floats(&held["past.total"]), [total, 10.0 * total]);
    // An empty cache needs a plan of its own.
    assert_eq!(session.counters().plans_made, 2);
    let error = state.truncate(2).unwrap_err().to_string();
    assert!(error.contains("does not just append to `past.ring`"), "{error}");
}

pub fn check_branching(open: &dyn Fn(&Model) -> Session) {
    let session = open(&only_the_cache());
    let sums = |state: &mut State, batch: usize| {
        let ones = Tensor::new([batch, 2, 1], vec![1.0_f32; 2 * batch]).unwrap();
        floats(&session.run_with_state([("x", ones)], state).unwrap()["sum"])
    };
    let initial = Tensor::new([2, 2, 3], (0..12).map(|n| n as f32).collect()).unwrap();
    let mut state = session.state([("past.*", "present.*")], [("past.cache", &initial)]).unwrap();
    assert_eq!(sums(&mut state, 2), [4.0, 13.0, 22.0, 31.0]);

    let mut fork = state.try_clone().unwrap();
    state.truncate(2).unwrap();
    assert_eq!(sums(&mut state, 2), [2.0, 8.0, 14.0, 20.0]);
    assert_eq!(sums(&mut fork, 2), [5.0, 14.0, 23.0, 32.0]);

    // The later reorderings reuse the buffers that the earlier ones leave.
    for (entries, firsts) in
        [([1, 0, 1], [15.0, 3.0, 15.0]), ([1, 1, 2], [4.0, 4.0, 16.0]), ([2, 0, 0], [17.0, 5.0, 5.0])]
    {
        state.reorder(&entries).unwrap();
        assert_eq!(sums(&mut state, 3), firsts.map(|first| [first, first + 6.0]).concat());
    }
    state.reorder(&[1]).unwrap();
    state.truncate(3).unwrap();
    assert_eq!(contents(&state), [(vec![1, 2, 3], vec![0.0, 1.0, 1.0, 3.0, 4.0, 1.0])]);
    assert!(matches!(state.reorder(&[1]), Err(Error::IndexOutOfRange(_))));
    assert!(matches!(state.truncate(4), Err(Error::InvalidOption(_))));
    state.truncate(0).unwrap();
    assert_eq!(sums(&mut state, 1), [1.0, 1.0]);
    assert_eq!(floats(&initial)[..4], [0.0, 1.0, 2.0, 3.0]);
}

pub fn check_failing(open: &dyn Fn(&Model) -> Session) {
    let session = open(&model());
    let [mut state, mut other] = [(); 2].map(|()| empty_state(&session));
    assert!(session.run_with_state(&step(&[&[1], &[2]], 0, VOCABULARY), &mut state).is_err());
    assert!(state.read().unwrap().is_empty());
    session.run_with_state(&step(&[&[1, 2]], 0, 0), &mut state).unwrap();

    // A bad token, slot and label: the last fails only after everything has been written.
    let before = contents(&state);
    for bad in [step(&[&[3, VOCABULARY]], 0, 0), step(&[&[3]], 9, 0), step(&[&[3; 70]], 0, VOCABULARY)] {
        assert!(matches!(session.run_with_state(&bad, &mut state), Err(Error::IndexOutOfRange(_))));
        assert_eq!(contents(&state), before);
    }

    // A queued run that fails takes those behind it along, but not those ahead of it or those of another state.
    session.run_with_state(&step(&[&[5]], 0, 0), &mut other).unwrap();
    session.enqueue_with_state(&step(&[&[4]], 1, 0), &mut state).unwrap();
    let failed = session
        .enqueue_with_state(&step(&[&[7]], 0, VOCABULARY), &mut state)
        .and_then(|_| session.enqueue_with_state(&step(&[&[8]], 1, 0), &mut state));
    let failed = failed
        .map(drop)
        .and_then(|()| session.enqueue_with_state(&step(&[&[5]], 0, 0), &mut other).map(drop));
    let other_length = if failed.is_ok() { 2 } else { 1 };
    assert!(matches!(failed.and_then(|()| session.wait()), Err(Error::IndexOutOfRange(_))));
    let held = state.read().unwrap();
    assert_eq!(floats(&held["past.cache"]), [1.0, 2.0, 4.0, 10.0, 20.0, 40.0]);
    assert_eq!(floats(&held["past.ring"]), [2.0, 4.0, 0.0, 0.0, 20.0, 40.0, 0.0, 0.0]);
    assert_eq!(floats(&held["past.total"]), [7.0, 70.0]);
    assert_eq!(other.read().unwrap()["past.cache"].shape(), [1, 2, other_length]);
    assert_eq!(
        floats(&session.run_with_state(&step(&[&[1]], 2, 0), &mut state).unwrap()["sum"]),
        [8.0, 80.0]
    );
}
