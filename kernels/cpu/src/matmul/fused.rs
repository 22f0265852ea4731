//! The commonest epilogues, done in registers: a bias, a residual, a clamp and one store.

use einfuse_plan::{Activation, Buffer, DType, LinearEpilogue, Op, Operand, Program};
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
        let sum = LinearEpilogue::of(epilogue, store.value, accumulator)?;
        (sum.is_running_sum && sum.addends.len() <= 2).then_some(())?;
        let addends = sum.addends.iter().map(|(_, addend)| match addend {
            Op::Load { from, .. } if is_native(from.buffer) => Some(from.clone()),
            _ => None,
        });
        let limits = match sum.activation {
            None => [None, None],
            Some(Activation::Clamp { floor, ceiling }) => [floor, ceiling],
            Some(_) => return None,
        };
        let [floor, ceiling] =
            limits.map(|limit| limit.map_or(Some(None), |limit| T::number(limit).map(Some)));
        Some(Self { addends: addends.collect::<Option<_>>()?, floor: floor?, ceiling: ceiling?, to })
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
