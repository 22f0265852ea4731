//! One way to run a convolution through cuDNN.

use std::sync::Arc;

use einfuse_plan::{
    Affine, Buffer, BufferId, DType, Dim, Func, Math, Matmul, Op, Operand, Place, Plan, Program, Scalar,
    Sizes, Step, Store, Weight,
};

use super::fusion::{ConvTensor, FILTER, Fusion, IMAGE, Layout, SUM, Shape};
use super::geometry::Geometry;
use crate::cudnn::graph::{Mode, OperationGraph, Pointwise, Storage, TensorId};
use crate::cudnn::route::{Frame, Route};
use crate::error::Refusal;
use crate::steps::derived_weight;

pub(crate) struct ConvRoute {
    pub(super) geometry: Arc<Geometry>,
    pub(super) fusion: Fusion,
    pub frame: Frame,
    /// What becomes of the epilogue, in words.
    pub finish: String,
}

impl ConvRoute {
    /// The convolution of `dtype` operands, whose [`SUM`] goes nowhere yet.
    pub(super) fn new(
        plan: &Plan,
        product: &Matmul,
        geometry: &Arc<Geometry>,
        layout: Layout,
        dtype: DType,
    ) -> Self {
        let (tensors, pointwise, allows_tensor_cores) = (Vec::new(), Vec::new(), product.math != Math::F32);
        let mut route = Self {
            geometry: geometry.clone(),
            fusion: Fusion { layout, tensors, pointwise, allows_tensor_cores, is_compiled: false },
            frame: Frame::new(plan),
            finish: String::new(),
        };
        let image = route.read(Shape::Image, dtype, &[&Op::load(DType::F32, geometry.image.clone())]);
        let [second, summed] = geometry.shapes();
        let filter = route.read(second, dtype, &[&Op::load(DType::F32, product.b.clone())]);
        let sum = route.add(summed, DType::F32, Storage::Virtual);
        debug_assert_eq!([image, filter, sum], [IMAGE, FILTER, SUM]);
        route
    }

    fn add(&mut self, shape: Shape, dtype: DType, storage: Storage) -> TensorId {
        self.fusion.tensors.push(ConvTensor { shape, dtype, storage });
        self.fusion.tensors.len() - 1
    }

    /// Puts a tensor in memory, unless cuDNN cannot reach it there.
    fn place(&mut self, id: TensorId, buffer: BufferId, index: &Affine) -> Option<()> {
        let (shape, dtype) = (self.fusion.tensors[id].shape, self.frame.dtype(buffer));
        let fits = dtype.computed() == DType::F32
            && self.geometry.is_packed(index, dtype, shape, self.fusion.layout);
        fits.then(|| self.settle(id, buffer, index.offset.clone()))
    }

    fn settle(&mut self, id: TensorId, buffer: BufferId, offset: Dim) {
        self.fusion.tensors[id] = ConvTensor {
            dtype: self.frame.dtype(buffer),
            storage: Storage::Device,
            ..self.fusion.tensors[id]
        };
        self.frame.places.push((id, buffer, offset));
    }

    pub(super) fn constant(&mut self, value: f32) -> TensorId {
        self.add(Shape::Scalar, DType::F32, Storage::Constant(value.to_bits()))
    }

    pub(super) fn read_in_place(&mut self, shape: Shape, dtype: DType, from: &Operand) -> Option<TensorId> {
        (from.bounds.is_empty() && self.frame.dtype(from.buffer) == dtype).then_some(())?;
        let id = self.add(shape, dtype, Storage::Device);
        let placed = self.place(id, from.buffer, &from.index);
        if placed.is_none() {
            self.fusion.tensors.pop();
        }
        placed.map(|()| id)
    }

    /// The tensor of a sum of loads and constants. What cannot be read in place is packed: once if it is made of
    /// weights, and else in each run.
    pub(super) fn read(&mut self, shape: Shape, dtype: DType, terms: &[&Op]) -> TensorId {
        if let [Op::Load { from, .. }] = terms
            && let Some(id) = self.read_in_place(shape, dtype, from)
        {
            return id;
        }
        let buffer = self.temporary(shape, dtype);
        let terms: Vec<_> = terms.iter().copied().cloned().collect();
        match self.recipe(shape, terms.clone(), &self.frame.scope.buffers[buffer]) {
            Some(weight) => self.frame.scope.buffers[buffer].place = Place::Weight(weight),
            None => self.frame.before.push(self.copy(shape, terms, buffer)),
        }
        let id = self.add(shape, dtype, Storage::Device);
        self.settle(id, buffer, Dim::ZERO);
        id
    }

    fn temporary(&mut self, shape: Shape, dtype: DType) -> BufferId {
        let len = self.geometry.extent(&self.geometry.axes(shape, self.fusion.layout));
        self.frame.temporary(dtype, len)
    }

    fn copy(&self, shape: Shape, terms: Vec<Op>, to: BufferId) -> Step {
        let mut program = Program::default();
        let terms: Vec<_> = terms.into_iter().map(|term| program.push(DType::F32, term)).collect();
        let add = |a, b| program.push(DType::F32, Op::Apply(Func::Add, [a, b][..].into()));
        let sum = terms.into_iter().reduce(add);
        let value = sum.unwrap_or_else(|| program.push(DType::F32, Op::Const(Scalar::of(DType::F32, 0.0))));
        program.stores.push(Store::new(value, to, self.geometry.packed(shape, self.fusion.layout)));
        self.geometry.pointwise(program, shape, self.fusion.layout)
    }

    /// The packed copy as a weight, if it is the same in every run.
    fn recipe(&self, shape: Shape, mut terms: Vec<Op>, packed: &Buffer) -> Option<Weight> {
        packed.len.as_const()?;
        let mut weights = Vec::new();
        for term in &mut terms {
            let Op::Load { from, .. } = term else { continue };
            let original = &self.frame.scope.buffers[std::mem::replace(&mut from.buffer, weights.len() + 1)];
            let mut dims =
                from.affines().flat_map(Affine::dims).chain(from.bounds.iter().map(|bound| &bound.limit));
            (matches!(original.place, Place::Weight(_)) && dims.all(|dim| dim.as_const().is_some()))
                .then_some(())?;
            weights.push(original.clone());
        }
        Some(derived_weight(packed.dtype, &packed.len, weights, self.copy(shape, terms, 0)))
    }

    pub(super) fn apply(&mut self, mode: Mode, x: TensorId, b: Option<TensorId>) -> TensorId {
        self.apply_scaled(mode, x, b, [1.0; 2])
    }

    pub(super) fn apply_scaled(
        &mut self,
        mode: Mode,
        x: TensorId,
        b: Option<TensorId>,
        scales: [f32; 2],
    ) -> TensorId {
        let y = self.add(Shape::Result, DType::F32, Storage::Virtual);
        self.fusion.pointwise.push(Pointwise { mode, x, b, y, scales: scales.map(f32::to_bits) });
        y
    }

    /// Makes a computed tensor the one that a store writes, unless cuDNN cannot write there.
    pub(super) fn store(&mut self, id: TensorId, store: &Store) -> Option<()> {
        self.place(id, store.buffer, &store.index)
    }

    /// Sends the sum to a temporary, and leaves the epilogue to a kernel of ours.
    pub(super) fn finish_apart(&mut self, epilogue: &Program) {
        let (layout, dtype) = (self.fusion.layout, self.fusion.tensors[IMAGE].dtype);
        let shape = self.fusion.tensors[SUM].shape;
        let buffer = self.temporary(shape, dtype);
        self.settle(SUM, buffer, Dim::ZERO);
        let mut program = epilogue.clone();
        for inst in program.insts.iter_mut().filter(|inst| inst.op == Op::Product) {
            inst.op = Op::load(DType::F32, Operand::new(buffer, self.geometry.packed(shape, layout)));
        }
        self.frame.after.push(self.geometry.pointwise(program, shape, layout));
    }
}

impl Route for ConvRoute {
    fn on_packed_filter(&self, product: &Matmul) -> Option<Matmul> {
        let (_, buffer, offset) = self.frame.places.iter().find(|place| place.0 == FILTER)?;
        let ConvTensor { shape, dtype, .. } = self.fusion.tensors[FILTER];
        let b = Operand::new(
            *buffer,
            self.geometry.packed(shape, self.fusion.layout) + &Affine::constant(offset),
        );
        let is_weight = matches!(self.frame.scope.buffers[*buffer].place, Place::Weight(_));
        (is_weight && dtype == product.math.storage()).then(|| Matmul { b, ..product.clone() })
    }

    fn frame(&self) -> &Frame {
        &self.frame
    }

    fn is_static(&self) -> bool {
        self.geometry.is_static()
    }

    fn graph(&self, sizes: &Sizes) -> Result<OperationGraph, Refusal> {
        Ok(self.fusion.at(self.geometry.lengths(sizes)?))
    }

    fn describe(&self) -> String {
        let math = match self.fusion.tensors[IMAGE].dtype {
            DType::F32 if self.fusion.allows_tensor_cores => "tf32",
            dtype => dtype.name(),
        };
        let layout = if self.fusion.layout == Layout::ChannelsLast { "last" } else { "first" };
        let copies = match self.frame.before.len() {
            0 => "",
            1 => "; a kernel before it packs an operand",
            _ => "; kernels before it pack its operands",
        };
        format!("{math}, channels {layout}; {}{copies}", self.finish)
    }
}
