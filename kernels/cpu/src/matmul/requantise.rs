//! The epilogue of a statically quantised layer, done in registers: from `i32` sums to bytes, in one pass.
//!
//! A shallow product spends longer on this than on its sums. The result has the same bits as the program's.

use einfuse_plan::{Axis, Buffer, DType, Func, Op, Operand, Program, Reg};

use crate::Error;
use crate::access::{Access, Space, Tile};
use crate::simd::words::{Words, dispatch_words};
use crate::simd::{Isa, Lanes, Vector, inlined};
use crate::step::Run;
use crate::view::View;

/// The most columns in a tile.
const WIDEST: usize = 256;

/// `quantise(f32(sum ± addends) · factor + bias)`, perhaps added to another tensor of bytes and quantised again.
#[derive(Clone)]
pub(super) struct Requantise<A> {
    /// Each with its sign.
    addends: Vec<(i32, Term)>,
    factor: Term,
    bias: Term,
    quantiser: Quantiser,
    residual: Option<Residual>,
    /// What is stored to, and then all that is loaded: operands or, once bound, accesses.
    sites: Vec<A>,
    isa: Isa,
}

/// A value that is the same in every row.
#[derive(Clone, Copy)]
enum Term {
    Number(f64),
    Site(usize),
}

/// `u8(clamp(round(max(x, floor) / scale) + zero))`.
#[derive(Clone, Copy)]
struct Quantiser {
    floor: f32,
    scale: f32,
    zero: f32,
}

#[derive(Clone, Copy)]
struct Residual {
    /// What dequantises the product's own codes.
    own_scale: f32,
    site: usize,
    scale: f32,
    zero: f32,
    quantiser: Quantiser,
}

/// Reads a program from its result backwards.
struct Parser<'a> {
    program: &'a Program,
    rows: &'a [Axis],
    sites: Vec<Operand>,
}

impl Parser<'_> {
    fn operands<const N: usize>(&self, func: Func, value: Reg) -> Option<[Reg; N]> {
        match &self.program.insts[value].op {
            Op::Apply(own, args) if *own == func => args[..].try_into().ok(),
            _ => None,
        }
    }

    /// `x` and `c` if the value is `func(x, c)`, and otherwise the value itself and `neutral`.
    fn or(&self, func: Func, value: Reg, neutral: f32) -> (Reg, f32) {
        self.program.with_constant(func, value).map_or((value, neutral), |(x, c)| (x, c.to_f64() as f32))
    }

    fn site(&mut self, value: Reg) -> Option<usize> {
        let Op::Load { from, lookups, .. } = &self.program.insts[value].op else { return None };
        self.sites.push((lookups.is_empty() && from.bounds.is_empty()).then(|| from.clone())?);
        Some(self.sites.len() - 1)
    }

    fn term(&mut self, value: Reg) -> Option<Term> {
        match &self.program.insts[value].op {
            Op::Const(number) => Some(Term::Number(number.to_f64())),
            Op::Load { from, .. } if self.rows.iter().any(|&axis| from.varies_along(axis)) => None,
            _ => self.site(value).map(Term::Site),
        }
    }

    /// The other operand and the term, if the value is `func` of those.
    fn with_term(&mut self, func: Func, value: Reg) -> Option<(Reg, Term)> {
        let [a, b] = self.operands(func, value)?;
        let mut orders = [(a, b), (b, a)].into_iter().take(if func == Func::Sub { 1 } else { 2 });
        orders.find_map(|(other, term)| Some((other, self.term(term)?)))
    }

    /// What a byte is the code of.
    fn quantised(&self, code: Reg) -> Option<(Reg, Quantiser)> {
        let [clamped] = self.operands(Func::Cast(DType::U8), code)?;
        let (floored, greatest) = self.or(Func::Min, clamped, f32::NAN);
        let (moved, least) = self.or(Func::Max, floored, f32::NAN);
        let (whole, zero) = self.or(Func::Add, moved, 0.0);
        let (active, scale) = self.or(Func::Div, self.operands::<1>(Func::Round, whole)?[0], 1.0);
        let (x, floor) = self.or(Func::Max, active, f32::NEG_INFINITY);
        let is_usual = (least, greatest) == (0.0, 255.0) && f32::from(zero as u8) == zero && !floor.is_nan();
        (is_usual && self.program.insts[x].dtype == DType::F32)
            .then_some((x, Quantiser { floor, scale, zero }))
    }

    /// The byte, its scale and its zero point.
    fn dequantised(&self, value: Reg) -> Option<(Reg, f32, f32)> {
        let (steps, scale) = self.or(Func::Mul, value, 1.0);
        let (converted, zero) = self.or(Func::Sub, steps, 0.0);
        let [code] = self.operands(Func::Cast(DType::F32), converted)?;
        (self.program.insts[code].dtype == DType::U8).then_some((code, scale, zero))
    }

    /// If a sum is of the product's codes and of loaded ones: what the former are the codes of, and how.
    fn residual(&mut self, sum: Reg, quantiser: Quantiser) -> Option<(Reg, Quantiser, Residual)> {
        let [a, b] = self.operands(Func::Add, sum)?;
        [(a, b), (b, a)].into_iter().find_map(|(own, other)| {
            let ((code, own_scale, own_zero), (loaded, scale, zero)) =
                (self.dequantised(own)?, self.dequantised(other)?);
            let (x, first) = self.quantised(code).filter(|(_, first)| first.zero == own_zero)?;
            Some((x, first, Residual { own_scale, site: self.site(loaded)?, scale, zero, quantiser }))
        })
    }
}

impl Requantise<Operand> {
    /// `None` unless that is all that the epilogue does.
    pub fn new(epilogue: &Program, rows: &[Axis], buffers: &[Buffer], isa: Isa) -> Option<Self> {
        let [store] = &epilogue.stores[..] else { return None };
        let mut parser =
            Parser { program: epilogue, rows, sites: vec![Operand::new(store.buffer, store.index.clone())] };
        let (x, last) = parser.quantised(store.value)?;
        let (x, quantiser, residual) =
            parser.residual(x, last).map_or((x, last, None), |(x, first, rest)| (x, first, Some(rest)));
        let (x, bias) = parser.with_term(Func::Add, x).unwrap_or((x, Term::Number(0.0)));
        let (x, factor) = parser.with_term(Func::Mul, x).unwrap_or((x, Term::Number(1.0)));
        let ([mut sum], mut addends) = (parser.operands(Func::Cast(DType::F32), x)?, Vec::new());
        while epilogue.insts[sum].op != Op::Product {
            let mut signs = [(Func::Add, 1), (Func::Sub, -1)].into_iter();
            let (sign, (rest, term)) =
                signs.find_map(|(func, sign)| Some((sign, parser.with_term(func, sum)?)))?;
            addends.push((sign, term));
            sum = rest;
        }
        let is_native = |site: &Operand| !buffers[site.buffer].dtype.is_half();
        (epilogue.insts[sum].dtype == DType::I32 && parser.sites.iter().all(is_native)).then_some(Self {
            addends,
            factor,
            bias,
            quantiser,
            residual,
            sites: parser.sites,
            isa,
        })
    }

    pub fn bind(&self, space: Space) -> Result<Requantise<Access>, Error> {
        let Self { addends, factor, bias, quantiser, residual, sites, isa } = self.clone();
        let sites = sites.iter().map(|site| space.operand(site)).collect::<Result<_, _>>()?;
        Ok(Requantise { addends, factor, bias, quantiser, residual, sites, isa })
    }
}

impl Requantise<Access> {
    /// Finishes a tile. `None`, with nothing stored, unless its rows are whole vectors that are contiguous in memory.
    pub unsafe fn run(&self, run: &Run, tile: Tile, sums: View) -> Option<()> {
        // SAFETY: the caller vouches for the tile and its sums.
        dispatch_words!(self.isa, W => W::enable(inlined!(move || unsafe { self.finish::<W>(run, tile, sums) })))
    }

    #[inline(always)]
    unsafe fn finish<W: Words>(&self, run: &Run, tile: Tile, sums: View) -> Option<()> {
        (tile.columns.is_multiple_of(W::Floats::LANES) && tile.columns <= WIDEST).then_some(())?;
        let view = |site: usize| self.sites[site].view(run.base(self.sites[site].buffer), tile);
        let contiguous = |site: usize| view(site).filter(|view| view.column == 1);
        let (to, other) = (contiguous(0)?, contiguous(self.residual.map_or(0, |residual| residual.site))?);
        // SAFETY: the caller vouches for the tile and its sums, and a term's type is that of the value it is used with.
        unsafe {
            let (mut addends, mut floats) = ([0_i32; WIDEST], [[0_f32; WIDEST]; 2]);
            for &(sign, term) in &self.addends {
                let add =
                    |total: &mut i32, addend: i32| *total = total.wrapping_add(addend.wrapping_mul(sign));
                each_column(term, view, &mut addends[..tile.columns], |number| number as i32, add)?;
            }
            for (term, floats) in [self.factor, self.bias].into_iter().zip(&mut floats) {
                each_column(
                    term,
                    view,
                    &mut floats[..tile.columns],
                    |number| number as f32,
                    |to, value| *to = value,
                )?;
            }
            let (splat, first) = (W::Floats::splat, self.quantiser);
            let own = inlined!(|row: usize, column: usize| {
                let sum = W::load(sums.at::<i32>(row, 0).add(column).cast());
                let sum = sum.add(W::load(addends.as_ptr().add(column).cast())).to_floats();
                let [factor, bias] = [&floats[0], &floats[1]].map(|floats| floats.as_ptr().add(column));
                first.steps::<W>(sum.mul(W::Floats::load(factor)).add(W::Floats::load(bias)))
            });
            match self.residual {
                None => store_codes(tile, to, first, own),
                Some(Residual { own_scale, scale, zero, quantiser, .. }) => {
                    let steps = inlined!(|row: usize, column: usize| {
                        let other =
                            W::load_bytes(other.at::<u8>(row, 0).add(column)).to_floats().sub(splat(zero));
                        quantiser.steps(
                            own(row, column).to_floats().mul(splat(own_scale)).add(other.mul(splat(scale))),
                        )
                    });
                    store_codes::<W>(tile, to, quantiser, steps)
                }
            }
        }
        Some(())
    }
}

/// Updates an element for each column with a term's value there.
#[inline(always)]
unsafe fn each_column<T: Copy>(
    term: Term,
    view: impl Fn(usize) -> Option<View>,
    elements: &mut [T],
    convert: impl Fn(f64) -> T,
    update: impl Fn(&mut T, T),
) -> Option<()> {
    let number;
    let values = match term {
        Term::Site(site) => view(site)?,
        Term::Number(value) => {
            number = convert(value);
            View::uniform(&number)
        }
    };
    for (column, element) in elements.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the view.
        update(element, unsafe { values.at::<T>(0, column).read_unaligned() });
    }
    Some(())
}

#[inline(always)]
unsafe fn store_codes<W: Words>(
    tile: Tile,
    to: View,
    quantiser: Quantiser,
    steps: impl Fn(usize, usize) -> W,
) {
    let zero = W::splat(quantiser.zero as i32);
    for row in 0..tile.rows {
        for column in (0..tile.columns / W::Floats::LANES).map(|vector| vector * W::Floats::LANES) {
            // SAFETY: the caller vouches for the tile.
            unsafe { steps(row, column).add(zero).store_bytes(to.at::<u8>(row, 0).add(column)) };
        }
    }
}

impl Quantiser {
    /// The code less the zero point. NaN has the code 0.
    #[inline(always)]
    fn steps<W: Words>(self, x: W::Floats) -> W {
        let (x, least) = (x.at_least(W::Floats::splat(self.floor)), W::Floats::splat(-self.zero));
        let steps = if self.scale == 1.0 { x } else { x.div(W::Floats::splat(self.scale)) };
        W::round(
            W::Floats::select(least.lt(steps), steps, least).at_most(W::Floats::splat(255.0 - self.zero)),
        )
    }
}
