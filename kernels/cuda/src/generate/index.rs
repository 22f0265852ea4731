//! Affine functions as expressions, and what can be proved about their alignment.
//!
//! A kernel knows a flat position in each role. Coordinates are digits of it.

use einfuse_plan::{Affine, Axis, Bound, Dim};

use super::writer::{Scope, Writer};

/// A role's axes, outermost first, and the variable that holds a position among them.
#[derive(Clone, Copy)]
pub(super) struct Role<'a> {
    pub position: &'static str,
    pub axes: &'a [Axis],
}

pub(super) fn role<'a>(position: &'static str, axes: &'a [Axis]) -> Role<'a> {
    Role { position, axes }
}

/// The points that a thread handles at once: `length` neighbours on the innermost axis of a role, the first at a
/// multiple of `length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    /// `None` if the length is 1.
    pub axis: Option<Axis>,
    pub length: usize,
}

impl Run {
    pub const SINGLE: Self = Self { axis: None, length: 1 };

    pub fn new(axis: Axis, length: usize) -> Self {
        if length > 1 { Self { axis: Some(axis), length } } else { Self::SINGLE }
    }

    pub fn moves(self, affine: &Affine) -> bool {
        self.axis.is_some_and(|axis| affine.varies_along(axis))
    }
}

/// The greatest power of two, up to `most`, that divides every one of `dims` at every size.
pub(super) fn common_factor<'a>(most: usize, dims: impl IntoIterator<Item = &'a Dim>) -> usize {
    let halve = |factor: usize, dim: &Dim| {
        std::iter::successors(Some(factor), |factor| Some(factor / 2))
            .find(|&factor| factor == 1 || dim.is_multiple_of(factor as i64))
            .unwrap_or(1)
    };
    dims.into_iter().fold(most.max(1), halve)
}

/// How many neighbours along `axis`, up to `most`, one aligned access can take. They are all within the bounds, or none.
pub(super) fn access_width(index: &Affine, bounds: &[Bound], axis: Axis, most: usize) -> usize {
    let aligned = |affine: &Affine, most| {
        let others = affine.terms().iter().filter(|term| term.0 != axis).map(|term| &term.1);
        if affine.stride(axis).is_one() { common_factor(most, others.chain([&affine.offset])) } else { 1 }
    };
    let crossed = bounds.iter().filter(|bound| bound.coordinate.varies_along(axis));
    crossed.fold(aligned(index, most), |most, bound| {
        common_factor(aligned(&bound.coordinate, most), [&bound.limit])
    })
}

/// Orders a role's axes as `index` lays them out, the smallest stride innermost. Axes that it ignores go outermost.
pub(super) fn ordered_by(axes: &[Axis], index: &Affine) -> Vec<Axis> {
    let mut axes = axes.to_vec();
    axes.sort_by_key(|&axis| std::cmp::Reverse(index.stride(axis).generous().unsigned_abs().wrapping_sub(1)));
    axes
}

impl Scope<'_> {
    /// Whether an affine function fits in 32 bits at every size, even some tiles past the end of its axes.
    fn is_narrow(&self, affine: &Affine) -> bool {
        let reach = |(axis, stride): &(Axis, Dim)| (stride * &self.extents[*axis]).as_const();
        let mut parts = affine.terms().iter().map(reach).chain([affine.offset.as_const()]);
        parts
            .try_fold(0u64, |sum, part| sum.checked_add(part?.unsigned_abs()))
            .is_some_and(|sum| sum < 1 << 20)
    }

    /// The longest run, up to `most`, that cuts every tile along an axis into whole runs.
    pub fn whole_runs(&self, most: usize, axis: Axis) -> usize {
        if self.ragged.contains(&axis) { 1 } else { common_factor(most, [&self.extents[axis]]) }
    }

    /// The type that holds a position in a role.
    pub fn position_type(&self, role: &[Axis]) -> &'static str {
        if self.extent(role).as_const().is_some_and(|extent| extent < 1 << 30) { "int" } else { "i64" }
    }
}

impl Writer<'_> {
    /// `affine` at the roles' positions, plus `e` steps along `run`. Roles that change least should come first,
    /// so that their part of the sum can be hoisted.
    pub fn affine(&mut self, affine: &Affine, roles: &[Role], run: Run) -> String {
        let narrow = self.scope.is_narrow(affine);
        let mut terms = Vec::new();
        if !affine.offset.is_zero() {
            terms.push(self.dim(&affine.offset));
        }
        let mut add = |writer: &mut Self, digit: String, stride: &Dim| {
            let digit = if narrow { digit } else { format!("i64({digit})") };
            terms.push(if stride.is_one() { digit } else { format!("{digit} * {}", writer.dim(stride)) });
        };
        for role in roles {
            let mut rest = role.axes;
            while let Some((&innermost, _)) = rest.split_last() {
                // Axes that continue one another in memory are one digit, which saves dividing.
                let continues = |pair: &[Axis]| {
                    affine.stride(pair[0]) == affine.stride(pair[1]) * &self.scope.extents[pair[1]]
                };
                let joined = 1 + rest.windows(2).rev().take_while(|pair| continues(pair)).count();
                let (outer, group) = rest.split_at(rest.len() - joined);
                if affine.varies_along(innermost) {
                    let mut digit = role.position.to_owned();
                    if rest.len() < role.axes.len() {
                        let inner = self.scope.extent(&role.axes[rest.len()..]);
                        digit = format!("quotient({digit}, {})", self.dim(&inner));
                    }
                    if !outer.is_empty() {
                        digit = format!("modulo({digit}, {})", self.dim(&self.scope.extent(group)));
                    }
                    add(self, digit, &affine.stride(innermost));
                }
                rest = outer;
            }
        }
        if let Some(axis) = run.axis.filter(|_| run.moves(affine)) {
            add(self, "e".into(), &affine.stride(axis));
        }
        if terms.is_empty() { "0".into() } else { terms.join(" + ") }
    }

    /// One condition for each bound.
    pub fn bounds(&mut self, bounds: &[Bound], roles: &[Role], run: Run) -> Vec<String> {
        let condition = |bound: &Bound| {
            let coordinate = self.affine(&bound.coordinate, roles, run);
            let small = bound.limit.as_const().is_some_and(|limit| limit < 1 << 30);
            let wide = if small && self.scope.is_narrow(&bound.coordinate) { "int" } else { "i64" };
            format!("within({wide}({coordinate}), {})", self.dim(&bound.limit))
        };
        bounds.iter().map(condition).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_access_is_as_wide_as_every_size_allows() {
        let n = Dim::named("n".into());
        let width = |offset: i64, pitch: Dim, stride: i64| {
            access_width(&Affine::new(offset, [(0, pitch), (1, stride.into())]), &[], 1, 8)
        };
        assert_eq!(width(16, &n * 64, 1), 8);
        assert_eq!(width(4, &n * 64, 1), 4);
        assert_eq!(width(0, &n * 8 + 2, 1), 2);
        assert_eq!(width(0, n.clone(), 1), 1);
        assert_eq!(width(64, &n * 64, -1), 1);
    }
}
