//! What a step means, a point at a time, with sums in `f64`.

use einfuse_ir::reference::evaluate_routine;
use einfuse_plan::{
    Affine, Attention, AttentionGrad, Axis, Bound, DType, FoldKind, Func, Grads, Kernel, Lookup, Loop,
    Matmul, Op, Operand, Program, Scalar, Sizes, Step,
};
use rustc_hash::FxHashMap;

/// The contents of every buffer of a plan with no dimensions.
pub struct Memory {
    pub buffers: Vec<(DType, Vec<Scalar>)>,
}

type Point = Vec<i64>;

fn value_at(affine: &Affine, point: &[i64]) -> i64 {
    affine
        .terms()
        .iter()
        .fold(affine.offset.generous(), |sum, (axis, stride)| sum + stride.generous() * point[*axis])
}

/// The points that differ from `origin` along a role, in row-major order.
fn points(step: &Step, origin: &[i64], role: &[Axis]) -> Vec<Point> {
    role.iter().fold(vec![origin.to_vec()], |points, &axis| {
        let along = |point: Point| {
            (0..step.extents[axis].generous())
                .map(move |i| [&point[..axis], &[i], &point[axis + 1..]].concat())
        };
        points.into_iter().flat_map(along).collect()
    })
}

fn is_inside(bounds: &[Bound], point: &[i64]) -> bool {
    bounds.iter().all(|bound| (0..bound.limit.generous()).contains(&value_at(&bound.coordinate, point)))
}

fn greatest(values: &[f64]) -> f64 {
    values.iter().fold(f64::NEG_INFINITY, |a, &b| if b > a || b.is_nan() { b } else { a })
}

fn sum_exp(values: &[f64]) -> f64 {
    match greatest(values) {
        f64::NEG_INFINITY => 0.0,
        f64::INFINITY => 1.0,
        max => values.iter().map(|value| (value - max).exp()).sum(),
    }
}

fn looked_up(lookups: &[Lookup], values: &[Scalar]) -> i64 {
    let part = |lookup: &Lookup| {
        values[lookup.position].to_i64().rem_euclid(lookup.extent.generous()) * lookup.stride.generous()
    };
    lookups.iter().map(part).sum()
}

fn rounded(value: Scalar, dtype: DType) -> Scalar {
    if dtype.is_float() { Scalar::Float(dtype.round(value.to_f64())) } else { value }
}

fn in_band(kernel: &Attention, key: i64, point: &[i64]) -> bool {
    kernel.band.as_ref().is_none_or(|band| {
        band.first.as_ref().is_none_or(|first| value_at(first, point) <= key)
            && band.last.as_ref().is_none_or(|last| key <= value_at(last, point))
    })
}

impl Memory {
    pub fn run(&mut self, step: &Step) {
        let origin = vec![0; step.extents.len()];
        for total in step.programs().into_iter().flat_map(|program| &program.totals) {
            for point in points(step, &origin, &total.index.axes().collect::<Vec<_>>()) {
                self.buffers[total.buffer].1[value_at(&total.index, &point) as usize] = Scalar::Float(0.0);
            }
        }
        match &step.kernel {
            Kernel::Loop(kernel) => {
                points(step, &origin, &kernel.rows).iter().for_each(|row| self.row(step, kernel, row))
            }
            Kernel::Matmul(kernel) => {
                let role = [&kernel.batch[..], &kernel.rows, &kernel.columns].concat();
                points(step, &origin, &role).iter().for_each(|point| self.product(step, kernel, point));
            }
            Kernel::Attention(kernel) => {
                let role = [&kernel.batch[..], &kernel.queries].concat();
                points(step, &origin, &role).iter().for_each(|query| self.attend(step, kernel, query));
            }
            Kernel::AttentionGrad(kernel) => self.differentiate(step, kernel),
            Kernel::Routine { routine, inputs, output } => {
                let args: Vec<&[Scalar]> = inputs.iter().map(|&input| &self.buffers[input].1[..]).collect();
                let values = evaluate_routine(routine, self.buffers[inputs[0]].0, &args, &Sizes::default());
                self.buffers[*output].1 = values;
            }
        }
    }

    fn load(&self, from: &Operand, point: &[i64], shift: i64) -> Option<Scalar> {
        is_inside(&from.bounds, point)
            .then(|| self.buffers[from.buffer].1[(value_at(&from.index, point) + shift) as usize])
    }

    /// Every value of a program, at each of the points that its reductions run over.
    fn values(&self, program: &Program, points: &[Point], sums: &[Scalar]) -> Vec<Vec<Scalar>> {
        let mut all = vec![Vec::<Scalar>::new(); points.len()];
        for inst in &program.insts {
            let column = |x: usize| all.iter().map(move |values| values[x]);
            let folded = match inst.op {
                Op::Reduce(reduction, x) => {
                    column(x).reduce(|a, b| reduction.func().eval(inst.dtype, &[a, b]))
                }
                Op::SumExp { x, .. } => {
                    Some(Scalar::Float(sum_exp(&column(x).map(Scalar::to_f64).collect::<Vec<_>>())))
                }
                _ => None,
            };
            for (values, point) in all.iter_mut().zip(points) {
                let value = match &inst.op {
                    Op::Const(value) => *value,
                    Op::Index(index) => Scalar::Int(value_at(index, point)),
                    Op::Load { from, lookups, fill } => {
                        self.load(from, point, looked_up(lookups, values)).unwrap_or(*fill)
                    }
                    Op::Apply(func, args) => {
                        let dtype = program.insts[args[args.len() - 1]].dtype;
                        func.eval(dtype, &args.iter().map(|&arg| values[arg]).collect::<Vec<_>>())
                    }
                    Op::PairedProduct => sums[1],
                    Op::Product | Op::Reduce(..) | Op::SumExp { .. } => folded.unwrap_or_else(|| sums[0]),
                };
                values.push(rounded(value, inst.dtype));
            }
        }
        all
    }

    fn execute(&mut self, program: &Program, points: &[Point], sums: &[Scalar]) {
        for (values, point) in self.values(program, points, sums).iter().zip(points) {
            for total in &program.totals {
                let sum = &mut self.buffers[total.buffer].1[value_at(&total.index, point) as usize];
                *sum = Scalar::Float(sum.to_f64() + values[total.value].to_f64());
            }
            for store in program.stores.iter().filter(|store| is_inside(&store.bounds, point)) {
                let (dtype, buffer) = &mut self.buffers[store.buffer];
                let place =
                    &mut buffer[(value_at(&store.index, point) + looked_up(&store.lookups, values)) as usize];
                let value = values[store.value];
                *place = rounded(
                    store.combine.map_or(value, |fold| fold.func().eval(dtype.computed(), &[*place, value])),
                    *dtype,
                );
            }
        }
    }

    fn row(&mut self, step: &Step, kernel: &Loop, row: &[i64]) {
        self.execute(&kernel.program, &points(step, row, &kernel.columns), &[]);
    }

    fn dot(
        &self,
        operands: [&Operand; 2],
        step: &Step,
        origin: &[i64],
        depth: &[Axis],
        dtype: DType,
    ) -> Scalar {
        let (zero, mut point) = (Scalar::of(dtype, 0.0), origin.to_vec());
        (0..step.extent(depth).generous()).fold(zero, |sum, mut position| {
            for &axis in depth {
                let extent = step.extents[axis].generous();
                (point[axis], position) = (position % extent, position / extent);
            }
            let factors = operands.map(|operand| self.load(operand, &point, 0).unwrap_or(zero));
            Func::Add.eval(dtype, &[sum, Func::Mul.eval(dtype, &factors)])
        })
    }

    fn product(&mut self, step: &Step, kernel: &Matmul, point: &[i64]) {
        let sum = |b| self.dot([&kernel.a, b], step, point, &kernel.depth, kernel.math.accumulator());
        let sums: Vec<Scalar> = [&kernel.b].into_iter().chain(&kernel.paired).map(sum).collect();
        self.execute(&kernel.epilogue, &[point.to_vec()], &sums);
    }

    fn attend(&mut self, step: &Step, kernel: &Attention, query: &[i64]) {
        let mut keys = points(step, query, &kernel.keys);
        // Of the keys in the band.
        let product = |(j, key): (i64, &Point)| {
            in_band(kernel, j, key)
                .then(|| self.dot([&kernel.q, &kernel.k], step, key, &kernel.depth, DType::F64))
        };
        let products: Vec<Option<Scalar>> = (0..).zip(&keys).map(product).collect();
        let each = |program: &Program, outside: f64| -> Vec<f64> {
            let value = |(key, product): (&Point, &Option<Scalar>)| {
                product.map_or(outside, |product| self.last(program, key, product))
            };
            keys.iter().zip(&products).map(value).collect()
        };
        let scores = each(&kernel.score, kernel.fold.hidden());
        let (max, sum) = match (greatest(&scores), kernel.fold) {
            (max, FoldKind::Max) => (max, scores.iter().filter(|&&score| score == max).count() as f64),
            (max, _) => (max, sum_exp(&scores)),
        };
        let weigh =
            |score: &f64| if kernel.fold == FoldKind::Sum { *score } else { (score - max).exp() / sum };
        let weights: Vec<f64> = scores.iter().map(weigh).collect();
        let first = scores.iter().position(|&score| score == max || score.is_nan()).unwrap();

        let mut results = vec![
            (kernel.row_max.as_ref(), Scalar::Float(max)),
            (kernel.row_log_sum.as_ref(), Scalar::Float(sum.ln())),
            (kernel.row_argmax.as_ref(), Scalar::Int(first as i64)),
        ];
        for sum in &kernel.row_sums {
            let terms = each(&sum.term, 0.0).into_iter().zip(&weights);
            let total = terms.map(|(term, weight)| if sum.is_weighted { term * weight } else { term }).sum();
            results.push((Some(&sum.to), Scalar::Float(total)));
        }
        for (to, value) in results.into_iter().filter_map(|(to, value)| Some((to?, value))) {
            self.buffers[to.buffer].1[value_at(&to.index, query) as usize] = value;
        }
        let Some(v) = &kernel.v else { return };
        for point in points(step, query, &kernel.width) {
            let term = |(key, weight): (&mut Point, &f64)| {
                kernel.width.iter().for_each(|&axis| key[axis] = point[axis]);
                weight * self.dropout(kernel, key) * self.number(v, key)
            };
            let value = if kernel.cleared.includes(max) {
                0.0
            } else {
                keys.iter_mut().zip(&weights).map(term).sum()
            };
            self.execute(&kernel.epilogue, &[point], &[Scalar::Float(value)]);
        }
    }

    fn last(&self, program: &Program, point: &Point, product: Scalar) -> f64 {
        self.values(program, std::slice::from_ref(point), &[product])[0].last().unwrap().to_f64()
    }

    fn dropout(&self, kernel: &Attention, point: &Point) -> f64 {
        kernel.dropout.as_ref().map_or(1.0, |dropout| self.last(dropout, point, Scalar::Int(0)))
    }

    fn number(&self, from: &Operand, point: &[i64]) -> f64 {
        self.load(from, point, 0).unwrap().to_f64()
    }

    fn differentiate(&mut self, step: &Step, kernel: &AttentionGrad) {
        let (forward, mut sums) = (&kernel.forward, FxHashMap::<_, f64>::default());
        let rows = [&forward.batch[..], &forward.queries].concat();
        for query in points(step, &vec![0; step.extents.len()], &rows) {
            let [max, log_sum, dot] = [&kernel.row_max, &kernel.row_log_sum, &kernel.row_dot]
                .map(|from| from.as_ref().map_or(0.0, |from| self.number(from, &query)));
            for (j, point) in (0..).zip(&points(step, &query, &forward.keys)) {
                let product = self.dot([&forward.q, &forward.k], step, point, &forward.depth, DType::F64);
                let (score, kept) =
                    (|| self.last(&forward.score, point, product), self.dropout(forward, point));
                let of_weight = kernel.output_grad.as_ref().zip(forward.v.as_ref()).map(|(grad, v)| {
                    kept * self.dot([grad, v], step, point, &forward.width, DType::F64).to_f64() - dot
                });
                let (weight, of_score) = match of_weight {
                    _ if !in_band(forward, j, point) || forward.cleared.includes(max) => (0.0, 0.0),
                    None => (0.0, 1.0),
                    Some(grad) if forward.fold == FoldKind::Sum => (score(), grad),
                    Some(grad) => {
                        let weight = if max.is_finite() { (score() - max - log_sum).exp() } else { f64::NAN };
                        (weight, weight * grad)
                    }
                };
                let times = |slope: f64| if of_score == 0.0 { 0.0 } else { of_score * slope };
                let chained = |slope| times(self.last(slope, point, product));
                let values =
                    self.values(&kernel.reductions, std::slice::from_ref(point), &[product]).remove(0);
                for to in kernel.reductions.writes() {
                    let at = value_at(&to.index, point) + looked_up(&to.lookups, &values);
                    let before = self.buffers[to.buffer].1[at as usize].to_f64();
                    *sums.entry((to.buffer, at)).or_insert(before) += times(values[to.value].to_f64());
                }
                let mut add = |to: Option<&Operand>, factor: f64, by: Option<&Operand>, role: &[Axis]| {
                    let Some(to) = to else { return };
                    for point in points(step, point, role) {
                        let term = factor * by.map_or(1.0, |by| self.number(by, &point));
                        *sums.entry((to.buffer, value_at(&to.index, &point))).or_default() += term;
                    }
                };
                match &kernel.grads {
                    Grads::Queries { q, operands } => {
                        add(q.as_ref(), chained(&kernel.slope), Some(&forward.k), &forward.depth);
                        operands.iter().for_each(|(slope, to)| add(Some(to), chained(slope), None, &[]));
                    }
                    Grads::Keys { k, v } => {
                        add(k.as_ref(), chained(&kernel.slope), Some(&forward.q), &forward.depth);
                        add(v.as_ref(), weight * kept, kernel.output_grad.as_ref(), &forward.width);
                    }
                }
            }
        }
        for ((buffer, at), sum) in sums {
            let (dtype, values) = &mut self.buffers[buffer];
            values[at as usize] = rounded(Scalar::Float(sum), *dtype);
        }
    }
}
