//! Lists the routes that a convolution could take, best first.

use std::sync::Arc;

use einfuse_plan::{
    Activation, Affine, BufferId, Conv, DType, Func, LinearEpilogue, Math, Matmul, Plan, Step,
};

use super::chain;
use super::fusion::{IMAGE, Layout, SUM, Shape};
use super::geometry::Geometry;
use super::route::ConvRoute;
use crate::cudnn::graph::Mode;
use crate::error::Refusal;
use crate::schedule::describe_epilogue;
use crate::steps::is_ordinary;

/// The ways to run a convolution in cuDNN. If there are none, the result is a refusal, not an empty list.
pub(crate) fn routes(
    plan: &Plan,
    step: &Step,
    product: &Matmul,
    conv: &Conv,
) -> Result<Vec<ConvRoute>, Refusal> {
    if product.math.accumulator() != DType::F32 {
        return Err(format!("it is not used for {}", product.math.name()));
    }
    if !is_ordinary(product) {
        return Err("it cannot store a part of its result, or sum it".into());
    }
    let geometry = Arc::new(Geometry::new(step, product, conv)?);
    let dtype_of = |buffer: BufferId| plan.buffers[buffer].dtype;
    // Precompiled engines have one type for operands and result. A result that is kept in f32 alone must not pass
    // through 16 bits, where it could overflow; TF32 is as precise as either 16-bit type.
    let stays_wide =
        product.epilogue.stores.iter().all(|store| dtype_of(store.buffer) != product.math.storage());
    let dtype = if stays_wide { DType::F32 } else { product.math.storage() };
    let start =
        |dtype| ConvRoute::new(plan, product, &geometry, layout(plan, product, &geometry, dtype), dtype);

    let mut routes = Vec::from_iter(precompiled(start(dtype), product));
    // A compiled engine serves one shape, and new sizes must compile nothing. They all use tensor cores, which a
    // depthwise convolution cannot fill.
    if geometry.is_static() && product.math != Math::F32 && !geometry.is_depthwise() && !geometry.finds_filter
    {
        // These engines can write f32 from 16-bit operands, which beats widening the image.
        let would_widen = dtype != dtype_of(product.a.buffer) && dtype == DType::F32;
        let operands = if would_widen { product.math.storage() } else { dtype };
        let route =
            compiled(ConvRoute::new(plan, product, &geometry, Layout::ChannelsLast, operands), product);
        routes.splice(if would_widen { 0..0 } else { routes.len()..routes.len() }, route);
    }
    // Where a route is the bare convolution already, another has no better chance.
    if routes.iter().all(|route| !route.fusion.pointwise.is_empty()) {
        let mut route = start(dtype);
        route.finish_apart(&product.epilogue);
        route.finish = "a pointwise kernel after it does the epilogue".into();
        routes.push(route);
    }
    Ok(routes)
}

/// Channels last, which tensor cores want, unless the other layout saves a copy on both sides.
fn layout(plan: &Plan, product: &Matmul, geometry: &Geometry, dtype: DType) -> Layout {
    let suits = |layout| {
        let fits = |buffer: BufferId, index: &Affine, shape| {
            plan.buffers[buffer].dtype == dtype && geometry.is_packed(index, dtype, shape, layout)
        };
        fits(geometry.image.buffer, &geometry.image.index, Shape::Image)
            && match geometry.finds_filter {
                true => fits(product.b.buffer, &product.b.index, Shape::Result),
                false => product
                    .epilogue
                    .stores
                    .iter()
                    .all(|store| fits(store.buffer, &store.index, Shape::Result)),
            }
    };
    if suits(Layout::ChannelsFirst) && !suits(Layout::ChannelsLast) {
        Layout::ChannelsFirst
    } else {
        Layout::ChannelsLast
    }
}

/// The graph must be just so: z before the bias, a bias whenever there is anything, and one type throughout.
fn precompiled(mut route: ConvRoute, product: &Matmul) -> Option<ConvRoute> {
    let dtype = route.fusion.tensors[IMAGE].dtype;
    let [store] = &product.epilogue.stores[..] else { return None };
    let epilogue = LinearEpilogue::of(&product.epilogue, store.value, dtype)?;
    let pattern = epilogue.bias_and_residual(&product.rows)?;
    let has_relu = epilogue.activation == Some(Activation::RELU);
    (has_relu || epilogue.activation.is_none()).then_some(())?;
    let has_epilogue = has_relu || !epilogue.addends.is_empty();
    // cuDNN's depthwise kernels have no epilogue: asked for one, it falls back on its slowest engine.
    let is_bare = route.geometry.is_depthwise() || route.geometry.finds_filter;
    if route.frame.dtype(store.buffer) != dtype || (is_bare && has_epilogue) {
        return None;
    }
    let mut value = SUM;
    if let Some((alpha, beta, z)) = pattern.blend {
        let z = route.read_in_place(Shape::Result, dtype, z)?;
        value = route.apply_scaled(Mode::Apply(Func::Add), value, Some(z), [alpha, beta]);
    }
    if has_epilogue {
        let bias = route.read(Shape::Channels, dtype, &pattern.bias);
        value = route.apply(Mode::Apply(Func::Add), value, Some(bias));
    }
    if has_relu {
        value = route.apply(Mode::Relu, value, None);
    }
    route.store(value, store)?;

    let parts =
        [(pattern.blend.is_some(), "residual"), (!pattern.bias.is_empty(), "bias"), (has_relu, "ReLU")];
    route.finish = describe_epilogue(parts);
    Some(route)
}

fn compiled(mut route: ConvRoute, product: &Matmul) -> Option<ConvRoute> {
    chain::append(&mut route, &product.epilogue)?;
    route.fusion.is_compiled = true;
    route.finish = "the epilogue is compiled into the same call".into();
    Some(route)
}
