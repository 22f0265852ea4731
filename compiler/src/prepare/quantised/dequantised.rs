//! Reads a value as `(codes − zero) · scale`.

use std::ops::RangeInclusive;

use einfuse_ir::{Graph, NodeId, Op};
use einfuse_plan::{DType, Func};

use super::is_byte;
use super::terms::{Element, Terms, as_number};

/// The most operations that are looked through. Both factors of a product are tried, so there cannot be many.
const DEEPEST: usize = 8;

pub struct Dequantised {
    /// A `u8` or an `i8`.
    pub codes: Element,
    pub zero: Option<Element>,
    /// Floats, each with `Mul` or `Div`.
    pub scales: Vec<(Func, Element)>,
}

impl Dequantised {
    pub fn of(terms: &mut Terms, value: &Element) -> Option<Self> {
        Self::within(terms, value, DEEPEST)
    }

    fn within(terms: &mut Terms, value: &Element, depth: usize) -> Option<Self> {
        let value = terms.at(value.node, &value.index);
        let node = terms.graph[value.node].clone();
        if is_byte(node.dtype) {
            return Some(Self { codes: value, zero: None, scales: Vec::new() });
        }
        let (&Op::Map(func), Some(depth)) = (&node.op, depth.checked_sub(1)) else { return None };
        let args: Vec<Element> = node.args.iter().map(|&arg| terms.at(arg, &value.index)).collect();
        let is_float = node.dtype.is_float();
        // An unsigned difference would wrap.
        (is_float || (node.dtype.is_integer() && !node.dtype.is_unsigned())).then_some(())?;
        match func {
            Func::Cast(_) if is_float || !terms.dtype(&args[0]).is_float() => {
                Self::within(terms, &args[0], depth)
            }
            Func::Sub | Func::Add => {
                let plain =
                    Self::within(terms, &args[0], depth).filter(|x| x.parameters().next().is_none())?;
                let zero =
                    if func == Func::Sub { args[1].clone() } else { terms.apply(Func::Neg, &[&args[1]]) };
                let zero = unconverted(terms, zero);
                let (least, greatest) = range(terms.graph, zero.node).unzip();
                (is_float || (least? >= -255 && greatest? <= 255))
                    .then_some(Self { zero: Some(zero), ..plain })
            }
            Func::Mul | Func::Div if is_float => {
                let scaled = (0..if func == Func::Mul { 2 } else { 1 }).filter_map(|side| {
                    let mut scaled = Self::within(terms, &args[side], depth)?;
                    scaled.scales.push((func, args[1 - side].clone()));
                    Some(scaled)
                });
                // Scales may be quantised too, but there are fewer of them.
                scaled
                    .collect::<Vec<_>>()
                    .into_iter()
                    .max_by_key(|x| terms.graph[x.codes.node].len.generous())
            }
            _ => None,
        }
    }

    /// The zero point and the scales.
    pub fn parameters(&self) -> impl Iterator<Item = &Element> {
        self.zero.iter().chain(self.scales.iter().map(|scale| &scale.1))
    }

    pub fn parameters_mut(&mut self) -> impl Iterator<Item = &mut Element> {
        self.zero.iter_mut().chain(self.scales.iter_mut().map(|scale| &mut scale.1))
    }

    /// The zero point plus `shift`, as an `i32`, if that is a whole number within `allowed`.
    pub fn whole_zero(&self, terms: &mut Terms, shift: i64, allowed: RangeInclusive<i64>) -> Option<Element> {
        let zero = self.zero.clone().unwrap_or_else(|| terms.number(DType::I32, 0.0));
        let (least, greatest) = range(terms.graph, zero.node)?;
        (allowed.contains(&(least + shift)) && allowed.contains(&(greatest + shift))).then_some(())?;
        let (zero, shift) = (terms.cast(&zero, DType::I32), terms.number(DType::I32, shift as f64));
        Some(terms.apply(Func::Add, &[&zero, &shift]))
    }

    /// `factor`, an `f32`, times the scales.
    pub fn scaled(&self, terms: &mut Terms, factor: Element) -> Element {
        self.scales.iter().fold(factor, |factor, (func, scale)| {
            let scale = terms.cast(scale, DType::F32);
            terms.apply(*func, &[&factor, &scale])
        })
    }
}

/// The byte that an element is a conversion of, or else the element itself.
fn unconverted(terms: &mut Terms, element: Element) -> Element {
    let mut source = element.clone();
    while let Op::Map(Func::Cast(to)) = terms.graph[source.node].op
        && !is_byte(to)
        && (to.is_float() || (to.is_integer() && !to.is_unsigned()))
    {
        source = terms.at(terms.graph[source.node].args[0], &source.index);
    }
    if is_byte(terms.dtype(&source)) { source } else { element }
}

/// Bounds on a node's elements, if they are whole numbers of up to 16 bits. For 4-bit codes they are close enough to
/// show that.
pub fn range(graph: &Graph, id: NodeId) -> Option<(i64, i64)> {
    range_within(graph, id, DEEPEST)
}

fn range_within(graph: &Graph, id: NodeId, depth: usize) -> Option<(i64, i64)> {
    let node = &graph[id];
    let whole = |id| as_number(graph, id).filter(|x| x.fract() == 0.0 && x.abs() < 65536.0).map(|x| x as i64);
    if let Some(number) = whole(id) {
        return Some((number, number));
    }
    node.dtype.is_integer().then_some(())?;
    let of = |arg: NodeId| range_within(graph, arg, depth.checked_sub(1)?);
    let second = node.args.get(1).and_then(|&arg| whole(arg));
    let found = match (&node.op, second) {
        (Op::Const(stored), _) if is_byte(node.dtype) => {
            let least = if node.dtype == DType::I8 { -8 } else { 0 };
            let is_narrow = stored.0.bytes().iter().all(|byte| byte.wrapping_sub(least as u8) < 16);
            is_narrow.then_some((least, least + 15))
        }
        (Op::View(access), _) => {
            let fill = access.is_padded().then(|| access.fill.to_i64());
            of(node.args[0]).map(|(low, high)| (low.min(fill.unwrap_or(low)), high.max(fill.unwrap_or(high))))
        }
        (Op::Concat(_), _) => node
            .args
            .iter()
            .map(|&piece| of(piece))
            .reduce(|a, b| Some((a?.0.min(b?.0), a?.1.max(b?.1))))
            .flatten(),
        (Op::Map(Func::Cast(_)), _) => of(node.args[0]),
        (Op::Map(Func::And), Some(mask @ 0..)) => Some((0, mask)),
        (Op::Map(Func::Xor), Some(0..16)) => {
            of(node.args[0]).filter(|x| x.0 >= 0 && x.1 < 16).map(|_| (0, 15))
        }
        (Op::Map(Func::Sub), Some(n)) => of(node.args[0]).map(|(low, high)| (low - n, high - n)),
        (Op::Map(Func::Shr), Some(n @ 0..16)) => of(node.args[0]).map(|(low, high)| (low >> n, high >> n)),
        _ => None,
    };
    let (least, greatest) = node.dtype.range();
    let fits = |&(low, high): &(i64, i64)| node.dtype.wrap(low) == low && node.dtype.wrap(high) == high;
    found.filter(fits).or((node.dtype.size() <= 2).then(|| (least.to_i64(), greatest.to_i64())))
}
