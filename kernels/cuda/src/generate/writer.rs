//! Writes one kernel's source, and gathers its parameters as they are mentioned.

use einfuse_plan::{Axis, Buffer, BufferId, DType, Dim, Encoded, Kernel, Matmul, Operand, Plan, Step};

use super::scalar::stored_type;
use crate::source::{KernelSource, Memory, Parameter, TensorMap};

/// The buffers and axes that a step's kernels are generated for.
pub(super) struct Scope<'a> {
    plan: &'a Plan,
    pub extents: &'a [Dim],
    /// Buffers that the plan does not have, numbered after its own.
    added: Vec<Buffer>,
    /// The axes of a role that is cut into groups. A tile may start anywhere along them.
    pub ragged: Vec<Axis>,
}

impl<'a> Scope<'a> {
    pub fn new(plan: &'a Plan, extents: &'a [Dim]) -> Self {
        Self { plan, extents, added: Vec::new(), ragged: Vec::new() }
    }

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        self.plan.buffers.get(id).unwrap_or_else(|| &self.added[id - self.plan.buffers.len()])
    }

    pub fn dtype(&self, id: BufferId) -> DType {
        self.buffer(id).dtype
    }

    /// The weight behind a product's `b` or `paired`, if it is encoded and read in whole blocks.
    pub fn encoded(&self, kernel: &Matmul, b: &Operand) -> Option<&'a Encoded> {
        self.plan.buffers.get(b.buffer)?.encoded()?;
        let (extents, own) = (self.extents.to_vec(), Kernel::Matmul(Box::new(kernel.clone())));
        kernel.encoded(b, &Step { extents, kernel: own, sources: Vec::new() }, &self.plan.buffers)
    }

    /// How a kernel is given a buffer.
    pub fn memory(&self, id: BufferId) -> Memory {
        Memory::of(id, self.buffer(id))
    }

    pub fn add(&mut self, buffer: Buffer) -> BufferId {
        self.added.push(buffer);
        self.plan.buffers.len() + self.added.len() - 1
    }

    /// The number of points in a role.
    pub fn extent(&self, role: &[Axis]) -> Dim {
        role.iter().map(|&axis| &self.extents[axis]).product()
    }
}

/// A parameter as the source declares it.
struct Field {
    parameter: Parameter,
    name: String,
    /// With no `const` or `*` for a pointer.
    base_type: &'static str,
    written: bool,
}

/// The members of `struct Step`, which holds the kernel's parameters and all that is generated.
pub(super) struct Writer<'a> {
    pub scope: &'a Scope<'a>,
    fields: Vec<Field>,
    members: String,
    depth: usize,
    /// Whether the kernel's header calls `await_predecessor`. Otherwise the entry does, before anything else.
    pub waits_itself: bool,
    /// How many steps after the launch's own comes the one that is being written.
    pub steps_ahead: usize,
}

/// How a kernel starts.
pub(super) struct Entry {
    pub name: &'static str,
    pub headers: &'static [&'static str],
    /// An expression in `step`.
    pub call: &'static str,
    /// The most threads in a block, and the fewest blocks that should fit on a multiprocessor.
    pub launch_bounds: (usize, usize),
    pub shared_bytes: usize,
}

/// Adds a formatted line to a [`Writer`].
macro_rules! emit {
    ($writer:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $writer.line(&line)
    }};
}
pub(super) use emit;

impl<'a> Writer<'a> {
    pub fn new(scope: &'a Scope<'a>) -> Self {
        Self {
            scope,
            fields: Vec::new(),
            members: String::new(),
            depth: 1,
            waits_itself: false,
            steps_ahead: 0,
        }
    }

    /// Adds a line, indented by the braces that are open.
    pub fn line(&mut self, line: &str) {
        self.depth -= usize::from(line.starts_with('}'));
        self.members += &format!("{:indent$}{line}\n", "", indent = 4 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    fn parameter(
        &mut self,
        parameter: Parameter,
        prefix: &str,
        base_type: &'static str,
        written: bool,
    ) -> String {
        if let Some(known) = self.fields.iter_mut().find(|known| known.parameter == parameter) {
            known.written |= written;
            return known.name.clone();
        }
        let name = match parameter {
            Parameter::Pointer(Memory::Buffer(_) | Memory::Weight(_) | Memory::Fault { ahead: 1.. })
            | Parameter::Map(_)
            | Parameter::Dim(_) => {
                format!("{prefix}{}", self.fields.len())
            }
            _ => prefix.into(),
        };
        self.fields.push(Field { parameter, name: name.clone(), base_type, written });
        name
    }

    fn pointer(&mut self, id: BufferId, written: bool) -> String {
        self.parameter(
            Parameter::Pointer(self.scope.memory(id)),
            "b",
            stored_type(self.scope.dtype(id)),
            written,
        )
    }

    pub fn source(&mut self, id: BufferId) -> String {
        self.pointer(id, false)
    }

    pub fn target(&mut self, id: BufferId) -> String {
        self.pointer(id, true)
    }

    pub fn tensor_map(&mut self, map: TensorMap) -> String {
        self.parameter(Parameter::Map(Box::new(map)), "m", "TensorMap", false)
    }

    pub fn fault(&mut self) -> String {
        self.parameter(Parameter::Pointer(Memory::Fault { ahead: self.steps_ahead }), "fault", "Fault", true)
    }

    /// Gives the step the member `workspace`.
    pub fn take_workspace(&mut self) {
        self.parameter(Parameter::Pointer(Memory::Workspace), "workspace", "void", true);
    }

    /// Gives the step the member `counters`, for `arrival.cuh`.
    pub fn take_counters(&mut self) {
        self.parameter(Parameter::Pointer(Memory::Counters), "counters", "u32", true);
    }

    /// Gives the step the member `totals`, for `totals.cuh`.
    pub fn take_totals(&mut self) {
        self.parameter(Parameter::Totals, "totals", "f32", true);
    }

    /// Gives the step a member that holds the launch's `argument`.
    pub fn take_argument(&mut self, name: &str) {
        self.parameter(Parameter::Argument, name, "i64", false);
    }

    /// Gives the step the members `workspace` and `splits`.
    pub fn take_splits(&mut self) {
        self.take_workspace();
        self.parameter(Parameter::Splits, "splits", "i64", false);
    }

    /// An expression that needs no further parentheses. It is an `i64` unless it is a small constant.
    pub fn dim(&mut self, dim: &Dim) -> String {
        if let Some(constant) = dim.as_const() {
            return integer(constant);
        }
        let mut terms = Vec::new();
        for (names, coefficient) in dim.terms() {
            let number = (coefficient != 1 || names.is_empty()).then(|| integer(coefficient));
            let names =
                names.iter().map(|atom| self.parameter(Parameter::Dim(atom.clone()), "d", "i64", false));
            terms.push(number.into_iter().chain(names).collect::<Vec<_>>().join(" * "));
        }
        let sum = terms.join(" + ");
        if sum.contains(' ') { format!("({sum})") } else { sum }
    }

    /// Adds the member function `int name()`, the number of points in a role.
    pub fn extent_function(&mut self, name: &str, role: &[Axis]) {
        emit!(self, "DEVICE int {name}() const {{ return {}; }}", self.dim(&self.scope.extent(role)));
    }

    pub fn finish(self, entry: Entry) -> KernelSource {
        let declare = |field: &Field, is_parameter: bool| {
            let Field { parameter, name, base_type, written } = field;
            let restrict = match parameter {
                Parameter::Pointer(Memory::Weight(_)) if is_parameter => " __restrict__",
                Parameter::Pointer(Memory::Buffer(_)) if is_parameter => " UNALIASED",
                _ => "",
            };
            match parameter {
                Parameter::Dim(_) | Parameter::Splits | Parameter::Argument => format!("{base_type} {name}"),
                // TMA reads a map where the launch left it, so the step holds no copy.
                Parameter::Map(_) if !is_parameter => format!("const {base_type}& {name}"),
                Parameter::Map(_) => format!("const __grid_constant__ {base_type} {name}"),
                _ if *written => format!("{base_type}*{restrict} {name}"),
                _ => format!("const {base_type}*{restrict} {name}"),
            }
        };
        let list = |item: &dyn Fn(&Field) -> String, separator| {
            self.fields.iter().map(item).collect::<Vec<_>>().join(separator)
        };
        let Entry { name, headers, call, launch_bounds: (threads, blocks), shared_bytes } = entry;
        let wait = if self.waits_itself { "" } else { "await_predecessor();\n    " };
        let headers = ["dependent_launch.cuh"].iter().chain(headers);
        let includes: String = headers.map(|header| format!("#include \"{header}\"\n")).collect();
        let fields = list(&|field| format!("    {};\n", declare(field, false)), "");
        let parameters = list(&|field| declare(field, true), ",\n    ");
        let names = list(&|field| field.name.clone(), ", ");
        let members = &self.members;
        let text = format!(
            "{includes}\nstruct Step {{\n{fields}\n{members}}};\n\n\
             extern \"C\" __global__ void __launch_bounds__({threads}, {blocks}) {name}(\n    {parameters}\n) {{\n    \
             release_dependents();\n    {wait}const Step step{{{names}}};\n    {call};\n}}\n"
        );
        let parameters = self.fields.into_iter().map(|field| field.parameter).collect();
        KernelSource { name, text, parameters, shared_bytes }
    }
}

fn integer(value: i64) -> String {
    match value {
        i64::MIN => format!("i64({value:#x})"),
        _ if value.unsigned_abs() > i32::MAX as u64 => format!("({value}LL)"),
        _ if value < 0 => format!("({value})"),
        _ => value.to_string(),
    }
}
