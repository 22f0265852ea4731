//! Emits the scalar code for one element of a node, recomputing whatever is not stored.

use einfuse_ir::{Addressing, Graph, NodeId, Op, Read};
use einfuse_plan::{self as plan, Affine, DType, Dim, Func, Lookup, Operand, Reg, Scalar};
use rustc_hash::{FxHashMap, FxHashSet};

use super::group::Group;
use super::storage::Storage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// This node cannot be recomputed at the index where it is wanted.
    MustStore(NodeId),
    /// An element is wanted that this group, or a later one, computes at another point.
    NotYetWritten,
}

pub struct Emitter<'a, 'g> {
    pub graph: &'g Graph,
    pub storage: &'a [Storage],
    pub rounded: &'a FxHashSet<NodeId>,
    pub group: &'a mut Group<'g>,
    /// The group's position in the order of execution.
    pub position: usize,
    pub emitted: FxHashMap<(NodeId, Affine), Reg>,
}

impl Emitter<'_, '_> {
    /// The element of a node that some other node reads.
    pub fn read(&mut self, id: NodeId, index: &Affine) -> Result<Reg, Refusal> {
        let key = (id, self.group.space.normal(index));
        if let Some(&reg) = self.emitted.get(&key) {
            return Ok(reg);
        }
        let held = self
            .group
            .values
            .iter()
            .find(|held| held.node == id && self.group.space.equal(&held.index, index));
        let reg = match (held, self.storage[id]) {
            (Some(held), _) => held.reg,
            (None, Storage::Inline) => self.compute(id, &key.1).map_err(|refusal| match refusal {
                // Storing the sum takes one step, where storing its padded terms would take one each.
                Refusal::MustStore(term) if self.is_in_padded_sum(term, id) => Refusal::MustStore(id),
                _ => refusal,
            })?,
            (None, _) => {
                self.group.loads.push(key.clone());
                self.load(Operand::new(id, key.1.clone()), Vec::new(), None)?
            }
        };
        let is_loaded = matches!(self.group.code.op(reg), plan::Op::Load { .. });
        let reg = match self.rounded.contains(&id) && !is_loaded {
            true => self.group.code.apply(Func::Cast(self.graph[id].dtype), &[reg]),
            false => reg,
        };
        self.emitted.insert(key, reg);
        Ok(reg)
    }

    fn is_in_padded_sum(&self, term: NodeId, sum: NodeId) -> bool {
        let is_padded = |&term: &NodeId| {
            self.storage[term] == Storage::Inline
                && matches!(&self.graph[term].op, Op::View(view) if view.is_padded())
        };
        let terms = &self.graph[sum].args;
        self.graph[sum].op == Op::Map(Func::Add) && terms.contains(&term) && terms.iter().any(is_padded)
    }

    /// The element of a pointwise node, from its operands.
    pub fn compute(&mut self, id: NodeId, index: &Affine) -> Result<Reg, Refusal> {
        let (node, must_store) = (&self.graph[id], Refusal::MustStore(id));
        if !matches!(node.op, Op::View(_) | Op::Scalar(_) | Op::Index(_)) {
            self.add_source(id);
        }
        Ok(match &node.op {
            Op::Scalar(value) => self.group.code.constant(node.dtype, *value),
            Op::Index(access) => {
                let (value, _) = self.group.space.pull(index, access).ok_or(must_store)?;
                let value = self.group.code.index(self.group.space.normal(&value));
                self.group.code.apply(Func::Cast(node.dtype), &[value])
            }
            Op::View(access) => match self.group.space.pull(index, access).ok_or(must_store)? {
                (index, bounds) if bounds.is_empty() => self.read(node.args[0], &index)?,
                (index, bounds) => {
                    self.load(Operand { buffer: node.args[0], index, bounds }, Vec::new(), Some(access.fill))?
                }
            },
            Op::Map(func) => {
                let args: Vec<Reg> =
                    node.args.iter().map(|&arg| self.read(arg, index)).collect::<Result<_, _>>()?;
                // A cast to the same type only decides a layout, and so must not round a 16-bit float.
                let is_no_op = *func == Func::Cast(self.graph[node.args[0]].dtype);
                if is_no_op { args[0] } else { self.group.code.apply(*func, &args) }
            }
            Op::Gather(addressing) => {
                let (base, lookups) = self.address(addressing, &node.args[1..], index, must_store)?;
                self.load(Operand::new(node.args[0], base), lookups, None)?
            }
            Op::Concat(rows) => self.choose_piece(id, rows, index)?,
            _ => return Err(must_store),
        })
    }

    /// The part of an address that is affine, and the parts that are looked up.
    pub fn address(
        &mut self,
        addressing: &Addressing,
        positions: &[NodeId],
        index: &Affine,
        must_store: Refusal,
    ) -> Result<(Affine, Vec<Lookup>), Refusal> {
        let (base, _) = self.group.space.pull(index, &addressing.base).ok_or(must_store)?;
        let lookups = positions.iter().zip(addressing.axes.iter().cloned());
        let lookups = lookups
            .map(|(&arg, (extent, stride))| Ok(Lookup { position: self.read(arg, index)?, extent, stride }));
        Ok((base, lookups.collect::<Result<_, _>>()?))
    }

    /// An operand that a kernel reads from memory itself. Only `Matmul` takes padding, and only with zeros.
    pub fn operand(&mut self, mut id: NodeId, mut read: Read, may_pad: bool) -> Result<Operand, Refusal> {
        while self.storage[id] == Storage::Inline {
            let Op::View(access) = &self.graph[id].op else { break };
            let usable =
                read.bounds.is_empty() && (!access.is_padded() || (may_pad && access.fill.to_f64() == 0.0));
            let Some((index, bounds)) = usable.then(|| self.group.space.pull(&read.index, access)).flatten()
            else {
                break;
            };
            (id, read) = (self.graph[id].args[0], Read { index, bounds });
        }
        self.require_stored(id)?;
        Ok(Operand { buffer: id, index: read.index, bounds: read.bounds })
    }

    pub fn require_stored(&mut self, id: NodeId) -> Result<(), Refusal> {
        match self.storage[id] {
            Storage::Inline | Storage::Pending => Err(Refusal::MustStore(id)),
            Storage::Written(home) if home >= self.position => Err(Refusal::NotYetWritten),
            Storage::Written(_) | Storage::Given => {
                self.group.inputs.push(id);
                Ok(())
            }
        }
    }

    /// Names a node among the step's sources.
    pub fn add_source(&mut self, id: NodeId) {
        let Some(origin) = self.graph.origin_of(id) else { return };
        for name in
            [origin.name].iter().chain(self.graph.merged_origins.get(&origin.name).into_iter().flatten())
        {
            if !self.group.sources.contains(name) {
                self.group.sources.push(*name);
            }
        }
    }

    pub fn load(
        &mut self,
        from: Operand,
        lookups: Vec<Lookup>,
        fill: Option<Scalar>,
    ) -> Result<Reg, Refusal> {
        self.require_stored(from.buffer)?;
        let dtype = self.graph[from.buffer].dtype.computed();
        let fill = fill.map_or(Scalar::of(dtype, 0.0), |fill| fill.cast(dtype, dtype));
        Ok(self.group.code.push(dtype, plan::Op::Load { from, lookups, fill }))
    }

    /// An element of a concatenation of equal pieces.
    fn choose_piece(&mut self, id: NodeId, rows: &Dim, index: &Affine) -> Result<Reg, Refusal> {
        let (pieces, must_store) = (&self.graph[id].args, Refusal::MustStore(id));
        let width = self.graph[pieces[0]].len.div_exact(rows).ok_or(must_store)?;
        let extents = [rows.clone(), Dim::new(pieces.len() as i64), width.clone()];
        let coordinates = self.group.space.split(index, &extents).ok_or(must_store)?;
        let within = &coordinates[0] * width + &coordinates[2];
        let which = self.group.code.index(self.group.space.normal(&coordinates[1]));
        let mut chosen = self.read(pieces[0], &within)?;
        for (number, &piece) in pieces.iter().enumerate().skip(1) {
            let (value, code) = (self.read(piece, &within)?, &mut self.group.code);
            let number = code.number(DType::I64, number as f64);
            let is_this = code.apply(Func::Eq, &[which, number]);
            chosen = code.apply(Func::Select, &[is_this, value, chosen]);
        }
        Ok(chosen)
    }
}
