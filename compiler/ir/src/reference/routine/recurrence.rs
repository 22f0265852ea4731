//! Recurrences, one row and one unit at a time.

use einfuse_core::{DType, Recurrence, Scalar, Sizes, Term};

pub(super) fn evaluate(recurrence: &Recurrence, args: &[&[Scalar]], sizes: &Sizes) -> Vec<Scalar> {
    let operands = recurrence.named(args);
    let [frames, batch] = [&recurrence.frames, &recurrence.batch].map(|dim| dim.eval(sizes) as usize);
    let (hidden, gates, directions) = (recurrence.units(), recurrence.gates(), recurrence.directions.len());
    let mut result = vec![Scalar::Float(0.0); recurrence.result_len().eval(sizes) as usize];
    for (d, direction) in recurrence.directions.iter().enumerate() {
        for row in 0..batch {
            let own = (d * batch + row) * hidden;
            let mut states: Vec<Vec<Scalar>> = (0..hidden)
                .map(|unit| operands.initial.iter().map(|all| all[own + unit]).collect())
                .collect();
            let length =
                operands.lengths.map_or(frames, |all| all[row].to_i64().clamp(0, frames as i64) as usize);
            for n in 0..length {
                let frame = if direction.is_reversed { length - 1 - n } else { n };
                let place = (frame * batch + row) * directions + d;
                for stage in &direction.cell {
                    let next = |unit: usize| {
                        let of_gate =
                            |outer: usize, gate| (outer * gates + stage.gates.start + gate) * hidden + unit;
                        let mut values: Vec<Scalar> = Vec::new();
                        for term in &stage.terms {
                            values.push(match term {
                                Term::Input(gate) => operands.inputs[of_gate(place, gate)],
                                Term::Product(gate) => {
                                    let weights = operands.weights[of_gate(d, gate) * hidden..].iter();
                                    let terms =
                                        weights.zip(&states).map(|(w, of)| w.to_f64() * of[0].to_f64());
                                    Scalar::Float(terms.sum())
                                }
                                Term::State(state) => states[unit][*state],
                                Term::Parameter(number) => {
                                    let all = operands.parameters.expect("the cell has parameters");
                                    all[(d * recurrence.parameters + number) * hidden + unit]
                                }
                                Term::Const(value) => *value,
                                Term::Apply(func, args) => func
                                    .eval(DType::F64, &Vec::from_iter(args.iter().map(|&arg| values[arg]))),
                            });
                        }
                        stage.states.iter().map(|&term| values[term]).collect()
                    };
                    states = (0..hidden).map(next).collect();
                }
                (0..hidden).for_each(|unit| result[place * hidden + unit] = states[unit][0]);
            }
            for (unit, states) in states.iter().enumerate() {
                for (state, &value) in states.iter().enumerate() {
                    result[(frames + state) * directions * batch * hidden + own + unit] = value;
                }
            }
        }
    }
    result
}
