//! Tensor maps, through which Hopper's TMA reads tiles.

use std::ptr::without_provenance_mut;

use cudarc::driver::sys::{
    CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};
use einfuse_cuda_kernels::MapLayout;

use super::{Address, Parameter, call};
use crate::error::Result;

/// Boxes land under the 128-byte swizzle, with zeros where they pass the tensor's end. The call touches no
/// stream and no device memory, so it is legal during a capture.
pub(crate) fn encode_map(layout: &MapLayout, address: Address) -> Result<Parameter> {
    let (rank, [columns, rows]) = (layout.extents.len().min(layout.strides.len() + 1), layout.box_shape);
    let (box_shape, steps) = ([columns, rows, 1, 1, 1], [1; 5]);
    let mut map = CUtensorMap { opaque: [0; 16] };
    // SAFETY: each array has at least the length that the rank asks for, and the address is only recorded.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            &mut map,
            CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            rank.min(box_shape.len()) as u32,
            without_provenance_mut(address as usize),
            layout.extents.as_ptr(),
            layout.strides.as_ptr(),
            box_shape.as_ptr(),
            steps.as_ptr(),
            CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
    }
    Ok(Parameter::Map(Box::new(map)))
}
