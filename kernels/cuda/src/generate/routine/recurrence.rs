//! Recurrences, which `recurrence.cuh` runs in one launch.

use einfuse_plan::{BufferId, DType, Dim, Hardware, Recurrence, Sizes, Stage, Term};

use crate::generate::launch::{Grid, Kernels, Launches, Limit, power_of_two, tiles};
use crate::generate::scalar::{apply, constant, stored_type};
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

const THREADS: usize = 512;
/// The rows that share each load of a weight, unless a chain has at most half as many.
const TILE_ROWS: usize = 4;
/// Smaller shares would shorten a tick by less than their blocks lengthen its barrier.
const LEAST_UNITS: usize = 8;
/// Shared memory that is left for the roster.
const RESERVED_BYTES: usize = 1024;

/// How the hidden units are divided among the blocks of a team.
#[derive(Clone, Copy)]
struct Shares {
    count: usize,
    /// The units in each, and how many of those have their weights in shared memory.
    units: usize,
    kept: usize,
}

impl Shares {
    fn new(recurrence: &Recurrence, hardware: &Hardware) -> Self {
        let (hidden, processors) = (recurrence.units(), hardware.processors as usize);
        let room = (hardware.shared_bytes - RESERVED_BYTES) / unit_bytes(recurrence);
        let among = |blocks: usize| hidden.div_ceil(blocks.max(1)).max(LEAST_UNITS).min(hidden);
        // One block needs no barrier in memory. Failing that, directions run side by side if both fit, or else in turn.
        let choices = [hidden, among(processors / recurrence.directions.len())];
        let units = choices.into_iter().find(|&units| units <= room).unwrap_or(among(processors));
        Self { count: hidden.div_ceil(units), units, kept: units.min(room) }
    }
}

/// The bytes of one unit's weights.
fn unit_bytes(recurrence: &Recurrence) -> usize {
    recurrence.gates() * recurrence.units() * recurrence.weights.size()
}

pub(in crate::generate) struct Geometry {
    batch: Dim,
    directions: i64,
    shares: Shares,
    /// The most teams that the GPU runs at once.
    teams: i64,
    /// The rows in the tile of each source.
    heights: Vec<usize>,
    workspace_bytes: Dim,
}

pub(super) fn kernels(
    scope: &Scope,
    recurrence: &Recurrence,
    inputs: &[BufferId],
    output: BufferId,
    hardware: &Hardware,
) -> Kernels<Geometry> {
    let (shares, state_bytes) = (Shares::new(recurrence, hardware), scope.dtype(output).size());
    let mut geometry = Geometry {
        batch: recurrence.batch.clone(),
        directions: recurrence.directions.len() as i64,
        shares,
        teams: hardware.processors / shares.count as i64,
        heights: vec![1, TILE_ROWS],
        workspace_bytes: recurrence.state_len() * (2 * recurrence.states() * state_bytes) as i64,
    };
    if let Some(batch) = recurrence.batch.as_const() {
        geometry.heights = vec![geometry.chain(batch).1];
    }
    let source = |&height: &usize| source(scope, recurrence, inputs, output, shares, height);
    let limits = [("frames", recurrence.frames.clone()), ("states", recurrence.state_len())];
    let limits = limits.map(|(what, count)| Limit { what, count }).into();
    Kernels { sources: geometry.heights.iter().map(source).collect(), limits, geometry }
}

impl Geometry {
    /// The rows in a chain, and in its tiles.
    fn chain(&self, batch: i64) -> (i64, usize) {
        let rows = tiles(batch, (self.teams / self.directions).max(1) as usize);
        let height = if rows > TILE_ROWS as i64 / 2 { TILE_ROWS } else { 1 };
        (tiles(rows, height) * height as i64, height)
    }

    pub fn launches(&self, sizes: &Sizes) -> Launches {
        let (batch, Shares { count, units, kept }) = (self.batch.eval(sizes), self.shares);
        let (rows, height) = self.chain(batch);
        let teams = self.teams.min(self.directions * tiles(batch, rows as usize));
        let place = match (count, kept == units) {
            (1, true) => "each block keeps a direction's weights in shared memory".into(),
            (_, true) => format!("teams of {count} blocks keep a direction's weights in shared memory"),
            (_, false) => {
                format!("teams of {count} blocks keep {kept} of each {units} units' weights in shared memory")
            }
        };
        let source =
            self.heights.iter().position(|&other| other == height).expect("each height has a source");
        let grid = Grid::new(
            source,
            teams * count as i64,
            [THREADS, 1],
            format!("one launch for all frames: {place}"),
        );
        let launches = Launches::of([Grid { argument: rows, ..grid.tiled(height, units) }]);
        Launches { partial_bytes: self.workspace_bytes.eval(sizes) as usize, ..launches }
    }
}

fn source(
    scope: &Scope,
    recurrence: &Recurrence,
    inputs: &[BufferId],
    output: BufferId,
    shares: Shares,
    height: usize,
) -> KernelSource {
    let (operands, dtype, hidden) = (recurrence.named(inputs), scope.dtype(output), recurrence.units());
    let vector = (1 << hidden.trailing_zeros()).min(16 / recurrence.weights.size());
    // Fewer than 8 lanes would meet in the banks of shared memory.
    let lanes = power_of_two((THREADS / shares.units.next_power_of_two()).min(hidden / vector) as i64, 8, 32);
    let mut out = Writer::new(scope);
    out.take_workspace();
    out.take_counters();
    out.take_argument("chain_rows");
    emit!(out, "using Real = {dtype};");
    emit!(out, "using Weight = {};", stored_type(recurrence.weights));
    for (name, value) in [
        ("HIDDEN", hidden),
        ("GATES", recurrence.gates()),
        ("DIRECTIONS", recurrence.directions.len()),
        ("STAGES", recurrence.stages().len()),
        ("STATES", recurrence.states()),
        ("CARRIED", recurrence.carried()),
        ("SHARES", shares.count),
        ("UNITS", shares.units),
        ("KEPT", shares.kept),
        ("THREADS", THREADS),
        ("LANES", lanes),
        ("VECTOR", vector),
        ("ROWS", height),
    ] {
        emit!(out, "static constexpr int {name} = {value};");
    }
    let firsts = recurrence.stages().iter().map(|stage| stage.gates.start).chain([recurrence.gates()]);
    emit!(out, "static constexpr int first_gate(int stage) {{ return {}; }}", chosen("stage", firsts));
    let reversals = chosen("direction", recurrence.directions.iter().map(|direction| direction.is_reversed));
    emit!(out, "DEVICE bool is_reversed(int direction) const {{ return {reversals}; }}");
    out.extent_function("frames", &[0]);
    out.extent_function("batch", &[1]);
    let length =
        operands.lengths.map_or("frames()".into(), |lengths| format!("{}[row]", out.source(lengths)));
    emit!(out, "DEVICE int length(int row) const {{ return {length}; }}");
    emit!(out, "DEVICE const Real* inputs() const {{ return {}; }}", out.source(operands.inputs));
    emit!(out, "DEVICE const Weight* weights() const {{ return {}; }}", out.source(operands.weights));
    let initial = chosen("state", operands.initial.iter().map(|&buffer| out.source(buffer)));
    emit!(out, "DEVICE const Real* initial(int state) const {{ return {initial}; }}");
    emit!(out, "DEVICE Real* result() const {{ return {}; }}", out.target(output));

    let parameters = operands.parameters.map(|buffer| out.source(buffer)).unwrap_or_default();
    let parameter =
        |number| format!("{parameters}[(direction * {} + {number}) * HIDDEN + unit]", recurrence.parameters);
    emit!(
        out,
        "DEVICE void cell(int stage, int direction, int unit, const Real* inputs, const Real* products,"
    );
    emit!(out, "                 const Real* states, Real* next) const {{");
    let are_alike = recurrence.directions.iter().all(|direction| direction.cell == recurrence.stages());
    for (d, direction) in recurrence.directions.iter().enumerate().filter(|&(d, _)| d == 0 || !are_alike) {
        for (s, stage) in direction.cell.iter().enumerate() {
            emit!(
                out,
                "if (stage == {s}{}) {{",
                if are_alike { "".into() } else { format!(" && direction == {d}") }
            );
            write_stage(&mut out, stage, dtype, parameter);
            emit!(out, "}}");
        }
    }
    emit!(out, "}}");
    out.finish(Entry {
        name: "recurrence",
        headers: &["recurrence.cuh"],
        call: "recur(step)",
        launch_bounds: (THREADS, 1),
        shared_bytes: (shares.kept * unit_bytes(recurrence)).next_multiple_of(16),
    })
}

fn write_stage(out: &mut Writer, stage: &Stage, dtype: DType, parameter: impl Fn(usize) -> String) {
    for (position, term) in stage.terms.iter().enumerate() {
        let value = match term {
            Term::Input(gate) => format!("inputs[{gate}]"),
            Term::Product(gate) => format!("products[{gate}]"),
            Term::State(state) => format!("states[{state}]"),
            Term::Parameter(number) => parameter(*number),
            Term::Const(value) => constant(*value, dtype),
            Term::Apply(func, args) => {
                apply(*func, &Vec::from_iter(args.iter().map(|arg| format!("v{arg}"))))
            }
        };
        emit!(out, "const auto v{position} = {value};");
    }
    stage.states.iter().enumerate().for_each(|(state, term)| emit!(out, "next[{state}] = v{term};"));
}

/// An expression for the value at a position, or the last if that is beyond them.
fn chosen(position: &str, values: impl Iterator<Item = impl ToString>) -> String {
    let values: Vec<String> = values.map(|value| value.to_string()).collect();
    let choose = |(_, rest), (n, value)| (n, format!("{position} == {n} ? {value} : {rest}"));
    values.into_iter().enumerate().rev().reduce(choose).map(|(_, all)| all).unwrap_or_default()
}
