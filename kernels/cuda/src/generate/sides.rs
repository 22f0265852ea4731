//! A product's `b` and any `paired`, which have the same kind of tile, whether they are dense or packed.

use einfuse_plan::{Math, Matmul};

use super::encoded::{Packed, encodings};
use super::operand::Tiled;
use super::writer::{Scope, Writer};

const NAMES: [&str; 2] = ["B", "Paired"];

pub(super) enum Sides<'a> {
    /// With the size of a tile's elements.
    Dense(Vec<Tiled<'a>>, usize),
    Packed(Vec<Packed>),
}

impl<'a> Sides<'a> {
    /// Dense sides are held in tiles of `math`'s type.
    pub fn new(scope: &mut Scope, kernel: &'a Matmul, math: Math) -> Self {
        let operands = [&kernel.b].into_iter().chain(&kernel.paired);
        if let Some(encodings) = encodings(scope, kernel) {
            let packed = operands.zip(encodings).map(|(b, encoded)| Packed::new(scope, kernel, b, encoded));
            return Self::Packed(packed.collect());
        }
        let roles = [&kernel.batch[..], &kernel.columns, &kernel.depth];
        let depth_major = Tiled::new(scope, &kernel.b, roles, math).depth_major;
        let tiled = operands.map(|b| Tiled::laid(scope, b, roles, math, depth_major));
        Self::Dense(tiled.collect(), math.storage().size())
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Dense(sides, _) => sides.len(),
            Self::Packed(sides) => sides.len(),
        }
    }

    /// Of one element in a tile.
    pub fn bits(&self) -> usize {
        match self {
            Self::Dense(_, size) => 8 * size,
            Self::Packed(sides) => sides[0].encoding.bits,
        }
    }

    /// The shared memory of a tile of each side.
    pub fn tile_bytes(&self, columns: usize, depth: usize) -> usize {
        match self {
            Self::Dense(sides, size) => sides.len() * columns * depth * size,
            Self::Packed(sides) => sides.iter().map(|side| side.tile_bytes(columns, depth)).sum(),
        }
    }

    /// Adds the types `B` and `Paired` and their functions, for tiles of this depth.
    pub fn write(&self, out: &mut Writer, depth: usize) {
        match self {
            Self::Dense(sides, _) => sides.iter().zip(NAMES).for_each(|(side, name)| side.write(out, name)),
            Self::Packed(sides) => {
                sides.iter().zip(NAMES).for_each(|(side, name)| side.write(out, name, depth))
            }
        }
    }

    pub fn describe(&self) -> String {
        let copies = match self {
            Self::Dense(sides, _) => sides[0].describe(),
            Self::Packed(_) => format!("packed {}-bit codes", self.bits()),
        };
        format!("{copies} of B{}", if self.count() == 2 { ", paired" } else { "" })
    }
}
