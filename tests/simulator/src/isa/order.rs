//! Ranks instructions so that running the lowest rank first makes diverged lanes meet again.
//!
//! Compilers lay code out in any order. The rank is topological instead, with each loop in one piece, so both
//! arms of a branch come before their join and a loop's body comes before its exits.

use crate::machine::{Instruction, Op};

pub fn rank(code: &mut [Instruction]) {
    let successors = code.iter().enumerate().map(|(pc, instruction)| {
        let (mut next, falls_through) = match &instruction.op {
            Op::Branch(target) => (vec![*target as usize], false),
            Op::Switch(_, targets) => (targets.iter().map(|&target| target as usize).collect(), false),
            Op::Exit => (Vec::new(), false),
            _ => (Vec::new(), true),
        };
        next.extend((falls_through || instruction.guard.is_some()).then_some(pc + 1));
        next
    });
    let mut graph =
        FlowGraph { successors: successors.collect(), predecessors: vec![Vec::new(); code.len()], ranked: 0 };
    for (pc, successors) in graph.successors.iter().enumerate() {
        successors.iter().for_each(|&next| graph.predecessors[next].push(pc));
    }
    graph.rank_region(code, &(0..code.len()).collect::<Vec<_>>(), false);
}

struct FlowGraph {
    successors: Vec<Vec<usize>>,
    predecessors: Vec<Vec<usize>>,
    ranked: u32,
}

impl FlowGraph {
    fn rank_region(&mut self, code: &mut [Instruction], region: &[usize], in_loop: bool) {
        for component in self.components(region) {
            // Without its head, a loop's body falls apart into inner loops and straight code.
            let (head, body) = (component[0], &component[1..]);
            (code[head].rank, code[head].in_loop) = (self.ranked, in_loop || !body.is_empty());
            self.ranked += 1;
            if !body.is_empty() {
                self.rank_region(code, body, true);
            }
        }
    }

    /// Kosaraju's strongly connected components, in topological order, each starting with its way in.
    fn components(&self, region: &[usize]) -> Vec<Vec<usize>> {
        let mut unseen = vec![false; self.successors.len()];
        region.iter().for_each(|&pc| unseen[pc] = true);
        let mut unplaced = unseen.clone();
        let mut finished = Vec::new();
        // Entries go first, so that the search enters each loop by its head.
        let is_entry = |&&pc: &&usize| self.predecessors[pc].iter().any(|&before| !unplaced[before]);
        for &root in region.iter().filter(is_entry).chain(region) {
            postorder(root, &self.successors, &mut unseen, &mut finished);
        }
        let components = finished.iter().rev().filter_map(|&root| {
            let mut component = Vec::new();
            postorder(root, &self.predecessors, &mut unplaced, &mut component);
            component.reverse();
            (!component.is_empty()).then_some(component)
        });
        components.collect()
    }
}

fn postorder(root: usize, edges: &[Vec<usize>], unseen: &mut [bool], order: &mut Vec<usize>) {
    if !std::mem::take(&mut unseen[root]) {
        return;
    }
    let mut path = vec![(root, edges[root].iter())];
    while let Some((node, rest)) = path.last_mut() {
        match rest.find(|&&next| unseen[next]) {
            Some(&next) => {
                unseen[next] = false;
                path.push((next, edges[next].iter()));
            }
            None => {
                order.push(*node);
                path.pop();
            }
        }
    }
}
