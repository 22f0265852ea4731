//! Copies and fills, of one row of bytes or of several.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use super::handles::Handle;
use super::stream::{self, LEGACY, Stream};
use super::work::Work;
use super::{call_in_context, capture, pinned};
use crate::counters::{Counter, count};
use crate::fault::{Result, Status, ensure, fail};
use crate::memory::{self, Memory};

/// Long copies and fills go through a buffer of this size.
const CHUNK: usize = 1 << 16;
/// The driver stages a copy of up to this size from pageable memory without waiting for the stream.
const STAGED_BYTES: usize = 64 << 10;

/// One end of a copy. Pinned memory is known by its address on the device.
#[derive(Clone, Copy, PartialEq)]
struct End {
    address: u64,
    pitch: usize,
    is_pageable: bool,
}

impl End {
    fn device(address: u64) -> Self {
        Self { address, pitch: 0, is_pageable: false }
    }

    fn host(host: usize) -> Self {
        let pageable = Self { address: host as u64, pitch: 0, is_pageable: true };
        pinned::device_address(host).map_or(pageable, Self::device)
    }

    fn unified(address: u64) -> Self {
        if memory::is_on_device(address) { Self::device(address) } else { Self::host(address as usize) }
    }

    fn row(self, row: usize) -> u64 {
        self.address.wrapping_add(row.wrapping_mul(self.pitch) as u64)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Transfer {
    to: End,
    from: End,
    width: usize,
    pub height: usize,
}

impl Transfer {
    fn row(to: End, from: End, width: usize) -> Self {
        Self { to, from, width, height: 1 }
    }

    fn is_pageable(&self) -> bool {
        self.to.is_pageable || self.from.is_pageable
    }

    /// One that [is pageable](Self::is_pageable) is run during the call that names it, and never recorded.
    pub fn run(&self, memory: &mut Memory) -> Result {
        let mut buffer = vec![0; CHUNK.min(self.width)];
        for row in 0..self.height {
            let (to, from) = (self.to.row(row), self.from.row(row));
            ensure!(to != 0 && from != 0, InvalidValue, "the source or the destination is null");
            for (end, address) in [(self.to, to), (self.from, from)] {
                if !end.is_pageable {
                    memory.check(address, self.width)?;
                }
            }
            ensure!(
                to.abs_diff(from) >= self.width as u64,
                InvalidValue,
                "the source and the destination overlap"
            );
            for done in (0..self.width).step_by(CHUNK) {
                let (to, from) = (to + done as u64, from + done as u64);
                let buffer = &mut buffer[..CHUNK.min(self.width - done)];
                if self.from.is_pageable {
                    let host = with_exposed_provenance::<u8>(from as usize);
                    // SAFETY: the promise of that call's caller.
                    unsafe { host.copy_to(buffer.as_mut_ptr(), buffer.len()) };
                } else {
                    memory.read(from, buffer)?;
                }
                if self.to.is_pageable {
                    let host = with_exposed_provenance_mut::<u8>(to as usize);
                    // SAFETY: the promise of that call's caller.
                    unsafe { host.copy_from(buffer.as_ptr(), buffer.len()) };
                } else {
                    memory.write(to, buffer)?;
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// A pageable end must be valid for the rows of the copy.
    unsafe fn submit(self, stream: Handle) -> Result {
        let bytes = self.width.saturating_mul(self.height);
        if bytes == 0 {
            return Stream::find(stream).map(drop);
        }
        if !self.is_pageable() {
            return stream::submit(stream, Work::Transfer(self));
        }
        let stream = Stream::outside_capture(stream, "a copy with pageable memory")?;
        stream.advance(|position| Work::Transfer(self).run(position, false))?;
        if self.to.is_pageable {
            return stream::wait(&stream.clock());
        }
        // The host is held up, but the last bytes may still be on their way when the call returns.
        if bytes > STAGED_BYTES {
            count(Counter::HostWaits);
        }
        Ok(())
    }

    /// A copy to or from the host without a stream: it uses the default one, and waits for it.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    unsafe fn complete(self) -> Result {
        capture::check_unsafe_call()?;
        let stream = Stream::find(LEGACY)?;
        if self.width > 0 {
            stream.submit(Work::Transfer(self), false)?;
        }
        stream::wait(&stream.clock())
    }
}

/// Half of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Side2d {
    x: usize,
    y: usize,
    place: Place,
    pitch: usize,
}

/// Half of a `CUDA_MEMCPY3D`.
#[repr(C)]
struct Side3d {
    x: usize,
    y: usize,
    z: usize,
    _level: usize,
    place: Place,
    _reserved: usize,
    pitch: usize,
    _height: usize,
}

#[repr(C)]
struct Place {
    memory_type: u32,
    host: usize,
    device: u64,
    _array: usize,
}

impl Place {
    fn end(&self, [x, y]: [usize; 2], pitch: usize, [width, height]: [usize; 2]) -> Result<End> {
        let fits = height <= 1 || x.saturating_add(width) <= pitch && pitch <= i32::MAX as usize;
        ensure!(fits, InvalidValue, "a pitch of {pitch} is not for rows of {width} bytes");
        let start = match self.memory_type {
            1 => End::host(self.host),
            2 => End::device(self.device),
            4 => End::unified(self.device),
            other => fail!(InvalidValue, "memory of type {other} is not simulated"),
        };
        let start = End { pitch, ..start };
        Ok(End { address: start.row(y).wrapping_add(x as u64), ..start })
    }
}

#[repr(C)]
struct Memcpy2d {
    sides: [Side2d; 2],
    extent: [usize; 2],
}

#[repr(C)]
pub struct Memcpy3d {
    sides: [Side3d; 2],
    extent: [usize; 2],
    depth: usize,
}

impl Memcpy3d {
    /// The copy, as a node of a graph.
    pub fn work(&self) -> Result<Work> {
        let is_flat = self.depth == 1 && self.sides.iter().all(|side| side.z == 0);
        ensure!(is_flat, NotSupported, "only copies of depth 1 are simulated");
        let [from, to] =
            self.sides.each_ref().map(|side| side.place.end([side.x, side.y], side.pitch, self.extent));
        let transfer = Transfer { to: to?, from: from?, width: self.extent[0], height: self.extent[1] };
        ensure!(!self.extent.contains(&0), InvalidValue, "the copy is empty");
        ensure!(!transfer.is_pageable(), NotSupported, "pageable memory in a graph is not simulated");
        Ok(Work::Transfer(transfer))
    }
}

/// A `CUDA_MEMSET_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Fill {
    address: u64,
    pitch: usize,
    value: u32,
    element_bytes: u32,
    /// In elements.
    width: usize,
    height: usize,
}

impl Fill {
    pub fn work(self) -> Result<Work> {
        let (address, size) = (self.address, self.element_bytes as usize);
        ensure!(matches!(size, 1 | 2 | 4), InvalidValue, "cannot fill with elements of {size} bytes");
        let is_aligned = address.is_multiple_of(size as u64);
        ensure!(is_aligned, InvalidValue, "address {address:#x} is misaligned: not a multiple of {size}");
        let fits = self.height <= 1 || self.width.saturating_mul(size) <= self.pitch;
        ensure!(fits, InvalidValue, "a pitch of {} is less than a row", self.pitch);
        Ok(Work::Fill(self))
    }

    /// All but the address and the value, which are all that an update is sure to be allowed to change.
    pub fn shape(&self) -> [usize; 4] {
        [self.element_bytes as usize, self.width, self.height, if self.height > 1 { self.pitch } else { 0 }]
    }

    pub fn run(&self, memory: &mut Memory) -> Result {
        let size = self.element_bytes as usize;
        let (length, buffer) = (
            self.width.saturating_mul(size),
            self.value.to_le_bytes()[..size].repeat(self.width.min(CHUNK / size)),
        );
        for row in 0..self.height {
            let start = End { pitch: self.pitch, ..End::device(self.address) }.row(row);
            for done in (0..length).step_by(CHUNK) {
                memory.write(start + done as u64, &buffer[..CHUNK.min(length - done)])?;
            }
        }
        Ok(())
    }
}

macro_rules! copies {
    ($($name:ident($to:ident: $To:ty, $from:ident: $From:ty $(, $stream:ident)?) $how:ident;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(to: $To, from: $From, bytes: usize $(, $stream: Handle)?) -> Status {
            let transfer = Transfer::row(End::$to(to), End::$from(from), bytes);
            // SAFETY: the caller passes buffers of this size.
            call_in_context(stringify!($name), || unsafe { transfer.$how($($stream)?) })
        }
    )+};
}

copies! {
    cuMemcpyHtoD_v2(device: u64, host: usize) complete;
    cuMemcpyDtoH_v2(host: usize, device: u64) complete;
    cuMemcpyHtoDAsync_v2(device: u64, host: usize, stream) submit;
    cuMemcpyDtoHAsync_v2(host: usize, device: u64, stream) submit;
    cuMemcpyDtoDAsync_v2(device: u64, device: u64, stream) submit;
    cuMemcpyAsync(unified: u64, unified: u64, stream) submit;
}

/// Like a fill without a stream, this goes to the default one and does not wait.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize) -> Status {
    call_in_context("cuMemcpyDtoD_v2", || {
        capture::check_unsafe_call()?;
        // SAFETY: neither end is pageable.
        unsafe { Transfer::row(End::device(to), End::device(from), bytes).submit(LEGACY) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: Option<&Memcpy2d>, stream: Handle) -> Status {
    call_in_context("cuMemcpy2DAsync_v2", || {
        let Memcpy2d { sides, extent } = super::given(copy)?;
        let [from, to] = sides.each_ref().map(|side| side.place.end([side.x, side.y], side.pitch, *extent));
        // SAFETY: the caller passes buffers of this size.
        unsafe { Transfer { to: to?, from: from?, width: extent[0], height: extent[1] }.submit(stream) }
    })
}

fn fill<T: Into<u32>>(
    address: u64,
    pitch: usize,
    value: T,
    [width, height]: [usize; 2],
    stream: Handle,
) -> Result {
    let fill =
        Fill { address, pitch, value: value.into(), element_bytes: size_of::<T>() as u32, width, height };
    stream::submit(stream, fill.work()?)
}

macro_rules! fills {
    ($($plain:ident, $ordered:ident, $rows:ident: $ty:ty;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $plain(to: u64, value: $ty, count: usize) -> Status {
            call_in_context(stringify!($plain), || {
                capture::check_unsafe_call().and_then(|()| fill(to, 0, value, [count, 1], LEGACY))
            })
        }

        #[unsafe(no_mangle)]
        extern "C" fn $ordered(to: u64, value: $ty, count: usize, stream: Handle) -> Status {
            call_in_context(stringify!($ordered), || fill(to, 0, value, [count, 1], stream))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $rows(
            to: u64,
            pitch: usize,
            value: $ty,
            width: usize,
            height: usize,
            stream: Handle,
        ) -> Status {
            call_in_context(stringify!($rows), || fill(to, pitch, value, [width, height], stream))
        }
    )+};
}

fills! {
    cuMemsetD8_v2, cuMemsetD8Async, cuMemsetD2D8Async: u8;
    cuMemsetD16_v2, cuMemsetD16Async, cuMemsetD2D16Async: u16;
    cuMemsetD32_v2, cuMemsetD32Async, cuMemsetD2D32Async: u32;
}
