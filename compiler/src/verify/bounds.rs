//! Checks that an index stays inside what it indexes.

use einfuse_plan::{Affine, Axis, Bound, Dim, Sizes};

use super::Checked;

/// The points of a loop, at given sizes.
pub struct Points<'a> {
    pub extents: Vec<i64>,
    sizes: &'a Sizes,
}

impl<'a> Points<'a> {
    pub fn new(extents: &[Dim], sizes: &'a Sizes) -> Self {
        Self { extents: extents.iter().map(|extent| extent.eval(sizes)).collect(), sizes }
    }

    pub fn count(&self, axes: impl IntoIterator<Item = Axis>) -> i64 {
        axes.into_iter().map(|axis| self.extents[axis]).fold(1, i64::saturating_mul)
    }

    /// The points along an index's own axes at which the bounds hold.
    pub fn count_within(&self, index: &Affine, bounds: &[Bound]) -> i64 {
        let is_bounded = |&axis: &Axis| bounds.iter().any(|bound| bound.coordinate.varies_along(axis));
        let bounded: Vec<Axis> = (0..self.extents.len()).filter(is_bounded).collect();
        let holds = |&number: &i64| {
            let (mut point, mut rest) = (vec![0; self.extents.len()], number);
            for &axis in &bounded {
                (point[axis], rest) = ((rest % self.extents[axis]).into(), rest / self.extents[axis]);
            }
            bounds
                .iter()
                .all(|bound| (0..self.eval(&bound.limit)).contains(&self.at(&bound.coordinate, &point)))
        };
        let within = (0..self.count(bounded.iter().copied())).filter(holds).count() as i64;
        within.saturating_mul(self.count(index.axes().filter(|axis| !is_bounded(axis))))
    }

    pub fn check_axes(&self, affine: &Affine) -> Checked {
        require!(
            affine.axes().all(|axis| axis < self.extents.len()),
            "{affine} has an axis that is not there"
        );
        Ok(())
    }

    /// Checks the least and the greatest address at which the bounds hold. Each lookup is an extent and a stride.
    pub fn check(&self, index: &Affine, bounds: &[Bound], lookups: &[(Dim, Dim)], len: &Dim) -> Checked {
        bounds
            .iter()
            .map(|bound| &bound.coordinate)
            .chain([index])
            .try_for_each(|affine| self.check_axes(affine))?;
        let lookups = || lookups.iter().map(|(extent, stride)| (self.eval(extent), self.eval(stride)));
        if self.extents.contains(&0) || lookups().any(|(extent, _)| extent == 0) {
            return Ok(());
        }
        for sign in [-1, 1] {
            let Some(point) = self.furthest(index, bounds, sign) else { continue };
            let looked_up =
                lookups().map(|(extent, stride)| (extent - 1) * stride).filter(|far| far * sign > 0);
            let (address, len) = (self.at(index, &point) + looked_up.sum::<i128>(), self.eval(len));
            require!((0..len).contains(&address), "{index} reaches element {address} of {len}");
        }
        Ok(())
    }

    /// The corner at which `sign · index` is greatest, moved inwards until the bounds hold. The search is greedy, so
    /// it may miss a fault under bounds that share an axis, but it never reports one that is not there.
    fn furthest(&self, index: &Affine, bounds: &[Bound], sign: i128) -> Option<Vec<i128>> {
        let last = |axis: Axis| i128::from(self.extents[axis]) - 1;
        let mut point = vec![0; self.extents.len()];
        for (axis, _) in index.terms().iter().filter(|(_, stride)| self.eval(stride) * sign > 0) {
            point[*axis] = last(*axis);
        }
        let excess = |bound: &Bound, point: &[i128]| {
            let coordinate = self.at(&bound.coordinate, point);
            coordinate - coordinate.min(self.eval(&bound.limit) - 1).max(0)
        };
        for bound in bounds {
            for (axis, stride) in bound.coordinate.terms() {
                let (excess, stride) = (excess(bound, &point), self.eval(stride));
                let steps =
                    (excess.abs() + stride.abs() - 1).checked_div(stride).unwrap_or(0) * excess.signum();
                point[*axis] = (point[*axis] - steps).min(last(*axis)).max(0);
            }
        }
        let holds =
            |bound: &Bound| (0..self.eval(&bound.limit)).contains(&self.at(&bound.coordinate, &point));
        bounds.iter().all(holds).then_some(point)
    }

    /// Checks that no two points along the index's own axes meet one address.
    pub fn check_distinct(&self, index: &Affine) -> Checked {
        let terms = index.terms().iter().map(|(axis, stride)| (self.eval(stride).abs(), self.extents[*axis]));
        let mut terms: Vec<_> = terms.filter(|&(_, extent)| extent > 1).collect();
        terms.sort_unstable();
        let mut span = 1;
        for (stride, extent) in terms {
            require!(stride >= span, "{index} meets an element twice");
            span += stride * i128::from(extent - 1);
        }
        Ok(())
    }

    fn at(&self, affine: &Affine, point: &[i128]) -> i128 {
        let terms = affine.terms().iter().map(|(axis, stride)| self.eval(stride) * point[*axis]);
        terms.fold(self.eval(&affine.offset), i128::saturating_add)
    }

    fn eval(&self, dim: &Dim) -> i128 {
        dim.eval(self.sizes).into()
    }
}
