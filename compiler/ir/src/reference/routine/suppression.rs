//! Greedy non-maximum suppression. It is done in `f32`, because more precision would keep other boxes.

use einfuse_core::{DType, Scalar, Sizes, Suppression};

use super::sort::order;

pub(super) fn evaluate(suppression: &Suppression, args: &[&[Scalar]], sizes: &Sizes) -> Vec<Scalar> {
    let Suppression { classes, boxes, capacity, .. } = suppression;
    let [classes, boxes, capacity] = [classes, boxes, capacity].map(|length| length.eval(sizes) as usize);
    let float = |x: Scalar| x.to_f64() as f32;
    let [most_overlap, threshold] = [0, 1].map(|n| float(args[2][n]));
    let most = args[3][0].to_i64().clamp(0, capacity as i64) as usize;

    let of_class = |(row, scores): (usize, &[Scalar])| {
        let corners = |position: usize| {
            [0, 1, 2, 3].map(|n| float(args[1][(row / classes * boxes + position) * 4 + n]))
        };
        let mut kept: Vec<usize> = Vec::new();
        for position in order(scores, DType::F32, true) {
            let is_covered =
                |&better: &usize| overlap(corners(better), corners(position)) > Some(most_overlap);
            let is_candidate = float(scores[position]) > threshold || threshold.is_nan();
            if kept.len() < most && is_candidate && !kept.iter().any(is_covered) {
                kept.push(position);
            }
        }
        kept.into_iter().map(|position| position as i64).chain(std::iter::repeat(-1)).take(capacity)
    };
    args[0].chunks(boxes).enumerate().flat_map(of_class).map(Scalar::Int).collect()
}

/// The intersection over the union, of boxes that meet.
fn overlap(a: [f32; 4], b: [f32; 4]) -> Option<f32> {
    let area = |[top, left, bottom, right]: [f32; 4]| (bottom - top) * (right - left);
    let shared = [a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])];
    (shared[0] < shared[2] && shared[1] < shared[3])
        .then(|| area(shared) / (area(a) + area(b) - area(shared)))
}
