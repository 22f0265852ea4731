//! Scatters in their table's memory, and outputs in their input's.

use einfuse_compiler::{Compiled, Options, Recognised};
use einfuse_cpu::Engine;
use einfuse_ir::{Builder, Coordinate, Result, Value, build_with, reference};
use einfuse_plan::{Affine, Arena, DType, Func, InPlace, Reduction, Target, Tensor};
use einfuse_testkit::{compare, random_inputs, request};
use fastrand::Rng;

use crate::harness::input;

const ROWS: i64 = 50;

/// Compiles with each output `new X` in the place of the input `X`, and checks a run.
fn checked(emit: impl Fn(&mut Builder) -> Result<()>) -> Compiled {
    let (request, options) = (request(1), Options::new(Target::Cpu));
    let recognised = Recognised::new(&request, &options, &[], |request| {
        let mut graph = build_with(request, &emit)?;
        for output in &mut graph.outputs {
            let name = output.name.to_string();
            output.in_place =
                name.strip_prefix("new ").map(|input| InPlace { input: input.into(), filled: None });
        }
        Ok(graph)
    });
    let compiled = recognised.unwrap().compile().unwrap();
    let (plan, sizes) = (&compiled.plan, &request.sizes);
    let inputs = random_inputs(&compiled.graph, sizes, 0);
    let bytes = |name| &inputs.iter().find(|input| input.0 == name).unwrap().1.bytes()[..];
    let outputs = plan.outputs.iter().map(|port| match &port.in_place {
        Some(over) => bytes(over.input).to_vec(),
        None => vec![0xff; plan.buffers[port.buffer].bytes(sizes)],
    });
    let mut outputs: Vec<Vec<u8>> = outputs.collect();
    let given: Vec<&[u8]> = plan.inputs.iter().map(|port| bytes(port.name)).collect();
    let executable = Engine::new(1).load(plan.clone()).unwrap();
    executable
        .run(sizes, &given, &mut outputs.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>())
        .unwrap();
    for (actual, (name, expected)) in
        outputs.into_iter().zip(reference::run(&compiled.graph, sizes, &inputs).unwrap())
    {
        let actual = Tensor::from_bytes(DType::F32, expected.shape().to_vec(), actual.into()).unwrap();
        let [actual, expected] = [actual, expected].map(|tensor| tensor.scalars().collect::<Vec<_>>());
        assert_eq!(compare(&actual, &expected, 1e-5), Ok(()), "{name} of\n{}", plan.to_text(sizes));
    }
    compiled
}

/// Writes the row at `position + offset`.
fn write(
    b: &mut Builder,
    table: &Value,
    row: &Value,
    at: (&Value, f64),
    fold: Option<Reduction>,
) -> Result<Value> {
    let position = Coordinate::Lookup(b.with_scalar(Func::Add, at.0, at.1)?);
    b.scatter(table, row, &[position, Coordinate::Affine(Affine::axis(1))], fold)
}

#[test]
fn a_chain_of_writes_takes_one_buffer_and_touches_only_its_rows() {
    for (name, tables) in [("new table", 0), ("copy", 1)] {
        let compiled = checked(|b| {
            let (mut table, position) =
                (input(b, "table", &[ROWS, 64])?, b.input("at".into(), DType::I64, &[])?);
            for n in 1..20 {
                let before = b.slice(&table, 0, &(n - 1).into(), &1.into(), 1)?;
                let row = b.unary(Func::Tanh, &before)?;
                table = write(b, &table, &row, (&position, n as f64), None)?;
            }
            b.output(name.into(), &table);
            Ok(())
        });
        let (plan, sizes) = (&compiled.plan, request(1).sizes);
        assert!(Arena::new(plan, &sizes).bytes < 4 * 64 * ROWS as usize);
        assert_eq!(
            plan.steps.iter().filter(|step| step.bytes(plan, &sizes) > 4 * 64 * ROWS as u64).count(),
            tables
        );
    }
}

#[test]
fn an_output_that_is_still_its_input_takes_no_step() {
    let compiled = checked(|b| input(b, "x", &[3]).map(|x| b.output("new x".into(), &x)));
    assert_eq!((compiled.plan.steps.len(), compiled.plan.inputs.len()), (0, 0));
}

#[test]
fn every_reader_sees_the_version_that_it_names() {
    for seed in 0..400 {
        checked(|b| {
            let (mut rng, position) = (Rng::with_seed(seed), b.input("at".into(), DType::I64, &[])?);
            let mut tables = vec![input(b, "x", &[4, 3])?, input(b, "y", &[4, 3])?];
            let mut rows = vec![input(b, "row", &[1, 3])?];
            let recent = |rng: &mut Rng, values: &[Value]| {
                values[rng.usize(..values.len()).max(rng.usize(..values.len()))].clone()
            };
            for _ in 0..rng.usize(1..9) {
                let (table, row) = (recent(&mut rng, &tables), recent(&mut rng, &rows));
                match rng.usize(..7) {
                    0 => rows.push(b.slice(&table, 0, &rng.i64(0..4).into(), &1.into(), 1)?),
                    1 => rows.push(b.reduce(Reduction::Sum, &table, &[0])?),
                    2 => tables.push(b.binary(Func::Mul, &table, &row)?),
                    3 => rows.push(b.binary(Func::Add, &row, &recent(&mut rng, &rows))?),
                    kind => {
                        let (offset, fold) = (f64::from(rng.u8(..3)), (kind == 4).then_some(Reduction::Sum));
                        tables.push(write(b, &table, &row, (&position, offset), fold)?);
                    }
                }
            }
            let mut outputs = [("new x", &tables), ("new y", &tables), ("table", &tables), ("seen", &rows)];
            rng.shuffle(&mut outputs);
            for (name, values) in &outputs[..rng.usize(1..=4)] {
                b.output((*name).into(), &recent(&mut rng, values));
            }
            Ok(())
        });
    }
}
