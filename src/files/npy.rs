//! NumPy's `.npy`: a Python dictionary of three fields, then the elements.

use std::io::{self, Read, Write};

use bytes::Bytes;
use einfuse_runtime::HostBuffer;
use npyz::{NpyHeader, Order};

use super::invalid;
use crate::{DType, Result, Tensor};

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's name for a type, without its byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::Bf16 => return None,
        DType::Bool => 'b',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_unsigned() => 'u',
        _ => 'i',
    };
    Some(format!("{kind}{}", dtype.size()))
}

/// Refuses a header with more brackets than one of numbers has, since its parser recurses at each.
struct Shallow<'a>(&'a [u8]);

impl Read for Shallow<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        match buffer[..count].iter().filter(|byte| b"([{".contains(byte)).count() {
            ..=4 => Ok(count),
            _ => Err(io::Error::other("it holds records, not numbers or booleans")),
        }
    }
}

pub fn read(bytes: Bytes) -> Result<Tensor> {
    let mut rest = Shallow(&bytes);
    let header = NpyHeader::from_reader(&mut rest)
        .map_err(|error| invalid(format!("this is not a whole .npy file of numbers: {error}")))?;
    let (end, fortran_order) = (bytes.len() - rest.0.len(), header.order() == Order::Fortran);
    let shape: Vec<usize> = header.shape().iter().map(|&extent| extent as usize).collect();
    let descr = header.dtype().descr();
    let descr = descr.trim_matches('\'');
    let plain = descr.trim_start_matches(['<', '>', '|', '=']);
    let dtype = DType::ALL.into_iter().find(|&dtype| code(dtype).as_deref() == Some(plain));
    let dtype =
        dtype.ok_or_else(|| invalid(format!("the array holds `{descr}`, not numbers or booleans")))?;
    let (elements, big_endian) = (bytes.slice(end..), descr.starts_with('>'));
    let as_stored = Tensor::from_bytes(dtype, shape.clone(), elements.clone())?;
    if as_stored.is_empty() || !(big_endian || fortran_order) {
        return Ok(as_stored);
    }

    // The axes along which the stored order is not the wanted one, innermost first, with their strides.
    let mut axes = vec![(as_stored.len(), dtype.size())];
    if fortran_order {
        let strides = shape
            .iter()
            .scan(dtype.size(), |stride, extent| Some(std::mem::replace(stride, *stride * extent)));
        axes = shape.iter().copied().zip(strides).filter(|&(extent, _)| extent > 1).collect();
        axes.reverse();
    }
    let mut copy = HostBuffer::new(elements.len())?;
    for (position, element) in copy.as_mut().chunks_exact_mut(dtype.size()).enumerate() {
        let step = |(rest, at), &(extent, stride)| (rest / extent, at + rest % extent * stride);
        let (_, at): (usize, usize) = axes.iter().fold((position, 0), step);
        element.copy_from_slice(&elements[at..][..dtype.size()]);
        if big_endian {
            element.reverse();
        }
    }
    Tensor::from_bytes(dtype, shape, copy)
}

pub fn write(tensor: &Tensor, out: &mut impl Write) -> io::Result<()> {
    let code = code(tensor.dtype()).ok_or_else(|| io::Error::other("NumPy has no bf16; use .safetensors"))?;
    let shape: String = tensor.shape().iter().map(|extent| format!("{extent},")).collect();
    let fields = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The format asks that the elements start at a multiple of 64.
    let length = (10 + fields.len() + 1).next_multiple_of(64) - 10;
    out.write_all(
        &[MAGIC, &[1, 0], &u16::try_from(length).map_err(io::Error::other)?.to_le_bytes()].concat(),
    )?;
    writeln!(out, "{fields:width$}", width = length - 1)?;
    out.write_all(&tensor.bytes().map_err(io::Error::other)?)
}
