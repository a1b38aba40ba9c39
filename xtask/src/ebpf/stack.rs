//! Finds each read of uninitialised stack in the eBPF object.
//!
//! The verifiers of RHEL 8.6 to 9.2 refuse such a read, and newer ones allow root to make it, so no
//! guest would notice one. The compiler makes them from sound code: it can spill an `Option`'s payload
//! only when there is one, and load it again before it tests for that.
//!
//! This is stricter than a verifier. It takes both ways at every branch, so the values that the
//! loader passes in play no part, and it fails on whatever it cannot follow.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result, bail, ensure};
use aya_obj::Object;
use aya_obj::generated::{BPF_PSEUDO_CALL, BPF_PSEUDO_MAP_FD, bpf_insn};

const FRAME_BYTES: i64 = 512;
const FRAME_POINTER: usize = 10;

// The classes of instruction.
const LOAD_WIDE: u8 = 0;
const LOAD: u8 = 1;
const STORE_NUMBER: u8 = 2;
const STORE: u8 = 3;
const ALU32: u8 = 4;
const ALU64: u8 = 7;
// The operations, and the flag for one whose operand is a register.
const ADD: u8 = 0x00;
const MOVE: u8 = 0xb0;
const FROM_REGISTER: u8 = 0x08;
const ATOMIC: u8 = 0xc0;
// Whole opcodes.
const JUMP: u8 = 0x05;
const LONG_JUMP: u8 = 0x06;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

#[derive(Clone, Copy)]
struct Instruction {
    code: u8,
    target: usize,
    source: usize,
    offset: i64,
    number: i64,
}

impl From<&bpf_insn> for Instruction {
    fn from(raw: &bpf_insn) -> Self {
        Self {
            code: raw.code,
            target: raw.dst_reg().into(),
            source: raw.src_reg().into(),
            offset: raw.off.into(),
            number: raw.imm.into(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Number(i64),
    /// Holds the map's index.
    Map(usize),
    /// An address from the top of the first frame. Each subprogram's frame lies below its caller's.
    Stack(i64),
    /// It may point into the stack, at a place that is not known.
    Lost,
    /// It does not point into the stack.
    Other,
}

impl Value {
    fn may_be_stack(self) -> bool {
        matches!(self, Self::Stack(_) | Self::Lost)
    }

    /// What is known of a value that comes from these two in some way.
    fn mix(self, other: Self) -> Self {
        if self.may_be_stack() || other.may_be_stack() { Self::Lost } else { Self::Other }
    }

    fn join(self, other: Self) -> Self {
        if self == other { self } else { self.mix(other) }
    }
}

/// What holds on every way to an instruction.
#[derive(Clone, PartialEq)]
struct State {
    registers: [Value; 11],
    /// Each byte that has been written. A spilled register's value is kept with its first byte.
    stack: BTreeMap<i64, Value>,
}

impl State {
    fn join(&self, other: &Self) -> Self {
        let in_both =
            |(&at, &value): (&i64, &Value)| Some((at, value.join(*other.stack.get(&at)?)));
        Self {
            registers: std::array::from_fn(|at| self.registers[at].join(other.registers[at])),
            stack: self.stack.iter().filter_map(in_both).collect(),
        }
    }

    /// The bytes that an access covers, or `None` if it is not to the stack.
    fn locate(&self, register: usize, offset: i64, size: Value) -> Result<Option<(i64, i64)>> {
        match (self.registers[register], size) {
            (Value::Stack(base), Value::Number(size)) => Ok(Some((base + offset, size))),
            (Value::Stack(_), _) => bail!("it uses an unknown amount of stack through r{register}"),
            (Value::Lost, _) => bail!("r{register} may point to an unknown place in the stack"),
            _ => Ok(None),
        }
    }

    fn read(&self, register: usize, offset: i64, size: Value) -> Result<Value> {
        let Some((start, size)) = self.locate(register, offset, size)? else {
            return Ok(Value::Other);
        };
        ensure!(
            (start..start + size).all(|byte| self.stack.contains_key(&byte)),
            "it reads {size} bytes at offset {} of a frame, which may be uninitialised",
            start.rem_euclid(FRAME_BYTES) - FRAME_BYTES
        );
        Ok(if size == 8 { self.stack[&start] } else { Value::Other })
    }

    fn write(&mut self, register: usize, offset: i64, size: Value, value: Value) -> Result<()> {
        let Some((start, size)) = self.locate(register, offset, size)? else { return Ok(()) };
        self.stack.entry(start & !7).and_modify(|spilled| *spilled = Value::Other);
        self.stack.extend((start..start + size).map(|byte| (byte, Value::Other)));
        if size == 8 {
            self.stack.insert(start, value);
        }
        Ok(())
    }
}

struct MapSizes {
    key: i64,
    value: i64,
}

/// A program, with the subprograms that it calls.
struct Program<'a> {
    code: Vec<Instruction>,
    maps: &'a [MapSizes],
}

pub fn check(object: &[u8]) -> Result<()> {
    let mut object = Object::parse(object)?;
    let maps = Vec::from_iter(std::mem::take(&mut object.maps));
    let text = HashSet::from_iter(object.functions.keys().map(|(section, _)| *section));
    // Each map's index stands in for its descriptor.
    let numbered = maps.iter().zip(0..).map(|((name, map), index)| (name.as_str(), index, map));
    object.relocate_maps(numbered, &text)?;
    object.relocate_calls(&text)?;
    let maps =
        Vec::from_iter(maps.iter().map(|(_, map)| MapSizes {
            key: map.key_size().into(),
            value: map.value_size().into(),
        }));

    ensure!(!object.programs.is_empty(), "the object has no program");
    let mut faults = Vec::new();
    for (name, program) in &object.programs {
        let code = &object.functions[&program.function_key()].instructions;
        let program = Program { code: code.iter().map(Instruction::from).collect(), maps: &maps };
        faults.extend(program.check().err().map(|fault| format!("{name}: {fault:#}")));
    }
    faults.sort();
    ensure!(faults.is_empty(), "RHEL 8's verifier may refuse these:\n{}", faults.join("\n"));
    Ok(())
}

impl Program<'_> {
    fn check(&self) -> Result<()> {
        let mut start = State { registers: [Value::Other; 11], stack: BTreeMap::new() };
        start.registers[FRAME_POINTER] = Value::Stack(0);
        self.follow(0, start).map(drop)
    }

    /// Follows one function until nothing more is learnt, and returns what holds at its exits.
    fn follow(&self, entry: usize, start: State) -> Result<State> {
        let (mut states, mut pending) = (BTreeMap::from([(entry, start)]), BTreeSet::from([entry]));
        let mut exits = BTreeSet::new();
        while let Some(at) = pending.pop_first() {
            let mut state = states[&at].clone();
            let steps = self.step(at, &mut state).with_context(|| format!("instruction {at}"))?;
            if steps.is_empty() {
                exits.insert(at);
            }
            for step in steps {
                let next = advance(at, step)?;
                let joined = states.get(&next).map_or_else(|| state.clone(), |it| it.join(&state));
                if states.get(&next) != Some(&joined) {
                    states.insert(next, joined);
                    pending.insert(next);
                }
            }
        }
        let exits = exits.iter().map(|at| states[at].clone());
        exits.reduce(|one, other| one.join(&other)).context("a function never returns")
    }

    /// Applies one instruction, and returns how far away each of the next ones is.
    fn step(&self, at: usize, state: &mut State) -> Result<Vec<i64>> {
        let instruction = *self.code.get(at).context("it lies outside the program")?;
        let Instruction { code, target, source, offset, number } = instruction;
        let size = Value::Number([4, 2, 1, 8][usize::from(code >> 3 & 3)]);
        match code & 7 {
            LOAD_WIDE => {
                let is_map = source == BPF_PSEUDO_MAP_FD as usize;
                state.registers[target] =
                    if is_map { Value::Map(number.try_into()?) } else { Value::Other };
                return Ok(vec![2]);
            }
            LOAD => state.registers[target] = state.read(source, offset, size)?,
            STORE_NUMBER => state.write(target, offset, size, Value::Number(number))?,
            STORE if code & ATOMIC == ATOMIC => {
                state.read(target, offset, size)?;
                state.write(target, offset, size, Value::Other)?;
            }
            STORE => state.write(target, offset, size, state.registers[source])?,
            ALU32 | ALU64 => state.registers[target] = compute(instruction, state),
            _ => match code {
                EXIT => return Ok(Vec::new()),
                JUMP => return Ok(vec![1 + offset]),
                LONG_JUMP => return Ok(vec![1 + number]),
                CALL if source == BPF_PSEUDO_CALL as usize => {
                    self.call_subprogram(advance(at, 1 + number)?, state)?;
                }
                CALL => self.call_helper(number, state)?,
                _ => return Ok(vec![1, 1 + offset]),
            },
        }
        Ok(vec![1])
    }

    /// A subprogram has a new frame, and can read and write its callers' through pointers.
    fn call_subprogram(&self, entry: usize, state: &mut State) -> Result<()> {
        let Value::Stack(top) = state.registers[FRAME_POINTER] else { bail!("r10 has changed") };
        ensure!(top > -8 * FRAME_BYTES, "its calls are nested too deeply");
        let mut inner = state.clone();
        inner.registers[FRAME_POINTER] = Value::Stack(top - FRAME_BYTES);
        let mut returned = self.follow(entry, inner)?;
        state.stack = returned.stack.split_off(&(top - FRAME_BYTES));
        state.registers[0] = returned.registers[0];
        state.registers[1..=5].fill(Value::Other);
        Ok(())
    }

    /// The verifier takes a buffer that a helper fills as written, even if the helper fails.
    fn call_helper(&self, helper: i64, state: &mut State) -> Result<()> {
        let [_, first, second, third, ..] = state.registers;
        let map_size = |size: fn(&MapSizes) -> i64| match first {
            Value::Map(index) => Value::Number(size(&self.maps[index])),
            _ => Value::Other,
        };
        match helper {
            // map_lookup_elem and map_delete_elem.
            1 | 3 => _ = state.read(2, 0, map_size(|map| map.key))?,
            // map_update_elem.
            2 => {
                state.read(2, 0, map_size(|map| map.key))?;
                state.read(3, 0, map_size(|map| map.value))?;
            }
            // get_current_comm, and probe_read_user, probe_read_kernel and their twins for strings.
            16 | 112..=115 => state.write(1, 0, second, Value::Other)?,
            // ringbuf_output.
            130 => _ = state.read(2, 0, third)?,
            // These take no buffer: the time, a random number, the current task's ids and address,
            // and a reservation in a ring buffer.
            5 | 7 | 14 | 15 | 35 | 158 | 131..=133 => {}
            _ => bail!("helper {helper} is new: add the buffers that it reads to {}", file!()),
        }
        state.registers[..=5].fill(Value::Other);
        Ok(())
    }
}

fn advance(at: usize, step: i64) -> Result<usize> {
    at.checked_add_signed(step.try_into()?).context("a jump leaves the program")
}

fn compute(Instruction { code, target, source, number, .. }: Instruction, state: &State) -> Value {
    let operand =
        if code & FROM_REGISTER == 0 { Value::Number(number) } else { state.registers[source] };
    match (code & 7, code & 0xf0, state.registers[target], operand) {
        (ALU64, MOVE, _, value) => value,
        (ALU32, MOVE, _, Value::Number(number)) => Value::Number(number & i64::from(u32::MAX)),
        (ALU32, MOVE, _, value) => value.mix(Value::Other),
        (ALU64, ADD, Value::Stack(base), Value::Number(number)) => Value::Stack(base + number),
        (.., old, operand) => old.mix(operand),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An instruction's opcode, target, source, offset and number.
    type Line = (u8, usize, usize, i64, i64);

    const WRITE_8: Line = (0x7a, 10, 0, -8, 0);
    const WRITE_4: Line = (0x62, 10, 0, -8, 0);
    const READ_8: Line = (0x79, 0, 10, -8, 0);
    const SKIP_ONE: Line = (0x15, 6, 0, 1, 0);
    const RETURN: Line = (EXIT, 0, 0, 0, 0);
    /// Loads the one map, whose keys have 4 bytes and whose values have 8.
    const MAP: [Line; 2] = [(0x18, 1, 1, 0, 0), (0, 0, 0, 0, 0)];

    fn point(register: usize) -> [Line; 2] {
        [(0xbf, register, 10, 0, 0), (0x07, register, 0, 0, -8)]
    }

    fn set(register: usize, number: i64) -> Line {
        (0xb7, register, 0, 0, number)
    }

    fn helper(number: i64) -> Line {
        (CALL, 0, 0, 0, number)
    }

    fn fault(parts: &[&[Line]]) -> String {
        let instruction = |(code, target, source, offset, number)| Instruction {
            code,
            target,
            source,
            offset,
            number,
        };
        let code = parts.concat().into_iter().chain([RETURN]).map(instruction).collect();
        let program = Program { code, maps: &[MapSizes { key: 4, value: 8 }] };
        program.check().err().map(|fault| format!("{fault:#}")).unwrap_or_default()
    }

    /// The first program passes, and the second is refused for a read.
    #[track_caller]
    fn assert_only_second_fails(sound: &[&[Line]], unsound: &[&[Line]]) {
        assert_eq!(fault(sound), "");
        assert!(fault(unsound).ends_with("may be uninitialised"), "{}", fault(unsound));
    }

    #[test]
    fn every_byte_must_be_written_on_every_way_to_a_read() {
        assert_only_second_fails(&[&[WRITE_8, SKIP_ONE, WRITE_4, READ_8]], &[&[WRITE_4, READ_8]]);
        assert_eq!(
            fault(&[&[SKIP_ONE, WRITE_8, READ_8]]),
            "instruction 2: it reads 8 bytes at offset -8 of a frame, which may be uninitialised"
        );
        let (again, add) = ((0x15, 6, 0, -3, 0), (0xdb, 10, 1, -8, 0));
        assert_only_second_fails(&[&[WRITE_8, READ_8, again]], &[&[READ_8, WRITE_8, again]]);
        assert_only_second_fails(&[&[WRITE_8, add]], &[&[add]]);
    }

    #[test]
    fn a_helper_reads_or_fills_as_many_bytes_as_its_arguments_say() {
        let [lookup, update] =
            [1, 2].map(|it| [&MAP[..], &point(2), &point(3), &[helper(it)]].concat());
        assert_only_second_fails(&[&[WRITE_4], &lookup], &[&lookup]);
        assert_only_second_fails(&[&[WRITE_8], &update], &[&[WRITE_4], &update]);
        let output = |size| [&[WRITE_4][..], &point(2), &[set(3, size), helper(130)]].concat();
        assert_only_second_fails(&[&output(4)], &[&output(5)]);
        let fill = |size| [&point(1)[..], &[set(2, size), helper(113), READ_8]].concat();
        assert_only_second_fails(&[&fill(8)], &[&fill(7)]);
    }

    #[test]
    fn a_pointer_is_followed_through_a_spill_and_into_a_subprogram() {
        let spill = [(0x7b, 10, 1, -16, 0), (0x79, 2, 10, -16, 0), (0x79, 0, 2, 0, 0)];
        assert_only_second_fails(&[&[WRITE_8], &point(1), &spill], &[&point(1), &spill]);

        let call = [&point(1)[..], &[(CALL, 0, 1, 0, 2), READ_8, RETURN]].concat();
        let (write_through, read_through) = ((0x7a, 1, 0, 0, 0), (0x79, 0, 1, 0, 0));
        assert_only_second_fails(&[&call, &[write_through]], &[&call, &[WRITE_8]]);
        assert_only_second_fails(
            &[&[WRITE_8], &call, &[read_through]],
            &[&[WRITE_8], &call, &[READ_8]],
        );
        assert!(fault(&[&call, &[read_through, write_through]]).ends_with("uninitialised"));
    }

    #[test]
    fn what_cannot_be_followed_fails() {
        let moved = [SKIP_ONE, (0x07, 1, 0, 0, -8), (0x79, 0, 1, 0, 0)];
        assert!(fault(&[&[WRITE_8], &point(1), &moved]).contains("an unknown place"));
        assert!(fault(&[&point(2), &[helper(130)]]).contains("an unknown amount"));
        assert!(fault(&[&[helper(6)]]).contains("helper 6 is new"));
    }
}
