//! Chooses one e-node for each class.
//!
//! Tree costs double at every residual addition, so egg's extractors do not serve. This one counts references
//! from the outputs, and so knows the exact change in total cost that a swap makes. It starts from the most
//! rewritten forms, which switches all the results of a kernel at once, and swaps back what does not pay at
//! large sizes. Then it makes the swaps that pay at the request's sizes and are safe at all others.
//!
//! Folds other than attention come second, and only for a product that would otherwise be stored. It is streamed through all of
//! its readers or none: were it stored as well, a fold would only compute it again, and with other rounding.

use egg::Id;
use einfuse_ir::{Binding, Graph, NodeId, Op};
use einfuse_plan::Sizes;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;
use rustc_hash::FxHashSet;

use super::cost::{Cost, costs};
use super::egraph::{EGraph, Member};
use crate::options::Options;

const SWAP_ROUNDS: usize = 8;

/// A graph made of the chosen e-nodes.
pub struct Extraction {
    pub graph: Graph,
    /// By class: its chosen e-node, and the graph's node for it, if the outputs need it.
    pub chosen: Vec<Option<(Id, NodeId)>>,
}

struct Chooser<'a> {
    egraph: &'a EGraph,
    /// This and `costs` are indexed by e-node.
    members: Vec<Member>,
    costs: Vec<Cost>,
    /// The e-node chosen for each class.
    choice: Vec<Option<Id>>,
    references: Vec<u32>,
    component: Vec<usize>,
    /// By e-node: whether it needs a fold that may not be chosen.
    is_barred: Vec<bool>,
}

impl Extraction {
    pub fn new(egraph: &EGraph, source: &Graph, options: &Options, sizes: &Sizes) -> Self {
        let mut chooser = Chooser::new(egraph, options, sizes);
        let classes: Vec<Id> =
            (0..egraph.size()).map(Id::from).filter(|&id| egraph.class(id).members[0] == id).collect();
        let open: Vec<Id> = classes
            .iter()
            .filter(|&&id| egraph.class(id).members.len() > 1)
            .map(|&id| egraph.find(id))
            .collect();
        let has_dims = !source.dims.is_empty();
        let mut folds: Vec<Id> = egraph.streamed.keys().copied().collect();
        chooser.choose(&open, &[], has_dims);
        folds.retain(|&fold| chooser.stores_scores_of(fold));
        while !folds.is_empty() {
            chooser.choose(&open, &folds, has_dims);
            let needless: Vec<Id> = folds.extract_if(.., |fold| chooser.stores_scores_of(*fold)).collect();
            if !needless.into_iter().any(|fold| chooser.is_live(fold)) {
                break;
            }
            if folds.is_empty() {
                chooser.choose(&open, &[], has_dims);
            }
        }
        chooser.build(source)
    }

    pub fn of(&self, egraph: &EGraph, class: Id) -> Option<(Id, NodeId)> {
        *self.chosen.get(usize::from(egraph.find(class)))?
    }
}

impl<'a> Chooser<'a> {
    fn new(egraph: &'a EGraph, options: &Options, sizes: &Sizes) -> Self {
        let size = egraph.size();
        let members: Vec<Member> = (0..size).map(|id| egraph.member(id.into())).collect();
        let slot = |id: Id| usize::from(egraph.find(id));
        let edges = members
            .iter()
            .flat_map(|member| member.args.iter().map(|&arg| (slot(member.id) as u32, slot(arg) as u32)));
        let mut component = vec![0; size];
        for (number, classes) in kosaraju_scc(&DiGraph::<(), ()>::from_edges(edges)).into_iter().enumerate() {
            classes.into_iter().for_each(|class| component[class.index()] = number);
        }
        let costs = costs(egraph, &members, options, sizes);
        let (choice, references, is_barred) = (vec![None; size], vec![0; size], vec![false; size]);
        Self { egraph, members, costs, choice, references, component, is_barred }
    }

    /// Chooses afresh for the classes that have several members, with no streamed folds but these.
    fn choose(&mut self, open: &[Id], folds: &[Id], has_dims: bool) {
        self.allow_only(folds);
        // An e-node's operands existed before it, so the oldest members form no cycle.
        for member in self.members.iter().rev() {
            self.choice[usize::from(self.egraph.find(member.id))] = Some(member.id);
        }
        open.iter().for_each(|&class| self.take_most_rewritten(class));
        self.references.fill(0);
        self.count(&self.egraph.outputs, 1);
        self.search(open, Cost::is_lower);
        if has_dims {
            self.search(open, Cost::is_lower_now);
        }
    }

    /// Bars the other folds, and whatever cannot do without them.
    fn allow_only(&mut self, folds: &[Id]) {
        self.is_barred.fill(false);
        let mut barred: Vec<Id> =
            self.egraph.streamed.keys().copied().filter(|fold| !folds.contains(fold)).collect();
        while !barred.is_empty() {
            barred.iter().for_each(|&id| self.is_barred[usize::from(id)] = true);
            let is_barred = |id: &Id| self.is_barred[usize::from(*id)];
            let is_lost = |&class: &Id| self.egraph.class(class).members.iter().all(is_barred);
            let readers = self
                .members
                .iter()
                .filter(|member| !is_barred(&member.id) && member.args.iter().any(is_lost));
            barred = readers.map(|member| member.id).collect();
        }
    }

    fn is_live(&self, class: Id) -> bool {
        self.references[self.slot(class)] > 0
    }

    fn stores_scores_of(&self, fold: Id) -> bool {
        self.egraph.streamed[&fold].iter().any(|&class| self.is_live(class))
    }

    fn slot(&self, class: Id) -> usize {
        self.egraph.find(class).into()
    }

    fn chosen(&self, class: Id) -> &Member {
        let id = self.choice[self.slot(class)].expect("every class has a choice");
        &self.members[usize::from(id)]
    }

    /// The members that could be chosen now, oldest first.
    fn candidates(&self, class: Id) -> Vec<Id> {
        let usable = |&id: &Id| {
            !self.is_barred[usize::from(id)]
                && !self.egraph.history(id).is_superseded
                && !self.closes_cycle(class, id)
        };
        self.egraph.class(class).members.iter().copied().filter(usable).collect()
    }

    fn closes_cycle(&self, class: Id, member: Id) -> bool {
        let (mut pending, mut seen) = (self.members[usize::from(member)].args.to_vec(), FxHashSet::default());
        while let Some(next) = pending.pop() {
            if self.component[self.slot(next)] == self.component[self.slot(class)] && seen.insert(next) {
                pending.extend(&self.chosen(next).args);
            }
        }
        seen.contains(&class)
    }

    fn take_most_rewritten(&mut self, class: Id) {
        // A product that was rewritten as something else may hold an attention, which one swap could not reach.
        let rank = |id: Id| match self.egraph.operation(id).op {
            _ if usize::from(id) >= self.egraph.settled => 3,
            Op::Get(_) => 2,
            Op::Contract(_) => 0,
            _ => u8::from(self.egraph.history(id).parent.is_some()),
        };
        if let Some(best) = self.candidates(class).into_iter().max_by_key(|&id| (rank(id), id)) {
            self.choice[usize::from(class)] = Some(best);
        }
    }

    /// Adds or removes one reference to each class, and gives the cost of what thereby came alive or died.
    fn count(&mut self, classes: &[Id], change: i32) -> Cost {
        let (mut pending, mut total) = (classes.to_vec(), Cost::default());
        while let Some(class) = pending.pop() {
            let slot = self.slot(class);
            let before = self.references[slot];
            self.references[slot] = before.saturating_add_signed(change);
            if before == 0 || self.references[slot] == 0 {
                let member = self.chosen(class);
                pending.extend(&member.args);
                total = total + self.costs[usize::from(member.id)];
            }
        }
        total
    }

    /// Chooses `member` for a live class, and gives the costs of what thereby came alive and of what died.
    fn swap(&mut self, class: Id, member: Id) -> (Cost, Cost) {
        let (old, new) = (self.chosen(class).clone(), self.members[usize::from(member)].clone());
        let gained = self.costs[usize::from(new.id)] + self.count(&new.args, 1);
        self.choice[usize::from(class)] = Some(member);
        (gained, self.costs[usize::from(old.id)] + self.count(&old.args, -1))
    }

    /// Swaps the members of these classes for as long as that pays.
    fn search(&mut self, classes: &[Id], pays: fn(&Cost, &Cost) -> bool) {
        for _ in 0..SWAP_ROUNDS {
            if classes.iter().rev().filter(|&&class| self.improve(class, pays)).count() == 0 {
                break;
            }
        }
    }

    fn improve(&mut self, class: Id, pays: fn(&Cost, &Cost) -> bool) -> bool {
        let before = self.chosen(class).id;
        if self.references[usize::from(class)] > 0 {
            for candidate in self.candidates(class) {
                let current = self.chosen(class).id;
                if candidate != current
                    && let (new, old) = self.swap(class, candidate)
                    && !pays(&new, &old)
                {
                    self.swap(class, current);
                }
            }
        }
        self.chosen(class).id != before
    }

    /// Emits the live classes in the model's own order, as far as their operands allow.
    fn build(&self, source: &Graph) -> Extraction {
        let mut graph = source.empty_like();
        let mut chosen: Vec<Option<(Id, NodeId)>> = vec![None; self.egraph.size()];
        let live =
            self.members.iter().map(|member| member.id).filter(|&id| self.references[self.slot(id)] > 0);
        let mut pending: Vec<Id> = live.rev().collect();
        while let Some(&class) = pending.last() {
            let member = self.chosen(class);
            let node_of = |&arg: &Id| chosen[self.slot(arg)].map(|(_, node)| node);
            let Some(args) = member.args.iter().map(node_of).collect::<Option<Vec<NodeId>>>() else {
                pending.extend(member.args.iter().rev().filter(|arg| node_of(arg).is_none()));
                continue;
            };
            pending.pop();
            if chosen[self.slot(class)].is_none() {
                graph.origin = self.egraph.history(member.id).origin;
                let node = match member.operation.op.clone() {
                    Op::View(access) => graph.view(args[0], access),
                    op => graph.add(op, &args, member.operation.dtype, member.operation.len.clone()),
                };
                self.egraph.class(class).name.into_iter().for_each(|name| graph.name(node, name));
                chosen[self.slot(class)] = Some((member.id, node));
            }
        }
        for input in &source.inputs {
            let node = graph.add(
                Op::Input(input.name),
                &[],
                source[input.node].dtype,
                source[input.node].len.clone(),
            );
            graph.name(node, input.name);
            graph.inputs.push(Binding { node, ..input.clone() });
        }
        let outputs = source.outputs.iter().zip(&self.egraph.outputs);
        graph.outputs.extend(outputs.filter_map(|(output, &class)| {
            Some(Binding { node: chosen[self.slot(class)]?.1, ..output.clone() })
        }));
        Extraction { graph, chosen }
    }
}
