//! The safetensors format.

use std::cmp::Reverse;
use std::io::{self, Write};

use bytes::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use super::{Entries, invalid};
use crate::{DType, Result, Tensor, Tensors};

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

pub fn read(bytes: &Bytes) -> Result<Entries> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| invalid(format!("this is not a whole .safetensors or .npz file ({error})")))?;
    let mut views: Vec<_> = file.iter().collect();
    views.sort_by_key(|(name, view)| (view.data().as_ptr(), *name));
    let tensors = views.into_iter().map(|(name, view)| {
        let dtype = DType::ALL.into_iter().find(|&dtype| stored_as(dtype) == view.dtype());
        let dtype =
            dtype.ok_or_else(|| invalid(format!("`{name}` holds {}, which is not supported", view.dtype())));
        let data = bytes.slice_ref(view.data());
        (name.to_owned(), dtype.and_then(|dtype| Tensor::from_bytes(dtype, view.shape(), data)))
    });
    Ok(tensors.collect())
}

pub fn write(tensors: &Tensors, out: &mut impl Write) -> io::Result<()> {
    if tensors.get("__metadata__").is_some() {
        return Err(io::Error::other("safetensors keeps the name `__metadata__` for itself; use .npz"));
    }
    // With the widest elements first, every tensor is aligned.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let mut end = 0;
    let entries = tensors.iter().map(|(name, tensor)| {
        let (start, dtype) = (end, tensor.dtype());
        end += tensor.len() * dtype.size();
        let info =
            TensorInfo { dtype: stored_as(dtype), shape: tensor.shape().into(), data_offsets: (start, end) };
        (name.to_string(), info)
    });
    let mut header = serde_json::to_vec(&Metadata::new(None, entries.collect()).map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    tensors.iter().try_for_each(|(_, tensor)| out.write_all(&tensor.bytes().map_err(io::Error::other)?))
}
