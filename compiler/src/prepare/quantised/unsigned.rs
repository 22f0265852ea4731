//! Holds signed 8-bit activations as unsigned ones, 128 higher, which is how products take them.
//!
//! Each is then stored once for all its readers, and the usual zero point of −128 becomes 0, which costs nothing.

use einfuse_ir::{Access, Fold, Graph, NodeId, Op};
use einfuse_plan::{DType, Func, Reduction, Scalar};
use rustc_hash::FxHashMap;

use super::terms::{as_number, recentred, with_number};
use crate::rebuild::Rebuild;

/// For `i8` nodes of the old graph, their unsigned forms in the new one.
#[derive(Default)]
pub struct Twins(FxHashMap<NodeId, NodeId>);

impl Twins {
    pub fn rewrite(&mut self, rebuild: &mut Rebuild, id: NodeId) -> Option<NodeId> {
        let (old, node) = (rebuild.old, &rebuild.old[id]);
        if node.dtype == DType::I8 {
            let twin = self.twin(rebuild, id)?;
            self.0.insert(id, twin);
            return Some(recentred(&mut rebuild.new, twin, DType::I8));
        }
        let (widened, zero) = with_operand(old, Func::Sub, id).unwrap_or((id, 0.0));
        let is_wide = node.dtype.is_float() || matches!(node.dtype, DType::I32 | DType::I64);
        (is_wide && old[widened].op == Op::Map(Func::Cast(node.dtype)) && is_signed_byte(zero))
            .then_some(())?;
        let widened = rebuild.new.map(Func::Cast(node.dtype), &[*self.0.get(&old[widened].args[0])?]);
        Some(if zero == -128.0 {
            widened
        } else {
            with_number(&mut rebuild.new, Func::Sub, widened, zero + 128.0)
        })
    }

    fn twin(&self, rebuild: &mut Rebuild, id: NodeId) -> Option<NodeId> {
        let (old, node) = (rebuild.old, &rebuild.old[id]);
        if let Op::Map(Func::Cast(_)) = node.op {
            let (floored, ceiling) = with_operand(old, Func::Min, node.args[0])?;
            let (moved, floor) = with_operand(old, Func::Max, floored)?;
            let (whole, zero) = with_operand(old, Func::Add, moved).unwrap_or((moved, 0.0));
            let is_exact = old[whole].op == Op::Map(Func::Round) && !old[whole].dtype.is_half();
            (is_exact && [zero, floor, ceiling].into_iter().all(is_signed_byte)).then_some(())?;
            let steps = [(Func::Add, zero), (Func::Max, floor), (Func::Min, ceiling)];
            let steps = steps.into_iter().filter(|&step| step != (Func::Add, -128.0));
            let whole = rebuild.of(whole);
            let value =
                steps.fold(whole, |x, (func, number)| with_number(&mut rebuild.new, func, x, number + 128.0));
            return Some(rebuild.new.map(Func::Cast(DType::U8), &[value]));
        }
        let args: Vec<NodeId> =
            node.args.iter().map(|arg| self.0.get(arg).copied()).collect::<Option<_>>()?;
        match &node.op {
            Op::View(access) => {
                let fill = Scalar::Int(if access.is_padded() { access.fill.to_i64() + 128 } else { 0 });
                Some(rebuild.new.view(args[0], Access { fill, ..access.clone() }))
            }
            Op::Concat(_) | Op::Reduce(Fold::Plain(Reduction::Max | Reduction::Min), _) => {
                Some(rebuild.new.add(node.op.clone(), &args, DType::U8, node.len.clone()))
            }
            _ => None,
        }
    }
}

fn is_signed_byte(number: f64) -> bool {
    f64::from(number as i8) == number
}

/// `x` and `c`, if a node is `func(x, c)` for a number `c`.
fn with_operand(graph: &Graph, func: Func, id: NodeId) -> Option<(NodeId, f64)> {
    let node = Some(&graph[id]).filter(|node| node.op == Op::Map(func))?;
    Some((node.args[0], as_number(graph, node.args[1])?))
}
