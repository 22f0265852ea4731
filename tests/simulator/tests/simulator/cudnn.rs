//! The stand-in for cuDNN: it refuses what the real library refuses, and more when a graph is executed.
//!
//! What it computes is tested against the float64 reference in the CUDA back end's tests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use einfuse_simulator::control;
use libloading::{Library, Symbol};

use crate::harness::{NULL, allocate, assert_fault, cu, download, start, status, upload};

const BAD_PARAM: u32 = 2000;
const EXECUTION_FAILED: u32 = 5000;

#[derive(Clone)]
enum Value {
    /// With its `cudnnBackendAttributeType_t`.
    Enum(u32, u32),
    Flag(bool),
    Float(f32),
    Integers(Vec<i64>),
    Pointers(Vec<u64>),
    Session(usize),
    Descriptors(Vec<usize>),
    /// Of earlier descriptors in a [`Script`].
    Names(&'static [&'static str]),
}
use Value::*;

/// Descriptors to finalise in order, each with a name, a type and its attributes by their numbers in `cudnn_graph.h`.
type Script = Vec<(&'static str, u32, BTreeMap<u32, Value>)>;

/// `y[1, 2, 1, 2] = x[1, 2, 1, 3] ⋆ w[2, 2, 1, 2] + bias`, channels first.
fn biased_convolution() -> Script {
    let tensor = |name, id, shape: [i64; 4]| {
        let strides = (1..=4).map(|axis| shape[axis..].iter().product()).collect();
        let geometry = [(900, vec![16]), (902, shape.into()), (903, strides), (906, vec![id])];
        let geometry = geometry.map(|(attribute, values)| (attribute, Integers(values)));
        (name, 17, geometry.into_iter().chain([(901, Enum(1, 0)), (907, Flag(name == "sum"))]).collect())
    };
    let windows =
        [(102, vec![1, 1]), (103, vec![1, 1]), (104, vec![0, 0]), (105, vec![0, 0]), (106, vec![2])];
    let windows = windows.map(|(attribute, values)| (attribute, Integers(values)));
    let links = |links: &[(u32, &'static [&'static str])]| {
        links.iter().map(|&(attribute, names)| (attribute, Names(names))).collect::<BTreeMap<_, _>>()
    };
    let mut convolution = links(&[(702, &["windows"]), (703, &["w"]), (704, &["x"]), (705, &["sum"])]);
    convolution.extend([(700, Float(1.0)), (701, Float(0.0))]);
    vec![
        tensor("x", 0, [1, 2, 1, 3]),
        tensor("w", 1, [2, 2, 1, 2]),
        tensor("bias", 2, [1, 2, 1, 1]),
        tensor("y", 3, [1, 2, 1, 2]),
        tensor("sum", 4, [1, 2, 1, 2]),
        ("windows", 1, windows.into_iter().chain([(100, Enum(1, 0)), (101, Enum(7, 1))]).collect()),
        ("plus", 0, [(0, Enum(14, 0)), (1, Enum(1, 0))].into()),
        ("convolution", 10, convolution),
        ("add", 13, links(&[(750, &["plus"]), (751, &["sum"]), (752, &["bias"]), (753, &["y"])])),
        ("graph", 15, links(&[(801, &["convolution", "add"])])),
    ]
}

/// Creates and finalises a descriptor. None is ever destroyed.
fn descriptor(
    library: &Library,
    kind: u32,
    attributes: impl IntoIterator<Item = (u32, Value)>,
) -> Result<usize, u32> {
    let check = |status| if status == 0 { Ok(()) } else { Err(status) };
    let mut made = NULL;
    // SAFETY: the signatures are those of `cudnn_graph.h`, and each array has the type and length that are stated.
    unsafe {
        let create: Symbol<extern "C" fn(u32, &mut usize) -> u32> =
            library.get("cudnnBackendCreateDescriptor").unwrap();
        let set: Symbol<extern "C" fn(usize, u32, u32, i64, *const u8) -> u32> =
            library.get("cudnnBackendSetAttribute").unwrap();
        let finalize: Symbol<extern "C" fn(usize) -> u32> = library.get("cudnnBackendFinalize").unwrap();
        check(create(kind, &mut made))?;
        for (name, value) in attributes {
            let (element, count, elements): (_, _, *const u8) = match &value {
                Enum(element, value) => (*element, 1, std::ptr::from_ref(value).cast()),
                Session(handle) => (0, 1, std::ptr::from_ref(handle).cast()),
                Flag(flag) => (2, 1, std::ptr::from_ref(flag).cast()),
                Float(value) => (4, 1, std::ptr::from_ref(value).cast()),
                Integers(values) => (3, values.len(), values.as_ptr().cast()),
                Pointers(values) => (6, values.len(), values.as_ptr().cast()),
                Descriptors(values) => (15, values.len(), values.as_ptr().cast()),
                Names(_) => unreachable!("`build` resolves names"),
            };
            check(set(made, name, element, count as i64, elements))?;
        }
        check(finalize(made)).map(|()| made)
    }
}

/// Gives the last descriptor, or the name of the first that is refused.
fn build(library: &Library, script: Script) -> Result<usize, &'static str> {
    let mut made = BTreeMap::new();
    script.into_iter().try_fold(NULL, |_, (name, kind, attributes)| {
        let resolved = attributes.into_iter().map(|(attribute, value)| match value {
            Names(names) => (attribute, Descriptors(names.iter().map(|name| made[name]).collect())),
            value => (attribute, value),
        });
        let descriptor = descriptor(library, kind, resolved).map_err(|_| name)?;
        made.insert(name, descriptor);
        Ok(descriptor)
    })
}

fn assert_refuses_planted_faults(library: &Library) {
    assert!(build(library, biased_convolution()).is_ok());
    let integers = |values: &[i64]| Some(Integers(values.into()));
    // The descriptor and attribute to change, its new value, and the descriptor that must then be refused.
    let faults = [
        ("x", 900, integers(&[2]), "x"),
        ("x", 900, Some(Float(16.0)), "x"),
        ("x", 903, integers(&[6, 3, 1]), "x"),
        ("x", 106, integers(&[2]), "x"),
        ("sum", 908, Some(Flag(true)), "sum"),
        ("windows", 105, integers(&[0, -1]), "windows"),
        ("windows", 104, integers(&[0, -1]), "windows"),
        ("windows", 103, integers(&[1, 0]), "windows"),
        ("windows", 102, integers(&[1, 0]), "windows"),
        ("windows", 104, integers(&[0, 1]), "convolution"),
        ("windows", 102, integers(&[1, 2]), "convolution"),
        ("x", 902, integers(&[1, 3, 1, 3]), "convolution"),
        ("x", 902, integers(&[2, 2, 1, 3]), "convolution"),
        ("w", 902, integers(&[4, 2, 1, 2]), "convolution"),
        ("convolution", 703, None, "convolution"),
        ("add", 752, None, "add"),
    ];
    let mut wrong = Vec::new();
    for (name, attribute, value, refused) in faults {
        let mut script = biased_convolution();
        let attributes = &mut script.iter_mut().find(|entry| entry.0 == name).unwrap().2;
        attributes.remove(&attribute);
        attributes.extend(value.map(|value| (attribute, value)));
        let outcome = build(library, script).err();
        wrong.extend((outcome != Some(refused)).then_some((name, attribute, outcome)));
    }
    assert_eq!(wrong, []);
}

#[test]
fn faulty_descriptors_are_refused() {
    assert_refuses_planted_faults(control::library());
}

#[test]
#[ignore = "needs cuDNN"]
fn the_real_library_refuses_the_same_descriptors() {
    let pythons =
        std::env::var_os("VIRTUAL_ENV").and_then(|root| Path::new(&root).join("lib").read_dir().ok());
    let wheels = pythons
        .into_iter()
        .flatten()
        .flatten()
        .map(|python| python.path().join("site-packages/nvidia/cudnn/lib"));
    let folders = std::env::var_os("EINFUSE_CUDA_LIBS").map(PathBuf::from).into_iter().chain(wheels);
    let path = folders.map(|folder| folder.join("libcudnn.so.9")).find(|path| path.exists());
    // SAFETY: it is the library that the developer installed, and it is never closed.
    let library = unsafe { Library::new(path.unwrap_or("libcudnn.so.9".into())) }.unwrap();
    assert_refuses_planted_faults(Box::leak(Box::new(library)));
}

/// The handle, and a plan from the first engine that is offered.
fn plan() -> (usize, usize) {
    start();
    let (library, mut session, mut config, mut count) = (control::library(), NULL, NULL, 0i64);
    cu!(cudnnCreate(&raw mut session));
    let graph = build(library, biased_convolution()).unwrap();
    let heuristics = descriptor(library, 4, [(200, Enum(8, 3)), (201, Descriptors(vec![graph]))]).unwrap();
    cu!(cudnnBackendCreateDescriptor(3, &raw mut config));
    cu!(cudnnBackendGetAttribute(heuristics, 202, 15, 1i64, &raw mut count, &raw mut config));
    (session, descriptor(library, 5, [(400, Session(session)), (401, Descriptors(vec![config]))]).unwrap())
}

/// Of x, w, the bias, y and the workspace.
fn addresses() -> [u64; 5] {
    let (x, w) = ([1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [1.0f32, 0.0, 0.0, 2.0, 0.0, -1.0, 3.0, 0.0]);
    [upload(&x), upload(&w), upload(&[0.5f32, 100.0]), allocate(16), allocate(256)]
}

fn execute((session, plan): (usize, usize), [tensors @ .., workspace]: [u64; 5]) -> u32 {
    let pack = [
        (1000, Integers(vec![0, 1, 2, 3])),
        (1001, Pointers(tensors.into())),
        (1003, Pointers(vec![workspace])),
    ];
    status!(cudnnBackendExecute(session, plan, descriptor(control::library(), 16, pack).unwrap()))
}

#[test]
fn a_graph_is_evaluated_and_counted() {
    let (plan, addresses) = (plan(), addresses());
    assert_eq!(execute(plan, addresses), 0);
    assert_eq!(download::<f32>(addresses[3], 4), [11.5, 14.5, 110.0, 112.0]);
    assert_eq!(["cudnn", "launches"].map(control::count), [1, 1]);
}

#[test]
fn bad_pointers_are_faults() {
    let plan = plan();
    let with = |position: usize, address: &dyn Fn([u64; 5]) -> u64| {
        let mut addresses = addresses();
        addresses[position] = address(addresses);
        execute(plan, addresses)
    };
    assert_fault(with(0, &|_| 0), BAD_PARAM, "tensor 0 has no pointer");
    assert_fault(with(0, &|all| all[1] + 4), BAD_PARAM, "not aligned to 16 bytes");
    assert_fault(with(1, &|all| all[0]), EXECUTION_FAILED, "tensor 1: access of 4 bytes is out of bounds");
    assert_fault(with(2, &|_| allocate(8)), EXECUTION_FAILED, "tensor 2: read of unwritten memory");
    assert_fault(with(3, &|all| all[0]), EXECUTION_FAILED, "tensor 0: read of unwritten memory");
    assert_fault(with(4, &|_| allocate(64)), EXECUTION_FAILED, "the workspace: access");
}

#[test]
fn a_capture_needs_an_earlier_call_and_a_live_plan() {
    let (plan, addresses, mut stream, mut graph, mut executable) = (plan(), addresses(), NULL, NULL, NULL);
    cu!(cuStreamCreate(&raw mut stream, 1));
    cu!(cudnnSetStream(plan.0, stream));
    cu!(cuStreamBeginCapture_v2(stream, 1));
    assert_fault(execute(plan, addresses), EXECUTION_FAILED, "first execution is illegal during capture");
    assert_ne!(status!(cuStreamEndCapture(stream, &raw mut graph)), 0);

    assert_eq!(execute(plan, addresses), 0);
    cu!(cuStreamBeginCapture_v2(stream, 1));
    assert_eq!(execute(plan, addresses), 0);
    cu!(cuStreamEndCapture(stream, &raw mut graph));
    cu!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0u64));
    assert_eq!(control::count("cudnn"), 1);
    cu!(cuGraphLaunch(executable, stream));
    assert_eq!(control::count("cudnn"), 2);
    assert_fault(
        status!(cudnnBackendDestroyDescriptor(plan.1)),
        EXECUTION_FAILED,
        "before the host has waited",
    );
    assert_fault(status!(cuGraphLaunch(executable, stream)), 400, "plan was destroyed");
}
