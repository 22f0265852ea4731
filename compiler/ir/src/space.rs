//! Index spaces, whose digits are refined as views are looked through.
//!
//! Everything that matches or fuses through a view uses one primitive, [`Space::split`]: write a consumer's
//! index as coordinates on the producer's digits, refining digits where needed and failing on a carry.

use einfuse_core::{Affine, Axis, Bound, Dim, Scalar};

use crate::{Access, Facts};

#[derive(Clone, Debug)]
struct Digit {
    extent: Dim,
    /// The outer and inner digits that this one was refined into.
    parts: Option<(Axis, Axis)>,
}

/// A set of digits. A refined digit keeps its number, so an [`Affine`] made earlier stays valid.
#[derive(Clone, Debug)]
pub struct Space<'f> {
    digits: Vec<Digit>,
    facts: &'f Facts,
}

/// Digits renumbered from 0 by [`Space::compact`].
#[derive(Clone, Debug)]
pub struct Compacted<const N: usize> {
    pub extents: Vec<Dim>,
    pub roles: [Vec<Axis>; N],
}

impl<'f> Space<'f> {
    pub fn new(facts: &'f Facts) -> Self {
        Self { digits: Vec::new(), facts }
    }

    pub fn facts(&self) -> &'f Facts {
        self.facts
    }

    pub fn add(&mut self, extent: Dim) -> Axis {
        self.digits.push(Digit { extent, parts: None });
        self.digits.len() - 1
    }

    pub fn add_all(&mut self, extents: &[Dim]) -> Vec<Axis> {
        extents.iter().map(|extent| self.add(extent.clone())).collect()
    }

    pub fn extent(&self, digit: Axis) -> &Dim {
        &self.digits[digit].extent
    }

    /// The number of points that the digits span.
    pub fn size(&self, digits: &[Axis]) -> Dim {
        digits.iter().map(|&digit| self.extent(digit)).product()
    }

    /// The row-major position among the digits.
    pub fn position(&self, digits: &[Axis]) -> Affine {
        Affine::row_major(digits.iter().map(|&digit| (digit, self.extent(digit))))
    }

    /// What the digits have been refined into, in order, leaving out those of extent 1.
    pub fn leaves(&self, digits: &[Axis]) -> Vec<Axis> {
        let mut leaves = Vec::with_capacity(digits.len());
        for &digit in digits {
            match self.digits[digit].parts {
                Some((outer, inner)) => leaves.extend(self.leaves(&[outer, inner])),
                None if self.extent(digit).is_one() => {}
                None => leaves.push(digit),
            }
        }
        leaves
    }

    /// The same function on leaves. Two functions are equal when their normal forms are.
    pub fn normal(&self, affine: &Affine) -> Affine {
        if affine.axes().all(|digit| self.digits[digit].parts.is_none() && !self.extent(digit).is_one()) {
            return affine.clone();
        }
        affine.substitute(|digit| self.position(&self.leaves(&[digit])))
    }

    pub fn equal(&self, a: &Affine, b: &Affine) -> bool {
        a == b || self.normal(a) == self.normal(b)
    }

    /// The least and greatest values; `None` if the sign of a stride is unknown.
    pub fn range(&self, affine: &Affine) -> Option<(Dim, Dim)> {
        let (mut least, mut greatest) = (affine.offset.clone(), affine.offset.clone());
        for (digit, stride) in self.normal(affine).terms() {
            let reach = stride * (self.extent(*digit) - 1);
            if self.facts.proves_non_negative(stride) {
                greatest = greatest + reach;
            } else if self.facts.proves_non_negative(&-stride) {
                least = least + reach;
            } else {
                return None;
            }
        }
        Some((least, greatest))
    }

    /// Whether `0 ≤ coordinate < limit` everywhere.
    pub fn proves_within(&self, coordinate: &Affine, limit: &Dim) -> bool {
        self.range(coordinate).is_some_and(|(least, greatest)| {
            self.facts.proves_non_negative(&least) && self.facts.proves_less(&greatest, limit)
        })
    }

    /// Refines a leaf so that its inner part has the given extent, if that divides it properly.
    fn refine(&mut self, digit: Axis, inner: Dim) {
        let outer = self.extent(digit).div_exact(&inner);
        if let Some(outer) = outer.filter(|outer| !outer.is_one() && !inner.is_one()) {
            self.digits[digit].parts = Some((self.add(outer), self.add(inner)));
        }
    }

    /// The quotient and remainder of `index` by `radix`, if both are affine.
    pub fn divide(&mut self, index: &Affine, radix: &Dim) -> Option<(Affine, Affine)> {
        if radix.is_one() {
            return Some((index.clone(), Affine::default()));
        }
        self.divide_by_range(index, radix).or_else(|| self.divide_by_digits(index, radix))
    }

    /// Divides each stride, and proves that the remainders cannot carry.
    fn divide_by_range(&mut self, index: &Affine, radix: &Dim) -> Option<(Affine, Affine)> {
        for (digit, stride) in self.normal(index).terms() {
            let mut signs = radix.div_exact(stride).into_iter().flat_map(|inner| [-&inner, inner]);
            if let Some(inner) = signs.find(|inner| self.facts.proves_non_negative(inner)) {
                self.refine(*digit, inner);
            }
        }
        let index = self.normal(index);
        let (mut quotient, mut rest) = (Affine::default(), Affine::constant(&index.offset));
        for (digit, stride) in index.terms() {
            let (whole, part) = stride.div_rem(radix);
            quotient.add_term(*digit, whole);
            rest.add_term(*digit, part);
        }
        let (mut carried, left) = self.range(&rest)?.0.div_rem(radix);
        if !self.facts.proves_non_negative(&left) {
            carried = carried - 1;
        }
        rest.offset = &rest.offset - &carried * radix;
        quotient.offset = carried;
        self.proves_within(&rest, radix).then_some((quotient, rest))
    }

    /// Finds digits that count through the radix exactly. That needs no proof about signs, so a node can always be
    /// computed in its own order, even with a length such as `(a − b)·(c − d)`.
    fn divide_by_digits(&mut self, index: &Affine, radix: &Dim) -> Option<(Affine, Affine)> {
        let (mut inner, mut span) = (Vec::new(), Dim::ONE);
        while span != *radix {
            let index = self.normal(index);
            let digit = index.axes().find(|&digit| !inner.contains(&digit) && index.stride(digit) == span)?;
            self.refine(digit, radix.div_exact(&span)?);
            let leaf = self.leaves(&[digit]).pop()?;
            span = span * self.extent(leaf);
            inner.insert(0, leaf);
        }
        let index = self.normal(index);
        let mut quotient = Affine::constant(index.offset.div_exact(radix)?);
        for (digit, stride) in index.terms().iter().filter(|term| !inner.contains(&term.0)) {
            quotient.add_term(*digit, stride.div_exact(radix)?);
        }
        Some((quotient, self.position(&inner)))
    }

    /// The coordinates of the row-major position `index` in a box, which it is known to lie within.
    pub fn split(&mut self, index: &Affine, extents: &[Dim]) -> Option<Vec<Affine>> {
        let mut coordinates = vec![Affine::default(); extents.len()];
        let mut outer = index.clone();
        for axis in (1..extents.len()).rev() {
            (outer, coordinates[axis]) = self.divide(&outer, &extents[axis])?;
        }
        if let Some(first) = coordinates.first_mut() {
            *first = outer;
        }
        Some(coordinates)
    }

    /// Where a view's element at `index` comes from, and the bounds that may fail there.
    pub fn pull(&mut self, index: &Affine, access: &Access) -> Option<(Affine, Vec<Bound>)> {
        let coordinates = self.split(index, &access.extents)?;
        let pulled = |affine: &Affine| affine.substitute(|digit| coordinates[digit].clone());
        let bounds = access.bounds.iter().map(|bound| bound.map(pulled));
        let open = bounds.filter(|bound| !self.proves_within(&bound.coordinate, &bound.limit));
        Some((pulled(&access.index), open.collect()))
    }

    /// The leaves that `index` varies along, greatest stride first.
    pub fn by_stride(&self, index: &Affine) -> Vec<Axis> {
        let index = self.normal(index);
        let mut digits: Vec<Axis> = index.axes().collect();
        digits.sort_by_key(|&digit| std::cmp::Reverse(index.stride(digit).generous().unsigned_abs()));
        digits
    }

    /// If `index` meets each of `0..len` exactly once, the leaves that it is the row-major position among.
    pub fn as_permutation(&self, index: &Affine, len: &Dim) -> Option<Vec<Axis>> {
        let digits = self.by_stride(index);
        (self.size(&digits) == *len && self.position(&digits) == self.normal(index)).then_some(digits)
    }

    /// Renumbers the leaves of `roles` from 0, in order, and rewrites `affines` to match. Other digits are held
    /// at 0. With `merge`, neighbours in a role that no function tells apart become one digit.
    pub fn compact<const N: usize>(
        &self,
        roles: [&[Axis]; N],
        affines: &mut [&mut Affine],
        merge: bool,
    ) -> Compacted<N> {
        affines.iter_mut().for_each(|affine| **affine = self.normal(affine));
        let mut numbers = vec![None; self.digits.len()];
        let mut extents: Vec<Dim> = Vec::new();
        let roles = roles.map(|role| {
            let start = extents.len();
            let mut previous = None;
            for digit in self.leaves(role) {
                let extent = self.extent(digit);
                let continues = |&outer: &Axis| {
                    merge
                        && affines.iter().all(|affine| affine.stride(outer) == affine.stride(digit) * extent)
                };
                let merged = previous.replace(digit).filter(continues).and_then(|outer| {
                    numbers[outer] = None;
                    extents.pop()
                });
                numbers[digit] = Some(extents.len());
                extents.push(merged.unwrap_or(Dim::ONE) * extent);
            }
            (start..extents.len()).collect()
        });
        affines.iter_mut().for_each(|affine| **affine = affine.renumber(|digit| numbers[digit]));
        Compacted { extents, roles }
    }

    /// The view that runs over `digits` and reads at `index`, in canonical form.
    pub fn access(&self, digits: &[Axis], index: &Affine) -> Access {
        self.padded_access(digits, index, Vec::new(), Scalar::Int(0))
    }

    pub fn padded_access(
        &self,
        digits: &[Axis],
        index: &Affine,
        mut bounds: Vec<Bound>,
        fill: Scalar,
    ) -> Access {
        let mut index = index.clone();
        let mut affines: Vec<_> = bounds.iter_mut().map(|bound| &mut bound.coordinate).collect();
        affines.push(&mut index);
        let extents = self.compact([digits], &mut affines, true).extents;
        let fill = if bounds.is_empty() { Scalar::Int(0) } else { fill };
        Access { extents, index, bounds, fill }
    }
}
