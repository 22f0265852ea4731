//! Routines: work that is not a loop nest. A routine takes whole contiguous buffers and gives one, in which several
//! results lie end to end. Nothing fuses with it.
//!
//! All that the compiler knows of a routine is in this file. Its element type is that of its first operand.

use std::fmt;

use crate::{DType, Dim, Recurrence, Reduction};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    Scan(Scan),
    Recurrence(Recurrence),
    DeltaRule(DeltaRule),
    Sort(Sort),
    /// Of this many flags: the positions of those that are set, then zeros up to that length, and then their count.
    Compaction(Dim),
    Suppression(Suppression),
}

/// An inclusive running fold along each row, in a computed type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    pub reduction: Reduction,
    pub rows: Dim,
    pub columns: Dim,
}

/// The state `S` of each head of linear attention, before each chunk of tokens and after the last. A chunk makes it
/// `decays ⊙ S + keysᵀ · (values + recall · S)`. The operands are in `f32`:
///
/// 1. the first state, by head, depth and width;
/// 2. the decays, by head, chunk and depth;
/// 3. the keys, by head, chunk, token and depth;
/// 4. the values, by head, chunk, token and width;
/// 5. if it `recalls`, that matrix, like the keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeltaRule {
    pub heads: Dim,
    pub chunks: Dim,
    /// In a chunk, and at most 256. This and the next two are constants.
    pub tokens: Dim,
    pub depth: Dim,
    pub width: Dim,
    pub recalls: bool,
}

/// The positions of the first `count` elements of each row, in sorted order. Equal elements keep their order in either
/// direction. The two zeros are equal, and NaN is the greatest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    pub rows: Dim,
    pub columns: Dim,
    /// At most `columns`.
    pub count: Dim,
    pub is_descending: bool,
}

/// Greedy non-maximum suppression. For each class of each image, it gives the positions of the boxes that it keeps, best
/// first, and then -1 up to `capacity`. Its operands are:
///
/// 1. the scores, by image, class and box;
/// 2. each image's boxes, as their two least coordinates and then their two greatest;
/// 3. the most that a box may overlap a better one, and the score that it must exceed, unless that is NaN;
/// 4. the most boxes to keep of a class.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Suppression {
    pub images: Dim,
    pub classes: Dim,
    pub boxes: Dim,
    pub capacity: Dim,
}

impl Routine {
    /// The kind of its step.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Scan(_) => "scan",
            Self::Recurrence(_) => "recurrence",
            Self::DeltaRule(_) => "delta_rule",
            Self::Sort(_) => "sort",
            Self::Compaction(_) => "compaction",
            Self::Suppression(_) => "suppression",
        }
    }

    /// Every length in it, by name. Each is at least 1, and they are the extents of its step.
    pub fn dims(&self) -> Vec<(&'static str, &Dim)> {
        match self {
            Self::Scan(Scan { rows, columns, .. }) => vec![("rows", rows), ("columns", columns)],
            Self::Recurrence(Recurrence { frames, batch, hidden, .. }) => {
                vec![("frames", frames), ("batch", batch), ("hidden", hidden)]
            }
            Self::DeltaRule(DeltaRule { heads, chunks, tokens, depth, width, .. }) => {
                vec![
                    ("heads", heads),
                    ("chunks", chunks),
                    ("tokens", tokens),
                    ("depth", depth),
                    ("width", width),
                ]
            }
            Self::Sort(Sort { rows, columns, count, .. }) => {
                vec![("rows", rows), ("columns", columns), ("count", count)]
            }
            Self::Compaction(flags) => vec![("flags", flags)],
            Self::Suppression(Suppression { images, classes, boxes, capacity }) => {
                vec![("images", images), ("classes", classes), ("boxes", boxes), ("capacity", capacity)]
            }
        }
    }

    /// The type and length of each operand.
    pub fn operands(&self, element: DType) -> Vec<(DType, Dim)> {
        match self {
            Self::Scan(Scan { rows, columns, .. }) => vec![(element.computed(), rows * columns)],
            Self::Recurrence(recurrence) => recurrence.operands(element),
            Self::DeltaRule(DeltaRule { heads, chunks, tokens, depth, width, recalls }) => {
                let (decays, keys) = (heads * chunks * depth, heads * chunks * tokens * depth);
                let lengths = [heads * depth * width, decays, keys.clone(), heads * chunks * tokens * width];
                lengths.into_iter().chain(recalls.then_some(keys)).map(|len| (DType::F32, len)).collect()
            }
            Self::Sort(Sort { rows, columns, .. }) => {
                vec![(if element == DType::Bool { DType::U8 } else { element }, rows * columns)]
            }
            Self::Compaction(flags) => vec![(DType::Bool, flags.clone())],
            Self::Suppression(Suppression { images, classes, boxes, .. }) => vec![
                (DType::F32, images * classes * boxes),
                (DType::F32, images * boxes * 4),
                (DType::F32, Dim::new(2)),
                (DType::I64, Dim::ONE),
            ],
        }
    }

    /// The type and length of the result.
    pub fn result(&self, element: DType) -> (DType, Dim) {
        match self {
            Self::Scan(Scan { rows, columns, .. }) => (element, rows * columns),
            Self::Recurrence(recurrence) => (element, recurrence.result_len()),
            Self::DeltaRule(DeltaRule { heads, chunks, depth, width, .. }) => {
                (DType::F32, heads * (chunks + 1) * depth * width)
            }
            Self::Sort(Sort { rows, count, .. }) => (DType::I64, rows * count),
            Self::Compaction(flags) => (DType::I32, flags + 1),
            Self::Suppression(Suppression { images, classes, capacity, .. }) => {
                (DType::I32, images * classes * capacity)
            }
        }
    }

    /// The least arithmetic that it needs, with a multiply-add as two operations.
    pub fn operations(&self) -> Dim {
        match self {
            Self::Scan(Scan { rows, columns, .. }) | Self::Sort(Sort { rows, columns, .. }) => rows * columns,
            Self::Recurrence(recurrence) => recurrence.operations(),
            Self::DeltaRule(rule) => {
                self.extents().iter().product::<Dim>() * if rule.recalls { 4 } else { 2 }
            }
            Self::Compaction(flags) => flags.clone(),
            Self::Suppression(Suppression { images, classes, boxes, .. }) => images * classes * boxes,
        }
    }

    pub fn extents(&self) -> Vec<Dim> {
        self.dims().into_iter().map(|(_, dim)| dim.clone()).collect()
    }
}

/// What it computes, in words that "of" and its operands can follow.
impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scan(scan) => write!(f, "running {}", scan.reduction.name()),
            Self::Recurrence(recurrence) => {
                let ways = recurrence
                    .directions
                    .iter()
                    .map(|way| if way.is_reversed { "backward" } else { "forward" });
                write!(f, "{}-gate {} recurrence", recurrence.gates(), Vec::from_iter(ways).join(" and "))
            }
            Self::DeltaRule(_) => f.write_str("delta rule"),
            Self::Sort(sort) => {
                write!(f, "{} order", if sort.is_descending { "descending" } else { "ascending" })
            }
            Self::Compaction(_) => f.write_str("compaction"),
            Self::Suppression(_) => f.write_str("non-maximum suppression"),
        }
    }
}
