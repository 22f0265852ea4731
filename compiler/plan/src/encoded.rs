//! Weights that stay packed, and the products that can read them so.

use crate::{Affine, Buffer, DType, Dim, Encoding, Matmul, Operand, Place, Sizes, Step, Weight};

/// A weight of floats, as the parts that its [`Encoding`] describes.
///
/// Its buffer has the type and the length of the floats, and steps index it in those. A back end keeps it packed for
/// a product that reads it [in whole blocks](Matmul::encoded), and decodes it at load for any other reader.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Encoded {
    pub encoding: Encoding,
    /// What it decodes to.
    pub dtype: DType,
    pub codes: Weight,
    pub scales: Weight,
    pub zeros: Option<Weight>,
}

impl Encoded {
    /// The codes, the scales, and any zero points.
    pub fn parts(&self) -> impl Iterator<Item = &Weight> {
        [&self.codes, &self.scales].into_iter().chain(&self.zeros)
    }
}

impl Weight {
    pub fn dtype(&self) -> DType {
        match self {
            Self::Stored(stored) => stored.0.dtype(),
            Self::Derived(recipe) => recipe.buffers[recipe.outputs[0].buffer].dtype,
            Self::Encoded(encoded) => encoded.dtype,
        }
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        match self {
            Self::Stored(stored) => stored.0.len(),
            Self::Derived(recipe) => recipe.outputs.first().map_or(0, |port| {
                usize::try_from(recipe.buffers[port.buffer].len.eval(&Sizes::default())).unwrap_or(0)
            }),
            Self::Encoded(encoded) => encoded.scales.size() * encoded.encoding.block,
        }
    }
}

impl Buffer {
    pub fn encoded(&self) -> Option<&Encoded> {
        if let Place::Weight(Weight::Encoded(encoded)) = &self.place { Some(encoded) } else { None }
    }

    /// As [`bytes`](Self::bytes), but an encoded weight counts as packed.
    pub fn packed_bytes(&self, sizes: &Sizes) -> usize {
        let packed = |encoded: &Encoded| encoded.parts().map(|part| part.size() * part.dtype().size()).sum();
        self.encoded().map_or_else(|| self.bytes(sizes), packed)
    }
}

impl Matmul {
    /// The weight behind `b`, which is this product's `b` or `paired`, if it is encoded and read in whole blocks.
    ///
    /// That is so when the depth is contiguous, starts on a block in every batch and column, and is the same at all
    /// sizes. It may end inside a block.
    pub fn encoded<'a>(&self, b: &Operand, step: &Step, buffers: &'a [Buffer]) -> Option<&'a Encoded> {
        let encoded = buffers[b.buffer].encoded()?;
        let depth = Affine::row_major(self.depth.iter().map(|&axis| (axis, &step.extents[axis])));
        let start = b.index.clone() - &depth;
        let is_whole = |dim: &Dim| dim.as_const().is_some_and(|n| n % encoded.encoding.block as i64 == 0);
        let fits = b.bounds.is_empty()
            && b.index.axes().all(|axis| step.extents[axis].as_const().is_some())
            && !self.depth.iter().any(|&axis| start.varies_along(axis))
            && start.dims().all(is_whole);
        fits.then_some(encoded)
    }
}
