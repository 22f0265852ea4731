//! Chooses what a stage takes as fixed and what as a dimension, and tests whether later tensors fit that.
//!
//! A length is fixed if its maker knew it as a constant, and every earlier plan at this position had the same. So a
//! cache that grows in a loop becomes a dimension in its second round. Axes share a dimension if their makers spelled
//! them alike and they are equal now. Two inputs may therefore differ on an axis that the model gives one name.

use einfuse_compiler::add_dimension;
use einfuse_onnx::program::{Elements, Import, Stage, SymbolicTensor};
use einfuse_plan::{Dim, Sizes, Symbol};
use rustc_hash::FxHashMap;

use super::{Frame, Held, Item, fixed_shape};
use crate::Result;
use crate::shapes::plain_name;

/// A larger number means "to the end", and is not computed with.
const LARGEST_LENGTH: u64 = 1 << 30;

#[derive(Default)]
pub struct Signature {
    pub imports: FxHashMap<Symbol, Import>,
    pub sizes: Sizes,
    /// By the makers' spelling and the size.
    dimensions: FxHashMap<(Dim, i64), Symbol>,
}

impl Signature {
    pub fn new(frame: &Frame, earlier: &[&Stage]) -> Result<Self> {
        let (mut signature, mut items) = (Self::default(), Vec::from_iter(frame));
        // Dimensions are named in this order, which must not depend on hashes.
        items.sort_by_key(|item| item.0);
        for (&name, item) in items {
            let earlier = earlier.iter().filter_map(|stage| match stage.imports.get(&name)? {
                Import::Tensor(tensor) => Some(tensor),
                _ => None,
            });
            let import = match item {
                Item::Tensor(held) => Import::Tensor(signature.tensor(held, earlier.collect())?),
                Item::Sequence(_) => Import::Sequence,
            };
            signature.imports.insert(name, import);
        }
        Ok(signature)
    }

    fn tensor(&mut self, held: &Held, mut earlier: Vec<&SymbolicTensor>) -> Result<SymbolicTensor> {
        let Held { tensor, known, .. } = held;
        let fixed = fixed_shape(tensor);
        earlier.retain(|earlier| earlier.shape.len() == fixed.len());
        let spelled = known.as_ref().map_or(&fixed, |known| &known.shape);
        let axes = tensor.shape().iter().enumerate().map(|(axis, &size)| {
            let earlier = earlier.iter().map(|earlier| &earlier.shape[axis]);
            self.length(&spelled[axis], size as i64, earlier)
        });
        let shape: Vec<Dim> = axes.collect();

        let elements = match known.as_ref().filter(|_| shape == fixed).map(|known| &known.elements) {
            Some(Elements::Lengths(spelled)) => {
                let values = tensor.on_host()?;
                let lengths = values.scalars().zip(spelled).enumerate().map(|(n, (value, spelled))| {
                    let earlier = earlier.iter().filter_map(|earlier| match &earlier.elements {
                        Elements::Lengths(lengths) => lengths.get(n),
                        _ => None,
                    });
                    self.length(spelled, value.to_i64(), earlier)
                });
                Elements::Lengths(lengths.collect())
            }
            Some(Elements::Constant(constant))
                if earlier
                    .iter()
                    .all(|it| matches!(&it.elements, Elements::Constant(same) if same == constant)) =>
            {
                Elements::Constant(constant.clone())
            }
            _ => Elements::Data,
        };
        Ok(SymbolicTensor { dtype: tensor.dtype(), shape, elements })
    }

    fn length<'a>(&mut self, spelled: &'a Dim, size: i64, earlier: impl Iterator<Item = &'a Dim>) -> Dim {
        if earlier.chain([spelled]).all(|dim| dim.as_const() == Some(size))
            || size.unsigned_abs() >= LARGEST_LENGTH
        {
            return Dim::new(size);
        }
        let number = self.dimensions.len();
        let name = self.dimensions.entry((spelled.clone(), size)).or_insert_with(|| {
            let name = plain_name(spelled).map_or_else(|| format!("n{number}"), |name| name.to_string());
            add_dimension(&mut self.sizes, &name, size)
        });
        Dim::named(*name)
    }
}

/// The sizes of a stage's dimensions, if these tensors are of the kind that it was made for.
pub fn bind(stage: &Stage, frame: &Frame) -> Result<Option<Sizes>> {
    let mut sizes = Sizes::default();
    let mut agrees = |dim: &Dim, size: i64| {
        if let Some(name) = plain_name(dim).filter(|&name| sizes.get(name).is_none()) {
            sizes.set(name, size);
            return size.unsigned_abs() < LARGEST_LENGTH;
        }
        dim.eval(&sizes) == size
    };
    for (name, import) in &stage.imports {
        let fits = match (import, frame.get(name)) {
            (Import::Absent, None) | (Import::Sequence, Some(Item::Sequence(_))) => true,
            (Import::Tensor(SymbolicTensor { dtype, shape, elements }), Some(Item::Tensor(held))) => {
                let tensor = &held.tensor;
                (*dtype, shape.len()) == (tensor.dtype(), tensor.shape().len())
                    && shape.iter().zip(tensor.shape()).all(|(dim, &size)| agrees(dim, size as i64))
                    && match elements {
                        Elements::Data => true,
                        Elements::Constant(constant) => *tensor.on_host()? == *constant,
                        Elements::Lengths(lengths) => tensor
                            .on_host()?
                            .scalars()
                            .zip(lengths)
                            .all(|(value, dim)| agrees(dim, value.to_i64())),
                    }
            }
            _ => false,
        };
        if !fits {
            return Ok(None);
        }
    }
    Ok(Some(sizes))
}
