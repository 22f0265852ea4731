//! Arithmetic on elements of nodes, each result laid out over only the digits that it varies along.

use einfuse_ir::{Access, Facts, Graph, NodeId, Op, Space};
use einfuse_plan::{Affine, Axis, DType, Dim, Func, Scalar};

/// The element of a node at an index.
#[derive(Clone)]
pub struct Element {
    pub node: NodeId,
    pub index: Affine,
}

/// A graph being added to, and the digits that elements are indexed by.
pub struct Terms<'a> {
    pub graph: &'a mut Graph,
    pub space: Space<'a>,
    pub digits: Vec<Axis>,
}

impl<'a> Terms<'a> {
    pub fn new(graph: &'a mut Graph, facts: &'a Facts, extents: &[Dim]) -> Self {
        let mut space = Space::new(facts);
        let digits = space.add_all(extents);
        Self { graph, space, digits }
    }

    /// An element of a node, followed back through its views.
    pub fn at(&mut self, node: NodeId, index: &Affine) -> Element {
        let (node, index) = self.graph.look_through(&mut self.space, node, index.clone());
        Element { node, index }
    }

    pub fn dtype(&self, x: &Element) -> DType {
        self.graph[x.node].dtype
    }

    pub fn varies_along(&self, x: &Element, digits: &[Axis]) -> bool {
        let index = self.space.normal(&x.index);
        self.space.leaves(digits).into_iter().any(|leaf| index.varies_along(leaf))
    }

    pub fn number(&mut self, dtype: DType, value: f64) -> Element {
        self.scalar(dtype, Scalar::of(dtype, value))
    }

    /// A node that runs over these digits.
    pub fn lay_out(&mut self, x: &Element, digits: &[Axis]) -> NodeId {
        self.graph.view(x.node, self.space.access(digits, &x.index))
    }

    pub fn cast(&mut self, x: &Element, to: DType) -> Element {
        if self.dtype(x) == to { x.clone() } else { self.apply(Func::Cast(to), &[x]) }
    }

    pub fn apply(&mut self, func: Func, args: &[&Element]) -> Element {
        let dtype = self.dtype(args[0]);
        let numbers: Vec<Option<Scalar>> = args.iter().map(|x| as_scalar(self.graph, x.node)).collect();
        if let Some(numbers) = numbers.iter().copied().collect::<Option<Vec<_>>>() {
            return self.scalar(func.result_type(dtype), func.eval(dtype, &numbers));
        }
        let is = |side: usize, value: f64| numbers[side].is_some_and(|number| number.to_f64() == value);
        match func {
            Func::Add | Func::Sub if is(1, 0.0) => return args[0].clone(),
            Func::Mul if is(1, 1.0) => return args[0].clone(),
            Func::Mul if is(0, 1.0) => return args[1].clone(),
            _ => {}
        }
        let mut leaves = self.space.leaves(&self.digits);
        leaves.retain(|&leaf| args.iter().any(|x| self.varies_along(x, &[leaf])));
        self.apply_over(&leaves, func, args)
    }

    /// The same, laid out over these digits.
    pub fn apply_over(&mut self, digits: &[Axis], func: Func, args: &[&Element]) -> Element {
        let args: Vec<NodeId> = args.iter().map(|x| self.lay_out(x, digits)).collect();
        Element { node: self.graph.map(func, &args), index: self.space.position(digits) }
    }

    fn scalar(&mut self, dtype: DType, value: Scalar) -> Element {
        let value = value.cast(dtype, dtype.computed());
        Element { node: self.graph.add(Op::Scalar(value), &[], dtype, Dim::ONE), index: Affine::default() }
    }
}

/// The number, if every element of a node is that one.
pub fn as_number(graph: &Graph, id: NodeId) -> Option<f64> {
    as_scalar(graph, id).map(Scalar::to_f64)
}

fn as_scalar(graph: &Graph, id: NodeId) -> Option<Scalar> {
    match &graph[id].op {
        Op::Scalar(number) => Some(*number),
        Op::View(access) if !access.is_padded() => as_scalar(graph, graph[id].args[0]),
        _ => None,
    }
}

/// `func(x, number)` at each element of a node.
pub fn with_number(graph: &mut Graph, func: Func, x: NodeId, number: f64) -> NodeId {
    let (dtype, len) = (graph[x].dtype, graph[x].len.clone());
    let number = graph.add(Op::Scalar(Scalar::of(dtype, number)), &[], dtype, Dim::ONE);
    let number = graph.view(number, Access::splat(len));
    graph.map(func, &[x, number])
}

/// Bytes moved by 128 into the type of the other signedness, unless they have the type already.
pub fn recentred(graph: &mut Graph, bytes: NodeId, to: DType) -> NodeId {
    if graph[bytes].dtype == to {
        return bytes;
    }
    let unsigned = if to == DType::U8 { graph.map(Func::Cast(to), &[bytes]) } else { bytes };
    let flipped = with_number(graph, Func::Xor, unsigned, 128.0);
    if to == DType::U8 { flipped } else { graph.map(Func::Cast(to), &[flipped]) }
}
