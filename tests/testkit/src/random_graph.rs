//! Graphs of random operations, whose values stay small and well conditioned.

use einfuse_ir::{Builder, ConvAxis, Coordinate, Result, Value};
use einfuse_plan::{Affine, DType, Dim, Func, Reduction, Scalar, Symbol};

use crate::LENGTH;
use crate::draw::Draw;

const MOST_ELEMENTS: i64 = 3000;

struct Generator<'a, 'r> {
    draw: Draw<'a, 'r>,
    values: Vec<Value>,
    inputs: usize,
}

pub fn random_graph(builder: &mut Builder, seed: u64) -> Result<()> {
    let mut generator = Generator { draw: Draw::new(builder, seed), values: Vec::new(), inputs: 0 };
    let shape: Vec<Dim> = (0..generator.draw.rng.usize(1..=4)).map(|_| generator.extent()).collect();
    let first = generator.input(DType::F32, &shape)?;
    generator.values.push(first);
    for _ in 0..generator.draw.rng.usize(2..24) {
        let value = generator.step()?;
        if value.size().eval_with(|_| 6) <= MOST_ELEMENTS && (1..=5).contains(&value.rank()) {
            generator.values.push(value);
        }
    }
    for number in 0..generator.draw.rng.usize(1..=3) {
        let value = if number == 0 {
            generator.values[generator.values.len() - 1].clone()
        } else {
            generator.recent()
        };
        generator.draw.b.output(Symbol::new(&format!("y{number}")), &value);
    }
    Ok(())
}

impl Generator<'_, '_> {
    fn extent(&mut self) -> Dim {
        match self.draw.pick(&[0, 0, 1, 2, 3, 4, 6, 8]) {
            0 => self.draw.b.dim(&Dim::named(LENGTH.into())),
            constant => Dim::new(constant),
        }
    }

    fn input(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        self.inputs += 1;
        self.draw.b.input(Symbol::new(&format!("x{}", self.inputs)), dtype, shape)
    }

    fn recent(&mut self) -> Value {
        let back = self.draw.pick(&[0, 0, 0, 0, 1, 1, 2, 3, 6]);
        self.values[self.values.len().saturating_sub(1 + back)].clone()
    }

    /// A tensor of this shape: an earlier value if one is as long, else a weight or an input.
    fn operand(&mut self, shape: &[Dim]) -> Result<Value> {
        let size: Dim = shape.iter().product();
        let earlier: Vec<usize> = (0..self.values.len()).filter(|&n| self.values[n].size() == size).collect();
        if !earlier.is_empty() && !self.draw.one_in(3) {
            let chosen = self.draw.pick(&earlier);
            return self.draw.b.reshape(&self.values[chosen], shape);
        }
        if size.as_const().is_some() && self.draw.rng.bool() {
            self.draw.constant(shape)
        } else {
            self.input(DType::F32, shape)
        }
    }

    fn step(&mut self) -> Result<Value> {
        let x = self.recent();
        let axis = self.draw.rng.usize(..x.rank());
        match self.draw.rng.u8(..10) {
            0..=2 => self.pointwise(&x),
            3..=5 => self.rearrange(&x, axis),
            6 | 7 => self.along(&x, axis),
            8 => self.product(&x),
            _ => self.index(&x, axis),
        }
    }

    fn pointwise(&mut self, x: &Value) -> Result<Value> {
        let shape: Vec<Dim> = x
            .shape
            .iter()
            .map(|extent| if self.draw.one_in(4) { Dim::ONE } else { extent.clone() })
            .collect();
        match self.draw.rng.u8(..6) {
            0 => {
                let func = self.draw.pick(&[Func::Neg, Func::Abs, Func::Tanh, Func::Sigmoid, Func::Erf]);
                self.draw.b.unary(func, x)
            }
            1 => {
                let func = self.draw.pick(&[Func::Add, Func::Mul, Func::Div, Func::Max]);
                self.draw.b.with_scalar(func, x, 0.75)
            }
            2 => {
                let (condition, other) = (self.input(DType::Bool, &shape)?, self.operand(&x.shape)?);
                self.draw.b.select(&condition, x, &other)
            }
            _ => {
                let (func, other) = (
                    self.draw.pick(&[Func::Add, Func::Add, Func::Sub, Func::Mul, Func::Min]),
                    self.operand(&shape)?,
                );
                if self.draw.rng.bool() {
                    self.draw.b.binary(func, x, &other)
                } else {
                    self.draw.b.binary(func, &other, x)
                }
            }
        }
    }

    fn rearrange(&mut self, x: &Value, axis: usize) -> Result<Value> {
        let (extent, mut shape) = (x.shape[axis].clone(), x.shape.clone());
        let is_long = extent.eval_with(|_| 2) >= 2;
        match self.draw.rng.u8(..8) {
            0 => {
                // Another factorisation, which views can often not be composed with.
                self.draw.rng.shuffle(&mut shape);
                self.draw.b.reshape(x, &shape)
            }
            1 if let Some(half) = extent.div_exact(&Dim::new(2)) => {
                shape.splice(
                    axis..=axis,
                    if self.draw.rng.bool() { [half, Dim::new(2)] } else { [Dim::new(2), half] },
                );
                self.draw.b.reshape(x, &shape)
            }
            2 if axis > 0 => {
                shape.splice(axis - 1..=axis, [&x.shape[axis - 1] * extent]);
                self.draw.b.reshape(x, &shape)
            }
            3 if is_long => match self.draw.rng.u8(..3) {
                0 => self.draw.b.slice(x, axis, &(&extent - 1), &extent, -1),
                start => self.draw.b.slice(x, axis, &Dim::new(i64::from(start) - 1), &(&extent - 1), 1),
            },
            4 => {
                let mut amounts = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
                amounts[axis] = (Dim::new(self.draw.rng.i64(0..3)), Dim::new(self.draw.rng.i64(0..2)));
                self.draw.b.pad(x, &amounts, Scalar::Float(self.draw.rng.u8(..2).into()))
            }
            5 => {
                shape.insert(axis, Dim::ONE);
                let x = self.draw.b.reshape(x, &shape)?;
                shape[axis] = self.extent();
                self.draw.b.broadcast(&x, &shape)
            }
            _ => {
                let mut order: Vec<usize> = (0..x.rank()).collect();
                self.draw.rng.shuffle(&mut order);
                self.draw.b.transpose(x, &order)
            }
        }
    }

    fn along(&mut self, x: &Value, axis: usize) -> Result<Value> {
        let axes: Vec<usize> = (0..x.rank()).filter(|&other| other == axis || self.draw.one_in(5)).collect();
        let (choice, b) = (self.draw.rng.u8(..10), &mut *self.draw.b);
        match choice {
            0 => b.reduce(Reduction::Sum, x, &axes),
            1 => b.reduce(Reduction::Max, x, &axes),
            2 => b.log_sum_exp(x, &axes),
            3 => b.softmax(x, &axes),
            4 => b.log_softmax(x, &axes),
            5 => b.scan(Reduction::Sum, x, axis),
            6 => b.softmax(x, &axes).and_then(|p| b.unary(Func::Log, &p)),
            7 | 8 => {
                let exponentials = b.unary(Func::Tanh, x).and_then(|small| b.unary(Func::Exp, &small))?;
                let sum = b.reduce(Reduction::Sum, &exponentials, &axes)?;
                if choice == 7 { b.binary(Func::Div, &exponentials, &sum) } else { b.unary(Func::Log, &sum) }
            }
            _ => b.mean(x, &axes).and_then(|mean| b.binary(Func::Sub, x, &mean)),
        }
    }

    fn product(&mut self, x: &Value) -> Result<Value> {
        let spatial = x.rank().saturating_sub(2);
        let result = if (1..=2).contains(&spatial) && x.shape[1].as_const().is_some() && self.draw.one_in(3) {
            let groups = if self.draw.rng.bool() { 1 } else { x.shape[1].as_const().unwrap_or(1) };
            let channels =
                [Dim::new(groups * self.draw.rng.i64(1..3)), x.shape[1].div_rem(&Dim::new(groups)).0];
            let w = self.operand(&[&channels[..], &vec![Dim::new(2); spatial]].concat())?;
            let axis = ConvAxis {
                stride: self.draw.pick(&[1, 1, 2]),
                dilation: 1,
                padding: (1, self.draw.rng.i64(0..2)),
            };
            self.draw.b.conv(x, &w, groups, &vec![axis; spatial])?
        } else {
            let batch = if self.draw.rng.bool() { &x.shape[..spatial] } else { &[] };
            let columns = self.extent();
            let shape = [batch, &[x.shape[x.rank() - 1].clone(), columns]].concat();
            let w = self.operand(&shape)?;
            if self.draw.one_in(4) {
                // Siblings, which are merged.
                for _ in 0..2 {
                    let other = self.operand(&shape)?;
                    let sibling = self.draw.b.matmul(x, &other)?;
                    self.values.push(sibling);
                }
            }
            self.draw.b.matmul(x, &w)?
        };
        if self.draw.rng.bool() { self.draw.b.unary(Func::Tanh, &result) } else { Ok(result) }
    }

    fn index(&mut self, x: &Value, axis: usize) -> Result<Value> {
        let mut shape = x.shape.clone();
        match self.draw.rng.u8(..4) {
            0 if x.shape[axis].eval_with(|_| 2) >= 2 => {
                let count = self.extent();
                let positions = self.input(DType::I64, &[count])?;
                self.draw.b.take(x, axis, &positions)
            }
            1 if x.shape[axis].eval_with(|_| 2) >= 2 => {
                let (positions, updates) = (self.input(DType::I64, &shape)?, self.operand(&shape)?);
                let mut coordinates: Vec<Coordinate> =
                    (0..x.rank()).map(|n| Coordinate::Affine(Affine::axis(n))).collect();
                coordinates[axis] = Coordinate::Lookup(positions);
                self.draw.b.scatter(x, &updates, &coordinates, Some(Reduction::Sum))
            }
            _ => {
                if self.draw.rng.bool() {
                    shape[axis] = self.extent();
                }
                let mut pieces = vec![x.clone()];
                for _ in 0..self.draw.rng.usize(1..3) {
                    pieces.push(self.operand(&shape)?);
                }
                self.draw.b.concat(&pieces, axis)
            }
        }
    }
}
