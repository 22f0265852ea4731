//! Random ways to write the same small things, on tensors whose axes are named by letters.

use einfuse_ir::{Builder, Coordinate, Result, Value};
use einfuse_plan::{Affine, DType, Dim, Func, Reduction, Scalar, Symbol};
use fastrand::Rng;

use crate::{LENGTH, random_tensor};

/// A tensor with a letter for each axis.
#[derive(Clone)]
pub struct Named {
    pub value: Value,
    pub axes: String,
}

impl Named {
    pub fn axis(&self, letter: char) -> usize {
        self.axes.find(letter).expect("the tensor has this axis")
    }

    pub fn with(&self, value: Value) -> Self {
        Self { value, axes: self.axes.clone() }
    }
}

pub struct Draw<'a, 'r> {
    pub b: &'a mut Builder<'r>,
    pub rng: Rng,
    pub extents: Vec<(char, Dim)>,
}

impl<'a, 'r> Draw<'a, 'r> {
    pub fn new(b: &'a mut Builder<'r>, seed: u64) -> Self {
        Self { b, rng: Rng::with_seed(seed), extents: Vec::new() }
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// Gives an axis one of these extents, where 0 stands for the named dimension.
    pub fn declare(&mut self, letter: char, options: &[i64]) -> Dim {
        let extent = match self.pick(options) {
            0 => self.b.dim(&Dim::named(LENGTH.into())),
            constant => Dim::new(constant),
        };
        self.extents.push((letter, extent.clone()));
        extent
    }

    pub fn shape(&self, axes: &str) -> Vec<Dim> {
        let extent = |letter| {
            self.extents.iter().find(|entry| entry.0 == letter).expect("the axis is declared").1.clone()
        };
        axes.chars().map(extent).collect()
    }

    pub fn size(&self, axes: &str) -> Dim {
        self.shape(axes).iter().product()
    }

    pub fn shuffled(&mut self, axes: &str) -> String {
        let mut letters: Vec<char> = axes.chars().collect();
        if self.rng.bool() {
            self.rng.shuffle(&mut letters);
        }
        letters.into_iter().collect()
    }

    /// An input in any layout.
    pub fn input(&mut self, name: &str, dtype: DType, axes: &str) -> Result<Named> {
        let axes = self.shuffled(axes);
        Ok(Named { value: self.b.input(Symbol::new(name), dtype, &self.shape(&axes))?, axes })
    }

    pub fn constant(&mut self, shape: &[Dim]) -> Result<Value> {
        let shape = shape.iter().map(|extent| Ok(self.b.pin(extent)? as usize)).collect::<Result<_>>()?;
        Ok(self.b.constant(&random_tensor(&mut self.rng, DType::F32, shape)))
    }

    /// A weight or an input, in any layout.
    pub fn operand(&mut self, name: &str, axes: &str) -> Result<Named> {
        if self.rng.bool() {
            return self.input(name, DType::F32, axes);
        }
        let axes = self.shuffled(axes);
        Ok(Named { value: self.constant(&self.shape(&axes))?, axes })
    }

    pub fn output(&mut self, name: &str, x: &Named) -> Result<()> {
        let axes = self.shuffled(&x.axes);
        let value = self.arrange(x, &axes)?;
        self.b.output(Symbol::new(name), &value);
        Ok(())
    }

    /// The coordinate along an axis.
    pub fn iota(&mut self, letter: char) -> Result<Named> {
        let axes = letter.to_string();
        Ok(Named { value: self.b.index(&self.shape(&axes), &Affine::axis(0))?, axes })
    }

    /// `x` with its axes in this order, and a length of 1 along those that it lacks.
    pub fn arrange(&mut self, x: &Named, axes: &str) -> Result<Value> {
        let order: Vec<usize> = axes.chars().filter_map(|letter| x.axes.find(letter)).collect();
        let extent = |letter| x.axes.find(letter).map_or(Dim::ONE, |axis| x.value.shape[axis].clone());
        let transposed = self.b.transpose(&x.value, &order)?;
        self.b.reshape(&transposed, &axes.chars().map(extent).collect::<Vec<_>>())
    }

    pub fn map(&mut self, func: Func, operands: &[&Named]) -> Result<Named> {
        let axes = self.shuffled(&union(operands));
        let values: Vec<Value> = operands.iter().map(|x| self.arrange(x, &axes)).collect::<Result<_>>()?;
        let mut values: Vec<&Value> = values.iter().collect();
        if matches!(func, Func::Add | Func::Mul) && self.rng.bool() {
            values.reverse();
        }
        Ok(Named { value: self.b.map(func, &values)?, axes })
    }

    pub fn number(&mut self, dtype: DType, value: f64) -> Named {
        Named { value: self.b.scalar(dtype, value), axes: String::new() }
    }

    pub fn with_number(&mut self, func: Func, x: &Named, value: f64) -> Result<Named> {
        let number = self.number(x.value.dtype, value);
        self.map(func, &[x, &number])
    }

    pub fn scale(&mut self, x: &Named, factor: f64) -> Result<Named> {
        if self.rng.bool() {
            self.with_number(Func::Mul, x, factor)
        } else {
            self.with_number(Func::Div, x, 1.0 / factor)
        }
    }

    pub fn subtract(&mut self, a: &Named, b: &Named) -> Result<Named> {
        if self.one_in(4) {
            let negated = self.map(Func::Neg, &[b])?;
            return self.map(Func::Add, &[a, &negated]);
        }
        self.map(Func::Sub, &[a, b])
    }

    pub fn divide(&mut self, a: &Named, b: &Named) -> Result<Named> {
        let one = self.number(DType::F32, 1.0);
        let reciprocal = match self.rng.u8(..4) {
            0 => self.map(Func::Div, &[&one, b])?,
            1 => self.with_number(Func::Pow, b, -1.0)?,
            _ => return self.map(Func::Div, &[a, b]),
        };
        self.map(Func::Mul, &[a, &reciprocal])
    }

    /// Applies something that leaves the named axes with length 1, and drops them.
    pub fn fold(
        &mut self,
        x: &Named,
        over: &str,
        fold: impl FnOnce(&mut Builder, &Value, &[usize]) -> Result<Value>,
    ) -> Result<Named> {
        let folded = fold(self.b, &x.value, &over.chars().map(|letter| x.axis(letter)).collect::<Vec<_>>())?;
        let axes = without(&x.axes, over);
        let shape: Vec<Dim> = axes.chars().map(|letter| x.value.shape[x.axis(letter)].clone()).collect();
        Ok(Named { value: self.b.reshape(&folded, &shape)?, axes })
    }

    pub fn reduce(&mut self, reduction: Reduction, x: &Named, over: &str) -> Result<Named> {
        self.fold(x, over, |b, x, axes| b.reduce(reduction, x, axes))
    }

    /// The element at one position of an axis.
    pub fn at(&mut self, x: &Named, letter: char, position: i64) -> Result<Named> {
        self.fold(x, &letter.to_string(), |b, x, axes| b.slice(x, axes[0], &Dim::new(position), &Dim::ONE, 1))
    }

    /// The pieces along a new axis, in any place: joined at once or one by one, or assigned to slices of zeros.
    pub fn stack(&mut self, pieces: &[Named], letter: char) -> Result<Named> {
        let axes = self.shuffled(&format!("{letter}{}", pieces[0].axes));
        let values: Vec<Value> =
            pieces.iter().map(|piece| self.arrange(piece, &axes)).collect::<Result<_>>()?;
        let axis = axes.find(letter).unwrap_or(0);
        let value = match self.rng.u8(..4) {
            0 => values[1..]
                .iter()
                .try_fold(values[0].clone(), |so_far, next| self.b.concat(&[so_far, next.clone()], axis))?,
            1 => {
                let zeros = self.b.full(values[0].dtype, Scalar::Float(0.0), &self.shape(&axes))?;
                values.iter().enumerate().try_fold(zeros, |so_far, (position, next)| {
                    let mut coordinates: Vec<_> =
                        (0..axes.len()).map(|n| Coordinate::Affine(Affine::axis(n))).collect();
                    coordinates[axis] = Coordinate::Lookup(self.b.scalar(DType::I64, position as f64));
                    self.b.scatter(&so_far, next, &coordinates, None)
                })?
            }
            _ => self.b.concat(&values, axis)?,
        };
        Ok(Named { value, axes })
    }

    /// `Σ a·b` over some axes: as an einsum, as a batched matmul either way round, or by multiplying and summing.
    pub fn product(&mut self, a: &Named, b: &Named, over: &str) -> Result<Named> {
        let (a, b) = if self.rng.bool() { (a, b) } else { (b, a) };
        let kept = self.shuffled(&without(&union(&[a, b]), over));
        let (rows, columns) = (without(&kept, &b.axes), without(&kept, &a.axes));
        let is_matrix_product = !self.size(&(rows.clone() + &columns)).is_one() && !self.size(over).is_one();
        match self.rng.u8(..3) {
            0 if is_matrix_product => {
                let terms = self.map(Func::Mul, &[a, b])?;
                self.reduce(Reduction::Sum, &terms, over)
            }
            1 => {
                let batch = without(&without(&kept, &rows), &columns);
                let mut matrices = |x: &Named, first: &str, second: &str| {
                    let arranged = self.arrange(x, &[&batch, first, second].concat())?;
                    self.b.reshape(&arranged, &[&batch, first, second].map(|axes| self.size(axes)))
                };
                let (left, right) = (matrices(a, &rows, over)?, matrices(b, over, &columns)?);
                let (product, axes) = (self.b.matmul(&left, &right)?, [batch, rows, columns].concat());
                Ok(Named { value: self.b.reshape(&product, &self.shape(&axes))?, axes })
            }
            _ => {
                let [left, right, result] =
                    [&a.axes, &b.axes, &kept].map(|axes| axes.bytes().map(usize::from).collect::<Vec<_>>());
                Ok(Named {
                    value: self.b.contract([(&a.value, &left), (&b.value, &right)], &result)?,
                    axes: kept,
                })
            }
        }
    }
}

fn union(operands: &[&Named]) -> String {
    operands.iter().fold(String::new(), |all, x| all.clone() + &without(&x.axes, &all))
}

pub fn without(axes: &str, dropped: &str) -> String {
    axes.chars().filter(|&letter| !dropped.contains(letter)).collect()
}
