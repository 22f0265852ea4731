//! A generated kernel: its text, and what it takes.

use einfuse_plan::{Atom, Buffer, BufferId, Dim, Place, Sizes, Symbol, Weight};

/// A translation unit with one kernel.
#[derive(Debug)]
pub struct KernelSource {
    pub name: &'static str,
    pub text: String,
    /// Dynamic shared memory, for each block.
    pub shared_bytes: usize,
    pub(crate) parameters: Vec<Parameter>,
}

impl KernelSource {
    /// The dimensions that its arguments depend on.
    pub(crate) fn symbols(&self) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        for parameter in &self.parameters {
            if let Parameter::Dim(atom) = parameter {
                symbols.extend(atom.symbols());
            } else if let Parameter::Map(map) = parameter {
                let dims = map.dimensions.iter().flat_map(|(extent, stride)| [extent, stride]);
                symbols.extend(dims.chain([&map.offset]).flat_map(Dim::symbols));
            }
        }
        symbols
    }

    /// The memory that its parameters point into.
    pub fn memory(&self) -> impl Iterator<Item = &Memory> {
        self.parameters.iter().filter_map(|parameter| match parameter {
            Parameter::Pointer(memory) => Some(memory),
            Parameter::Map(map) => Some(&map.memory),
            Parameter::Dim(_) | Parameter::Splits | Parameter::Argument | Parameter::Totals => None,
        })
    }
}

/// Device memory, whose address only the runtime knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Memory {
    Buffer(BufferId),
    Weight(Weight),
    /// Scratch memory, which is the step's only while it runs.
    Workspace,
    /// The record in which a step reports a position that is out of range. A launch may do the work of a step that is
    /// so many `ahead` of its own.
    Fault {
        ahead: usize,
    },
    /// [`COUNTER_BYTES`] in which blocks count their arrivals. They must be zero when a launch starts, and it leaves
    /// them zero. So all the launches of a stream can share them, but two streams cannot.
    Counters,
}

/// As in `arrival.cuh`.
pub(crate) const COUNTERS: i64 = 1 << 16;
pub const COUNTER_BYTES: usize = 4 * COUNTERS as usize;

impl Memory {
    pub(crate) fn of(id: BufferId, buffer: &Buffer) -> Self {
        match &buffer.place {
            Place::Weight(weight) => Self::Weight(weight.clone()),
            _ => Self::Buffer(id),
        }
    }

    pub fn weight(&self) -> Option<&Weight> {
        if let Self::Weight(weight) = self { Some(weight) } else { None }
    }
}

/// A parameter of a kernel. Each takes 8 bytes, except a tensor map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Parameter {
    Pointer(Memory),
    Map(Box<TensorMap>),
    /// A dimension, or a quotient that the host works out so that no thread divides.
    Dim(Atom),
    /// How many blocks share the keys of one query, the columns of one row, or the depth of one tile.
    Splits,
    /// A number that differs among the launches of a step.
    Argument,
    /// The part of the workspace that holds the parts of totals.
    Totals,
}

/// A [`MapLayout`] at any sizes, in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorMap {
    pub memory: Memory,
    pub offset: Dim,
    /// Extents and strides, the contiguous one first.
    pub dimensions: Vec<(Dim, Dim)>,
    pub box_shape: [u32; 2],
}

/// A tensor of 16-bit elements, as Hopper's TMA reads it. It has two to five dimensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapLayout {
    /// The contiguous one first.
    pub extents: Vec<u64>,
    /// In bytes, of all dimensions but the first.
    pub strides: Vec<u64>,
    /// What one copy moves along the first two dimensions. It has one position of each other.
    pub box_shape: [u32; 2],
}

impl TensorMap {
    /// In bytes.
    pub fn offset(&self, sizes: &Sizes) -> u64 {
        bytes(&self.offset, sizes)
    }

    pub fn layout(&self, sizes: &Sizes) -> MapLayout {
        MapLayout {
            extents: self.dimensions.iter().map(|(extent, _)| extent.eval(sizes) as u64).collect(),
            strides: self.dimensions[1..].iter().map(|(_, stride)| bytes(stride, sizes)).collect(),
            box_shape: self.box_shape,
        }
    }
}

fn bytes(elements: &Dim, sizes: &Sizes) -> u64 {
    (elements.eval(sizes) as u64).saturating_mul(2)
}
