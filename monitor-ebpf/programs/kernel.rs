//! Reads kernel structures at the offsets that the loader found.

use aya_ebpf::helpers::{bpf_probe_read_kernel, bpf_probe_read_kernel_str_bytes};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::census::{CSS_RELEASED, Css, NAME_BYTES};

#[unsafe(no_mangle)]
static FIELDS: [u32; Field::COUNT] = [0; Field::COUNT];

#[inline(always)]
pub fn lookup(field: Field) -> u64 {
    // SAFETY: the reference is valid. The read is volatile since the loader replaces the zeros.
    u64::from(unsafe { core::ptr::read_volatile(&FIELDS[field as usize]) })
}

/// Only for a field that is never the first of its structure.
#[inline(always)]
pub fn has(field: Field) -> bool {
    lookup(field) != 0
}

/// Integers and addresses: any bytes make a valid value.
pub trait Plain {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for i64 {}

#[inline(always)]
pub fn read<T: Plain>(address: u64) -> Option<T> {
    // SAFETY: the helper fails on a bad address, and `T` is valid whatever it reads.
    unsafe { bpf_probe_read_kernel(address as *const T) }.ok()
}

#[inline(always)]
pub fn member<T: Plain>(structure: u64, field: Field) -> Option<T> {
    read(structure + lookup(field))
}

/// Element `index` of a member that is an array of pointers.
#[inline(always)]
pub fn element(structure: u64, field: Field, index: u64) -> Option<u64> {
    read(structure + lookup(field) + index * 8)
}

/// Copies as much of a C string as fits, and returns its length.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "no buffer here is near 4 GiB")]
pub fn string(address: u64, buffer: &mut [u8]) -> Option<u32> {
    // SAFETY: the helper fails on a bad address, and writes only within the buffer.
    let text = unsafe { bpf_probe_read_kernel_str_bytes(address as *const u8, buffer) };
    Some(text.ok()?.len() as u32)
}

/// Puts a slash and a C string at `end`, and returns the new end. `text` must have room for one
/// name past `LIMIT`, which is a power of two so that masking shows the verifier a bound.
#[inline(always)]
pub fn append_name<const LIMIT: usize>(text: &mut [u8], end: u32, name: u64) -> Option<u32> {
    let slash = core::hint::black_box(end) as usize % LIMIT;
    *text.get_mut(slash)? = b'/';
    Some(end + 1 + string(name, text.get_mut(slash + 1..slash + 1 + NAME_BYTES)?)?)
}

/// The inode number of the cgroup's directory. A kernfs that still counts generations keeps one in
/// the upper half of the id.
#[inline(always)]
pub fn cgroup_id(cgroup: u64) -> Option<u64> {
    let id: u64 = member(member(cgroup, Field::CgroupKn)?, Field::KernfsId)?;
    Some(if has(Field::KernfsGeneration) { id & u64::from(u32::MAX) } else { id })
}

/// The address of its name.
#[inline(always)]
pub fn cgroup_name(cgroup: u64) -> Option<u64> {
    member(member(cgroup, Field::CgroupKn)?, Field::KernfsName)
}

/// The kernel sets `CSS_RELEASED` before it unlinks a css, and frees it a grace period later.
#[inline(always)]
pub fn validate(css: Css) -> Option<()> {
    let same = member::<u64>(css.address, Field::CssSerial)? == css.serial;
    (same && member::<u32>(css.address, Field::CssFlags)? & CSS_RELEASED == 0).then_some(())
}
