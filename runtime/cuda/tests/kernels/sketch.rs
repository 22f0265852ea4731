//! A short way to write a plan. Axes are letters, and a layout such as `"bnm"` is row-major along them.

use std::sync::Arc;

use einfuse_plan::*;

#[derive(Default)]
pub struct Sketch {
    letters: Vec<char>,
    extents: Vec<Dim>,
    pub sizes: Sizes,
    buffers: Vec<Buffer>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    steps: Vec<Step>,
    /// Inputs that are not random, by buffer.
    pub given: Vec<(BufferId, Tensor)>,
}

/// Seeded values: floats in (−1, 1), and small integers.
pub fn random(dtype: DType, len: usize, seed: usize) -> Tensor {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(seed as u64 + 1);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let unit = (state >> 40) as f64 / (1 << 23) as f64 - 1.0;
        if dtype.is_float() { Scalar::Float(unit) } else { Scalar::Int((unit * 3.5) as i64) }
    };
    Tensor::from_scalars(dtype, (0..len).map(|_| next()))
}

impl Sketch {
    /// From a list such as `"m=5 n=?70"`, where `?` makes a named dimension of that size.
    pub fn new(axes: &str) -> Self {
        let mut sketch = Self::default();
        for (name, extent) in axes.split_whitespace().filter_map(|axis| axis.split_once('=')) {
            let size = extent.trim_start_matches('?').parse().unwrap();
            if extent.starts_with('?') {
                sketch.sizes.set(name.into(), size);
            }
            sketch.letters.extend(name.chars());
            sketch.extents.push(if extent.starts_with('?') {
                Dim::named(name.into())
            } else {
                Dim::new(size)
            });
        }
        sketch
    }

    /// Letters that the sketch does not have are left out.
    pub fn axes(&self, letters: &str) -> Vec<Axis> {
        letters.chars().filter_map(|letter| self.letters.iter().position(|&other| other == letter)).collect()
    }

    pub fn axis(&self, letter: &str) -> Axis {
        self.axes(letter)[0]
    }

    pub fn extent(&self, layout: &str) -> Dim {
        self.axes(layout).into_iter().map(|axis| &self.extents[axis]).product()
    }

    pub fn index(&self, layout: &str) -> Affine {
        Affine::row_major(self.axes(layout).into_iter().map(|axis| (axis, &self.extents[axis])))
    }

    pub fn buffer(&mut self, dtype: DType, len: Dim, place: Place) -> BufferId {
        let (buffer, name) = (self.buffers.len(), Symbol::new(&format!("t{}", self.buffers.len())));
        let port = Port::new(name, vec![len.clone()], buffer);
        let place = match place {
            Place::Input(_) => Place::Input(self.inputs.len()),
            Place::Output(_) => Place::Output(self.outputs.len()),
            place => place,
        };
        match place {
            Place::Input(_) => self.inputs.push(port),
            Place::Output(_) => self.outputs.push(port),
            _ => {}
        }
        self.buffers.push(Buffer { name, dtype, len, place });
        buffer
    }

    pub fn retype(&mut self, buffer: BufferId, dtype: DType) {
        self.buffers[buffer].dtype = dtype;
    }

    fn laid_out(&mut self, dtype: DType, layout: &str, place: Place) -> Operand {
        Operand::new(self.buffer(dtype, self.extent(layout), place), self.index(layout))
    }

    pub fn input(&mut self, dtype: DType, layout: &str) -> Operand {
        self.laid_out(dtype, layout, Place::Input(0))
    }

    /// An input with a value for each flat position.
    pub fn input_of(&mut self, dtype: DType, layout: &str, value: impl Fn(usize) -> Scalar) -> Operand {
        let operand = self.input(dtype, layout);
        let len = self.extent(layout).eval(&self.sizes) as usize;
        self.given.push((operand.buffer, Tensor::from_scalars(dtype, (0..len).map(value))));
        operand
    }

    pub fn weight(&mut self, dtype: DType, layout: &str) -> Operand {
        let tensor = random(dtype, self.extent(layout).eval(&self.sizes) as usize, self.buffers.len());
        self.laid_out(dtype, layout, Place::Weight(Weight::Stored(Stored(tensor))))
    }

    pub fn output(&mut self, dtype: DType, layout: &str) -> Operand {
        self.laid_out(dtype, layout, Place::Output(0))
    }

    pub fn temporary(&mut self, dtype: DType, layout: &str) -> Operand {
        self.laid_out(dtype, layout, Place::Arena)
    }

    pub fn load(&self, program: &mut Program, from: &Operand) -> Reg {
        let dtype = self.buffers[from.buffer].dtype.computed();
        program
            .push(dtype, Op::Load { from: from.clone(), lookups: Vec::new(), fill: Scalar::of(dtype, -2.0) })
    }

    /// Stores a value to a new output.
    pub fn emit(&mut self, program: &mut Program, value: Reg, dtype: DType, layout: &str) {
        let to = self.output(dtype, layout);
        program.stores.push(Store::new(value, to.buffer, to.index));
    }

    pub fn step(&mut self, kernel: Kernel) {
        self.step_along(self.extents.clone(), kernel);
    }

    /// A step with axes of its own.
    pub fn step_along(&mut self, extents: Vec<Dim>, kernel: Kernel) {
        self.steps.push(Step { extents, kernel, sources: vec!["the node".into()] });
    }

    pub fn routine(&mut self, routine: Routine, inputs: &[BufferId], output: BufferId) {
        self.step_along(routine.extents(), Kernel::Routine { routine, inputs: inputs.into(), output });
    }

    pub fn run_loop(&mut self, rows: &str, columns: &str, program: Program) {
        self.step(Kernel::Loop(Loop { rows: self.axes(rows), columns: self.axes(columns), program }));
    }

    pub fn plan(&self) -> Arc<Plan> {
        Arc::new(Plan {
            target: Target::Cuda(80),
            is_deterministic: false,
            dims: self.sizes.iter().map(|(name, _)| name).collect(),
            guards: Vec::new(),
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            buffers: self.buffers.clone(),
            steps: self.steps.clone(),
        })
    }
}

pub fn apply(program: &mut Program, func: Func, args: &[Reg]) -> Reg {
    let dtype = func.result_type(program.insts[args[args.len() - 1]].dtype).computed();
    program.push(dtype, Op::Apply(func, args.iter().copied().collect()))
}

pub fn with_constant(program: &mut Program, func: Func, x: Reg, value: f64) -> Reg {
    let dtype = program.insts[x].dtype;
    let constant = program.push(dtype, Op::Const(Scalar::of(dtype, value)));
    apply(program, func, &[x, constant])
}

pub fn reduce(program: &mut Program, reduction: Reduction, x: Reg) -> Reg {
    program.push(program.insts[x].dtype, Op::Reduce(reduction, x))
}
