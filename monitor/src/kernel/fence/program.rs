//! The programs that fence a v2 cgroup. The kernel has no test run for one, so we interpret it.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::domain::devices::{Access, DeviceNumber};

// The values in `bpf_cgroup_dev_ctx`, which v1's rules have too.
pub const BLOCK: u32 = 1;
pub const CHARACTER: u32 = 2;
pub const READ: u32 = 2;
pub const WRITE: u32 = 4;
/// A minor number has 20 bits, so no rule is for this one.
const NO_MINOR: u32 = 1 << 24;

// An instruction's class, which is in the low three bits of its code.
const ALU: u8 = 4;
const JMP: u8 = 5;
const JMP32: u8 = 6;
const ALU64: u8 = 7;
/// Set if the operand is a register, and not the immediate.
const FROM_REGISTER: u8 = 8;
// Whole codes, and operations.
const LOAD_WORD: u8 = 0x61;
const EXIT: u8 = 0x95;
const AND: u8 = 0x50;
const MOV: u8 = 0xb0;
const JNE: u8 = 0x50;
/// What a register holds while it points to the context. No number that a program makes is this.
const CONTEXT: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    /// The destination is in the low half, and the source in the high one.
    registers: u8,
    offset: i16,
    immediate: i32,
}

pub fn kind_of(device: DeviceNumber) -> u32 {
    if device.is_block { BLOCK } else { CHARACTER }
}

/// `None` if the program does what we cannot follow, such as calling a helper.
pub fn access(program: &[Instruction], device: DeviceNumber) -> Option<Access> {
    let open = |minor| run(program, [(READ | WRITE) << 16 | kind_of(device), device.major, minor]);
    Some(match open(device.minor)? {
        (false, _) => Access::Denied,
        // It left where a device of the same driver leaves that no rule can name.
        ending if Some(ending) == open(NO_MINOR) => Access::Unnamed,
        _ => Access::Granted,
    })
}

/// Gives whether the program allows it, and the index of the exit that it took.
fn run(program: &[Instruction], context: [u32; 3]) -> Option<(bool, usize)> {
    // The twelfth is the one that the kernel uses to hide constants.
    let (mut registers, mut at) = ([0_u64; 16], 0);
    registers[1] = CONTEXT;
    loop {
        let Instruction { code, registers: both, offset, immediate } = *program.get(at)?;
        let (destination, source, class) =
            (usize::from(both & 15), usize::from(both >> 4), code & 7);
        let width = if matches!(class, ALU | JMP32) { u32::MAX.into() } else { u64::MAX };
        let operand = if code & FROM_REGISTER != 0 {
            registers[source]
        } else {
            i64::from(immediate).cast_unsigned()
        };
        let (left, right) = (registers[destination] & width, operand & width);
        at += 1;
        match class {
            _ if code == EXIT => return Some((registers[0] & 1 == 1, at)),
            _ if code == LOAD_WORD && registers[source] == CONTEXT && offset % 4 == 0 => {
                registers[destination] = (*context.get(usize::try_from(offset / 4).ok()?)?).into();
            }
            ALU | ALU64 if offset == 0 => {
                registers[destination] = width
                    & match code & 0xf0 {
                        0x40 => left | right,
                        AND => left & right,
                        0x60 => left.checked_shl(right.try_into().ok()?)?,
                        0x70 => left.checked_shr(right.try_into().ok()?)?,
                        0xa0 => left ^ right,
                        MOV => right,
                        _ => return None,
                    };
            }
            JMP | JMP32 => {
                let jumps = match code & 0xf0 {
                    0x00 if class == JMP => true,
                    0x10 => left == right,
                    0x20 => left > right,
                    0x30 => left >= right,
                    0x40 => left & right != 0,
                    JNE => left != right,
                    0xa0 => left < right,
                    0xb0 => left <= right,
                    _ => return None,
                };
                // Only a jump forward is followed, so this ends.
                at += if jumps { usize::try_from(offset).ok()? } else { 0 };
            }
            _ => return None,
        }
    }
}

/// Takes each device with whether it is allowed. The program allows every other one.
pub fn assemble(rules: impl IntoIterator<Item = (DeviceNumber, bool)>) -> Vec<Instruction> {
    let one = |code, registers, offset, immediate: u32| Instruction {
        code,
        registers,
        offset,
        immediate: immediate.cast_signed(),
    };
    let finish = |is_allowed: bool| [one(ALU64 | MOV, 0, 0, is_allowed.into()), one(EXIT, 0, 0, 0)];
    // Registers 2, 3 and 4 get the kind, the major and the minor number.
    let mut program = Vec::from_iter(
        [(0x12, 0), (0x13, 4), (0x14, 8)].map(|(both, at)| one(LOAD_WORD, both, at, 0)),
    );
    program.push(one(ALU | AND, 2, 0, 0xffff));
    for (device, is_allowed) in rules {
        let tests = [(2, 4, kind_of(device)), (3, 3, device.major), (4, 2, device.minor)];
        program.extend(tests.map(|(register, skip, value)| one(JMP | JNE, register, skip, value)));
        program.extend(finish(is_allowed));
    }
    program.extend(finish(true));
    program
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn gpu(minor: u32) -> DeviceNumber {
        DeviceNumber { is_block: false, major: 195, minor }
    }

    #[test]
    fn a_program_tells_what_it_names_from_what_it_merely_allows() {
        let mut program = assemble([(gpu(0), false), (gpu(1), true)]);
        let devices = [gpu(0), gpu(1), gpu(2), DeviceNumber { is_block: true, ..gpu(0) }];
        let expected = [Access::Denied, Access::Granted, Access::Unnamed, Access::Unnamed];
        assert_eq!(devices.map(|device| access(&program, device).unwrap()), expected);

        let call = Instruction { code: 0x85, registers: 0, offset: 0, immediate: 1 };
        let endless = Instruction { code: JMP, registers: 0, offset: -1, immediate: 0 };
        for strange in [call, endless] {
            program[3] = strange;
            assert_eq!(access(&program, gpu(0)), None);
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn bytes_with_no_exit_give_no_answer(words in any::<[u64; 6]>()) {
            let program: [Instruction; 6] = zerocopy::transmute!(words);
            prop_assert!(program.iter().any(|it| it.code == EXIT) || access(&program, gpu(0)).is_none());
        }
    }
}
