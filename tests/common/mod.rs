//! What both test binaries use.

pub mod families;
pub mod state;
pub mod training;

use einfuse::{Model, Session, Shapes, Tensor, Tensors};

/// Fails on a NaN, and unless the error's norm is within `tolerance` of the expected norm.
#[track_caller]
pub fn assert_close(what: &str, actual: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(actual.shape(), expected.shape(), "{what}");
    let pairs = actual.iter_f64().unwrap().zip(expected.iter_f64().unwrap());
    let (error, norm) =
        pairs.fold((0.0, 0.0), |(error, norm), (a, e)| (error + (a - e).powi(2), norm + e * e));
    assert!(
        error.sqrt() <= tolerance * f64::sqrt(norm),
        "{what}: relative error {:e}",
        (error / norm).sqrt()
    );
}

/// Runs the session, and holds its outputs to the float64 reference.
#[track_caller]
pub fn run_checked(what: &str, session: &Session, inputs: &Tensors) -> Tensors {
    let plan = session.plan(&Shapes::new().inputs(inputs)).unwrap_or_else(|error| panic!("{what}: {error}"));
    let outputs = session.run(inputs).unwrap_or_else(|error| panic!("{what}: {error}"));
    for (name, expected) in &plan.reference(inputs).unwrap() {
        assert_close(&format!("{what}, `{name}`"), &outputs[name], expected, plan.tolerance());
    }
    outputs
}

/// Reads a few elements from all over a tensor of more than 2³¹, by a stride, a lookup and a padded window.
pub fn check_far_reads(open: &dyn Fn(&Model) -> Session) {
    const PITCH: usize = (1 << 28) + 1;
    let program = "dim pitch\ninput X: u8[8*pitch + 4] pad 0\ninput P: i64[2]\nindex i < 9, j < 2, k < 3
        output strided[i] = X[i*pitch], looked_up[j] = X[P[j]], window[i] = sum(k) X[i*pitch + 3*k]";
    let mut bytes = vec![0_u8; 8 * PITCH + 4];
    (1..=9).for_each(|n| bytes[usize::from(n - 1) * PITCH] = n);
    bytes[8 * PITCH + 3] = 100;
    let positions = Tensor::new([2], vec![8 * PITCH as i64 + 3, 8 * PITCH as i64]).unwrap();
    let inputs = [("X", Tensor::new([bytes.len()], bytes).unwrap()), ("P", positions)];
    let outputs = open(&Model::from_ein(program).unwrap()).run(inputs).unwrap();
    let read = |name: &str| outputs[name].values::<u8>().unwrap().into_owned();
    assert_eq!(read("strided"), [1, 2, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(read("looked_up"), [100, 9]);
    assert_eq!(read("window"), [1, 2, 3, 4, 5, 6, 7, 8, 109]);
}
