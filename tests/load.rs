//! A session under a server's load. This is a program of its own so that it can count its memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use einfuse::{DType, Device, Graph, Model, Session, SessionOptions, Tensor, shape};

struct Counting(AtomicUsize);

#[global_allocator]
static HELD: Counting = Counting(AtomicUsize::new(0));

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

const WIDTH: usize = 8;

/// Attention in which every score is 0, so that each row of the result is the mean of the rows of `x`.
fn averaging() -> Model {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, shape!["rows", WIDTH]);
    let keys = x.matmul(&graph.constant(&Tensor::zeros(DType::F32, [WIDTH, WIDTH]).unwrap()));
    graph.output("y", &x.matmul(&keys.transpose(0, 1)).softmax(-1).matmul(&x));
    graph.build().unwrap()
}

/// A divisor that leaves a remainder fixes the length, so each has a plan of its own, with a table that is worked out once.
const HALVING: &str = "dim n\ninput X: f32[n]\nindex i < (n * n + 1) // (2 * n), j < 4096
output Y[j] = sum(i) X[i] + sqrt((j + n) * (j + n))";

fn serve(session: &Session, runs: usize) {
    let client = |thread: usize| {
        for run in 0..runs / 8 {
            let rows = 1 + (run * 37 + thread * 25) % 200;
            let x =
                Tensor::new([rows, WIDTH], (0..rows * WIDTH).map(|n| (n / WIDTH + thread) as f32).collect());
            let (outputs, mean) =
                (session.run([("x", x.unwrap())]).unwrap(), (rows - 1) as f64 / 2.0 + thread as f64);
            assert_eq!(outputs["y"].shape(), [rows, WIDTH]);
            assert!(outputs["y"].iter_f64().unwrap().all(|y| (y - mean).abs() < 1e-2), "{rows} rows");
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|thread| _ = scope.spawn(move || client(thread))));
}

#[test]
fn answers_stay_right_and_memory_stays_bounded() {
    let open =
        |model: &Model| Session::with_options(model, &SessionOptions::new().device(Device::Cpu).threads(2));
    let (session, at_first) = (open(&averaging()).unwrap(), HELD.0.load(Relaxed));
    serve(&session, 10_000);
    let held = HELD.0.load(Relaxed) - at_first;
    assert!(held < 4 << 20, "{held} bytes are held");
    assert_eq!((session.counters().runs, session.counters().plans_made), (10_000, 1));

    let session = open(&Model::from_ein(HALVING).unwrap()).unwrap();
    let held_after = |lengths: std::ops::Range<usize>| {
        for n in lengths.map(|half| 2 * half + 1) {
            let outputs = session.run([("X", Tensor::new([n], vec![1.0_f32; n]).unwrap())]).unwrap();
            assert_eq!(outputs["Y"].values::<f32>().unwrap()[7], (n / 2 + 7 + n) as f32);
        }
        HELD.0.load(Relaxed)
    };
    let (early, late) = (held_after(1..20), held_after(20..220));
    assert!(late < early + (64 << 10), "200 more plans left {} bytes behind", late - early);
    assert_eq!((session.counters().plans_made, session.counters().plans_kept), (219, 8));
}
