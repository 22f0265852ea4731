//! `atom` and `red`.

use std::sync::Mutex;

use super::decoder::Decoder;
use super::float::{Style, extreme, is_packed};
use super::rounding::{Exact, Format};
use super::unknown;
use crate::counters::Counter;
use crate::fault::{Result, fail, lock};
use crate::machine::Op;
use crate::machine::access::{check_aligned, for_lanes};
use crate::machine::global::Access;
use crate::machine::handover::Fence;
use crate::machine::registers::Register;
use crate::ptx::{Space, Type};

/// Makes updates of global memory atomic between kernels that run on different host threads.
static GLOBAL_UPDATES: Mutex<()> = Mutex::new(());

/// The new value, from the type, the old value and the operands.
pub(super) type Update = fn(Type, u64, [u64; 2]) -> u64;

pub(super) fn integer_update(name: &str) -> Option<Update> {
    Some(match name {
        "add" => |_, old, [b, _]| old.wrapping_add(b),
        "min" => |ty, old, [b, _]| ty.integer(old).min(ty.integer(b)) as u64,
        "max" => |ty, old, [b, _]| ty.integer(old).max(ty.integer(b)) as u64,
        "and" => |_, old, [b, _]| old & b,
        "or" => |_, old, [b, _]| old | b,
        "xor" => |_, old, [b, _]| old ^ b,
        "inc" => |ty, old, [b, _]| if ty.integer(old) >= ty.integer(b) { 0 } else { old + 1 },
        "dec" => |ty, old, [b, _]| if old == 0 || ty.integer(old) > ty.integer(b) { b } else { old - 1 },
        "exch" => |_, _, [b, _]| b,
        "cas" => |ty, old, [b, c]| if ty.integer(old) == ty.integer(b) { c } else { old },
        _ => return None,
    })
}

fn on_floats(ty: Type, old: u64, operand: u64, function: fn(f64, f64) -> Exact) -> u64 {
    let style = Style { flushes: ty == Type::F32, ..Style::plain(Format::of(ty).unwrap_or(Format::F32)) };
    let half =
        |shift: u32| style.write(function(style.read(old >> shift), style.read(operand >> shift))) << shift;
    if is_packed(ty) { half(0) | half(16) } else { half(0) }
}

fn float_update(name: &str) -> Option<Update> {
    Some(match name {
        "add" => |ty, old, [b, _]| on_floats(ty, old, b, |a, b| (a + b).into()),
        "min" => |ty, old, [b, _]| on_floats(ty, old, b, |a, b| extreme(a, b, false).into()),
        "max" => |ty, old, [b, _]| on_floats(ty, old, b, |a, b| extreme(a, b, true).into()),
        _ => return None,
    })
}

impl Decoder<'_> {
    pub(super) fn atomic(&mut self, gives_old: bool) -> Result<Op> {
        let fence = self.take_fence("relaxed");
        self.take_hints();
        self.take("noftz");
        let (space, count, ty) = (self.take_space(), self.take_vector_length(), self.take_type()?);
        if count > 1 {
            self.require(90)?;
        }
        let compares = self.modifiers.contains(&"cas");
        let Some(update) = self.take_parsed(if ty.is_float() { float_update } else { integer_update }) else {
            return unknown();
        };
        let first = usize::from(gives_old);
        let results =
            if gives_old { self.vector(0, ty, count, true)?.registers } else { vec![self.sink; count] };
        let address = self.address(first, space, ty.bytes())?;
        let operands = self.vector(first + 1, ty, count, false)?.registers;
        let swap: Register = if compares { self.source(first + 2, ty)? } else { self.sink };
        let size = ty.bytes() as usize;
        Ok(Op::Effect(Box::new(move |warp, block, mask| {
            let _exclusive = lock(&GLOBAL_UPDATES);
            block.fence(Fence { acquires: false, ..fence }, warp.index);
            let (addresses, swap) = (address.wide(&warp.registers), swap.read(&warp.registers));
            let spaces: Vec<_> = address.spaces(&warp.registers, mask).collect();
            for (element, (result, operand)) in results.iter().zip(&operands).enumerate() {
                let (operand, mut old) = (operand.read(&warp.registers), [0; 32]);
                for &(space, mask) in &spaces {
                    for_lanes(mask, |lane| {
                        check_aligned(addresses[lane], size * count)?;
                        let at = addresses[lane] + (element * size) as u64;
                        let new = |old| update(ty, old, [operand[lane], swap[lane]]);
                        old[lane] = match space {
                            Space::Shared => block.shared.update(warp.thread(lane), at as u32, size, new)?,
                            Space::Global => {
                                if gives_old {
                                    block.watch(warp.thread(lane), at, size, Access::StrongRead)?;
                                }
                                block.watch(warp.thread(lane), at, size, Access::StrongWrite)?;
                                let mut bytes = [0; 8];
                                block.global.read(at, &mut bytes[..size])?;
                                let old = u64::from_le_bytes(bytes);
                                block.global.write(at, &new(old).to_le_bytes()[..size])?;
                                old
                            }
                            _ => fail!(OutOfBounds, "an atomic operation on {space:?} memory at {at:#x}"),
                        };
                        Ok(())
                    })?;
                }
                result.write(&mut warp.registers, mask, old);
            }
            block.fence(Fence { releases: false, ..fence }, warp.index);
            for &(_, mask) in spaces.iter().filter(|(space, _)| *space == Space::Global) {
                block.count_sectors(Counter::GlobalBytesWritten, mask, &addresses, size * count);
            }
            Ok(())
        })))
    }
}
