//! The threads that share a step's tasks.
//!
//! A model makes hundreds of steps of a few microseconds each, so workers spin between them, and sleep only
//! when no work has come for a while. The caller works too, and never waits for a worker to wake.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, mem, process, ptr};

use einfuse_cpu_kernels::Threads;

const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(500);

/// Does one task, given its number and the number of the thread.
type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

struct Job<'a> {
    tasks: usize,
    work: Work<'a>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Keeps what different threads write on different cache lines.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

#[derive(Default)]
struct Shared {
    /// Counts the jobs posted.
    epoch: CachePadded<AtomicUsize>,
    /// The open job, or null.
    job: AtomicPtr<()>,
    /// The workers that may be looking at the job.
    inside: AtomicUsize,
    closing: AtomicBool,
    /// For each thread, how many tasks of its share have been started.
    started: Vec<CachePadded<AtomicUsize>>,
}

pub(crate) struct Pool {
    threads: usize,
    /// Started by the first job that can use them, and locked by the caller that has them.
    workers: Mutex<Option<Workers>>,
}

struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
    /// A forked child inherits this record, but none of the threads.
    process: u32,
}

impl Pool {
    pub fn new(threads: usize) -> Self {
        Self { threads, workers: Mutex::default() }
    }
}

// SAFETY: each task is taken from a counter once, each worker has its own number, and `share` waits for them all.
unsafe impl Threads for Pool {
    fn count(&self) -> usize {
        self.threads
    }

    /// While another caller has the workers, this one works alone.
    fn run(&self, tasks: usize, work: Work) {
        let is_shared = tasks > 1 && self.threads > 1;
        let Some(mut workers) = is_shared.then(|| self.workers.try_lock().ok()).flatten() else {
            return (0..tasks).for_each(|task| work(task, 0));
        };
        let job = Job { tasks, work, panic: Mutex::new(None) };
        workers.take_if(|workers| workers.are_inherited());
        workers.get_or_insert_with(|| Workers::spawn(self.threads)).share(&job);
        drop(workers);
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }
}

impl Workers {
    /// If the system refuses to start a worker, the others take its share.
    fn spawn(threads: usize) -> Self {
        let started = (0..threads).map(|_| CachePadded::default()).collect();
        let shared = Arc::new(Shared { started, ..Shared::default() });
        let spawn = |thread| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("einfuse-{thread}")).spawn(move || shared.serve(thread)).ok()
        };
        Self { handles: (1..threads).filter_map(spawn).collect(), shared, process: process::id() }
    }

    fn are_inherited(&self) -> bool {
        self.process != process::id()
    }

    fn share(&self, job: &Job) {
        let shared = &*self.shared;
        shared.started.iter().for_each(|started| started.0.store(0, Relaxed));
        shared.job.store(ptr::from_ref(job).cast_mut().cast(), SeqCst);
        shared.epoch.0.fetch_add(1, SeqCst);
        self.handles.iter().for_each(|worker| worker.thread().unpark());

        shared.work_on(job, 0);
        shared.job.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| shared.inside.load(SeqCst) == 0) {
            thread::yield_now();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let handles = mem::take(&mut self.handles);
        if self.are_inherited() {
            // The system may have given these handles to new threads, so they are neither joined nor detached.
            return mem::forget(handles);
        }
        self.shared.closing.store(true, SeqCst);
        self.shared.epoch.0.fetch_add(1, SeqCst);
        for worker in handles {
            worker.thread().unpark();
            // A worker hands its panics to the caller, so there is none to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        loop {
            let seen = self.epoch.0.load(SeqCst);
            if self.closing.load(SeqCst) {
                return;
            }
            self.inside.fetch_add(1, SeqCst);
            // SAFETY: the caller withdraws its job and then waits until no worker is inside.
            if let Some(job) = unsafe { self.job.load(SeqCst).cast::<Job>().as_ref() } {
                self.work_on(job, thread);
            }
            self.inside.fetch_sub(1, SeqCst);

            let posted = || self.epoch.0.load(SeqCst) != seen;
            let idle_since = Instant::now();
            while !spin_until(posted) {
                if idle_since.elapsed() < SPIN_BEFORE_SLEEP { thread::yield_now() } else { thread::park() }
            }
        }
    }

    /// Each thread has a run of neighbouring tasks, so that what it wrote in one step is in its cache for the
    /// next. When that is done, it takes from the others.
    fn work_on(&self, job: &Job, thread: usize) {
        let threads = self.started.len();
        let work = || {
            for owner in (thread..threads).chain(0..thread) {
                let [start, end] = [owner, owner + 1].map(|owner| (job.tasks * owner).div_ceil(threads));
                let next =
                    || Some(start + self.started[owner].0.fetch_add(1, Relaxed)).filter(|&task| task < end);
                std::iter::from_fn(next).for_each(|task| (job.work)(task, thread));
            }
        };
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(work)) {
            *einfuse_runtime::lock(&job.panic) = Some(payload);
        }
    }
}

/// Waits for some microseconds, and says whether the condition came true.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    (0..256).any(|_| {
        hint::spin_loop();
        condition()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_however_many_callers_there_are() {
        let pool = Pool::new(3);
        let call = || {
            for tasks in 0..200 {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, &|task, _| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(call)));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let pool = Pool::new(2);
        let failing = || pool.run(8, &|task, _| assert_ne!(task, 7));
        assert!(panic::catch_unwind(AssertUnwindSafe(failing)).is_err());
        let total = AtomicUsize::new(0);
        pool.run(8, &|task, _| _ = total.fetch_add(task, Relaxed));
        assert_eq!(total.into_inner(), 28);
    }
}
