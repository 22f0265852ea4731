//! Where the reference rounds, and where it does not.

use einfuse_core::{DType, Dim, Func, Sizes, Tensor};
use einfuse_ir::{Request, build_with, reference};

/// `ln 2 / ln 16 · 8`, with `f32` operands, converted to a type.
fn bucket(dtype: DType) -> f64 {
    let graph = build_with(&Request::default(), |b| {
        let x = b.input("x".into(), DType::F32, &[Dim::ONE])?;
        let log = b.unary(Func::Log, &x)?;
        let ratio = b.with_scalar(Func::Div, &log, 16_f64.ln())?;
        let scaled = b.with_scalar(Func::Mul, &ratio, 8.0)?;
        let y = b.cast(&scaled, dtype)?;
        b.output("y".into(), &y);
        Ok(())
    });
    let inputs = [("x".into(), Tensor::vector(vec![2.0_f32]))];
    reference::run(&graph.unwrap(), &Sizes::default(), &inputs).unwrap()[0].1.get(0).to_f64()
}

#[test]
fn work_that_decides_a_whole_number_is_done_in_its_own_precision() {
    assert_eq!(bucket(DType::I64), 2.0);
    assert!(bucket(DType::F32) < 2.0);
}
