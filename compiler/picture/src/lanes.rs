//! Lays a graph out as a version history is: a row for each mark, and a lane for each value until its last use.

use std::collections::BTreeSet;

use crate::outline::Outline;

/// The lane of each mark.
pub fn assign(outline: &Outline) -> Vec<usize> {
    let mut last_use: Vec<usize> = (0..outline.marks.len()).collect();
    outline.edges.iter().for_each(|&(from, to)| last_use[from] = last_use[from].max(to));

    let mut ending = vec![Vec::new(); last_use.len()];
    let (mut free, mut opened) = (BTreeSet::new(), 0);
    let lanes = last_use.iter().enumerate().map(|(mark, &last_use)| {
        // Taking over an operand's lane keeps a chain straight.
        let mut ended: Vec<usize> = std::mem::take(&mut ending[mark]);
        ended.sort_unstable();
        free.extend(ended.iter().skip(1));
        let lane = ended.first().copied().or_else(|| free.pop_first()).unwrap_or(opened);
        opened = opened.max(lane + 1);
        if last_use == mark {
            free.insert(lane);
        } else {
            ending[last_use].push(lane);
        }
        lane
    });
    lanes.collect()
}
