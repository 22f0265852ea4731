//! The real cuDNN builds our graphs for a GPU that is not there. That shows it accepts them, not what they compute.

use std::process::Command;

use einfuse_cuda::consult_cudnn;
use einfuse_plan::{DType, Dim, Math, Plan, Sizes, Tensor};
use einfuse_testkit::{LENGTH, respell};

use super::{attention, compile, layers, resnet, route_of, sizes};

/// How each convolution or attention would run. It fails if one is declined.
fn routes(plan: &Plan, sizes: &Sizes, capability: u32) -> Vec<String> {
    // Waits for the environment to be set.
    crate::harness::options(1);
    let verdicts = consult_cudnn(plan, sizes, capability).unwrap_or_else(|error| panic!("{error}"));
    let accepted = verdicts.into_iter().map(|verdict| {
        verdict
            .outcome
            .unwrap_or_else(|reason| panic!("sm_{capability}: {reason}: {:?}", plan.steps[verdict.step]))
    });
    accepted.collect()
}

#[test]
#[ignore = "needs cuDNN"]
fn each_layer_takes_the_route_that_it_takes_on_the_simulator() {
    for (layer, route) in layers::precompiled() {
        for capability in [80, 90] {
            let routes = routes(&layer.compile().plan, &sizes(3), capability);
            // Where there is a driver, cuDNN can also compile what it has no kernel for.
            let does_more = route.contains("after it") && routes[0].contains("compiled into");
            // TF32 is a licence, which the heuristics may not use on a small layer.
            let is_same =
                [route.clone(), route.replace("tf32", "f32")].contains(&route_of(&routes[0]).into());
            assert!(is_same || does_more, "sm_{capability} {layer:?}: {routes:?}");
        }
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn every_spelling_of_a_convolution_is_accepted() {
    for seed in 0..40 {
        for math in [Math::F32, Math::F16] {
            assert_eq!(routes(&compile(Some(math), |b| respell::conv(b, seed)).plan, &sizes(3), 90).len(), 1);
        }
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn both_gradients_of_a_convolution_are_accepted() {
    for layer in layers::trained() {
        let plan = layer.differentiate().plan;
        let products = plan.steps.iter().filter(|step| step.math().is_some()).count();
        assert!(products >= 3 && routes(&plan, &sizes(3), 90).len() == products, "{layer:?}");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn every_convolution_of_resnet_50_is_accepted() {
    let zeros = |shape: Vec<usize>, _| {
        let bytes = vec![0; 4 * shape.iter().product::<usize>()];
        Tensor::from_bytes(DType::F32, shape, bytes.into()).unwrap()
    };
    let image = [Dim::named(LENGTH.into()), Dim::new(3), Dim::new(224), Dim::new(224)];
    // In f16, a block's output or its residual is in f32, which no precompiled engine mixes in.
    for (math, most_apart) in [(Math::F32, 0), (Math::F16, 16)] {
        let plan = compile(Some(math), |b| resnet::emit(b, &image, 64, &resnet::STAGES, &zeros)).plan;
        for (capability, batch) in [(80, 32), (90, 1), (90, 32)] {
            let routes = routes(&plan, &sizes(batch), capability);
            let count = |words: &str| routes.iter().filter(|route| route.contains(words)).count();
            assert_eq!(routes.len(), 53);
            assert!(count("after it") <= most_apart, "{routes:#?}");
            if math == Math::F32 {
                assert_eq!((count(", f32, channels last"), count("packs")), (53, 1), "{routes:#?}");
            }
        }
    }
}

/// cuDNN compiles only if it finds a driver to load the result. This one pretends to.
const IDLE_DRIVER: &str = "
    #define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
    #define IDLE(name) int name(void) { return 0; }
    GIVES(cuDriverGetVersion, int, 13000) GIVES(cuDeviceGetCount, int, 1)
    GIVES(cuLibraryLoadData, long, 16) GIVES(cuLibraryGetKernel, long, 16) GIVES(cuKernelGetFunction, long, 16)
    int cuGetExportTable(void) { return 801; }
";
const IDLE_CALLS: &str = "cuCtxGetCurrent cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent cuDeviceGet \
    cuGetErrorName cuGetErrorString cuKernelGetAttribute cuKernelSetAttribute \
    cuLaunchCooperativeKernel cuLaunchKernel cuLaunchKernelEx cuLibraryLoadFromFile \
    cuLibraryUnload cuLinkAddData cuLinkComplete cuLinkCreate cuLinkDestroy \
    cuOccupancyMaxPotentialClusterSize cuStreamGetCtx";

#[test]
#[ignore = "needs cuDNN"]
fn whole_epilogues_are_compiled() {
    with_idle_driver("whole_epilogues_are_compiled", || {
        for layer in layers::compiled() {
            let routes = routes(&layer.compile().plan, &sizes(3), 80);
            assert!(routes[0].ends_with("compiled into the same call"), "{layer:?}: {routes:?}");
        }
    });
}

#[test]
#[ignore = "needs cuDNN"]
fn attention_and_its_gradients_are_compiled() {
    with_idle_driver("attention_and_its_gradients_are_compiled", || {
        // Each graph takes a second, so the architectures take turns.
        for ((block, expected), capability) in
            attention::offered().into_iter().zip([90, 80].into_iter().cycle())
        {
            let routes = routes(&block.compile().plan, &sizes(3), capability);
            assert!(routes.iter().map(|route| route_of(route)).eq(&expected), "{block:?}: {routes:?}");
        }
    });
}

/// The stand-in must not reach the other tests, so the one of this name runs again in a process of its own.
fn with_idle_driver(name: &str, test: fn()) {
    const IS_CHILD: &str = "EINFUSE_TEST_IDLE_DRIVER";
    if std::env::var_os(IS_CHILD).is_some() {
        return test();
    }
    let folder = tempfile::tempdir().unwrap();
    let idle: String = IDLE_CALLS.split_whitespace().map(|name| format!("IDLE({name})\n")).collect();
    std::fs::write(folder.path().join("driver.c"), format!("{IDLE_DRIVER}{idle}")).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(&folder).args(["-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"]);
    assert!(cc.status().unwrap().success());

    let inherited = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let child = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", name])
        .env(IS_CHILD, "1")
        .env("LD_LIBRARY_PATH", format!("{}:{inherited}", folder.path().display()))
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&child.stdout);
    assert!(log.contains("ok. 1 passed"), "{log}{}", String::from_utf8_lossy(&child.stderr));
}
