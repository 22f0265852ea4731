//! Convolution, pooling and resampling.

use crate::author::*;

#[test]
fn automatic_padding_puts_the_odd_pixel_on_the_stated_side() {
    let inputs = [counting(&[1, 1, 3]), floats(&[1, 1, 2], &[1.0, 10.0]), floats(&[1], &[0.5])];
    assert_close(&apply("y = Conv(x, w, b) auto_pad=SAME_UPPER", &inputs), &[1, 1, 3], &[10.5, 21.5, 2.5]);
    assert_close(&apply("y = Conv(x, w, b) auto_pad=SAME_LOWER", &inputs), &[1, 1, 3], &[0.5, 10.5, 21.5]);
}

#[test]
fn a_transposed_convolution_spreads_each_pixel_over_its_taps() {
    // Two groups, each from one channel to two; the second axis has 3 pixels, 2 taps and stride 2.
    for (taps, stride, dilation, crop) in
        [(3, 1, 2, 1), (4, 2, 1, 1), (3, 2, 1, 0), (2, 3, 1, 0), (3, 2, 3, 2)]
    {
        let (x, w) = (noise(&[1, 2, 4, 3], 1), noise(&[2, 2, taps, 2], 2));
        let extra = stride - 1;
        let (rows, columns) = (3 * stride + (taps - 1) * dilation + 1 + extra - crop, 6);
        let mut expected = vec![0.0; 4 * rows * columns];
        for (i, pixel) in values(&x).into_iter().enumerate() {
            let (group, row, column) = (i / 12, i / 3 % 4, i % 3);
            for (j, weight) in values(&w)[group * taps * 4..][..taps * 4].iter().enumerate() {
                let channel = group * 2 + j / (taps * 2);
                if let Some(row) = (row * stride + j / 2 % taps * dilation).checked_sub(crop) {
                    expected[(channel * rows + row) * columns + column * 2 + j % 2] += pixel * weight;
                }
            }
        }
        let node = format!(
            "y = ConvTranspose(x, w) group=2 strides=[{stride},2] dilations=[{dilation},1] pads=[{crop},0,0,0] \
             output_padding=[{extra},0]"
        );
        assert_close(&apply(&node, &[x, w]), &[1, 4, rows, columns], &expected);
    }
}

#[test]
fn a_transposed_convolution_takes_an_infinity_only_where_its_taps_go() {
    for (taps, stride, dilation) in [(3, 2, 1), (1, 2, 1), (5, 3, 1), (3, 2, 3), (3, 4, 2), (2, 2, 2)] {
        let inputs =
            [floats(&[1, 1, 3], &[1.0, f64::INFINITY, 1.0]), floats(&[1, 1, taps], &vec![1.0; taps])];
        let mut expected = vec![0.0; 2 * stride + (taps - 1) * dilation + 1];
        for (pixel, value) in values(&inputs[0]).into_iter().enumerate() {
            (0..taps).for_each(|tap| expected[pixel * stride + tap * dilation] += value);
        }
        let node = format!("y = ConvTranspose(x, w) strides=[{stride}] dilations=[{dilation}]");
        assert_eq!(values(&apply(&node, &inputs)), expected, "{node}");
    }
}

#[test]
fn a_causal_convolution_carries_its_state() {
    let inputs =
        [counting(&[1, 1, 2]), floats(&[1, 1, 3], &[100.0, 10.0, 1.0]), floats(&[1, 1, 2], &[7.0, 8.0])];
    let outputs = try_apply("y, state = CausalConvWithState(x, w, , past)", &inputs).unwrap();
    assert_eq!(outputs.iter().map(values).collect::<Vec<_>>(), [[780.0, 801.0], [0.0, 1.0]]);
}

#[test]
fn averages_count_padding_as_asked_and_never_the_overhang() {
    let x = [floats(&[1, 1, 4], &[3.0, 6.0, 9.0, 12.0])];
    let pool = "y = AveragePool(x) kernel_shape=[3] strides=[2] pads=[1,1] ceil_mode=1";
    assert_close(&apply(pool, &x), &[1, 1, 3], &[4.5, 9.0, 12.0]);
    assert_close(&apply(&format!("{pool} count_include_pad=1"), &x), &[1, 1, 3], &[3.0, 9.0, 6.0]);
    let dilated = format!("{pool} count_include_pad=1 dilations=[2]");
    assert_refused(try_apply(&dilated, &x), &["disagree on its divisor"]);
}

#[test]
fn max_pooling_ignores_padding_and_can_be_undone() {
    let x = floats(&[1, 2, 3], &[-INF, -2.0, -3.0, -4.0, -5.0, -5.0]);
    let pooled = try_apply("y, at = MaxPool(x) kernel_shape=[2] strides=[2] pads=[1,0]", &[x]).unwrap();
    assert_close(&pooled[0], &[1, 2, 2], &[-INF, -2.0, -4.0, -5.0]);
    assert_close(&pooled[1], &[1, 2, 2], &[0.0, 1.0, 3.0, 4.0]);
    let unpooled = apply("y = MaxUnpool(x, at) kernel_shape=[2] strides=[2] pads=[1,0]", &pooled);
    assert_close(&unpooled, &[1, 2, 3], &[-INF, -2.0, 0.0, -4.0, -5.0, 0.0]);
}

#[test]
fn resizing() {
    let resize = |attributes: &str, from: usize, to: usize, expected: &[f64]| {
        let y = apply(
            &format!("y = Resize(x, , , sizes) {attributes}"),
            &[counting(&[from]), ints(&[to as i64])],
        );
        assert_close(&y, &[to], expected);
    };
    resize("", 2, 4, &[0.0, 0.0, 1.0, 1.0]);
    resize("nearest_mode=floor", 2, 4, &[0.0, 0.0, 0.0, 1.0]);
    resize("nearest_mode=floor coordinate_transformation_mode=asymmetric", 5, 3, &[0.0, 1.0, 3.0]);
    resize("mode=linear", 2, 4, &[0.0, 0.25, 0.75, 1.0]);
    resize("mode=linear coordinate_transformation_mode=align_corners", 2, 3, &[0.0, 0.5, 1.0]);
    resize("mode=cubic", 2, 4, &[-0.105_468_75, 0.226_562_5, 0.773_437_5, 1.105_468_75]);
    resize("mode=linear antialias=1 exclude_outside=1", 6, 2, &[1.25, 3.75]);
}

#[test]
fn nearest_pixels_under_a_fractional_scale() {
    let pixels = |attributes: &str, opset: i64, length: usize, scale: f64| {
        let node = format!("y = Resize(x, {}scales) {attributes}", if opset < 11 { "" } else { ", " });
        let draft = Draft::new(&[&node]).opset(opset).weight("scales", floats(&[1], &[scale]));
        values(&draft.run(&[("x", counting(&[length]))]).unwrap()[0])
    };
    let floor = "nearest_mode=floor coordinate_transformation_mode=asymmetric";
    assert_eq!(pixels(floor, 19, 20, 0.2), [0.0, 5.0, 10.0, 15.0]);
    assert_eq!(pixels("nearest_mode=round_prefer_ceil", 19, 30, 0.1), [5.0, 15.0, 25.0]);
    assert_eq!(pixels(floor, 19, 4, 1.2), [0.0, 1.0, 2.0, 3.0]);
    assert_eq!(pixels("", 10, 5, 0.6), [0.0, 2.0, 4.0]);
    assert_eq!(pixels("", 10, 2, 1.5), [0.0, 0.0, 1.0]);
}

#[test]
fn sampling_outside_an_image() {
    let inputs = [floats(&[1, 1, 3], &[1.0, 2.0, 4.0]), floats(&[1, 3, 1], &[0.5, 1.5, -2.0])];
    for (padding, expected) in
        [("zeros", [3.0, 2.0, 0.0]), ("border", [3.0, 4.0, 1.0]), ("reflection", [3.0, 3.0, 2.0])]
    {
        let y = apply(&format!("y = GridSample(x, grid) align_corners=1 padding_mode={padding}"), &inputs);
        assert_close(&y, &[1, 1, 3], &expected);
    }
}

#[test]
fn an_identity_grid_samples_each_pixel() {
    let draft = Draft::new(&[
        "size = Shape(x)",
        "grid = AffineGrid(theta, size)",
        "y = GridSample(x, grid) mode=cubic",
    ]);
    let (x, theta) = (noise(&[1, 2, 3, 4], 0), floats(&[1, 2, 3], &[1.0, 0.0, 0.0, 0.0, 1.0, 0.0]));
    assert_close(&draft.run(&[("x", x.clone()), ("theta", theta)]).unwrap()[0], x.shape(), &values(&x));
}

#[test]
fn overlapping_columns_add_up() {
    let y = apply("y = Col2Im(x, image, block) pads=[1,0]", &[counting(&[1, 2, 3]), ints(&[3]), ints(&[2])]);
    assert_close(&y, &[1, 1, 3], &[4.0, 6.0, 5.0]);
}
