//! An image that is channels-last stays so.

use einfuse_core::{DType, Dim, Scalar, Sizes, Tensor};
use einfuse_ir::{Builder, ConvAxis, Graph, Op, Request, Result, Value, build_with, reference};

const CHANNELS: i64 = 3;

fn shape<const N: usize>(extents: [i64; N]) -> [Dim; N] {
    extents.map(Dim::new)
}

/// Applies `change` to a channels-last image of 4 pixels that has been upsampled to 8, and then sums its channels
/// by a convolution. Gives that convolution's channel stride, and its results.
fn convolve_after(change: impl Fn(&mut Builder, Value) -> Result<Value>) -> (Dim, Vec<f64>) {
    let graph: Graph = build_with(&Request::default(), |b| {
        let stored = b.input("x".into(), DType::F32, &shape([1, 4, 1, CHANNELS]))?;
        let doubled = b.broadcast(&stored, &shape([1, 4, 2, CHANNELS]))?;
        let moved = b.transpose(&doubled, &[0, 3, 1, 2])?;
        let image = b.reshape(&moved, &shape([1, CHANNELS, 8]))?;
        let image = change(b, image)?;
        let filter = b.full(DType::F32, Scalar::Float(1.0), &[Dim::ONE, image.shape[1].clone(), Dim::ONE])?;
        let y = b.conv(&image, &filter, 1, &[ConvAxis { stride: 1, dilation: 1, padding: (0, 0) }])?;
        b.output("y".into(), &y);
        Ok(())
    })
    .unwrap();
    let stride = graph.live().into_iter().find_map(|id| match &graph[id].op {
        Op::Contract(product) => Some(product.reads[0].index.stride(product.extents.len() - 1)),
        _ => None,
    });
    let x = Tensor::vector((0..12_u8).map(f32::from).collect());
    let outputs = reference::run(&graph, &Sizes::default(), &[("x".into(), x)]).unwrap();
    (stride.unwrap(), outputs[0].1.scalars().map(Scalar::to_f64).collect())
}

const SUMS: [f64; 8] = [3.0, 3.0, 12.0, 12.0, 21.0, 21.0, 30.0, 30.0];

#[test]
fn after_upsampling() {
    assert_eq!(convolve_after(|_, image| Ok(image)), (Dim::ONE, SUMS.into()));
}

#[test]
fn after_joining_and_padding() {
    let joined = convolve_after(|b, image| b.concat(&[image.clone(), image], 1));
    assert_eq!(joined, (Dim::ONE, SUMS.map(|sum| 2.0 * sum).into()));
    let amounts = [0, 0, 1].map(|before| (Dim::new(before), Dim::ZERO));
    let padded = convolve_after(|b, image| b.pad(&image, &amounts, Scalar::Float(0.0)));
    assert_eq!(padded, (Dim::ONE, [&[0.0], &SUMS[..]].concat()));
}

#[test]
fn after_resampling() {
    let resampled = convolve_after(|b, image| {
        let positions = b.constant(&Tensor::vector(vec![7_i64, 0, 2]));
        b.resample(&image, &[(2, positions)])
    });
    assert_eq!(resampled, (Dim::ONE, vec![30.0, 3.0, 12.0]));
}
