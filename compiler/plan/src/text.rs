//! The plan as text: each step as a loop nest with its scalar code.

use std::fmt::Write;

use crate::{
    Affine, Arena, Attention, AttentionGrad, Axis, BufferId, ClearedRows, FoldKind, Form, Func, Grads,
    Grouped, Kernel, LaunchSummary, Lookup, Math, Op, Operand, Place, Plan, Program, RowSum, Sizes, Step,
    Store,
};

/// A size such as `1.5 MiB`.
pub fn human_bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{:.*} {unit}", usize::from(power > 0), bytes as f64 / (1_u64 << (10 * power)) as f64)
}

/// Spells out the characters that a terminal would obey or XML would refuse, but for line ends, in the form that
/// also keeps JSON valid.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
        if (c.is_control() && c != '\n') || reorders_text || matches!(c, '\u{FFFE}' | '\u{FFFF}') {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Plan {
    /// The steps alone.
    pub fn to_text(&self, sizes: &Sizes) -> String {
        self.to_text_with(sizes, &[])
    }

    /// The steps, each with its launches.
    pub fn to_text_with(&self, sizes: &Sizes, launches: &[Vec<LaunchSummary>]) -> String {
        let arena = human_bytes(Arena::new(self, sizes).bytes as u64);
        let plural = if self.steps.len() == 1 { "" } else { "s" };
        let mut text =
            format!("plan for {}: {} step{plural}, {arena} arena\n", self.target, self.steps.len());
        // Only a step's heading starts with a blank line: any other line end came from a name.
        let mut line = |line: String| {
            let (gap, line) = line.split_at(usize::from(line.starts_with('\n')));
            _ = writeln!(text, "{gap}{}", line.replace('\n', "\\n"));
        };
        if !launches.is_empty() {
            line(format!("{} ({})", LaunchSummary::total(launches.iter().flatten()), LaunchSummary::CAVEAT));
        }
        if !self.dims.is_empty() {
            line(format!(
                "dims   {}",
                join(self.dims.iter().map(|&name| format!("{name} = {}", sizes.get(name).unwrap_or(1))))
            ));
        }
        if !self.guards.is_empty() {
            line(format!("guards {}", join(&self.guards)));
        }
        for (label, ports) in [("input ", &self.inputs), ("output", &self.outputs)] {
            ports.iter().for_each(|port| {
                line(format!("{label} {}: {}{:?}", port.name, self.buffers[port.buffer].dtype, port.shape))
            });
        }
        for (number, (step, kind)) in self.steps.iter().zip(self.kinds()).enumerate() {
            let roles = step.roles().into_iter().filter(|(_, axes)| !axes.is_empty()).map(|(role, axes)| {
                format!(
                    "{role} {}",
                    join(axes.iter().map(|&axis| format!("i{axis} < {}", step.extents[axis])))
                )
            });
            let own = launches.get(number).map_or(&[][..], Vec::as_slice);
            line(format!("\n{number} {}", step.heading(kind, own)));
            let sources = (!step.sources.is_empty()).then(|| format!("from {}", join(&step.sources)));
            let roles = Some(roles.collect::<Vec<_>>().join("; ")).filter(|roles| !roles.is_empty());
            sources
                .into_iter()
                .chain(roles)
                .chain(self.code(step))
                .chain(own.iter().map(|launch| format!("launch {launch}: {}", launch.reason)))
                .for_each(|code| line(format!("    {code}")));
        }
        text
    }

    /// What a step computes, one statement a line.
    pub fn code(&self, step: &Step) -> Vec<String> {
        let read = |operand: &Operand| self.element(operand, &[], &[]);
        match &step.kernel {
            Kernel::Loop(kernel) => self.statements(&kernel.program, "").0,
            Kernel::Routine { routine, inputs, output } => {
                let inputs = join(inputs.iter().map(|&input| self.label(input)));
                vec![format!("{} = {routine} of {inputs}", self.label(*output))]
            }
            Kernel::Matmul(kernel) => {
                let mut lines = vec![format!("sum = Σ {} * {}", read(&kernel.a), read(&kernel.b))];
                lines.extend(
                    kernel.paired.iter().map(|b| format!("paired = Σ {} * {}", read(&kernel.a), read(b))),
                );
                if let Some(groups) = &kernel.groups {
                    let role = if groups.along == Grouped::Rows { "rows" } else { "depth" };
                    lines.insert(
                        0,
                        format!("each group takes the next of the {role}, up to {}", read(&groups.ends)),
                    );
                }
                if let Form::Conv(conv) = &kernel.form {
                    let windows = conv.windows.iter().map(|w| {
                        format!(
                            "{} pixels by {}, dilated {}, padded {}",
                            w.pixels, w.stride, w.dilation, w.padding
                        )
                    });
                    lines.insert(0, format!("windows: {}", windows.collect::<Vec<_>>().join("; ")));
                }
                [lines, self.statements(&kernel.epilogue, "sum").0].concat()
            }
            Kernel::AttentionGrad(kernel) => self.fold_gradient(kernel),
            Kernel::Attention(kernel) => self.fold(kernel),
        }
    }

    fn fold(&self, kernel: &Attention) -> Vec<String> {
        let read = |operand: &Operand| self.element(operand, &[], &[]);
        let mut lines = self.scores(kernel);
        let keep = if kernel.dropout.is_some() { "keep * " } else { "" };
        let guard = match kernel.cleared {
            ClearedRows::None => "",
            ClearedRows::Empty => ", or 0 for an empty row",
            ClearedRows::Nan => ", or 0 for a NaN row",
        };
        let (weight, total) = match kernel.fold {
            FoldKind::Softmax => ("softmax(score)", "sum_exp"),
            FoldKind::Sum | FoldKind::Max => ("score", "ties"),
        };
        lines.extend(kernel.v.iter().map(|v| format!("sum = Σ {weight} * {keep}{}{guard}", read(v))));
        lines.extend(kernel.row_max.iter().map(|to| format!("{} = max(score)", read(to))));
        lines.extend(kernel.row_log_sum.iter().map(|to| format!("{} = log({total}(score))", read(to))));
        lines.extend(kernel.row_argmax.iter().map(|to| format!("{} = argmax(score)", read(to))));
        for RowSum { term, is_weighted, to } in &kernel.row_sums {
            let factor = if *is_weighted { format!("{weight} * ") } else { String::new() };
            lines.extend(self.define("term", term));
            lines.push(format!("{} = Σ {factor}term", read(to)));
        }
        [lines, self.statements(&kernel.epilogue, "sum").0].concat()
    }

    fn fold_gradient(&self, kernel: &AttentionGrad) -> Vec<String> {
        let read = |operand: &Operand| self.element(operand, &[], &[]);
        let (mut lines, forward) = (self.scores(&kernel.forward), &kernel.forward);
        let statistics = kernel.row_max.as_ref().zip(kernel.row_log_sum.as_ref());
        lines
            .extend(statistics.map(|(max, sum)| format!("p = exp((score - {}) - {})", read(max), read(sum))));
        let keep = if forward.dropout.is_some() { "keep * " } else { "" };
        let grad = kernel.output_grad.as_ref().map(read).unwrap_or_default();
        let less = kernel.row_dot.as_ref().map(|dot| format!(" - {}", read(dot))).unwrap_or_default();
        lines.push(match &forward.v {
            Some(v) if statistics.is_some() => format!("ds = p * ({keep}Σ {grad} * {}{less})", read(v)),
            Some(v) => format!("ds = Σ {grad} * {}{less}", read(v)),
            None => "ds = 1".into(),
        });
        lines.extend(self.define("slope", &kernel.slope));
        let sum = |to: &Operand, terms: String| format!("{} = Σ {terms}", read(to));
        match &kernel.grads {
            Grads::Queries { q, operands } => {
                lines.extend(q.iter().map(|to| sum(to, format!("ds * slope * {}", read(&forward.k)))));
                for (slope, to) in operands {
                    lines.extend(self.define("operand_slope", slope));
                    lines.push(format!("{} = ds * operand_slope", read(to)));
                }
            }
            Grads::Keys { k, v } => {
                let weight = if statistics.is_some() { "p" } else { "score" };
                lines.extend(k.iter().map(|to| sum(to, format!("ds * slope * {}", read(&forward.q)))));
                lines.extend(v.iter().map(|to| sum(to, format!("{weight} * {keep}{grad}"))));
            }
        }
        let reductions = self.statements(&kernel.reductions, "dot").0;
        lines.extend(reductions.into_iter().map(|line| format!("times ds: {line}")));
        lines
    }

    /// What an attention and its gradient share.
    fn scores(&self, kernel: &Attention) -> Vec<String> {
        let read = |operand: &Operand| self.element(operand, &[], &[]);
        let mut lines = vec![format!("dot = Σ {} * {}", read(&kernel.q), read(&kernel.k))];
        lines.extend(self.define("score", &kernel.score));
        if let Some(band) = &kernel.band {
            let end = |end: &Option<Affine>| end.as_ref().map(Affine::to_string).unwrap_or_default();
            lines.push(format!("band: keys {}..={}", end(&band.first), end(&band.last)));
        }
        if let Some(range) = &kernel.key_range {
            lines.push(format!("skips all but keys {}..={}", read(&range.first), read(&range.last)));
        }
        lines.extend(kernel.visible.iter().flat_map(|program| self.define("visible", program)));
        lines.extend(kernel.dropout.iter().flat_map(|program| self.define("keep", program)));
        lines
    }

    fn define(&self, name: &str, program: &Program) -> Vec<String> {
        let (statements, value) = self.statements(program, "dot");
        [statements, vec![format!("{name} = {value}")]].concat()
    }

    /// Inputs, outputs and the model's own weights go by name, other weights and arena buffers by number. An encoded
    /// weight shows its bits and its block.
    pub fn label(&self, id: BufferId) -> String {
        let buffer = &self.buffers[id];
        let narrow = if buffer.dtype == buffer.dtype.computed() {
            String::new()
        } else {
            format!(":{}", buffer.dtype)
        };
        match buffer.place {
            Place::Arena => format!("t{id}{narrow}"),
            Place::Weight(crate::Weight::Derived(_)) => format!("w{id}{narrow}"),
            Place::Weight(crate::Weight::Encoded(ref encoded)) => {
                format!("w{id}:q{}/{}", encoded.encoding.bits, encoded.encoding.block)
            }
            _ => buffer.name.to_string(),
        }
    }

    fn element(&self, operand: &Operand, lookups: &[Lookup], values: &[String]) -> String {
        let affine = Some(&operand.index).filter(|&index| lookups.is_empty() || *index != Affine::default());
        let looked_up = lookups.iter().map(|lookup| format!("{}*{}", lookup.stride, values[lookup.position]));
        let index = looked_up.chain(affine.map(Affine::to_string)).collect::<Vec<_>>().join(" + ");
        let bounds =
            operand.bounds.iter().map(|bound| format!("0 <= {} < {}", bound.coordinate, bound.limit));
        let condition =
            if operand.bounds.is_empty() { String::new() } else { format!(" if {}", join(bounds)) };
        format!("{}[{index}{condition}]", self.label(operand.buffer))
    }

    /// A program's statements, and the expression for its last value. A value gets a name if it is used twice.
    fn statements(&self, program: &Program, product: &str) -> (Vec<String>, String) {
        const LONGEST_EXPRESSION: usize = 72;
        let mut uses = vec![0; program.insts.len()];
        let args = program.insts.iter().flat_map(|inst| inst.op.args());
        args.chain(program.writes().map(|store| store.value)).for_each(|reg| uses[reg] += 1);
        let (mut lines, mut values) = (Vec::new(), Vec::<String>::new());
        let bare = |value: &str| {
            value.strip_prefix('(').and_then(|inner| inner.strip_suffix(')')).unwrap_or(value).to_owned()
        };
        for (inst, uses) in program.insts.iter().zip(uses) {
            let mut value = match &inst.op {
                Op::Const(number) => number.to_string(),
                Op::Index(index) if index.to_string().contains(' ') => format!("({index})"),
                Op::Index(index) => index.to_string(),
                Op::Load { from, fill, .. } if !from.bounds.is_empty() => {
                    format!("({} else {fill})", self.element(from, &[], &[]))
                }
                Op::Load { from, lookups, .. } => self.element(from, lookups, &values),
                Op::Apply(func, args) if let Some(sign) = infix(*func) => {
                    format!("({} {sign} {})", values[args[0]], values[args[1]])
                }
                Op::Apply(func, args) => {
                    format!("{}({})", func.name(), join(args.iter().map(|&arg| bare(&values[arg]))))
                }
                Op::Product => product.to_owned(),
                Op::PairedProduct => "paired".to_owned(),
                Op::Reduce(reduction, x) => format!("row_{}({})", reduction.name(), bare(&values[*x])),
                Op::SumExp { x, max } => format!("row_sum_exp({} - {})", values[*x], values[*max]),
            };
            if (uses > 1 && value.contains(['(', '['])) || (uses == 1 && value.len() > LONGEST_EXPRESSION) {
                let name = format!("v{}", lines.len());
                lines.push(format!("{name} = {}", bare(&std::mem::replace(&mut value, name.clone()))));
            }
            values.push(value);
        }
        let target = |store: &Store| {
            let to =
                Operand { buffer: store.buffer, index: store.index.clone(), bounds: store.bounds.clone() };
            self.element(&to, &store.lookups, &values)
        };
        for store in &program.stores {
            let fold = store.combine.map_or("", |reduction| reduction.name());
            lines.push(format!("{} {fold}= {}", target(store), bare(&values[store.value])));
        }
        lines.extend(
            program.totals.iter().map(|total| format!("{} = Σ {}", target(total), values[total.value])),
        );
        (lines, values.last().map(|value| bare(value)).unwrap_or_default())
    }
}

fn infix(func: Func) -> Option<&'static str> {
    let signs = [
        (Func::Add, "+"),
        (Func::Sub, "-"),
        (Func::Mul, "*"),
        (Func::Div, "/"),
        (Func::Eq, "=="),
        (Func::Lt, "<"),
        (Func::Le, "<="),
    ];
    signs.into_iter().find(|sign| sign.0 == func).map(|sign| sign.1)
}

impl Step {
    /// The kind, with the main launch and the arithmetic: `matmul (cublaslt, bf16)`.
    pub fn heading(&self, kind: &str, launches: &[LaunchSummary]) -> String {
        let kernel = LaunchSummary::main(launches).map(|launch| launch.name);
        let details = join(kernel.into_iter().chain(self.math().map(Math::name)));
        if details.is_empty() { kind.into() } else { format!("{kind} ({details})") }
    }

    /// Each role's name and axes.
    pub(crate) fn roles(&self) -> Vec<(&'static str, &[Axis])> {
        match &self.kernel {
            Kernel::Loop(kernel) => vec![("rows", &kernel.rows), ("columns", &kernel.columns)],
            Kernel::Routine { routine, .. } => {
                const AXES: &[Axis] = &[0, 1, 2, 3, 4, 5, 6, 7];
                routine.dims().into_iter().map(|(name, _)| name).zip(AXES.chunks(1)).collect()
            }
            Kernel::Matmul(kernel) => {
                vec![
                    (if kernel.groups.is_some() { "groups" } else { "batch" }, &kernel.batch),
                    ("rows", &kernel.rows),
                    ("columns", &kernel.columns),
                    ("depth", &kernel.depth),
                ]
            }
            Kernel::Attention(kernel) => kernel.roles(),
            Kernel::AttentionGrad(kernel) => kernel.forward.roles(),
        }
    }

    /// The arithmetic of the step's products.
    pub fn math(&self) -> Option<Math> {
        match &self.kernel {
            Kernel::Matmul(kernel) => Some(kernel.math),
            kernel => kernel.attention().map(|kernel| kernel.math),
        }
    }
}

impl Attention {
    fn roles(&self) -> Vec<(&'static str, &[Axis])> {
        let Self { batch, queries, keys, depth, width, .. } = self;
        vec![("batch", batch), ("queries", queries), ("keys", keys), ("depth", depth), ("width", width)]
    }
}
