//! Orders the nodes into passes, and gives each value a slot, reusing those that are still in cache.

use super::{Action, Code, Instruction, Node, SPARE_SLOTS, Value};

impl Action {
    /// The pass in which a value that outlives its tile is made.
    fn carried_in(&self) -> Option<usize> {
        match *self {
            Self::Carry { pass, .. } | Self::CarrySumExp { pass } => Some(pass),
            _ => None,
        }
    }

    fn has_effect(&self) -> bool {
        matches!(
            self,
            Self::Store { .. } | Self::Scatter { .. } | Self::Total { .. } | Self::Keep { .. } | Self::Yield
        )
    }
}

pub(super) fn schedule(code: &mut Code) {
    let nodes = &code.nodes;
    let last = nodes.iter().filter_map(|node| node.action.carried_in()).max().map_or(0, |pass| pass + 1);
    let mut slots = vec![0; nodes.len()];
    let mut first_shared = SPARE_SLOTS;
    for (value, _) in nodes.iter().enumerate().filter(|(_, node)| node.action.carried_in().is_some()) {
        // The second is for the maximum that a sum of exponentials was last scaled by.
        (slots[value], first_shared) = (first_shared, first_shared + 2);
    }
    code.slots = first_shared;

    for pass in 0..=last {
        let order = needed(nodes, pass, last);
        let mut last_reader = vec![0; nodes.len()];
        order.iter().for_each(|&value| nodes[value].args.iter().for_each(|&arg| last_reader[arg] = value));
        let products = order.iter().filter(|&&value| matches!(nodes[value].action, Action::Product));
        let product_read_until = products.map(|&value| last_reader[value]).max().unwrap_or(0);
        let shares_slot = |value: Value| {
            let action = &nodes[value].action;
            action.carried_in().is_none()
                && !action.has_effect()
                && !matches!(action, Action::Const(_) | Action::Product)
        };
        let (mut free, mut used) = (Vec::new(), first_shared);
        let mut instructions = Vec::new();
        for (position, &value) in order.iter().enumerate() {
            if shares_slot(value) {
                slots[value] = free.pop().unwrap_or_else(|| {
                    used += 1;
                    used - 1
                });
            }
            // Only now: a result may have another shape than its operands, so it cannot take their place.
            for &arg in &nodes[value].args {
                if last_reader[arg] == value && shares_slot(arg) && !free.contains(&slots[arg]) {
                    free.push(slots[arg]);
                }
            }
            let writes_for = order[position + 1..].iter().copied().find(|&later| match nodes[later].action {
                Action::Store { .. } | Action::Keep { .. } => nodes[later].args[0] == value,
                Action::Yield => nodes[later].args[0] == value && product_read_until <= value,
                _ => false,
            });
            instructions.push(Instruction { value, slot: slots[value], writes_for });
        }
        code.slots = code.slots.max(used);
        code.passes.push(instructions);
    }
}

/// The nodes that a pass runs, in order. It recomputes all but what earlier passes carried.
fn needed(nodes: &[Node], pass: usize, last: usize) -> Vec<Value> {
    let mut needed = vec![false; nodes.len()];
    for (value, node) in nodes.iter().enumerate().rev() {
        needed[value] = match node.action.carried_in() {
            Some(carried) => carried == pass,
            None => needed[value] || (pass == last && node.action.has_effect()),
        };
        if needed[value] {
            node.args.iter().for_each(|&arg| needed[arg] = true);
        }
    }
    (0..nodes.len()).filter(|&value| needed[value]).collect()
}
