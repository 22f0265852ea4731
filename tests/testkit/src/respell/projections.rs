//! The work that surrounds a transformer's products, and that a GPU does in their epilogues.

use einfuse_ir::{Builder, Coordinate, Result, Value};
use einfuse_plan::{Affine, DType, Dim, Func, Reduction};

use crate::draw::Draw;

const WIDTH: i64 = 16;
const HEAD: i64 = 16;

/// A product with a residual and an RMS norm, and then either rotated queries and keys with a cache, or a gated MLP.
pub fn projections(b: &mut Builder, seed: u64) -> Result<()> {
    let mut draw = Draw::new(b, seed);
    let [batch, tokens] = [draw.declare('b', &[1, 2]), draw.declare('t', &[0, 0, 1, 3])];
    let mut block = Block { has_constant_weights: seed % 4 < 2, draw, rows: [batch, tokens], inputs: 0 };
    let shape = block.shape(&[WIDTH]);
    let (x, residual) = (block.input(&shape)?, block.input(&shape)?);
    let x = block.linear(&x, WIDTH)?;
    let x = block.draw.b.binary(Func::Add, &x, &residual)?;
    block.draw.b.output("residual".into(), &x);
    let (normed, gain) = (block.draw.b.rms_norm(&x, &[2], 1e-5)?, block.weight(&[WIDTH])?);
    let normed = block.draw.b.binary(Func::Mul, &normed, &gain)?;
    if seed.is_multiple_of(2) { block.attention_inputs(&normed) } else { block.gated(&normed) }
}

struct Block<'a, 'r> {
    draw: Draw<'a, 'r>,
    has_constant_weights: bool,
    rows: [Dim; 2],
    inputs: usize,
}

impl Block<'_, '_> {
    fn shape(&self, inner: &[i64]) -> Vec<Dim> {
        self.rows.iter().cloned().chain(inner.iter().copied().map(Dim::new)).collect()
    }

    fn input(&mut self, shape: &[Dim]) -> Result<Value> {
        self.inputs += 1;
        self.draw.b.input(format!("x{}", self.inputs).as_str().into(), DType::F32, shape)
    }

    fn weight(&mut self, shape: &[i64]) -> Result<Value> {
        let shape: Vec<Dim> = shape.iter().copied().map(Dim::new).collect();
        if self.has_constant_weights { self.draw.constant(&shape) } else { self.input(&shape) }
    }

    fn linear(&mut self, x: &Value, columns: i64) -> Result<Value> {
        let w = self.weight(&[columns, WIDTH])?;
        let w = self.draw.b.transpose(&w, &[1, 0])?;
        let y = self.draw.b.matmul(x, &w)?;
        if self.draw.rng.bool() {
            return Ok(y);
        }
        let bias = self.weight(&[columns])?;
        self.draw.b.binary(Func::Add, &y, &bias)
    }

    /// Every `step`th element along the last axis.
    fn part(&mut self, x: &Value, start: i64, count: i64, step: i64) -> Result<Value> {
        self.draw.b.slice(x, x.rank() - 1, &start.into(), &count.into(), step)
    }

    /// The halves of the last axis, or its even and odd elements.
    fn halves(&mut self, x: &Value, half: i64, interleaved: bool) -> Result<[Value; 2]> {
        let (second, step) = if interleaved { (1, 2) } else { (half, 1) };
        Ok([self.part(x, 0, half, step)?, self.part(x, second, half, step)?])
    }

    fn gated(&mut self, x: &Value) -> Result<()> {
        let [gate, value] = match self.draw.pick(&[None, Some(false), Some(true)]) {
            None => [self.linear(x, 24)?, self.linear(x, 24)?],
            Some(interleaved) => {
                let both = self.linear(x, 48)?;
                self.halves(&both, 24, interleaved)?
            }
        };
        let b = &mut *self.draw.b;
        let opening = b.unary(Func::Sigmoid, &gate)?;
        let gate = b.binary(Func::Mul, &gate, &opening)?;
        b.binary(Func::Mul, &gate, &value).map(|y| b.output("gated".into(), &y))
    }

    fn attention_inputs(&mut self, x: &Value) -> Result<()> {
        let heads = [self.draw.pick(&[2, 3]), self.draw.pick(&[1, 2])];
        let heads = [heads[0], heads[1], heads[1]];
        let whole =
            self.draw.one_in(3).then(|| self.linear(x, HEAD * heads.iter().sum::<i64>())).transpose()?;
        let shape = [self.rows[1].clone(), Dim::new(HEAD / 2)];
        let (angles, style) = ([self.input(&shape)?, self.input(&shape)?], self.draw.rng.usize(..3));
        let looks_up = self.draw.rng.bool();
        for (n, name) in ["queries", "keys", "values"].into_iter().enumerate() {
            let y = match &whole {
                Some(whole) => self.part(whole, HEAD * heads[..n].iter().sum::<i64>(), HEAD * heads[n], 1)?,
                None => self.linear(x, HEAD * heads[n])?,
            };
            let shape = self.shape(&[heads[n], HEAD]);
            let y = self.draw.b.reshape(&y, &shape)?;
            let y = self.draw.b.transpose(&y, &[0, 2, 1, 3])?;
            let y = if n < 2 { self.rotate(&y, &angles, style)? } else { y };
            let y = if n > 0 { self.cache(&y, looks_up)? } else { y };
            self.draw.b.output(name.into(), &y);
        }
        Ok(())
    }

    /// By a half-turn of the whole head, or a formula for each half, or one for the even and one for the odd elements.
    fn rotate(&mut self, x: &Value, [cos, sin]: &[Value; 2], style: usize) -> Result<Value> {
        let [first, second] = self.halves(x, HEAD / 2, style == 2)?;
        let b = &mut *self.draw.b;
        let negated = b.unary(Func::Neg, &second)?;
        let turn = |b: &mut Builder, own: &Value, other: &Value, [cos, sin]: [&Value; 2]| {
            let terms = [b.binary(Func::Mul, own, cos)?, b.binary(Func::Mul, other, sin)?];
            b.binary(Func::Add, &terms[0], &terms[1])
        };
        if style == 0 {
            let [cos, sin] =
                [b.concat(&[cos.clone(), cos.clone()], 1)?, b.concat(&[sin.clone(), sin.clone()], 1)?];
            let other = b.concat(&[negated, first], 3)?;
            return turn(b, x, &other, [&cos, &sin]);
        }
        let pieces = [turn(b, &first, &negated, [cos, sin])?, turn(b, &second, &first, [cos, sin])?];
        if style == 1 {
            return b.concat(&pieces, 3);
        }
        let column = [&first.shape[..], &[Dim::ONE]].concat();
        let pieces = [b.reshape(&pieces[0], &column)?, b.reshape(&pieces[1], &column)?];
        b.concat(&pieces, 4).and_then(|joined| b.reshape(&joined, &x.shape))
    }

    /// Appends to a cache, or writes into one at a position that is data.
    fn cache(&mut self, new: &Value, looks_up: bool) -> Result<Value> {
        let mut shape = new.shape.clone();
        shape[2] = &shape[2] + 2;
        let (old, b) = (self.input(&shape)?, &mut *self.draw.b);
        if !looks_up {
            return b.concat(&[old, new.clone()], 2);
        }
        let start = b.input(format!("start{}", self.inputs).as_str().into(), DType::I64, &[])?;
        let offsets = b.index(&[new.shape[2].clone(), Dim::ONE], &Affine::axis(0))?;
        let mut at = [0, 1, 2, 3].map(|axis| Coordinate::Affine(Affine::axis(axis)));
        at[2] = Coordinate::Lookup(b.binary(Func::Add, &offsets, &start)?);
        b.scatter(&old, new, &at, None)
    }
}

/// A norm of a product with a bias, and sums over all the rows of what they make and read, as in their gradients.
pub fn column_sums(b: &mut Builder, seed: u64) -> Result<()> {
    let mut draw = Draw::new(b, seed);
    let rows = [draw.declare('b', &[2, 3]), draw.declare('t', &[0, 5])];
    let mut block = Block { has_constant_weights: draw.rng.bool(), draw, rows, inputs: 0 };
    let width = block.draw.pick(&[16, 37]);
    let (x, other) = (block.input(&block.shape(&[WIDTH]))?, block.input(&block.shape(&[width]))?);
    let x = block.linear(&x, width)?;
    let (sums_first, b) = (block.draw.rng.bool(), &mut *block.draw.b);
    let weighted = b.binary(Func::Mul, &x, &other)?;
    let mut outputs = [
        b.layer_norm(&weighted, &[2], 1e-5)?,
        b.reduce(Reduction::Sum, &x, &[0, 1])?,
        b.reduce(Reduction::Sum, &weighted, &[0, 1])?,
    ];
    outputs.rotate_left(usize::from(sums_first));
    outputs.iter().zip(["a", "b", "c"]).for_each(|(value, name)| b.output(name.into(), value));
    Ok(())
}

/// Work on matrices of one shape, so that any result can be any later operand, and many steps look fit to merge.
pub fn square_matrices(b: &mut Builder, seed: u64) -> Result<()> {
    let mut draw = Draw::new(b, seed);
    let side = draw.declare('i', &[0, WIDTH]);
    let shape = [side.clone(), side];
    let mut values = Vec::new();
    for name in ["x", "w"] {
        values.push(draw.b.input(name.into(), DType::F32, &shape)?);
    }
    for _ in 0..draw.rng.usize(3..9) {
        // Most steps read the first input and a recent result.
        let first = if draw.one_in(3) { draw.rng.usize(..values.len()) } else { 0 };
        let (x, y) = (&values[first], &values[values.len() - draw.rng.usize(1..=2)]);
        let (choice, axis, b) = (draw.rng.u8(..9), draw.rng.usize(..2), &mut *draw.b);
        let value = match choice {
            0 => b.binary(Func::Mul, x, y)?,
            1 => b.binary(Func::Add, x, y).and_then(|sum| b.unary(Func::Tanh, &sum))?,
            2 => b.transpose(y, &[1, 0])?,
            3 => b.reduce(Reduction::Sum, y, &[axis]).and_then(|sums| b.binary(Func::Add, x, &sums))?,
            4 => b.rms_norm(y, &[axis], 1e-2)?,
            5 => b.matmul(y, x)?,
            _ => b.matmul(x, y)?,
        };
        values.push(value);
    }
    for (n, value) in values.iter().rev().enumerate().take(values.len() - 2) {
        if n == 0 || draw.rng.bool() {
            draw.b.output(format!("y{n}").as_str().into(), value);
        }
    }
    Ok(())
}
