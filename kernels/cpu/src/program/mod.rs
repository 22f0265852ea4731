//! Runs a [`Program`](einfuse_plan::Program) a tile at a time.
//!
//! Each operation is one call of a vectorised kernel over the whole tile, whose values stay in the first-level
//! cache. A value is a [`View`](crate::view::View): a load that needs no copy points into its buffer, and a
//! value that does not vary along the rows or columns has a stride of 0 there, and is computed once.

pub(crate) mod convert;
mod execute;
pub(crate) mod fold;
pub(crate) mod kernel;
mod lookup;
mod lower;
mod narrow;
pub(crate) mod pointwise;
mod schedule;
mod unroll;

use std::sync::Arc;

use einfuse_plan::{Affine, DType, Dim, Func, Operand};
use smallvec::SmallVec;

use self::fold::Direction;
use self::kernel::Kernel;
pub(crate) use self::lower::{Ending, lower, lower_keeping};
pub(crate) use self::unroll::unroll;
use crate::Error;
use crate::access::{Access, Map, Space};
use crate::multiply::{MAX_PANEL, TILE_ROWS};
use crate::scratch::Layout;
use crate::view::{Copier, View};

/// The most elements in a tile.
pub(crate) const MAX_TILE: usize = 4096;
/// The elements in a tile that leave room in the first-level cache for a few values.
pub(crate) const TILE: usize = 2048;
/// Room for one value. The odd lines keep slots out of each other's cache sets.
const SLOT_BYTES: usize = MAX_TILE * 8 + 5 * 64;
/// The most elements in a tile whose values are kept: whole register tiles, which stay in the first-level cache.
pub(crate) const MAX_KEPT: usize = 11 * TILE_ROWS * MAX_PANEL;
const KEPT_BYTES: usize = MAX_KEPT * 8 + 5 * 64;
/// The first slots hold what an operation needs only while it runs.
const SPARE_SLOTS: usize = 3;

/// A position in [`Code::nodes`].
type Value = usize;

/// A program as kernel calls, for any sizes.
pub(crate) struct Code {
    nodes: Vec<Node>,
    /// A row that is longer than a tile takes one pass for each level of reductions, and one for the stores.
    passes: Vec<Vec<Instruction>>,
    slots: usize,
    sites: Vec<Site>,
    indices: Vec<Affine>,
    totals: usize,
    kept: usize,
}

struct Node {
    action: Action,
    args: SmallVec<[Value; 3]>,
    /// How the result is laid out in memory.
    dtype: DType,
    /// The copy for that type.
    copy: Copier,
}

#[derive(Clone, Copy)]
struct Function {
    kernel: Kernel,
    meaning: (Func, DType),
    /// Whether the kernel takes operands with a column stride of 0.
    broadcasts: bool,
}

enum Action {
    Const([u8; 8]),
    Product,
    /// The function at this position in [`Code::indices`].
    Index(usize),
    Load {
        site: usize,
        fill: [u8; 8],
    },
    /// A load whose arguments are the positions of its lookups.
    Gather {
        site: usize,
    },
    Apply(Function),
    /// Reduces one tile.
    Fold {
        along: Kernel,
        across: Kernel,
    },
    /// Folds the results of the tiles of a row, during one pass.
    Carry {
        function: Function,
        pass: usize,
    },
    /// Adds up the tiles' `Σ exp(x − max)` while `max` grows, in `f64`. The arguments are the sum and `max`.
    CarrySumExp {
        pass: usize,
    },
    Store {
        site: usize,
    },
    /// A store whose arguments are the value and then the positions of its lookups.
    Scatter {
        site: usize,
        combine: Option<Combine>,
    },
    /// Adds each column of a tile to the running sums of the total with this number.
    Total {
        number: usize,
        fold: Kernel,
    },
    /// Leaves the argument in the kept tile with this number.
    Keep {
        number: usize,
    },
    /// Replaces the product by the argument.
    Yield,
}

/// How a scatter folds a value into what a buffer holds.
#[derive(Clone, Copy)]
struct Combine {
    widen: Option<Kernel>,
    function: Function,
    narrow: Option<Kernel>,
}

struct Instruction {
    value: Value,
    slot: usize,
    /// The store, keep or yield that this may write for, to save a copy.
    writes_for: Option<Value>,
}

/// A place where the program touches a buffer.
struct Site {
    operand: Operand,
    /// Extents and strides.
    lookups: Vec<(Dim, Dim)>,
}

/// Code at given sizes.
pub(crate) struct Routine {
    code: Arc<Code>,
    accesses: Vec<Access>,
    /// For each site that has some, its lookups' extents and strides.
    lookups: Vec<(usize, Vec<(i64, i64)>)>,
    indices: Vec<Map>,
    direction: Direction,
    /// How many neighbouring columns a fold across them also joins. Each of them then holds the result.
    group: usize,
    /// Where the views of the values are in scratch memory, the slots, and the kept tiles.
    views: usize,
    slots: usize,
    kept: usize,
    /// Where the running sums of the totals are, in `f64`, and how many each total has.
    totals: (usize, usize),
}

impl Routine {
    /// For tiles that hold whole groups of columns.
    pub fn in_groups(self, group: usize) -> Self {
        Self { group, ..self }
    }
}

impl Code {
    pub fn passes(&self) -> usize {
        self.passes.len()
    }

    pub fn bind(
        self: &Arc<Self>,
        space: Space,
        direction: Direction,
        layout: &mut Layout,
    ) -> Result<Routine, Error> {
        let (mut accesses, mut all_lookups) = (Vec::with_capacity(self.sites.len()), Vec::new());
        for (site, Site { operand, lookups }) in self.sites.iter().enumerate() {
            let lookups = lookups.iter().map(|(extent, stride)| (extent, stride));
            let (access, lookups) =
                space.looked_up(operand.buffer, &operand.index, &operand.bounds, lookups)?;
            accesses.push(access);
            if !lookups.is_empty() {
                all_lookups.push((site, lookups));
            }
        }
        let columns = space.count(space.roles[2]);
        Ok(Routine {
            totals: (layout.reserve::<f64>(self.totals * columns), columns),
            code: Arc::clone(self),
            accesses,
            lookups: all_lookups,
            indices: self.indices.iter().map(|index| space.map(index)).collect(),
            direction,
            group: 1,
            views: layout.reserve::<View>(self.nodes.len()),
            slots: layout.reserve::<u8>(self.slots * SLOT_BYTES),
            kept: layout.reserve::<u8>(self.kept * KEPT_BYTES),
        })
    }
}
