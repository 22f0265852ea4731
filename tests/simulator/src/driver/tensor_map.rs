//! Encoding tensor maps.

use std::slice::from_raw_parts;

use super::call_in_context;
use crate::fault::{Status, ensure, fail};
use crate::hopper::tensor_map::TensorMap;
use crate::settings::Arch;

/// By `CUtensorMapDataType`. The later types convert as they copy.
const ELEMENT_SIZES: [u64; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut TensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    lengths: *const u64,
    strides: *const u64,
    tile: *const u32,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Status {
    call_in_context("cuTensorMapEncodeTiled", || {
        ensure!(Arch::current()? >= Arch::Sm90, NotSupported, "tensor maps need sm_90");
        ensure!(
            !map.is_null() && map.addr().is_multiple_of(64),
            InvalidValue,
            "the map is not aligned to 64 bytes"
        );
        ensure!((1..=5).contains(&rank), InvalidValue, "rank {rank} is not within 1 to 5");
        let given = !(lengths.is_null() || strides.is_null() || tile.is_null() || steps.is_null());
        ensure!(given, InvalidValue, "an array is null");
        ensure!(swizzle <= 3 && l2_promotion <= 3, InvalidValue, "unknown swizzle or L2 promotion");
        let rank = rank as usize;
        // SAFETY: the caller passes arrays of these lengths.
        let (lengths, strides, tile, steps) = unsafe {
            let strides = from_raw_parts(strides, rank - 1);
            (from_raw_parts(lengths, rank), strides, from_raw_parts(tile, rank), from_raw_parts(steps, rank))
        };
        let plain = interleave == 0 && fill == 0 && steps.iter().all(|&step| step == 1);
        let Some(&size) = ELEMENT_SIZES.get(data_type as usize).filter(|_| plain) else {
            fail!(
                NotSupported,
                "interleaving, NaN fill, element strides and converting types are not simulated"
            )
        };
        let encoded = TensorMap::new(address, lengths, &[&[size], strides].concat(), tile, 16 << swizzle)?;
        // SAFETY: the caller passes room for 128 bytes, and the alignment has been checked.
        unsafe { map.write(encoded) };
        Ok(())
    })
}
