//! Sessions: shapes as they come, and inputs that are wrong.

use einfuse::{DType, Device, Error, Model, Session, SessionOptions, Shapes, Tensor};

use crate::fuzz::author::{Draft, ints};
use crate::{counting, on_cpu, onnx, values};

const ROW_SUMS: &str = "dim rows, heads, width, scale = 1
input X: f32[rows, heads*width]
input B: f32[rows, heads]
index i < rows, h < heads, e < width
output Y[i, h] = sum(e) X[i, h*width + e] + scale * B[i, h]";

fn row_sums() -> Session {
    on_cpu(&Model::from_ein(ROW_SUMS).unwrap())
}

#[test]
fn dimensions_are_solved_from_products() {
    let session = row_sums();
    let outputs = session.run([("X", counting(&[1, 6])), ("B", counting(&[1, 2]))]).unwrap();
    assert_eq!(values(&outputs["Y"]), [3.0, 13.0]);
    let outputs = session.run([("B", counting(&[2, 1])), ("X", counting(&[2, 2]))]).unwrap();
    assert_eq!((values(&outputs["Y"]), session.counters().plans_made), (vec![1.0, 6.0], 1));
}

#[test]
fn dimensions_are_solved_from_squares_and_differences() {
    let model = Model::from_ein("dim a, b\ninput X: f32[a*a + 1, 10 - b]\noutput Y = 100 * a + b").unwrap();
    assert_eq!(values(&on_cpu(&model).run([("X", counting(&[50, 4]))]).unwrap()["Y"]), [706.0]);
}

#[test]
fn equal_products_of_dimensions_share_a_plan_while_their_factors_agree() {
    let draft = Draft::new(&["p = Reshape(x, flat)", "q = Reshape(z, flat)", "y = Add(p, q)"]);
    let draft =
        draft.input("x", DType::F32, "a, b").input("z", DType::F32, "c, d").weight("flat", ints(&[-1]));
    let session = on_cpu(&Model::from_onnx(draft.bytes()).unwrap());
    for (x, z, plans) in [([2, 3], [2, 3], 1), ([4, 5], [4, 5], 1), ([2, 6], [3, 4], 2), ([7, 2], [7, 2], 2)]
    {
        let outputs = session.run([("x", counting(&x)), ("z", counting(&z))]).unwrap();
        assert!(values(&outputs["y"]).into_iter().eq((0..x[0] * x[1]).map(|n| 2.0 * n as f64)));
        assert_eq!(session.counters().plans_made, plans);
    }
    assert!(session.run([("x", counting(&[2, 3])), ("z", counting(&[2, 4]))]).is_err());
}

#[test]
fn lengths_that_are_products_of_differences_can_be_rearranged() {
    // The lengths are (h − 2)·(w − 2), and then (h − a)·(w − b), whose sign no single guard shows.
    for starts in ["starts = Identity(twos)", "starts = Shape(corner)"] {
        let cut = [starts, "inner = Slice(x, starts, ends, axes)", "image = Abs(inner)"];
        let draft = Draft::new(&[&cut[..], &["y = Transpose(image) perm=[0,2,3,1]"]].concat());
        let draft = draft.input("x", DType::F32, "n, 2, h, w").input("corner", DType::F32, "a, b");
        let draft = draft.weight("twos", ints(&[2, 2])).weight("ends", ints(&[i64::MAX; 2]));
        let draft = draft.weight("axes", ints(&[2, 3]));
        let session = on_cpu(&Model::from_onnx(draft.bytes()).unwrap());
        for [n, h, w] in [[2, 4, 5], [3, 6, 4]] {
            let outputs =
                session.run([("x", counting(&[n, 2, h, w])), ("corner", counting(&[2, 2]))]).unwrap();
            let pixels = (0..n * h * w).filter(|at| at / w % h >= 2 && at % w >= 2);
            let expected = pixels.flat_map(|at| [0, 1].map(|channel| at + (at / (h * w) + channel) * h * w));
            assert_eq!(values(&outputs["y"]), expected.map(|at| at as f64).collect::<Vec<_>>());
        }
        assert_eq!(session.counters().plans_made, 1);
    }
}

#[test]
fn an_option_overrides_the_models_value() {
    let options = SessionOptions::new().device(Device::Cpu).dim("scale", 10);
    let session = Session::with_options(&Model::from_ein(ROW_SUMS).unwrap(), &options).unwrap();
    assert_eq!(
        values(&session.run([("X", counting(&[1, 2])), ("B", counting(&[1, 2]))]).unwrap()["Y"]),
        [0.0, 11.0]
    );
}

#[test]
fn an_empty_input_gives_an_empty_output() {
    let outputs = row_sums().run([("X", counting(&[0, 6])), ("B", counting(&[0, 2]))]).unwrap();
    assert_eq!(outputs["Y"].shape(), [0, 2]);
}

#[test]
fn bad_inputs_are_named() {
    let session = row_sums();
    let x = |shape: &[usize]| ("X", counting(shape));
    let b = ("B", counting(&[2, 3]));
    let wrong = [
        vec![x(&[2, 6])],
        vec![("x", counting(&[2, 6])), b.clone()],
        vec![b.clone(), b.clone()],
        vec![("X", Tensor::zeros(DType::I64, [2, 6]).unwrap()), b.clone()],
        vec![x(&[12]), b.clone()],
        vec![x(&[5, 6]), b.clone()],
        vec![x(&[2, 7]), b.clone()],
    ];
    let mut messages = wrong.map(|inputs| session.run(inputs).unwrap_err().to_string()).to_vec();
    for shapes in [
        Shapes::new().shape("X", [2, 6]),
        Shapes::new().dim("row", 2),
        Shapes::new().dim("rows", 3).inputs([b]),
    ] {
        messages.push(session.prepare(&shapes).unwrap_err().to_string());
    }
    insta::assert_snapshot!(messages.join("\n"));
    assert_eq!(session.counters().plans_made, 0);
}

#[test]
fn an_index_out_of_range_is_an_error_and_random_ones_are_in_range() {
    let model = Model::from_ein(
        "dim n\ninput T: f32[3]\ninput P, mask: i64[n]\nindex i < n\noutput Y[i] = T[P[i]] * mask[i]",
    );
    let session = on_cpu(&model.unwrap());
    let plan = session.plan(&Shapes::new().dim("n", 200)).unwrap();
    let mut inputs = plan.random_inputs(0).unwrap();
    let positions = values(&inputs["P"]);
    assert!(
        [0.0, 1.0, 2.0].iter().all(|row| positions.contains(row)) && positions.iter().all(|&row| row < 3.0)
    );
    assert_eq!(values(&inputs["mask"]), [1.0; 200]);
    assert_eq!(values(&plan.random_inputs(0).unwrap()["P"]), positions);
    assert_ne!(values(&plan.random_inputs(1).unwrap()["P"]), positions);

    inputs.insert("P", Tensor::new([200], vec![3_i64; 200]).unwrap());
    assert!(matches!(session.run(&inputs), Err(Error::IndexOutOfRange(message)) if message.contains("`Y`")));
    assert!(matches!(plan.reference(&inputs), Err(Error::IndexOutOfRange(_))));
}

#[test]
fn plans_follow_inputs_that_decide_shapes_and_are_bounded() {
    let model = Model::from_onnx(onnx::reshaping("y")).unwrap();
    let session =
        Session::with_options(&model, &SessionOptions::new().device(Device::Cpu).max_plans(2)).unwrap();
    let plans_made = [2, 3, 2, 4, 2, 3].map(|rows| {
        let shape = Tensor::new([2], vec![rows as i64, -1]).unwrap();
        let outputs = session.run([("x", counting(&[12])), ("shape", shape)]).unwrap();
        assert_eq!(outputs["y"].shape(), [rows, 12 / rows]);
        session.counters().plans_made
    });
    assert_eq!((plans_made, session.counters().plans_kept), ([1, 2, 2, 3, 3, 4], 2));
    assert!(matches!(session.prepare(&Shapes::new().dim("length", 12)), Err(Error::NeedsValues { .. })));
}

#[test]
fn any_tensor_of_an_onnx_model_can_be_an_output() {
    let model = Model::from_onnx(onnx::reshaping("y")).unwrap().select_outputs(["negated"]).unwrap();
    let outputs = on_cpu(&model)
        .run([("x", counting(&[3])), ("shape", Tensor::zeros(DType::I64, [2]).unwrap())])
        .unwrap();
    assert_eq!(values(&outputs["negated"]), [0.0, -1.0, -2.0]);
}

#[test]
fn threads_share_a_session_and_keep_their_outputs() {
    let session = row_sums();
    std::thread::scope(|scope| {
        for width in 1..=8 {
            let session = &session;
            scope.spawn(move || {
                let run = |rows| {
                    session.run([
                        ("X", counting(&[rows, width])),
                        ("B", Tensor::zeros(DType::F32, [rows, 1]).unwrap()),
                    ])
                };
                for outputs in (1..40).map(run).collect::<Vec<_>>() {
                    let sums = values(&outputs.unwrap()["Y"]);
                    let expected =
                        (0..sums.len()).map(|row| (row * width..(row + 1) * width).sum::<usize>() as f64);
                    assert_eq!(sums, expected.collect::<Vec<_>>());
                }
            });
        }
    });
    assert_eq!((session.counters().plans_made, session.counters().runs), (1, 8 * 39));
}

#[test]
fn tensors_check_what_they_are_given() {
    let message = |result: einfuse::Result<Tensor>| result.unwrap_err().to_string();
    assert_eq!(message(Tensor::new([2, 2], vec![1_u8; 3])), "3 elements do not fit the shape [2, 2]");
    assert_eq!(
        message(Tensor::from_bytes(DType::F32, [2], [0; 7])),
        "a tensor of f32[2] takes 8 bytes, not 7"
    );
    assert!(message(Tensor::zeros(DType::F32, [usize::MAX, 2, 0])).contains("too large"));
    assert!(counting(&[2]).values::<i64>().is_err());
    assert_eq!(*Tensor::from_bytes(DType::Bool, [2], [0, 255]).unwrap().bytes().unwrap(), [0, 1]);
    assert_eq!(values(&Tensor::scalar(u64::MAX)), [2_f64.powi(64)]);
}

#[test]
fn a_run_can_be_stopped_between_steps() {
    let program = "input X: f32[4, 4]\nindex i, j, k < 4\nT[i, j] = sum(k) X[i, k] * X[k, j]
output Y[i, j] = sum(k) T[i, k] * T[k, j]";
    let session = on_cpu(&Model::from_ein(program).unwrap());
    let run = || session.run([("X", Tensor::new([4, 4], vec![1.0_f32; 16]).unwrap())]);
    let mut answers = [false, true].into_iter();
    assert!(matches!(einfuse::interruptible(move || answers.next().unwrap(), run), Err(Error::Interrupted)));
    assert_eq!(values(&run().unwrap()["Y"]), [64.0; 16]);
}
