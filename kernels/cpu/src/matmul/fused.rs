//! The commonest epilogues, done in registers: a bias, a residual, a clamp and one store.

use einfuse_plan::{Buffer, DType, Func, Op, Operand, Program};
use smallvec::SmallVec;

use crate::Error;
use crate::access::{Access, Space, Tile};
use crate::multiply::Finish;
use crate::simd::portable::Ring;
use crate::step::Run;

/// `to = clamp(product + Σ addends)`, over operands or, once bound, accesses.
pub(super) struct Fused<T, A> {
    addends: SmallVec<[A; 2]>,
    floor: Option<T>,
    ceiling: Option<T>,
    to: A,
}

impl<T: Ring> Fused<T, Operand> {
    /// `None` unless that is all that the epilogue does, in the accumulator's type.
    pub fn new(epilogue: &Program, buffers: &[Buffer], accumulator: DType) -> Option<Self> {
        let [store] = &epilogue.stores[..] else { return None };
        let is_native = |buffer: usize| buffers[buffer].dtype == accumulator;
        let to = is_native(store.buffer).then(|| Operand::new(store.buffer, store.index.clone()))?;
        let mut fused = Self { addends: SmallVec::new(), floor: None, ceiling: None, to };
        // From the store back to the product.
        let mut value = &epilogue.insts[store.value].op;
        while let Op::Apply(func, args) = value {
            let &[a, b] = &args[..] else { return None };
            let [a, b] = [a, b].map(|arg| &epilogue.insts[arg].op);
            let (leaf, rest) = if matches!(a, Op::Const(_) | Op::Load { .. }) { (a, b) } else { (b, a) };
            let outermost = fused.addends.is_empty() && fused.floor.is_none();
            match (func, leaf) {
                (Func::Add, Op::Load { from, lookups, .. })
                    if lookups.is_empty() && is_native(from.buffer) =>
                {
                    fused.addends.insert(0, from.clone());
                }
                (Func::Max, Op::Const(limit)) if outermost => fused.floor = Some(T::number(*limit)?),
                (Func::Min, Op::Const(limit)) if outermost && fused.ceiling.is_none() => {
                    fused.ceiling = Some(T::number(*limit)?);
                }
                _ => return None,
            }
            value = rest;
        }
        (*value == Op::Product && fused.addends.len() <= 2).then_some(fused)
    }

    pub fn bind(&self, space: Space) -> Result<Fused<T, Access>, Error> {
        let addends = self.addends.iter().map(|addend| space.operand(addend)).collect::<Result<_, _>>()?;
        Ok(Fused { addends, floor: self.floor, ceiling: self.ceiling, to: space.operand(&self.to)? })
    }
}

impl<T: Ring> Fused<T, Access> {
    /// `None` unless each of the tile's operands has contiguous rows.
    pub fn finish(&self, run: &Run, tile: Tile) -> Option<Finish<T>> {
        let view =
            |access: &Access| access.view(run.base(access.buffer), tile).filter(|view| view.column == 1);
        let mut finish = Finish { floor: self.floor, ceiling: self.ceiling, ..Finish::to(view(&self.to)?) };
        for (slot, addend) in finish.addends.iter_mut().zip(&self.addends) {
            *slot = Some(view(addend)?);
        }
        Some(finish)
    }
}
