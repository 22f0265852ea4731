//! Lets a caller stop long work at the points where that is safe.

use std::cell::Cell;

type Check = Box<dyn FnMut() -> bool>;

thread_local! {
    static CHECK: Cell<Option<Check>> = const { Cell::new(None) };
}

/// Puts a check back in its place, also after a panic.
struct Restore(Option<Check>);

impl Drop for Restore {
    fn drop(&mut self) {
        CHECK.set(self.0.take());
    }
}

/// Does `work`, and asks `should_stop` between the steps of each CPU run that it makes on this thread, and during
/// its downloads. If that says yes, the run or download fails as interrupted, and a session stays usable.
///
/// No lock is held when `should_stop` is called, so it may use any session.
pub fn interruptible<T>(should_stop: impl FnMut() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    let _outer = Restore(CHECK.replace(Some(Box::new(should_stop))));
    work()
}

/// Whether this thread's work should stop. The caller must hold no lock.
pub fn is_interrupted() -> bool {
    Restore(CHECK.take()).0.as_mut().is_some_and(|should_stop| should_stop())
}
