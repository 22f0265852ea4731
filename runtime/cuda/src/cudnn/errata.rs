//! Engines that some versions of cuDNN offer on some GPUs, and that are faulty there. PyTorch 2.16 passes over the
//! same. A ban is no wider than the fault, since the next engine can be several times slower.

use std::ops::{Range, RangeInclusive};

use einfuse_cuda_kernels::cudnn::graph::{Operation, OperationGraph};

type Version = (u32, u32);

/// cuDNN numbers the engines of each kind of operation separately, so an erratum must name the kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Convolution,
    FilterGradient,
}

struct Erratum {
    kind: Kind,
    engine: i64,
    /// Rounded out to whole minor versions.
    versions: Range<Version>,
    /// `None` for every GPU.
    capability: Option<u32>,
    spatial_axes: RangeInclusive<usize>,
}

const UNFIXED: Version = (u32::MAX, 0);

const ERRATA: [Erratum; 4] = [
    // Wrong results.
    Erratum {
        kind: Kind::Convolution,
        engine: 23,
        versions: (9, 8)..(9, 15),
        capability: None,
        spatial_axes: 3..=3,
    },
    // Results that differ from run to run.
    Erratum {
        kind: Kind::Convolution,
        engine: 5,
        versions: (9, 23)..(9, 24),
        capability: Some(86),
        spatial_axes: 2..=3,
    },
    // These two call a kernel of cuBLASLt that reads out of bounds.
    Erratum {
        kind: Kind::Convolution,
        engine: 58,
        versions: (9, 23)..UNFIXED,
        capability: Some(120),
        spatial_axes: 2..=3,
    },
    Erratum {
        kind: Kind::FilterGradient,
        engine: 63,
        versions: (9, 23)..UNFIXED,
        capability: Some(120),
        spatial_axes: 2..=3,
    },
];

pub(super) fn is_faulty(engine: i64, graph: &OperationGraph, version: Version, capability: u32) -> bool {
    let (kind, windows) = match &graph.operations[..] {
        [Operation::Convolution { windows, .. }, ..] => (Kind::Convolution, windows),
        [Operation::FilterGradient { windows, .. }, ..] => (Kind::FilterGradient, windows),
        _ => return false,
    };
    ERRATA.iter().any(|erratum| {
        (erratum.kind, erratum.engine) == (kind, engine)
            && erratum.versions.contains(&version)
            && erratum.capability.is_none_or(|only| only == capability)
            && erratum.spatial_axes.contains(&windows.strides.len())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use einfuse_cuda_kernels::cudnn::graph::Windows;

    #[test]
    fn an_engine_is_banned_only_where_it_is_faulty() {
        let windows = || Windows { strides: vec![1, 1], ..Windows::default() };
        let [forward, backward] = [
            Operation::Convolution { image: 0, filter: 1, sum: 2, windows: windows() },
            Operation::FilterGradient { image: 0, result_grad: 1, sum: 2, windows: windows() },
        ]
        .map(|operation| OperationGraph {
            tensors: Vec::new(),
            operations: vec![operation],
            allows_tensor_cores: true,
            is_compiled: false,
        });
        let banned_on = |engine, graph, version| {
            Vec::from_iter(
                [80, 86, 90, 120].into_iter().filter(|&gpu| is_faulty(engine, graph, version, gpu)),
            )
        };
        assert_eq!(banned_on(5, &forward, (9, 23)), [86]);
        assert_eq!(banned_on(58, &forward, (9, 28)), [120]);
        assert_eq!(banned_on(63, &backward, (9, 23)), [120]);
        for (engine, graph, version) in [
            (5, &forward, (9, 24)),
            (58, &forward, (9, 22)),
            (63, &forward, (9, 23)),
            (23, &forward, (9, 10)),
        ] {
            assert!(banned_on(engine, graph, version).is_empty(), "engine {engine}");
        }
    }
}
