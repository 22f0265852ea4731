//! Follows every path through a kernel's machine code, for faults of the assembler that the simulator cannot see.
//!
//! Before CUDA 13.3, the assembler could reuse a register that a `wgmma` in flight had yet to read.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Range;

/// The registers of a thread that `setmaxnreg` has not limited.
const MOST_REGISTERS: usize = 256;

struct Instruction<'a> {
    address: &'a str,
    is_guarded: bool,
    opcode: &'a str,
    operands: Vec<&'a str>,
}

impl<'a> Instruction<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (address, text) = line.trim().strip_prefix("/*")?.strip_suffix(';')?.split_once("*/")?;
        let mut words = text.split([' ', ',']).filter(|word| !word.is_empty()).peekable();
        let is_guarded = words.next_if(|word| word.starts_with('@')).is_some();
        Some(Self { address, is_guarded, opcode: words.next()?, operands: words.collect() })
    }

    /// Of a wide operand this gives only the first, which will do, since operands are aligned to their widths.
    fn registers(&self) -> impl Iterator<Item = usize> {
        self.operands
            .iter()
            .flat_map(|operand| operand.split(|c: char| !c.is_alphanumeric()))
            .filter_map(register)
    }

    fn number(&self) -> usize {
        usize::from_str_radix(self.operands[self.operands.len() - 1].trim_start_matches("0x"), 16).unwrap()
    }

    fn label(&self) -> Option<&'a str> {
        self.operands.last()?.strip_prefix("`(")?.strip_suffix(')')
    }

    /// A product's sums and its first operand, each empty unless it is in registers.
    fn product(&self) -> [Range<usize>; 2] {
        let columns: usize = self.opcode.split('x').nth(1).unwrap().parse().unwrap();
        [(0, columns / 2), (1, 4)]
            .map(|(n, count)| register(self.operands[n]).map_or(0..0, |at| at..at + count))
    }
}

fn register(word: &str) -> Option<usize> {
    word.strip_prefix('R')?.parse().ok()
}

/// The registers that a group of products holds.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Group {
    sums: BTreeSet<usize>,
    operands: BTreeSet<usize>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct State {
    position: usize,
    callers: Vec<usize>,
    registers: usize,
    /// The newest first, which is not yet committed.
    groups: VecDeque<Group>,
}

impl State {
    fn follow(&mut self, instruction: &Instruction) -> Result<(), &'static str> {
        let is_sum = |at| self.groups.iter().any(|group| group.sums.contains(&at));
        let is_operand = |at| self.groups.iter().any(|group| group.operands.contains(&at));
        let (is_product, opcode) = (instruction.opcode.starts_with("HGMMA"), instruction.opcode);
        let [sums, operands] = if is_product { instruction.product() } else { [0..0, 0..0] };
        if instruction.registers().chain(sums.clone()).any(|at| at >= self.registers) {
            return Err("uses a register that setmaxnreg has not left it");
        }
        let clashes = match is_product {
            true => sums.clone().any(is_operand) || operands.clone().any(is_sum),
            false => instruction.registers().any(|at| is_sum(at) || is_operand(at)),
        };
        if clashes {
            return Err("uses a register that a product in flight holds");
        }
        self.groups[0].sums.extend(sums);
        self.groups[0].operands.extend(operands);
        if is_product && instruction.operands.contains(&"gsb0") {
            self.groups.push_front(Group::default());
        } else if opcode.starts_with("WARPGROUP.DEPBAR") {
            self.groups.truncate(1 + instruction.number());
        } else if opcode.starts_with("USETMAXREG") {
            self.registers = instruction.number();
        }
        if self.groups.len() > 16 { Err("starts products that nothing waits for") } else { Ok(()) }
    }
}

/// The first fault in what `nvdisasm` printed of one kernel.
pub fn hazard(listing: &str) -> Option<String> {
    let (mut code, mut labels) = (Vec::new(), HashMap::new());
    for line in listing.lines() {
        labels.extend(line.strip_suffix(':').map(|label| (label, code.len())));
        code.extend(Instruction::parse(line));
    }
    let groups = [Group::default()].into();
    let mut pending = vec![State { position: 0, callers: Vec::new(), registers: MOST_REGISTERS, groups }];
    let mut seen = HashSet::new();
    while let Some(mut state) = pending.pop() {
        let (instruction, next) = (&code[state.position], state.position + 1);
        if let Err(fault) = state.follow(instruction) {
            return Some(format!("{fault}, at {}", instruction.address));
        }
        let kind = instruction.opcode.split('.').next().unwrap();
        let jumps = matches!(kind, "BRA" | "CALL" | "RET" | "EXIT" | "BRX");
        if !jumps || instruction.is_guarded || (kind == "BRA" && instruction.operands.len() > 1) {
            pending.push(State { position: next, ..state.clone() });
        }
        state.position = match kind {
            "BRA" | "CALL" => labels[instruction.label().unwrap()],
            "RET" => state.callers.pop().unwrap(),
            "BRX" => {
                return Some(format!("has a branch that cannot be followed, at {}", instruction.address));
            }
            _ => continue,
        };
        state.callers.extend((kind == "CALL").then_some(next));
        if seen.insert(state.clone()) {
            pending.push(state);
        }
    }
    None
}

#[test]
fn planted_hazards_are_found() {
    let sound = "/*00*/ USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0x28 ;
.L_x_1:
        /*10*/ HGMMA.64x16x16.F32.BF16 R24, R32, gdesc[UR4].tnspB, R24, gsb0 ;
        /*20*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
        /*30*/ MOV R36, R0 ;
        /*40*/ HGMMA.64x16x16.F32.BF16 R24, R36, gdesc[UR4].tnspB, R24, gsb0 ;
        /*50*/ WARPGROUP.DEPBAR.LE gsb0, 0x01 ;
        /*60*/ CALL.REL.NOINC `($refill) ;
        /*70*/ @P0 BRA `(.L_x_1) ;
        /*80*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
        /*90*/ STG.E desc[UR8][R2.64], R31 ;
        /*a0*/ EXIT ;
$refill:
        /*b0*/ MOV R35, R1 ;
        /*c0*/ RET.REL.NODEC R4 `(kernel) ;";
    assert_eq!(hazard(sound), None);
    for (right, wrong, fault) in [
        ("0x1 ", "0x2 ", "in flight holds, at 30"),
        ("0x01", "0x02", "in flight holds, at b0"),
        ("0x0 ", "0x1 ", "in flight holds, at 90"),
        ("R24, R36", "R8, R28", "in flight holds, at 40"),
        ("0x28", "0x20", "has not left it, at 10"),
    ] {
        let found = hazard(&sound.replace(right, wrong)).unwrap_or_default();
        assert!(found.contains(fault), "{wrong}: {found}");
    }
}
