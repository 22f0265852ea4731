//! `--tune on`.

use einfuse_runtime::Progress;

use super::terminal::note;
use crate::{Device, Result, Session, Shapes, progress};

pub fn tune(session: &Session, shapes: &Shapes) -> Result<()> {
    if session.device() == Device::Cpu {
        note("there is nothing to tune on the CPU");
        return Ok(());
    }
    let bar = progress::counter("tuning", 0);
    session.tune(shapes, &mut |progress| match progress {
        Progress::Trying { step, kind, done, total } => {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
            bar.set_message(format!("step {step}, {kind}"));
        }
        Progress::Dropped { step, candidate, cause } => {
            bar.suspend(|| note(format_args!("tuning step {step}: dropped {candidate}, because {cause}")));
        }
        Progress::Skipped { step, cause } => {
            bar.suspend(|| note(format_args!("step {step} stays untuned, because {cause}")));
        }
    })
}
