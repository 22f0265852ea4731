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

use crate::error::Refusal;

/// `steps` are an attention, or one or both launches of its gradient.
pub(super) fn route(plan: &Plan, steps: &[Step]) -> Result<AttentionRoute, Refusal> {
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
    let mut other =
        AttentionGrad { grads: one.grads.clone(), reductions: one.reductions.clone(), ..(**other).clone() };
    other.forward.batch.clone_from(&one.forward.batch);
    other.forward.queries.clone_from(&one.forward.queries);
    first.extents == second.extents && other == **one
}
