//! Builds plans by hand, so that tests reach layouts that the compiler seldom makes.

use std::sync::Arc;

use einfuse_cpu::{Engine, Error, Executable, Isa};
use einfuse_plan::{
    Affine, Axis, Buffer, BufferId, DType, Dim, Func, Kernel, Loop, Op, Operand, Place, Plan, Port, Program,
    Reg, Scalar, Sizes, Step, Store, Stored, Target, Tensor, Weight,
};

use crate::definition::Memory;

pub struct Case {
    seed: u64,
    state: u64,
    /// Whether buffers get their axes in any order and direction, with gaps, instead of row-major.
    pub scrambled: bool,
    pub plan: Plan,
    pub inputs: Vec<Tensor>,
    pub extents: Vec<i64>,
    /// The one being written.
    pub program: Program,
}

impl Case {
    /// Odd seeds scramble the layouts.
    pub fn new(seed: u64) -> Self {
        let plan = Plan {
            target: Target::Cpu,
            is_deterministic: false,
            dims: vec![],
            guards: vec![],
            inputs: vec![],
            outputs: vec![],
            buffers: vec![],
            steps: vec![],
        };
        Self {
            seed,
            state: seed,
            scrambled: seed % 2 == 1,
            plan,
            inputs: vec![],
            extents: vec![],
            program: Program::default(),
        }
    }

    /// SplitMix64.
    pub fn below(&mut self, limit: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ (z >> 31)) % limit as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn axes(&mut self, extents: &[i64]) -> Vec<Axis> {
        self.extents.extend(extents);
        (self.extents.len() - extents.len()..self.extents.len()).collect()
    }

    /// A role with one of these shapes.
    pub fn role(&mut self, shapes: &[&[i64]]) -> Vec<Axis> {
        let shape = self.pick(shapes);
        self.axes(shape)
    }

    /// An index that reaches each element once, and the length of its buffer.
    pub fn layout(&mut self, roles: &[&[Axis]]) -> (Affine, i64) {
        let (mut axes, mut index, mut len) = (roles.concat(), Affine::default(), 1);
        while !axes.is_empty() {
            let position = if self.scrambled { self.below(axes.len()) } else { axes.len() - 1 };
            let axis = axes.remove(position);
            len += i64::from(self.scrambled && self.below(4) == 0);
            let (stride, extent) = (len, self.extents[axis]);
            let backwards = self.scrambled && self.below(5) == 0;
            index = index
                + &Affine::new(
                    if backwards { stride * (extent - 1) } else { 0 },
                    [(axis, Dim::new(if backwards { -stride } else { stride }))],
                );
            len *= extent;
        }
        (index, len)
    }

    pub fn random(&mut self, dtype: DType, len: i64) -> Tensor {
        let value = |_| match dtype {
            DType::Bool => Scalar::Int(self.below(2) as i64),
            _ if dtype.is_float() => Scalar::Float(self.below(20_001) as f64 / 10_000.0 - 1.0),
            _ => Scalar::Int(self.below(201) as i64 - 100),
        };
        Tensor::from_scalars(dtype, (0..len).map(value))
    }

    pub fn buffer(&mut self, dtype: DType, len: i64, place: Place) -> BufferId {
        let (buffer, len) = (self.plan.buffers.len(), Dim::new(len));
        let name = format!("b{buffer}").as_str().into();
        let port = Port::new(name, vec![len.clone()], buffer);
        match place {
            Place::Input(_) => self.plan.inputs.push(port),
            Place::Output(_) => self.plan.outputs.push(port),
            Place::Arena | Place::Weight(_) => {}
        }
        self.plan.buffers.push(Buffer { name, dtype, len, place });
        buffer
    }

    pub fn given(&mut self, tensor: Tensor) -> BufferId {
        let buffer = self.buffer(tensor.dtype(), tensor.len() as i64, Place::Input(self.inputs.len()));
        self.inputs.push(tensor);
        buffer
    }

    pub fn input(&mut self, dtype: DType, roles: &[&[Axis]]) -> Operand {
        let (index, len) = self.layout(roles);
        let tensor = self.random(dtype, len);
        Operand::new(self.given(tensor), index)
    }

    /// A row-major input with these values.
    pub fn table(&mut self, dtype: DType, roles: &[&[Axis]], value: impl FnMut(i64) -> Scalar) -> Operand {
        let scrambled = std::mem::replace(&mut self.scrambled, false);
        let (index, len) = self.layout(roles);
        self.scrambled = scrambled;
        Operand::new(self.given(Tensor::from_scalars(dtype, (0..len).map(value))), index)
    }

    pub fn weight(&mut self, dtype: DType, roles: &[&[Axis]]) -> Operand {
        let (index, len) = self.layout(roles);
        let weight = Weight::Stored(Stored(self.random(dtype, len)));
        Operand::new(self.buffer(dtype, len, Place::Weight(weight)), index)
    }

    pub fn output(&mut self, dtype: DType, roles: &[&[Axis]]) -> Operand {
        let (index, len) = self.layout(roles);
        Operand::new(self.buffer(dtype, len, Place::Output(self.plan.outputs.len())), index)
    }

    pub fn load(&mut self, from: Operand) -> Reg {
        let dtype = self.plan.buffers[from.buffer].dtype.computed();
        self.program.push(dtype, Op::Load { from, lookups: vec![], fill: Scalar::of(dtype, 0.0) })
    }

    pub fn load_input(&mut self, dtype: DType, roles: &[&[Axis]]) -> Reg {
        let from = self.input(dtype, roles);
        self.load(from)
    }

    pub fn constant(&mut self, dtype: DType, value: f64) -> Reg {
        self.program.push(dtype, Op::Const(Scalar::of(dtype, value)))
    }

    pub fn apply(&mut self, func: Func, args: &[Reg]) -> Reg {
        let dtype = func.result_type(self.program.insts[args[args.len() - 1]].dtype).computed();
        self.program.push(dtype, Op::Apply(func, args.into()))
    }

    pub fn store(&mut self, value: Reg, dtype: DType, roles: &[&[Axis]]) {
        let to = self.output(dtype, roles);
        self.program.stores.push(Store::new(value, to.buffer, to.index));
    }

    pub fn take_program(&mut self) -> Program {
        std::mem::take(&mut self.program)
    }

    pub fn step(&mut self, kernel: Kernel) {
        let extents = self.extents.drain(..).map(Dim::new).collect();
        self.plan.steps.push(Step { extents, kernel, sources: vec![] });
    }

    pub fn loop_step(&mut self, rows: &[Axis], columns: &[Axis]) {
        let program = self.take_program();
        self.step(Kernel::Loop(Loop { rows: rows.into(), columns: columns.into(), program }));
    }

    /// Runs the plan with every tensor at an odd address, into outputs of zeros.
    pub fn run(&self, executable: &Executable) -> Result<Vec<Tensor>, Error> {
        let (sizes, buffers) = (Sizes::default(), &self.plan.buffers);
        let inputs: Vec<Vec<u8>> =
            self.inputs.iter().map(|input| [&[0], &input.bytes()[..]].concat()).collect();
        let mut outputs: Vec<_> =
            self.plan.outputs.iter().map(|port| vec![0; 1 + buffers[port.buffer].bytes(&sizes)]).collect();
        let inputs: Vec<_> = inputs.iter().map(|input| &input[1..]).collect();
        executable.run(
            &sizes,
            &inputs,
            &mut outputs.iter_mut().map(|output| &mut output[1..]).collect::<Vec<_>>(),
        )?;
        let tensor = |(port, bytes): (&Port, Vec<u8>)| {
            let Buffer { dtype, len, .. } = &buffers[port.buffer];
            Tensor::from_bytes(*dtype, vec![len.generous() as usize], bytes[1..].to_vec().into()).unwrap()
        };
        Ok(self.plan.outputs.iter().zip(outputs).map(tensor).collect())
    }

    /// Fails unless every instruction set gives `|error| ≤ relative·|expected| + absolute`, with more allowed
    /// for 16-bit outputs and less for `f64`. Integers, infinities and NaN must match.
    pub fn check(&self, relative: f64, absolute: f64) {
        let contents = |buffer: &Buffer| match &buffer.place {
            Place::Input(port) => self.inputs[*port].scalars().collect(),
            Place::Weight(weight) => einfuse_cpu::evaluate(weight).unwrap().scalars().collect(),
            _ => vec![Scalar::of(buffer.dtype, 0.0); buffer.len.generous() as usize],
        };
        let mut memory = Memory {
            buffers: self.plan.buffers.iter().map(|buffer| (buffer.dtype, contents(buffer))).collect(),
        };
        self.plan.steps.iter().for_each(|step| memory.run(step));

        let plan = Arc::new(self.plan.clone());
        let mut sets = Isa::available();
        if plan.buffers.iter().any(|buffer| buffer.dtype == DType::I8 || buffer.encoded().is_some()) {
            sets.extend(Isa::available().into_iter().filter(|isa| isa.has_vnni()).map(Isa::without_vnni));
        }
        for (i, isa) in sets.into_iter().enumerate() {
            let threads = 1 + (i + self.seed as usize / 2) % 3;
            let outputs = self.run(&Engine::with_isa(threads, isa).load(Arc::clone(&plan)).unwrap()).unwrap();
            for (port, output) in self.plan.outputs.iter().zip(outputs) {
                let (relative, absolute) = match output.dtype() {
                    DType::F16 if relative > 0.0 => (relative + 1e-3, absolute + 1e-7),
                    DType::Bf16 if relative > 0.0 => (relative + 8e-3, absolute),
                    DType::F64 => (relative * 1e-7, absolute * 1e-7),
                    _ => (relative, absolute),
                };
                for (at, (got, &expected)) in output.scalars().zip(&memory.buffers[port.buffer].1).enumerate()
                {
                    let agrees = match (got, expected) {
                        (Scalar::Float(a), Scalar::Float(b)) if b.is_finite() => {
                            (a - b).abs() <= relative * b.abs() + absolute
                        }
                        (Scalar::Float(a), Scalar::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
                        _ => got == expected,
                    };
                    let (seed, name) = (self.seed, port.name);
                    assert!(
                        agrees,
                        "seed {seed}, {isa}, {threads} threads: {name}[{at}] is {got}, not {expected}, in {:?}",
                        plan.steps
                    );
                }
            }
        }
    }
}
