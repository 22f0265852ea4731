//! Affine functions of loop axes: the only index arithmetic there is.

use std::{fmt, ops};

use crate::Dim;

/// The number of a loop axis. Its coordinate runs from 0 to below its extent.
pub type Axis = usize;

/// `offset + Σ stride·coordinate`, counted in elements. Strides may be negative.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Affine {
    pub offset: Dim,
    /// In order of axis, with no zero stride.
    terms: Vec<(Axis, Dim)>,
}

impl Affine {
    pub fn new(offset: impl Into<Dim>, terms: impl IntoIterator<Item = (Axis, Dim)>) -> Self {
        let mut affine = Self::constant(offset);
        terms.into_iter().for_each(|(axis, stride)| affine.add_term(axis, stride));
        affine
    }

    pub fn constant(offset: impl Into<Dim>) -> Self {
        Self { offset: offset.into(), terms: Vec::new() }
    }

    /// The coordinate on `axis`.
    pub fn axis(axis: Axis) -> Self {
        Self::new(0, [(axis, Dim::ONE)])
    }

    /// The row-major position among `axes`, which come outermost first with their extents.
    pub fn row_major<'a>(axes: impl DoubleEndedIterator<Item = (Axis, &'a Dim)>) -> Self {
        let (mut affine, mut stride) = (Self::default(), Dim::ONE);
        for (axis, extent) in axes.rev() {
            affine.add_term(axis, stride.clone());
            stride = stride * extent;
        }
        affine
    }

    pub fn add_term(&mut self, axis: Axis, stride: Dim) {
        match self.terms.binary_search_by_key(&axis, |term| term.0) {
            Ok(position) => {
                self.terms[position].1 = &self.terms[position].1 + stride;
                if self.terms[position].1.is_zero() {
                    self.terms.remove(position);
                }
            }
            Err(position) if !stride.is_zero() => self.terms.insert(position, (axis, stride)),
            Err(_) => {}
        }
    }

    /// Adds `other · factor`.
    pub fn add_scaled(&mut self, other: &Self, factor: &Dim) {
        self.offset = &self.offset + &other.offset * factor;
        other.terms.iter().for_each(|(axis, stride)| self.add_term(*axis, stride * factor));
    }

    /// The axes that this varies along, with their strides.
    pub fn terms(&self) -> &[(Axis, Dim)] {
        &self.terms
    }

    pub fn axes(&self) -> impl Iterator<Item = Axis> + '_ {
        self.terms.iter().map(|term| term.0)
    }

    pub fn stride(&self, axis: Axis) -> Dim {
        self.terms.iter().find(|term| term.0 == axis).map_or(Dim::ZERO, |term| term.1.clone())
    }

    pub fn varies_along(&self, axis: Axis) -> bool {
        self.axes().any(|other| other == axis)
    }

    pub fn is_constant(&self) -> bool {
        self.terms.is_empty()
    }

    /// Replaces each coordinate by an affine function of other axes.
    pub fn substitute(&self, mut coordinate: impl FnMut(Axis) -> Self) -> Self {
        let mut result = Self::constant(&self.offset);
        self.terms.iter().for_each(|(axis, stride)| result.add_scaled(&coordinate(*axis), stride));
        result
    }

    /// Renumbers the axes, and holds at 0 those that get no number.
    pub fn renumber(&self, number: impl Fn(Axis) -> Option<Axis>) -> Self {
        Self::new(
            &self.offset,
            self.terms.iter().filter_map(|(axis, stride)| Some((number(*axis)?, stride.clone()))),
        )
    }

    /// The offset and the strides.
    pub fn dims(&self) -> impl Iterator<Item = &Dim> {
        std::iter::once(&self.offset).chain(self.terms.iter().map(|term| &term.1))
    }
}

impl ops::Add<&Affine> for Affine {
    type Output = Affine;
    fn add(mut self, other: &Affine) -> Affine {
        self.add_scaled(other, &Dim::ONE);
        self
    }
}

impl ops::Sub<&Affine> for Affine {
    type Output = Affine;
    fn sub(mut self, other: &Affine) -> Affine {
        self.add_scaled(other, &Dim::new(-1));
        self
    }
}

impl<T: Into<Dim>> ops::Mul<T> for &Affine {
    type Output = Affine;
    fn mul(self, factor: T) -> Affine {
        let mut result = Affine::default();
        result.add_scaled(self, &factor.into());
        result
    }
}

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.terms.iter().map(|(axis, stride)| match stride.as_const() {
            Some(1) => format!("i{axis}"),
            Some(-1) => format!("-i{axis}"),
            _ if stride.terms().count() == 1 => format!("{stride}*i{axis}"),
            _ => format!("({stride})*i{axis}"),
        });
        let offset = (!self.offset.is_zero() || self.is_constant()).then(|| self.offset.to_string());
        f.write_str(&terms.chain(offset).collect::<Vec<_>>().join(" + ").replace("+ -", "- "))
    }
}

impl fmt::Debug for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The condition `0 ≤ coordinate < limit`, which is how padding is expressed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bound {
    pub coordinate: Affine,
    pub limit: Dim,
}

impl Bound {
    /// The same condition on a transformed coordinate.
    pub fn map(&self, transform: impl FnOnce(&Affine) -> Affine) -> Self {
        Self { coordinate: transform(&self.coordinate), limit: self.limit.clone() }
    }
}
