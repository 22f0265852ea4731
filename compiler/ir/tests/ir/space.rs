//! The primitive that all matching through views rests on, against brute force.

use einfuse_core::{Affine, Dim};
use einfuse_ir::{Facts, Space};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The coordinates of a row-major position.
fn unravel(mut position: i64, extents: &[i64]) -> Vec<i64> {
    let mut coordinates = vec![0; extents.len()];
    for (coordinate, extent) in coordinates.iter_mut().zip(extents).rev() {
        (position, *coordinate) = (position / extent, position % extent);
    }
    coordinates
}

/// Splits the index with these (extent, stride) digits over a box, and checks the coordinates at every point.
/// Gives whether there was a split.
fn splits_rightly(digits: &[(i64, i64)], offset: i64, target: &[i64]) -> bool {
    let facts = Facts::default();
    let mut space = Space::new(&facts);
    let axes: Vec<_> = digits.iter().map(|&(extent, _)| space.add(Dim::new(extent))).collect();
    let index =
        Affine::new(offset, axes.iter().zip(digits).map(|(&axis, &(_, stride))| (axis, Dim::new(stride))));
    let Some(split) = space.split(&index, &target.iter().copied().map(Dim::new).collect::<Vec<_>>()) else {
        return false;
    };

    let (leaves, extents): (_, Vec<i64>) =
        (space.leaves(&axes), digits.iter().map(|digit| digit.0).collect());
    let leaf_extents: Vec<i64> = leaves.iter().map(|&leaf| space.extent(leaf).generous()).collect();
    for point in 0..extents.iter().product() {
        let steps = unravel(point, &extents).into_iter().zip(digits).map(|(at, (_, stride))| at * stride);
        let at_point = |affine: &Affine| {
            let affine = space.normal(affine);
            let steps = leaves.iter().zip(unravel(point, &leaf_extents));
            affine.offset.generous()
                + steps.map(|(&leaf, at)| affine.stride(leaf).generous() * at).sum::<i64>()
        };
        assert_eq!(
            split.iter().map(at_point).collect::<Vec<_>>(),
            unravel(offset + steps.sum::<i64>(), target)
        );
    }
    true
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn a_split_is_right_at_every_point(
        digits in vec((1..7_i64, -12..25_i64), 0..4),
        slack in 0..5_i64,
        inner in vec(1..7_i64, 0..3),
    ) {
        let reaches = digits.iter().map(|(extent, stride)| (extent - 1) * stride);
        let offset = slack - reaches.clone().filter(|&reach| reach < 0).sum::<i64>();
        let greatest = offset + reaches.filter(|&reach| reach > 0).sum::<i64>();
        splits_rightly(&digits, offset, &[&[greatest + 1], &inner[..]].concat());
    }

    #[test]
    fn every_regrouping_of_the_same_factors_splits(factors in vec(1..5_i64, 4), cuts in [0..5_usize, 0..5_usize]) {
        let [ours, theirs] = cuts.map(|cut| [&factors[..cut], &factors[cut..]].map(|part| part.iter().product::<i64>()));
        // The outer digit is listed last, as after a transpose.
        prop_assert!(splits_rightly(&[(ours[1], 1), (ours[0], ours[1])], 0, &theirs));
    }
}

#[test]
fn a_carry_is_refused() {
    assert!(!splits_rightly(&[(3, 1)], 2, &[2, 4]));
}
