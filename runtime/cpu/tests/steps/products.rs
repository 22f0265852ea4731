//! Matrix products and convolutions.

use einfuse_plan::{
    Affine, Axis, Bound, Conv, ConvPass, DType, Dim, Form, Func, Kernel, Math, Matmul, Op, Operand, Place,
    Stored, Tensor, Weight, Window,
};

use crate::case::Case;

/// Adds a product whose epilogue adds a bias and a residual, clamps them, and may scale them or store twice.
pub fn product(
    case: &mut Case,
    [batch, rows, columns, depth]: [Vec<Axis>; 4],
    a: Operand,
    b: Operand,
    math: Math,
) {
    let (dtype, all) = (math.accumulator(), [&batch[..], &rows, &columns]);
    let sum = case.program.push(dtype, Op::Product);
    let (bias, residual) = (case.load_input(dtype, &[&batch, &columns]), case.load_input(dtype, &all));
    let biased = case.apply(Func::Add, &[sum, bias]);
    let total = case.apply(Func::Add, &[biased, residual]);
    let floor = case.constant(dtype, 0.0);
    let mut active = case.apply(Func::Max, &[total, floor]);
    if let Some(func) = case.pick(&[None, Some(Func::Min), Some(Func::Mul)]) {
        let two = case.constant(dtype, 2.0);
        active = case.apply(func, &[two, active]);
    }
    case.store(active, dtype, &all);
    if case.below(2) == 0 {
        let other = case.pick(&[sum, active]);
        case.store(other, if math == Math::I8 { dtype } else { math.storage() }, &all);
    }
    let epilogue = case.take_program();
    case.step(Kernel::Matmul(Box::new(Matmul {
        paired: None,
        groups: None,
        batch,
        rows,
        columns,
        depth,
        a,
        b,
        math,
        epilogue,
        form: Form::Plain,
    })));
}

fn check_product(mut case: Case, roles: [Vec<Axis>; 4]) {
    let [batch, rows, columns, depth] = &roles;
    let math = case.pick(&[Math::F32, Math::F32, Math::F32, Math::F16, Math::Bf16, Math::F64, Math::I64]);
    let shared = case.pick(&[batch.len(), 0]);
    let (a, b_roles) =
        (case.input(math.storage(), &[batch, rows, depth]), [&batch[..shared], depth, columns]);
    let b = if case.below(2) == 0 {
        case.weight(math.storage(), &b_roles)
    } else {
        case.input(math.storage(), &b_roles)
    };
    product(&mut case, roles, a, b, math);
    case.check(1e-5, 1e-4);
}

#[test]
fn products_of_any_type_and_layout() {
    for seed in 0..300 {
        let mut case = Case::new(seed);
        let batch = case.role(&[&[], &[], &[3], &[2, 2]]);
        let rows = case.role(&[&[], &[2], &[7], &[13], &[4, 5]]);
        let columns = case.role(&[&[], &[3], &[16], &[47], &[70], &[3, 11]]);
        let depth = case.role(&[&[], &[5], &[24], &[33], &[3, 9], &[4, 2]]);
        check_product(case, [batch, rows, columns, depth]);
    }
}

#[test]
fn products_larger_than_a_cache_block() {
    let shapes: [[&[i64]; 4]; 6] = [
        [&[], &[300], &[70], &[9]],
        [&[], &[9], &[600], &[20]],
        [&[], &[8], &[66], &[1100]],
        [&[2], &[1], &[130], &[2100]],
        [&[], &[7], &[20], &[2, 1200]],
        [&[], &[7], &[20], &[30, 50]],
    ];
    for seed in 0..36 {
        let mut case = Case::new(seed);
        let roles = shapes[seed as usize / 6].map(|shape| case.axes(shape));
        check_product(case, roles);
    }
}

#[test]
fn a_few_rows_through_many_columns() {
    for seed in 0..40 {
        let mut case = Case::new(seed);
        let (batch, rows) = (case.role(&[&[], &[], &[2]]), case.role(&[&[], &[2], &[3], &[2, 2]]));
        let (columns, depth) = (case.role(&[&[128], &[3, 45], &[299]]), case.role(&[&[3], &[8], &[2, 5]]));
        check_product(case, [batch, rows, columns, depth]);
    }
}

#[test]
fn convolutions_of_any_layout() {
    for seed in 0..200 {
        let mut case = Case::new(seed);
        let (groups, inputs, outputs): (&[i64], &[i64], &[i64]) = case.pick(&[
            (&[][..], &[3][..], &[9][..]),
            (&[], &[16], &[20]),
            (&[], &[140], &[2]),
            (&[2], &[8], &[3]),
            (&[21], &[], &[]),
            (&[21], &[], &[2]),
            (&[270], &[], &[]),
        ]);
        let (stride, dilation, padding, taps) =
            (case.pick(&[1, 2]), case.pick(&[1, 2]), case.pick(&[0, 1, 3]), case.pick(&[1, 3]));
        let sides = [5, case.pick(&[6, 11])];
        let outs = sides.map(|side| (side + 2 * padding - dilation * (taps - 1) - 1) / stride + 1);
        let (pixels, batch, channels) = (case.axes(&sides), case.axes(groups), case.axes(inputs));
        let math = case.pick(&[Math::F32, Math::F32, Math::F32, Math::F16]);
        let image = case.input(math.storage(), &[&pixels, &batch, &channels]);
        case.extents[..2].copy_from_slice(&outs);
        let (window, columns) = (case.axes(&[taps, taps]), case.axes(outputs));

        let pixel = |axis: usize| {
            Affine::new(-padding, [(axis, Dim::new(stride)), (window[axis], Dim::new(dilation))])
        };
        let index = image.index.substitute(|axis| if axis < 2 { pixel(axis) } else { Affine::axis(axis) });
        let bounds = (0..2)
            .filter(|_| padding > 0)
            .map(|axis| Bound { coordinate: pixel(axis), limit: sides[axis].into() });
        let a = Operand { buffer: image.buffer, index, bounds: bounds.collect() };
        let b = case.weight(math.storage(), &[&batch, &columns, &channels, &window]);
        product(&mut case, [batch, pixels, columns, [window, channels].concat()], a, b, math);
        case.check(1e-5, 1e-4);
    }
}

#[test]
fn the_second_operand_may_be_padded() {
    for seed in 0..12 {
        let mut case = Case::new(seed);
        let [rows, columns, depth] = [9, 40, 12].map(|extent| case.axes(&[extent]));
        let a = case.input(DType::F32, &[&rows, &depth]);
        let mut b = if seed < 6 {
            case.weight(DType::F32, &[&depth, &columns])
        } else {
            case.input(DType::F32, &[&depth, &columns])
        };
        b.bounds
            .push(Bound { coordinate: Affine::axis(columns[0]) - &Affine::axis(depth[0]), limit: 20.into() });
        product(&mut case, [vec![], rows, columns, depth], a, b, Math::F32);
        case.check(1e-5, 1e-5);
    }
}

/// A 3 × 3 convolution that moves a pixel at a time, of images whose channels are contiguous.
fn small_filters(case: &mut Case, sides: [i64; 2], padding: i64, channels: [i64; 2]) {
    let scrambled = std::mem::replace(&mut case.scrambled, false);
    let (pixels, images, inputs) = (case.axes(&sides), case.role(&[&[], &[2]]), case.axes(&channels[..1]));
    let image = case.input(DType::F32, &[&images, &pixels, &inputs]);
    case.scrambled = scrambled;
    case.extents[..2].copy_from_slice(&sides.map(|side| side + 2 * padding - 2));
    let (taps, outputs) = (case.axes(&[3, 3]), case.axes(&channels[1..]));

    let pixel = |axis: usize| Affine::new(-padding, [(axis, Dim::new(1)), (taps[axis], Dim::new(1))]);
    let index = image.index.substitute(|axis| if axis < 2 { pixel(axis) } else { Affine::axis(axis) });
    let bounds = (0..2)
        .filter(|_| padding > 0)
        .map(|axis| Bound { coordinate: pixel(axis), limit: sides[axis].into() });
    let a = Operand { buffer: image.buffer, index, bounds: bounds.collect() };
    let b = case.weight(DType::F32, &[&outputs, &inputs, &taps]);
    let windows = [0, 1].map(|axis| Window {
        output: Some(axis),
        tap: Some(taps[axis]),
        stride: 1,
        dilation: 1,
        padding: Dim::new(padding),
        pixels: sides[axis].into(),
        pitch: image.index.stride(axis),
    });
    product(case, [vec![], [images, pixels].concat(), outputs, [taps, inputs].concat()], a, b, Math::F32);
    let Kernel::Matmul(kernel) = &mut case.plan.steps[0].kernel else { panic!("the step is a product") };
    kernel.form = Form::Conv(Conv { windows: windows.into(), pass: ConvPass::Forward });
}

#[test]
fn small_filters_at_any_size_and_padding() {
    let shapes = [([8, 8], [16, 16]), ([9, 8], [19, 35]), ([8, 11], [16, 70]), ([19, 17], [17, 16])];
    for seed in 0..12 {
        let (mut case, (sides, channels)) = (Case::new(seed), shapes[seed as usize / 3]);
        small_filters(&mut case, sides, seed as i64 % 3, channels);
        case.check(1e-5, 1e-5);
    }
}

#[test]
fn small_filters_keep_infinities_and_do_not_overflow_early() {
    for (seed, extremes) in [(0, [f32::INFINITY, 0.0]), (2, [f32::NAN, 0.0]), (4, [2e38, 2e38])] {
        let mut case = Case::new(seed);
        small_filters(&mut case, [6, 6], 1, [16, 16]);
        let mut image = vec![0.0; case.inputs[0].len()];
        // Neighbouring pixels, which Winograd's method adds.
        [image[14 * 16], image[15 * 16]] = extremes;
        case.inputs[0] = Tensor::vector(image);
        let Kernel::Matmul(kernel) = &case.plan.steps[0].kernel else { panic!("the step is a product") };
        let filters = &mut case.plan.buffers[kernel.b.buffer];
        filters.place = Place::Weight(Weight::Stored(Stored(Tensor::vector(vec![0.25_f32; 9 * 16 * 16]))));
        case.check(1e-5, 1e-5);
    }
}

/// Checks a convolution of 8 × 8 pixels and 19 channels, given by pixel and channel, and by filter, channel and tap.
/// All the numbers are positive, so that each output is held to its own size.
fn check_small_filters(pixel: impl Fn(usize, usize) -> f32, tap: impl Fn(usize, usize, usize) -> f32) {
    let mut case = Case::new(0);
    small_filters(&mut case, [8, 8], 1, [19, 70]);
    let uneven = |at: usize| 1.0 + (at * 7 % 11) as f32 / 13.0;
    let image = (0..case.inputs[0].len()).map(|at| pixel(at / 19, at % 19) * uneven(at));
    case.inputs[0] = Tensor::vector(image.collect());
    let filters = (0..70 * 19 * 9).map(|at| tap(at / 9 / 19, at / 9 % 19, at % 9) * uneven(at));
    let Kernel::Matmul(kernel) = &case.plan.steps[0].kernel else { panic!("the step is a product") };
    case.plan.buffers[kernel.b.buffer].place =
        Place::Weight(Weight::Stored(Stored(Tensor::vector(filters.collect()))));
    case.check(1e-5, 1e-5);
}

#[test]
fn an_outlier_spoils_no_output_that_does_not_depend_on_it() {
    for place in [0, 27, 28, 35, 36, 63] {
        for (background, weak) in [(1.0, 0.0), (0.0, 0.0), (1.0, 1e-9)] {
            let image = |pixel, channel| if (pixel, channel) == (place, 18) { 1e9 } else { background };
            // One filter sees only the centre of the outlier's channel.
            check_small_filters(
                image,
                |filter, channel, tap| {
                    if (filter, channel) == (69, 18) && tap != 4 { weak } else { 1.0 }
                },
            );
        }
    }
    // A huge tap lies over the padding, and over a channel that is blank in every other pixel.
    for huge in [0, 4, 8] {
        let image = |pixel, channel| if channel == 18 && pixel % 2 == 0 { 0.0 } else { 1.0 };
        check_small_filters(
            image,
            |filter, channel, tap| if (filter, channel, tap) == (69, 18, huge) { 1e9 } else { 1.0 },
        );
    }
}

#[test]
fn a_masked_convolution_does_not_depend_on_hidden_pixels_at_all() {
    let mut case = Case::new(0);
    small_filters(&mut case, [8, 8], 1, [16, 16]);
    let Kernel::Matmul(kernel) = &case.plan.steps[0].kernel else { panic!("the step is a product") };
    // As in a PixelCNN, an output sees only the pixels before its own.
    let filters = (0..16 * 16 * 9).map(|at| if at % 9 < 4 { 1.0 / (1 + at % 7) as f32 } else { 0.0 });
    case.plan.buffers[kernel.b.buffer].place =
        Place::Weight(Weight::Stored(Stored(Tensor::vector(filters.collect()))));
    let executable = einfuse_cpu::Engine::new(1).load(case.plan.clone().into()).unwrap();
    let [first, second] = [0.3_f32, 0.7].map(|later| {
        let image = (0..case.inputs[0].len()).map(|at| if at / 16 < 27 { 0.9 } else { later });
        case.inputs[0] = Tensor::vector(image.collect());
        case.run(&executable).unwrap()[0].scalars().take(28 * 16).collect::<Vec<_>>()
    });
    assert_eq!(first, second);
}
