//! Takes a team of threads through ticks together, however few of them turn up.
//!
//! Each tick has the same shares of work. A thread takes its own share, whose weights are in its cache, and then any
//! that nobody has begun. So it only ever waits for work that is under way, where a barrier would wait for a thread
//! that the pool may never start.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::{hint, thread};

/// After this many looks, the thread that is awaited may need this one's core.
const SPINS: usize = 2048;

/// A count on a cache line of its own. It starts as zeros.
#[repr(align(64))]
pub(super) struct Counter(AtomicUsize);

/// Calls `work(tick, share)` for the shares that fall to this thread, each after all those of the tick before. The
/// team has a counter for each share, and one more.
pub(super) fn in_lockstep(
    counters: &[Counter],
    own: usize,
    ticks: usize,
    mut work: impl FnMut(usize, usize),
) {
    let (Counter(finished), begun) = counters.split_last().expect("a team has counters");
    let (mut untried, mut spins) = (0, 0);
    loop {
        let tick = finished.load(Acquire) / begun.len();
        if tick == ticks {
            return;
        }
        if tick < untried {
            spins += 1;
            if spins < SPINS {
                hint::spin_loop()
            } else {
                thread::yield_now()
            }
            continue;
        }
        for share in (own..begun.len()).chain(0..own) {
            let begun = &begun[share].0;
            if begun.load(Relaxed) == tick && begun.compare_exchange(tick, tick + 1, Relaxed, Relaxed).is_ok()
            {
                work(tick, share);
                finished.fetch_add(1, AcqRel);
            }
        }
        (untried, spins) = (tick + 1, 0);
    }
}
