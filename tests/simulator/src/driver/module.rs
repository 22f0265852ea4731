//! Modules, decoded whole when they are loaded, and their functions.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::handles::{Handle, Handles, fresh_handle};
use super::{Out, call_in_context, capture, pending, put, text};
use crate::counters::{Counter, count};
use crate::fault::{Kind, Result, Status, ensure, fail, lock};
use crate::isa::{self, Globals};
use crate::machine::Kernel;
use crate::memory::{self, Memory};
use crate::ptx::{self, Operand, Space};
use crate::settings::{self, Arch};

const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
const SHARED_CARVEOUT: u32 = 9;

pub struct Function {
    pub kernel: Kernel,
    pub arch: Arch,
    pub dynamic_shared_limit: AtomicU32,
}

#[derive(Default)]
struct Module {
    functions: HashMap<String, Handle>,
    globals: Globals,
}

impl Drop for Module {
    fn drop(&mut self) {
        let mut functions = lock(&FUNCTIONS);
        self.functions.values().for_each(|handle| drop(functions.remove(handle)));
        self.globals.values().for_each(|&address| drop(memory::free(address)));
    }
}

static MODULES: Handles<Module> = Handles::new("module");
static FUNCTIONS: Mutex<BTreeMap<Handle, Arc<Function>>> = Mutex::new(BTreeMap::new());

pub fn function(handle: Handle) -> Result<Arc<Function>> {
    let found = lock(&FUNCTIONS).get(&handle).cloned();
    found.ok_or_else(|| {
        Kind::InvalidHandle.because(format!("{handle:#x} is not a function of a loaded module"))
    })
}

/// The newest PTX that a driver of this version accepts.
fn newest_ptx(driver: u64) -> (u32, u32) {
    let (major, minor) = ((driver / 1000) as u32, (driver % 1000 / 10) as u32);
    (major.saturating_sub(4), if major == 12 && minor >= 6 { minor - 1 } else { minor })
}

fn check_target(source: &ptx::Module<'_>, arch: Arch) -> Result {
    let ((major, minor), driver) = (source.version, settings::driver_version()?);
    let known = source.version <= newest_ptx(driver);
    ensure!(known, UnsupportedPtxVersion, "PTX {major}.{minor} is too new for a driver of version {driver}");
    // A target with a suffix runs on that architecture alone.
    let runs = match source.target.strip_prefix("sm_") {
        Some("90a") => arch == Arch::Sm90,
        Some("120a" | "120f") => arch == Arch::Sm120,
        number => {
            number.and_then(|number| number.parse().ok()).is_some_and(|number: u32| number <= arch as u32)
        }
    };
    ensure!(runs, InvalidPtx, "PTX for `{}` cannot run on sm_{}", source.target, arch as u32);
    Ok(())
}

impl Module {
    fn load(text: &str) -> Result<Self> {
        let (source, arch) = (ptx::parse(text)?, Arch::current()?);
        check_target(&source, arch)?;
        let mut module = Self::default();
        for variable in source.variables.iter().filter(|v| matches!(v.space, Space::Global | Space::Const)) {
            module.define(variable)?;
        }
        for entry in source.functions.iter().filter(|function| function.is_entry) {
            let kernel = isa::decode(&source, entry, &module.globals)?;
            let dynamic_shared_limit = (48u32 << 10).saturating_sub(kernel.shared_bytes).into();
            let handle = fresh_handle();
            lock(&FUNCTIONS).insert(handle, Arc::new(Function { kernel, arch, dynamic_shared_limit }));
            module.functions.insert(entry.name.to_owned(), handle);
        }
        Ok(module)
    }

    fn define(&mut self, variable: &ptx::Variable<'_>) -> Result {
        let address = memory::allocate(variable.bytes().into())?;
        self.globals.insert(variable.name.to_owned(), address);
        let mut bytes = Vec::new();
        for value in &variable.initial {
            let bits = match value {
                Operand::Name(name, offset) => {
                    self.globals.get(*name).map(|at| at.wrapping_add_signed(*offset))
                }
                _ => isa::literal(value, variable.ty),
            };
            let Some(bits) = bits else {
                fail!(InvalidPtx, "cannot evaluate the value of `{}`", variable.name)
            };
            bytes.extend(&bits.to_le_bytes()[..variable.ty.bytes() as usize]);
        }
        bytes.resize(variable.bytes() as usize, 0);
        Memory::default().write(address, &bytes)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<'_, Handle>, image: *const c_char) -> Status {
    call_in_context("cuModuleLoadData", || {
        capture::check_unsafe_call()?;
        ensure!(!image.is_null(), InvalidValue, "the image is null");
        // SAFETY: PTX ends in a NUL, and the header of a binary has one.
        let image = unsafe { CStr::from_ptr(image) }.to_bytes();
        let is_binary = image.starts_with(b"\x7fELF") || image.starts_with(&0xba55_ed50_u32.to_le_bytes());
        ensure!(!is_binary, NoBinary, "the simulator runs PTX, not machine code");
        MODULES.create(module, Module::load(&String::from_utf8_lossy(image))?)?;
        count(Counter::ModulesLoaded);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    call_in_context("cuModuleUnload", || {
        capture::check_unsafe_call()?;
        let module = MODULES.destroy(module)?;
        pending::check_code_idle(|code| module.functions.values().any(|&function| function == code))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<'_, Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    call_in_context("cuModuleGetFunction", || {
        // SAFETY: the caller passes a C string.
        let name = unsafe { text(name)? };
        let Some(&handle) = MODULES.get(module)?.functions.get(name) else {
            fail!(NotFound, "no kernel `{name}`")
        };
        put(function, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(handle: Handle, attribute: u32, value: i32) -> Status {
    call_in_context("cuFuncSetAttribute", || {
        let function = function(handle)?;
        match attribute {
            MAX_DYNAMIC_SHARED_BYTES => {
                let limit = function.arch.shared_bytes() - function.kernel.shared_bytes;
                ensure!(
                    value as u32 <= limit,
                    InvalidValue,
                    "{value} bytes of shared memory are past the limit of {limit}"
                );
                function.dynamic_shared_limit.store(value as u32, Relaxed);
            }
            SHARED_CARVEOUT => {
                ensure!((-1..=100).contains(&value), InvalidValue, "{value} is not a percentage")
            }
            _ => fail!(InvalidValue, "setting function attribute {attribute} is not simulated"),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<'_, u32>, attribute: u32, handle: Handle) -> Status {
    call_in_context("cuFuncGetAttribute", || {
        let function = function(handle)?;
        let found = match attribute {
            0 => function.kernel.thread_limit(),
            1 => function.kernel.shared_bytes,
            3 => function.kernel.local_bytes,
            // Registers are never assigned here, so this is the most that the assembler could have used.
            4 => function.kernel.entry_registers().unwrap_or(255).min(255),
            5 | 6 => function.arch as u32,
            MAX_DYNAMIC_SHARED_BYTES => function.dynamic_shared_limit.load(Relaxed),
            _ => fail!(InvalidValue, "function attribute {attribute} is not simulated"),
        };
        put(value, found)
    })
}
