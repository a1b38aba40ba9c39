//! Reads kernel structures at the offsets that the loader found.

use aya_ebpf::helpers::{bpf_probe_read_kernel, bpf_probe_read_kernel_str_bytes};
use cgsteward_ebpf::Field;

#[unsafe(no_mangle)]
static FIELDS: [u32; Field::COUNT] = [0; Field::COUNT];

#[inline(always)]
pub fn lookup(field: Field) -> u64 {
    // SAFETY: the reference is valid. The read is volatile since the loader replaces the zeros.
    u64::from(unsafe { core::ptr::read_volatile(&FIELDS[field as usize]) })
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

#[inline(always)]
pub fn cgroup_id(cgroup: u64) -> Option<u64> {
    member(member(cgroup, Field::CgroupKn)?, Field::KernfsId)
}

#[inline(always)]
pub fn cgroup_name(cgroup: u64, buffer: &mut [u8]) -> Option<u32> {
    string(member(member(cgroup, Field::CgroupKn)?, Field::KernfsName)?, buffer)
}
