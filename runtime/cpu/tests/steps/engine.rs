//! Sizes, sharing, memory and errors.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use einfuse_cpu::{Engine, Error, Executable, evaluate};
use einfuse_plan::{Affine, DType, Dim, Func, Kernel, Math, Op, Operand, Place, Plan, Sizes, Weight};

use crate::case::Case;
use crate::products::product;

thread_local! {
    /// The bytes that this thread has allocated, and those that it has freed.
    static TRAFFIC: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: it passes every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        TRAFFIC.with(|traffic| traffic.update(|(allocated, freed)| (allocated + layout.size(), freed)));
        // SAFETY: as the caller promised.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, allocation: *mut u8, layout: Layout) {
        TRAFFIC.with(|traffic| traffic.update(|(allocated, freed)| (allocated, freed + layout.size())));
        // SAFETY: as the caller promised.
        unsafe { System.dealloc(allocation, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What some work gives, the bytes that it allocates, and how many of those it keeps.
pub fn measured<R>(work: impl FnOnce() -> R) -> (R, usize, usize) {
    let (before, result, after) = (TRAFFIC.get(), work(), TRAFFIC.get());
    (result, after.0 - before.0, (after.0 - before.0).saturating_sub(after.1 - before.1))
}

/// The negation of a stored weight of this length.
fn derived(len: i64) -> (Case, Weight) {
    let mut case = Case::new(0);
    let axes = case.axes(&[len]);
    let stored = case.weight(DType::F32, &[&axes]);
    let value = case.load(stored);
    let negated = case.apply(Func::Neg, &[value]);
    case.store(negated, DType::F32, &[&axes]);
    case.loop_step(&axes, &[]);
    let weight = Weight::Derived(Arc::new(case.plan.clone()));
    (case, weight)
}

/// A product of some rows with a 256 × 256 weight.
fn dense_layer(rows: i64, weight: &Weight) -> Case {
    let mut case = Case::new(0);
    let [rows, columns, depth] = [rows, 256, 256].map(|extent| case.axes(&[extent]));
    let (a, index) = (case.input(DType::F32, &[&rows, &depth]), case.layout(&[&columns, &depth]).0);
    let b = Operand::new(case.buffer(DType::F32, 256 * 256, Place::Weight(weight.clone())), index);
    product(&mut case, [vec![], rows, columns, depth], a, b, Math::F32);
    case
}

/// `y = −x`, for `n` bytes.
fn negation() -> Plan {
    let (mut case, n) = (Case::new(0), Dim::named("n".into()));
    let axes = case.axes(&[1]);
    let x = case.load_input(DType::I8, &[&axes]);
    let y = case.apply(Func::Neg, &[x]);
    case.store(y, DType::I8, &[&axes]);
    case.loop_step(&axes, &[]);
    case.plan.buffers.iter_mut().for_each(|buffer| buffer.len = n.clone());
    (case.plan.dims, case.plan.steps[0].extents) = (vec!["n".into()], vec![n]);
    case.plan
}

fn negate(executable: &Executable, n: i64, x: &[u8]) -> Result<Vec<u8>, Error> {
    let mut y = vec![0; x.len()];
    executable.run(&Sizes::from_iter([("n", n)]), &[x], &mut [&mut y]).map(|()| y)
}

#[test]
fn a_recipe_gives_its_output() {
    let (case, weight) = derived(100);
    let Place::Weight(stored) = &case.plan.buffers[0].place else {
        panic!("the first buffer is the stored one")
    };
    let expected: Vec<f32> = evaluate(stored).unwrap().values::<f32>().unwrap().iter().map(|x| -x).collect();
    assert_eq!(evaluate(&weight).unwrap().values::<f32>().unwrap()[..], expected);
    dense_layer(3, &derived(256 * 256).1).check(1e-5, 1e-4);
}

#[test]
fn a_weight_is_kept_once_for_all_plans() {
    const BYTES: usize = 256 * 256 * 4;
    let (engine, weight) = (Engine::new(1), derived(256 * 256).1);
    let [first, second] = [3, 50].map(|rows| Arc::new(dense_layer(rows, &weight).plan));
    let (_first, _, kept) = measured(|| engine.load(first).unwrap());
    assert!((BYTES..BYTES + BYTES / 4).contains(&kept), "{kept}");
    let (_second, allocated, _) = measured(|| engine.load(second).unwrap());
    assert!(allocated < BYTES / 2, "{allocated}");
}

#[test]
fn a_warm_run_allocates_nothing() {
    let case = dense_layer(50, &derived(256 * 256).1);
    let executable = Engine::new(2).load(Arc::new(case.plan.clone())).unwrap();
    let mut outputs: Vec<_> =
        case.run(&executable).unwrap().iter().map(|output| output.bytes().to_vec()).collect();
    let inputs: Vec<_> = case.inputs.iter().map(|input| &input.bytes()[..]).collect();
    let mut outputs: Vec<_> = outputs.iter_mut().map(|output| &mut output[..]).collect();
    let (outcome, allocated, _) = measured(|| executable.run(&Sizes::default(), &inputs, &mut outputs));
    assert_eq!((outcome, allocated), (Ok(()), 0));
}

#[test]
fn many_threads_run_one_plan_at_many_sizes() {
    let executable = Engine::new(2).load(Arc::new(negation())).unwrap();
    let serve = |caller: i64| {
        for n in (0..60).map(|request| 1 + request % 23 * 3001 + caller) {
            let x: Vec<u8> = (0..n).map(|i| (i + caller) as u8).collect();
            assert!(negate(&executable, n, &x).unwrap().into_iter().eq(x.iter().map(|x| x.wrapping_neg())));
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|caller| _ = scope.spawn(move || serve(caller))));
}

#[test]
fn a_step_is_bound_again_when_any_size_that_it_uses_changes() {
    // Only the offset of its load depends on `skip`.
    let (mut plan, skip) = (negation(), Dim::named("skip".into()));
    plan.dims.push("skip".into());
    plan.buffers[0].len = Dim::new(8);
    let Kernel::Loop(kernel) = &mut plan.steps[0].kernel else { panic!("the step is a loop") };
    let Op::Load { from, .. } = &mut kernel.program.insts[0].op else { panic!("it starts with its load") };
    from.index.offset = skip;
    let executable = Engine::new(1).load(Arc::new(plan)).unwrap();
    for (n, skip, unused) in [(2, 1, 1), (2, 1, 2), (2, 5, 2), (3, 5, 2)] {
        let (sizes, mut y) =
            (Sizes::from_iter([("n", n), ("skip", skip), ("unused", unused)]), vec![0; n as usize]);
        executable.run(&sizes, &[&[0, 1, 2, 3, 4, 5, 6, 7]], &mut [&mut y]).unwrap();
        assert!(y.into_iter().eq((skip..skip + n).map(|x| -x as u8)));
    }
}

#[test]
fn a_profile_times_each_step() {
    let executable = Engine::new(1).load(Arc::new(negation())).unwrap();
    let (sizes, mut y) = (Sizes::from_iter([("n", 2)]), [0; 2]);
    executable.prepare(&sizes).unwrap();
    assert_eq!(executable.profile(&sizes, &[&[1, 255]], &mut [&mut y]).unwrap().steps.len(), 1);
    assert_eq!(y, [255, 1]);
}

#[test]
fn wrong_ports_and_sizes_are_errors() {
    let executable = Engine::new(1).load(Arc::new(negation())).unwrap();
    assert_eq!(
        negate(&executable, 3, &[1, 2]),
        Err(Error::PortLength { name: "b0".into(), expected: 3, given: 2 })
    );
    assert_eq!(negate(&executable, 0, &[]), Err(Error::Sizes));
    let outcome = executable.run(&Sizes::from_iter([("n", 1)]), &[], &mut []);
    assert_eq!(outcome, Err(Error::PortCount { ports: "inputs", expected: 1, given: 0 }));
}

#[test]
fn an_access_outside_its_buffer_is_refused() {
    let mut plan = negation();
    let Kernel::Loop(kernel) = &mut plan.steps[0].kernel else { panic!("the step is a loop") };
    kernel.program.stores[0].index = Affine::axis(0) + &Affine::constant(1);
    let executable = Engine::new(1).load(Arc::new(plan)).unwrap();
    assert!(matches!(negate(&executable, 2, &[1, 2]), Err(Error::InvalidPlan(_))));
}
