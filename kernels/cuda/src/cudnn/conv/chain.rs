//! Translates a whole epilogue into pointwise operations, for the engines that cuDNN compiles at run time.

use einfuse_plan::{DType, Func, Op, Program, Reg};

use super::fusion::{SUM, Shape};
use super::route::ConvRoute;
use crate::cudnn::graph::{Mode, Storage, TensorId};

/// Appends the program to a route that has only its convolution. `None` if a part has no equal in cuDNN.
pub(super) fn append(route: &mut ConvRoute, program: &Program) -> Option<()> {
    let mut chain = Chain { route, program, made: vec![None; program.insts.len()] };
    let mut stored = Vec::new();
    for store in &program.stores {
        let dtype = chain.route.frame.dtype(store.buffer);
        let value = program.unrounded(store.value, dtype);
        stored.push((chain.tensor(value).filter(|&id| chain.is_computed(id))?, store));
    }
    for &(value, store) in &stored {
        // A tensor in memory has one type and one address, so one that is wanted again is copied out.
        let is_read = route.fusion.pointwise.iter().any(|next| next.x == value || next.b == Some(value));
        let is_shared = value == SUM || is_read || stored.iter().filter(|other| other.0 == value).count() > 1;
        let output = if is_shared { route.apply(Mode::Identity, value, None) } else { value };
        route.store(output, store)?;
    }
    Some(())
}

struct Chain<'a> {
    route: &'a mut ConvRoute,
    program: &'a Program,
    made: Vec<Option<TensorId>>,
}

impl Chain<'_> {
    /// Whether a tensor follows from the convolution. The first operand of each operation must.
    fn is_computed(&self, id: TensorId) -> bool {
        self.route.fusion.tensors[id].storage == Storage::Virtual
    }

    fn tensor(&mut self, value: Reg) -> Option<TensorId> {
        let value = self.program.unrounded(value, DType::F32);
        if self.made[value].is_none() {
            self.made[value] = Some(self.make(value)?);
        }
        self.made[value]
    }

    fn make(&mut self, value: Reg) -> Option<TensorId> {
        let program = self.program;
        (program.insts[value].dtype == DType::F32).then_some(())?;
        let (mode, args) = match (&program.insts[value].op, program.with_constant(Func::Max, value)) {
            (_, Some((x, floor))) if floor.to_f64() == 0.0 => (Mode::Relu, vec![x]),
            (Op::Apply(func, args), _) if Mode::FUNCTIONS.contains(func) => {
                (Mode::Apply(*func), args.to_vec())
            }
            (Op::Product, _) => return Some(SUM),
            (Op::Const(constant), _) => return Some(self.route.constant(constant.to_f64() as f32)),
            (Op::Load { from, lookups, .. }, _) if lookups.is_empty() => {
                let dtype = self.route.frame.dtype(from.buffer);
                let mut shapes = [Shape::Scalar, Shape::Channels, Shape::Result].into_iter();
                return shapes.find_map(|shape| self.route.read_in_place(shape, dtype, from));
            }
            _ => return None,
        };
        let mut operands = args.into_iter().map(|arg| self.tensor(arg)).collect::<Option<Vec<_>>>()?;
        if !self.is_computed(operands[0]) && matches!(mode, Mode::Apply(Func::Add | Func::Mul)) {
            operands.reverse();
        }
        self.is_computed(operands[0]).then(|| self.route.apply(mode, operands[0], operands.get(1).copied()))
    }
}
