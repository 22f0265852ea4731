//! Places pointwise and row work: inside an existing step where it can, else in a generated kernel of its own.

use einfuse_ir::{Addressing, Fold, NodeId, Op, Space};
use einfuse_plan::{Affine, Axis, Dim, Form, Hardware, Kernel, Math, Reduction, Store, Target, Work};

use super::Lowering;
use super::code::PROGRAM_LIMIT;
use super::emit::{Emitter, Refusal};
use super::group::{Group, Kind};
use super::storage::Storage;

/// Work over a grid of rows and columns. Only reductions and the pieces of a concatenation need the columns.
pub(super) struct Task {
    pub extents: [Dim; 2],
    pub job: Job,
}

pub(super) enum Job {
    Pointwise(NodeId),
    /// A reduction or a softmax along the columns.
    Rows(NodeId),
    /// Copies `piece` into a part of the buffer of `whole`, whose rows are `pitch` apart.
    Piece {
        piece: NodeId,
        whole: NodeId,
        offset: Dim,
        pitch: Dim,
    },
}

impl<'g> Lowering<'g> {
    pub(super) fn place_generated(&mut self, id: NodeId) -> usize {
        let node = &self.graph[id];
        let task = match &node.op {
            Op::Reduce(_, length) => Task { extents: [node.len.clone(), length.clone()], job: Job::Rows(id) },
            Op::Softmax(length) => {
                Task { extents: [node.len.div_rem(length).0, length.clone()], job: Job::Rows(id) }
            }
            _ => Task { extents: [node.len.clone(), Dim::ONE], job: Job::Pointwise(id) },
        };
        self.retrying(|lowering| {
            let outcome = lowering.place_task(&task);
            // If the node itself had to be stored first, `retrying` would loop for ever.
            assert_ne!(outcome, Err(Refusal::MustStore(id)), "a node can be computed in its own order");
            outcome
        })
    }

    /// Each piece is written straight into the result, by the step that makes it if possible.
    pub(super) fn place_concat(&mut self, id: NodeId, rows: &Dim) -> usize {
        let (mut offset, pitch, mut home) = (Dim::ZERO, self.graph[id].len.div_rem(rows).0, 0);
        for &piece in &self.graph[id].args {
            let width = self.graph[piece].len.div_rem(rows).0;
            let job = Job::Piece { piece, whole: id, offset: offset.clone(), pitch: pitch.clone() };
            offset = offset + &width;
            if let (Some(_), Storage::Written(writer)) = (self.place_in_whole(piece), self.storage[piece]) {
                home = home.max(writer);
                continue;
            }
            let task = Task { extents: [rows.clone(), width], job };
            home = home.max(self.retrying(|lowering| lowering.place_task(&task)));
        }
        home
    }

    pub(super) fn place_scatter(
        &mut self,
        id: NodeId,
        addressing: &Addressing,
        combine: Option<Reduction>,
    ) -> usize {
        let node = &self.graph[id];
        let is_in_place = self.take_table(id);
        if !is_in_place {
            let job = Job::Piece { piece: node.args[0], whole: id, offset: Dim::ZERO, pitch: Dim::ZERO };
            let copy = Task { extents: [Dim::ONE, node.len.clone()], job };
            self.retrying(|lowering| lowering.place_task(&copy));
        }
        self.retrying(|lowering| {
            let mut group = lowering.new_group(&addressing.base.extents);
            let (index, mut emitter) =
                (group.space.position(&group.rows), lowering.emitter(&mut group, lowering.groups.len()));
            emitter.add_source(id);
            let (base, lookups) =
                emitter.address(addressing, &node.args[2..], &index, Refusal::NotYetWritten)?;
            let value = emitter.read(node.args[1], &index)?;
            group.stores.push(Store { lookups, combine, ..Store::new(value, id, base) });
            group.inputs.extend(is_in_place.then_some(node.args[0]));
            group.kind = Kind::Scatter;
            Ok(lowering.push(group))
        })
    }

    pub(super) fn new_group(&self, extents: &[Dim]) -> Group<'g> {
        let mut space = Space::new(&self.graph.facts);
        let rows = space.add_all(extents);
        Group::new(space, rows)
    }

    pub(super) fn emitter<'a>(&'a self, group: &'a mut Group<'g>, position: usize) -> Emitter<'a, 'g> {
        let Self { graph, storage, rounded, .. } = self;
        Emitter { graph, storage, rounded, group, position, emitted: Default::default() }
    }

    pub(super) fn push(&mut self, group: Group<'g>) -> usize {
        self.groups.push(group);
        self.groups.len() - 1
    }

    fn place_task(&mut self, task: &Task) -> Result<usize, Refusal> {
        let mut alone = self.new_group(&task.extents);
        if matches!(task.job, Job::Rows(_)) {
            alone.columns = alone.rows.split_off(1);
        }
        self.emit_task(task, &mut alone, self.groups.len(), &[0, 1].map(Affine::axis))?;

        let written =
            |&id: &NodeId| if let Storage::Written(home) = self.storage[id] { Some(home) } else { None };
        let producer = alone.inputs.iter().filter_map(written).max();
        // A kernel that loads the same data is worth joining too, as long as it runs late enough.
        let siblings = alone
            .loads
            .iter()
            .filter_map(|(id, _)| self.last_reader[*id])
            .filter(|&home| Some(home) > producer);
        let joined = producer
            .into_iter()
            .chain(siblings)
            .find_map(|home| Some((home, self.join(task, &alone, home)?)))
            .or_else(|| self.join_alongside(task, &alone, producer));
        let home = match joined {
            Some((home, group)) => {
                self.groups[home] = group;
                home
            }
            None => self.push(alone),
        };
        if matches!(self.groups[home].kind, Kind::Generated) {
            for (id, _) in &self.groups[home].loads {
                self.last_reader[*id] = self.last_reader[*id].max(Some(home));
            }
        }
        Ok(home)
    }

    /// The group at `home` with the task done inside it. Their loops are matched through a node that both read or
    /// make in full, each element once.
    fn join(&self, task: &Task, alone: &Group, home: usize) -> Option<Group<'g>> {
        let host = &self.groups[home];
        if matches!(host.kind, Kind::Scatter | Kind::Routine(..)) || host.code.work() > PROGRAM_LIMIT {
            return None;
        }
        let held = host.values.iter().map(|held| (held.node, &held.index));
        let anchors: Vec<(NodeId, &Affine)> =
            held.chain(host.loads.iter().map(|(id, index)| (*id, index))).collect();
        alone.loads.iter().find_map(|(id, index)| {
            let &(_, host_index) = anchors.iter().find(|anchor| anchor.0 == *id)?;
            let digits = alone
                .space
                .as_permutation(index, &self.graph[*id].len)
                .filter(|d| d.len() == alone.leaves().len())?;
            let mut group = host.clone();
            let extents: Vec<Dim> = digits.iter().map(|&digit| alone.space.extent(digit).clone()).collect();
            let coordinates = group.space.split(host_index, &extents)?;
            let in_host = |digit: Axis| {
                coordinates[digits.iter().position(|&other| other == digit).unwrap_or(0)].clone()
            };
            let at = [0, 1].map(|axis| alone.space.normal(&Affine::axis(axis)).substitute(in_host));
            self.fit(task, &mut group, &at)?;
            self.emit_task(task, &mut group, home, &at).ok()?;
            let is_conv =
                matches!(&host.kind, Kind::Kernel(Kernel::Matmul(product)) if matches!(product.form, Form::Conv(_)));
            (!is_conv || group.leaves() == host.leaves()).then_some(group)
        })
    }

    /// Emits the task's work at the given row and column.
    pub(super) fn emit_task(
        &self,
        task: &Task,
        group: &mut Group<'g>,
        position: usize,
        [row, column]: &[Affine; 2],
    ) -> Result<(), Refusal> {
        let index = row * &task.extents[1] + column;
        let mut emitter = self.emitter(group, position);
        match task.job {
            Job::Pointwise(id) => {
                let reg = emitter.compute(id, &index)?;
                group.hold(id, index, reg);
            }
            Job::Rows(id) => {
                let x = emitter.read(self.graph[id].args[0], &index)?;
                emitter.add_source(id);
                let (index, reg) = match self.graph[id].op {
                    Op::Reduce(Fold::Plain(reduction), _) => (row.clone(), group.code.reduce(reduction, x)),
                    Op::Reduce(Fold::LogSumExp, _) => (row.clone(), group.code.log_sum_exp(x)),
                    _ => (index, group.code.softmax(x, !task.extents[1].is_one())),
                };
                group.hold(id, index, reg);
            }
            Job::Piece { piece, whole, ref offset, ref pitch } => {
                let reg = emitter.read(piece, &index)?;
                emitter.add_source(whole);
                group.stores.push(Store::new(reg, whole, row * pitch + column + &Affine::constant(offset)));
            }
        }
        Ok(())
    }

    /// Checks that the task's grid is the group's points, or its rows. Pointwise work can gain columns here.
    pub(super) fn fit(&self, task: &Task, group: &mut Group, [row, column]: &[Affine; 2]) -> Option<()> {
        let space = &group.space;
        let (rows, columns) =
            (space.as_permutation(row, &task.extents[0])?, space.as_permutation(column, &task.extents[1])?);
        let same = |a: &[Axis], b: &[Axis]| a.len() == b.len() && a.iter().all(|digit| b.contains(digit));
        let (all, covered) = (group.leaves(), [&rows[..], &columns].concat());
        // Quantising a tensor by its own range is not left to the one processor that finds the range.
        if matches!(task.job, Job::Pointwise(id) if super::storage::quantises(self.graph, id))
            && space.leaves(&group.rows).is_empty()
            && !self.suits_one_processor(group, &task.extents[0])
        {
            return None;
        }
        if !matches!(task.job, Job::Rows(_)) {
            return (same(&covered, &all) || same(&covered, &space.leaves(&group.rows))).then_some(());
        }
        (matches!(group.kind, Kind::Generated) && same(&covered, &all) && same(&columns, &all[rows.len()..]))
            .then_some(())?;
        if !space.leaves(&group.columns).is_empty() {
            return same(&columns, &space.leaves(&group.columns)).then_some(());
        }
        (!rows.is_empty() || self.suits_one_processor(group, &task.extents[1])).then(|| {
            (group.rows, group.columns) = (all[..rows.len()].to_vec(), all[rows.len()..].to_vec());
        })
    }

    /// Whether pointwise work on `len` elements is sooner done by the one processor that reduces all of them, than
    /// by all processors in a launch of its own.
    fn suits_one_processor(&self, group: &Group, len: &Dim) -> bool {
        let loaded: usize = group.loads.iter().map(|&(id, _)| self.graph[id].dtype.size()).sum();
        // Left to itself, a reduction on a GPU is split among blocks and merged by a second launch. On the CPU one
        // thread reads the whole row either way, so only the arithmetic counts.
        let (bytes, launches) = if self.options.target == Target::Cpu { (0, 1.0) } else { (loaded, 2.0) };
        let len = len.eval(self.sizes).unsigned_abs();
        let [flops, bytes] = [group.code.work(), bytes].map(|each| len.saturating_mul(each as u64));
        let (work, hardware) =
            (Work { flops, math: Math::F32, bytes }, Hardware::typical(self.options.target));
        let launch = hardware.floor_us(Work { flops: 0, bytes: 0, ..work }, None);
        hardware.floor_us(work, Some(1)) <= hardware.floor_us(work, None) + launches * launch
    }
}
