//! Merges the products of one matrix with several weights, such as Q, K and V, into one wider product.

use std::sync::Arc;

use einfuse_ir::{Access, Contraction, Graph, NodeId, Op, Read, Space};
use einfuse_plan::{Affine, Axis, DType, Dim, Form, Func, Scalar};
use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::quantised::PackedRows;
use crate::rebuild::Rebuild;
use crate::uses::{Uses, converts_input};

/// `x·w`, or `x·w + bias`, whose last kept digit runs over the columns of a weight `w`.
struct Linear<'g> {
    /// The node that holds the whole result.
    result: NodeId,
    contraction: NodeId,
    product: &'g Contraction,
    x: NodeId,
    w: NodeId,
    packed: Option<PackedRows>,
    /// A node, and the view of it that is one row.
    bias: Option<(NodeId, Access)>,
}

impl Linear<'_> {
    fn column(&self) -> Axis {
        self.product.kept - 1
    }

    fn width(&self) -> &Dim {
        &self.product.extents[self.column()]
    }
}

/// Weights that cost nothing to join.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Weights {
    Constant,
    /// Inputs that each run converts to 16 bits anyway, as under autocast.
    Converted,
}

impl Weights {
    fn of(graph: &Graph, uses: &Uses, id: NodeId) -> Option<Self> {
        let source = if let Op::View(_) = graph[id].op { graph[id].args[0] } else { id };
        let is_converted = converts_input(graph, source) && graph[source].dtype.is_half();
        uses.is_constant[id].then_some(Self::Constant).or(is_converted.then_some(Self::Converted))
    }
}

pub fn merge(graph: &Graph, wanted: &[Weights]) -> Graph {
    let uses = Uses::new(graph);
    let mut families: IndexMap<_, Vec<Linear>> = IndexMap::new();
    for linear in uses.live.iter().filter_map(|&id| as_linear(graph, &uses, id)) {
        let Some(kind) = Weights::of(graph, &uses, linear.w).filter(|kind| wanted.contains(kind)) else {
            continue;
        };
        let mut extents = linear.product.extents.clone();
        extents.remove(linear.column());
        let layout = linear.packed.as_ref().map(|packed| packed.layout.clone());
        families
            .entry((linear.x, &linear.product.reads[0], linear.column(), extents, layout, kind))
            .or_default()
            .push(linear);
    }
    // A pair keeps its epilogues instead: merging it would save one launch and cost another.
    let has_epilogue =
        |linear: &Linear| uses.readers(linear.result).iter().any(|&id| matches!(graph[id].op, Op::Map(_)));
    families.retain(|_, family| family.len() > 2 || (family.len() == 2 && !family.iter().any(has_epilogue)));
    let members =
        families.values().flat_map(|family| (0..family.len()).map(move |n| (family[n].result, (family, n))));
    let members: FxHashMap<NodeId, _> = members.collect();

    let mut merged: FxHashMap<NodeId, NodeId> = FxHashMap::default();
    Rebuild::run(graph, &uses, |rebuild, id| {
        let &(family, position) = members.get(&id)?;
        let whole = *merged.entry(family[0].result).or_insert_with(|| wide_product(rebuild, family));
        let [before, total] =
            [position, family.len()].map(|n| family[..n].iter().map(Linear::width).sum::<Dim>());
        let rows = family[0].product.extents[..family[0].column()].iter().product();
        let slice = access(
            graph,
            &[rows, family[position].width().clone()],
            &Affine::new(before, [(0, total), (1, Dim::ONE)]),
        );
        let slice = rebuild.new.view(whole, slice);
        // Views of a slice would read the whole directly. A cast that changes nothing keeps them apart, so that their
        // gradients, as of the halves of a rotation, are summed before they take their place in that of the whole.
        let is_shared = !uses.is_constant[family[0].w] && uses.readers(id).len() > 1;
        Some(if is_shared { rebuild.new.map(Func::Cast(graph[id].dtype), &[slice]) } else { slice })
    })
}

fn access(graph: &Graph, extents: &[Dim], index: &Affine) -> Access {
    let mut space = Space::new(&graph.facts);
    let digits = space.add_all(extents);
    space.access(&digits, index)
}

fn as_linear<'g>(graph: &'g Graph, uses: &Uses, id: NodeId) -> Option<Linear<'g>> {
    let (Op::Contract(product), &[x, w]) = (&graph[id].op, &graph[id].args[..]) else { return None };
    let (column, kind) = (product.kept.checked_sub(1)?, Weights::of(graph, uses, w)?);
    let is_linear = product.form == Form::Plain
        && (graph[x].dtype.is_float() || graph[x].dtype == graph[id].dtype)
        && !uses.is_constant[x]
        && product.reads[1].bounds.is_empty()
        && !product.reads[0].varies_along(column)
        && (0..column).all(|row| !product.reads[1].varies_along(row))
        && product.extents[column..]
            .iter()
            .chain(product.reads[1].index.dims())
            .all(|dim| dim.as_const().is_some());
    let sum = uses.sole_reader(id).filter(|&reader| graph[reader].op == Op::Map(Func::Add));
    let bias = sum.and_then(|sum| {
        let other = *graph[sum].args.iter().find(|&&arg| arg != id)?;
        let bias = along_columns(graph, other, &product.extents[..product.kept], &[column]);
        bias.filter(|&(source, _)| Weights::of(graph, uses, source) == Some(kind))
    });
    let result = sum.filter(|_| bias.is_some()).unwrap_or(id);
    (is_linear && !uses.is_output(result)).then_some(())?;
    let packed = PackedRows::of(graph, product, w).ok()?;
    Some(Linear { result, contraction: id, product, x, w, packed, bias })
}

/// If a node of shape `extents` is a constant that varies only along `columns`: its source, and the view of
/// that which runs over the columns.
pub(super) fn per_column(
    graph: &Graph,
    uses: &Uses,
    id: NodeId,
    extents: &[Dim],
    columns: &[Axis],
) -> Option<(NodeId, Access)> {
    along_columns(graph, id, extents, columns).filter(|&(source, _)| uses.is_constant[source])
}

/// The same for any node.
fn along_columns(graph: &Graph, id: NodeId, extents: &[Dim], columns: &[Axis]) -> Option<(NodeId, Access)> {
    let mut space = Space::new(&graph.facts);
    let digits = space.add_all(extents);
    let position = space.position(&digits);
    let (source, index) = graph.look_through(&mut space, id, position);
    let leaves = space.leaves(columns);
    let is_static = index.dims().all(|dim| dim.as_const().is_some());
    (is_static && space.normal(&index).axes().all(|digit| leaves.contains(&digit)))
        .then(|| (source, space.access(columns, &index)))
}

fn wide_product(rebuild: &mut Rebuild, family: &[Linear]) -> NodeId {
    let (first, old) = (&family[0], rebuild.old);
    let (column, dtype) = (first.column(), old[first.x].dtype);
    rebuild.merge_origins(family.iter().flat_map(|linear| [linear.contraction, linear.result]));
    let mut extents = first.product.extents.clone();
    extents[column] = family.iter().map(Linear::width).sum();
    let (rows, width): (Dim, Dim) = (extents[..column].iter().product(), extents[column].clone());
    let packed: Option<Vec<&PackedRows>> = family.iter().map(|linear| linear.packed.as_ref()).collect();
    let (w, w_read) = match packed {
        Some(weights) => PackedRows::join(rebuild, &weights, first.product),
        None => wide_weight(rebuild, family, &extents),
    };
    let wide =
        Contraction { extents, reads: [first.product.reads[0].clone(), w_read], ..first.product.clone() };
    // The biases are joined first, so that the product's step can read them.
    let bias = family.iter().any(|linear| linear.bias.is_some()).then(|| wide_bias(rebuild, family, dtype));
    let product =
        rebuild.new.add(Op::Contract(Arc::new(wide)), &[rebuild.of(first.x), w], dtype, &rows * &width);
    let Some(bias) = bias else { return product };
    let bias = rebuild.new.view(bias, access(old, &[rows.clone(), width.clone()], &Affine::axis(1)));
    rebuild.new.add(Op::Map(Func::Add), &[product, bias], dtype, rows * width)
}

fn wide_bias(rebuild: &mut Rebuild, family: &[Linear], dtype: DType) -> NodeId {
    let biases = family.iter().map(|linear| match &linear.bias {
        Some((source, row)) => view_of_weight(rebuild, *source, row.clone()),
        None => {
            let nothing = rebuild.new.add(Op::Scalar(Scalar::of(dtype, -0.0)), &[], dtype, Dim::ONE);
            rebuild.new.view(nothing, Access::splat(linear.width().clone()))
        }
    });
    let biases: Vec<NodeId> = biases.collect();
    rebuild.new.add(Op::Concat(Dim::ONE), &biases, dtype, family.iter().map(Linear::width).sum())
}

/// A later sibling's conversion has not been reached when the first sibling is, so it is copied here.
fn view_of_weight(rebuild: &mut Rebuild, id: NodeId, access: Access) -> NodeId {
    let (old, origin) = (rebuild.old, rebuild.new.origin);
    let source = if let Op::View(_) = old[id].op { old[id].args[0] } else { id };
    if converts_input(old, source) {
        [source, id].into_iter().for_each(|id| _ = rebuild.copy(id));
        rebuild.new.origin = origin;
    }
    rebuild.new.view(rebuild.of(id), access)
}

/// The family's weights side by side, and where a product with these extents reads them.
fn wide_weight(rebuild: &mut Rebuild, family: &[Linear], extents: &[Dim]) -> (NodeId, Read) {
    let (first, old) = (&family[0], rebuild.old);
    let (column, dtype) = (first.column(), old[first.x].dtype);
    let depth: Vec<Axis> = (column + 1..extents.len()).collect();
    let depth_size: Dim = extents[column + 1..].iter().product();

    // The weights keep their orientation, so that joining them is a plain copy.
    let mut space = old.space(&first.product.extents);
    let (_, stored_at) = old.look_through(&mut space, first.w, first.product.reads[1].index.clone());
    let columns_are_adjacent = stored_at.stride(column).is_one();
    let order = if columns_are_adjacent {
        [&depth[..], &[column]].concat()
    } else {
        [&[column], &depth[..]].concat()
    };
    let weights = family.iter().map(|linear| {
        let extents: Vec<Dim> = order.iter().map(|&digit| linear.product.extents[digit].clone()).collect();
        let index =
            linear.product.reads[1].index.renumber(|digit| order.iter().position(|&other| other == digit));
        view_of_weight(rebuild, linear.w, access(old, &extents, &index))
    });
    let weights: Vec<NodeId> = weights.collect();
    let joined = Op::Concat(if columns_are_adjacent { depth_size.clone() } else { Dim::ONE });
    let w = rebuild.new.add(joined, &weights, dtype, &extents[column] * depth_size);
    (w, Read::new(Affine::row_major(order.iter().map(|&digit| (digit, &extents[digit])))))
}
