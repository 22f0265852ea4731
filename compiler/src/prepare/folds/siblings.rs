//! Merges folds of one product, such as a loss's log-sum-exp and its picked column, so that it is computed once.

use std::sync::Arc;

use einfuse_ir::{Access, Attention, Graph, NodeId, Op, Part, RowSum};
use einfuse_plan::FoldKind;

use crate::draft::{Draft, Overlay};
use crate::rebuild::Rebuild;
use crate::uses::Uses;

/// A host that does a guest's work too.
struct Merged {
    draft: Draft<NodeId>,
    /// Where the guest's sums start among the host's.
    first_sum: usize,
    /// The host's rows in the guest's order.
    rows: Access,
}

/// The graph with two folds as one, if any two can be.
pub fn merge_pair(graph: &Graph, is_for_gradients: bool) -> Option<Graph> {
    let uses = Uses::new(graph);
    let folds = uses.live.iter().filter_map(|&id| match &graph[id].op {
        Op::Attention(fold) if !fold.is_softmax_attention() => Some((id, &**fold)),
        _ => None,
    });
    let folds: Vec<(NodeId, &Attention)> = folds.collect();
    let pairs = folds.iter().flat_map(|host| folds.iter().map(move |guest| (*host, *guest)));
    let (host, guest, merged) = pairs.into_iter().find_map(|((host, own), (guest, other))| {
        (host != guest && graph[host].args[..2] == graph[guest].args[..2] && !other.has_values)
            .then_some(())?;
        // A softmax's maximum is only a shift, and it counts no ties.
        let has_slope = |&get: &NodeId| is_for_gradients && graph[get].op != Op::Get(Part::ArgMax);
        let loses_gradient = other.fold == FoldKind::Max && own.fold != FoldKind::Max;
        (!(loses_gradient && uses.readers(guest).iter().any(has_slope))).then_some(())?;
        let merged = merge(graph, (host, own), (guest, other))?;
        let is_independent = graph.reachable([host.max(guest)]).binary_search(&host.min(guest)).is_err();
        is_independent.then_some((host, guest, merged))
    })?;

    Some(Rebuild::run(graph, &uses, |rebuild, id| match graph[id].op {
        _ if id == host.max(guest) => Some(rebuild.of(host.min(guest))),
        _ if id == host.min(guest) => {
            // The operands of the later fold move up.
            graph
                .reachable(merged.draft.args.iter().copied())
                .into_iter()
                .for_each(|id| _ = rebuild.copy(id));
            let args: Vec<NodeId> = merged.draft.args.iter().map(|&arg| rebuild.of(arg)).collect();
            rebuild.merge_origins([host, guest]);
            let op = Op::Attention(Arc::new(merged.draft.fold.clone()));
            Some(rebuild.new.add(op, &args, graph[host].dtype, graph[host].len.clone()))
        }
        Op::Get(part) if graph[id].args[0] == guest => {
            let part = if let Part::Sum(n) = part { Part::Sum(merged.first_sum + n) } else { part };
            let kernel = rebuild.of(guest);
            let result = rebuild.new.add(Op::Get(part), &[kernel], graph[id].dtype, graph[id].len.clone());
            Some(rebuild.new.view(result, merged.rows.clone()))
        }
        _ => None,
    }))
}

fn merge(
    graph: &Graph,
    (host, own): (NodeId, &Attention),
    (guest, other): (NodeId, &Attention),
) -> Option<Merged> {
    let folds = [(host, own), (guest, other)].map(|(id, fold)| Draft::new(fold, &graph[id].args));
    let Overlay { mut draft, moved: [first, second], guest_rows } = Overlay::of(graph, &folds[0], &folds[1])?;
    draft.fold.score = first[own.score];
    draft.fold.sums = own.sums.iter().map(|sum| RowSum { term: first[sum.term], ..*sum }).collect();

    let is_same_score = first[own.score] == second[other.score];
    let is_same_weight = is_same_score && own.fold == other.fold;
    let fits = match (own.fold, other.fold) {
        _ if own.has_values => is_same_weight && own.sums.is_empty() && other.sums.len() == 1,
        (FoldKind::Softmax | FoldKind::Sum, FoldKind::Sum) => true,
        (FoldKind::Softmax, FoldKind::Max) => is_same_score,
        _ => is_same_weight,
    };
    fits.then_some(())?;
    for sum in &other.sums {
        // The only weighted sum of a plain sum is that of its weights.
        draft.fold.sums.push(match sum.is_weighted && !is_same_weight {
            true => RowSum { term: second[other.score], is_weighted: false },
            false => RowSum { term: second[sum.term], ..*sum },
        });
    }
    Some(Merged { draft, first_sum: own.sums.len(), rows: guest_rows })
}
