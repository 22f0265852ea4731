//! Merges folds of one product, such as a loss's log-sum-exp and its picked column, so that it is computed once.

use std::cmp::Reverse;
use std::sync::Arc;

use einfuse_ir::{Access, Attention, Graph, NodeId, Op, Part, RowSum, Space};
use einfuse_plan::{Affine, Axis, Dim, FoldKind};

use crate::draft::Draft;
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
    let mut space = graph.space(&own.extents);
    let coordinates = align(&mut space, own, other)?;
    let moved = |affine: &Affine| affine.substitute(|digit| coordinates[digit].clone());
    (0..2).all(|n| space.equal(&own.reads[n], &moved(&other.reads[n]))).then_some(())?;

    let mut draft = Draft::bare(own, &graph[host].args);
    let first = draft.import(&own.code, |draft, n, dtype| {
        draft.read(graph[host].args[n], space.normal(&own.reads[n]), dtype)
    });
    let second = draft.import(&other.code, |draft, n, dtype| {
        draft.read(graph[guest].args[n], space.normal(&moved(&other.reads[n])), dtype)
    });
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

    let row = space.position(&own.digits_of(Part::RowMax));
    let of_guest =
        Affine::row_major(other.digits_of(Part::RowMax).iter().map(|&digit| (digit, &other.extents[digit])));
    let order = space.as_permutation(&moved(&of_guest), &graph[guest].len)?;
    let rows = space.access(&order, &row);
    draft.assign_roles(&space, [&own.digits_of(Part::Output), &own.keys, &own.depth], row);
    Some(Merged { draft, first_sum: own.sums.len(), rows })
}

/// Each of the guest's digits as a function of the host's, if their roles have the same sizes.
fn align(space: &mut Space, host: &Attention, guest: &Attention) -> Option<Vec<Affine>> {
    // Two folds may lay their rows out differently, but not the queries and keys that those come from.
    let roles = |fold: &Attention| {
        let mut rows = fold.digits_of(Part::RowMax);
        rows.sort_by_key(|&digit| Reverse([0, 1].map(|n| fold.reads[n].stride(digit).generous())));
        [rows, fold.keys.clone(), fold.depth.clone()]
    };
    let mut coordinates = vec![Affine::default(); guest.extents.len()];
    for (own, other) in roles(host).into_iter().zip(roles(guest)) {
        (host.size(&own) == guest.size(&other)).then_some(())?;
        let extents: Vec<Dim> = other.iter().map(|&digit: &Axis| guest.extents[digit].clone()).collect();
        let split = space.split(&space.position(&own), &extents)?;
        other.into_iter().zip(split).for_each(|(digit, coordinate)| coordinates[digit] = coordinate);
    }
    Some(coordinates)
}
