//! Attention, and its gradients.
//!
//! `score` decides whether cuDNN would compute what the step means, and `heads` sees the step's axes as cuDNN's.
//! `route` puts the tensors where cuDNN can reach them, and `graphs` spells the two passes as it expects them.

mod graphs;
mod heads;
mod route;
mod score;

use einfuse_plan::{AttentionGrad, Kernel, Plan, Step};

use route::AttentionRoute;

use super::Offered;
use super::api::Outcome;
use super::step::declined;
use crate::call::Implementation;
use crate::engine::Shared;
use crate::generate::{self, Kernels, Schedule};
use crate::generated::Generated;

/// Earlier versions misread keys that do not fill a tile, unless they are given a padding mask.
const OLDEST: (u32, u32) = (9, 16);

/// `steps` are an attention, or one or both launches of its gradient.
pub(super) fn route(plan: &Plan, steps: &[Step], version: (u32, u32)) -> Outcome<AttentionRoute> {
    if version < OLDEST {
        return Err(format!("attention needs version {}.{}", OLDEST.0, OLDEST.1));
    }
    if !steps.iter().all(|step| sees_the_same(&steps[0], step)) {
        return Err("the two launches see their operands along different axes".into());
    }
    AttentionRoute::new(plan, steps)
}

/// Grouped heads may be batch axes in one launch and query axes in the other, which changes nothing.
fn sees_the_same(first: &Step, second: &Step) -> bool {
    let (Kernel::AttentionGrad(one), Kernel::AttentionGrad(other)) = (&first.kernel, &second.kernel) else {
        return first == second;
    };
    let mut other = AttentionGrad { grads: one.grads.clone(), ..(**other).clone() };
    other.forward.batch.clone_from(&one.forward.batch);
    other.forward.queries.clone_from(&one.forward.queries);
    first.extents == second.extents && other == **one
}

impl Shared {
    /// What runs each step, or why they are not offered to cuDNN. `rank` is how many of its offers to pass over. The
    /// context must be current.
    ///
    /// The last step does all the work, so that two steps cannot disagree on whether cuDNN has taken it.
    pub fn attention(&self, plan: &Plan, steps: &[Step], rank: usize) -> Outcome<Vec<Generated>> {
        let may_differ = self.offers_attention && !plan.is_deterministic;
        if matches!(steps[0].kernel, Kernel::AttentionGrad(_)) && !may_differ {
            return Err("cuDNN's gradients differ from run to run".into());
        }
        let route = route(plan, steps, self.cudnn()?.api.version).map_err(declined)?;
        let own =
            |_: Option<&_>| steps.iter().map(|step| generate::kernels(plan, step, &self.hardware)).collect();
        let offered = Offered::new(self.cudnn(), Ok(vec![route]), own, plan, &self.hardware, rank);
        Ok(steps[1..].iter().map(|_| Generated::Own(idle())).chain([Generated::Cudnn(offered)]).collect())
    }
}

fn idle() -> Kernels {
    let schedule = |_: &_| Schedule {
        implementation: Implementation {
            name: "none",
            reason: "the next step finds all the gradients".into(),
        },
        launches: Vec::new(),
        workspace_bytes: 0,
        splits: 1,
    };
    Kernels { sources: Vec::new(), limits: Vec::new(), schedule: Box::new(schedule) }
}
