//! Reads kernel structures at the offsets that the loader found.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::helpers::{
    bpf_get_current_uid_gid, bpf_probe_read_kernel, bpf_probe_read_kernel_str_bytes,
};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::cache::{FilePath, PATH_BYTES, PATH_LEVELS};
use cgsteward_ebpf::census::{CSS_RELEASED, Css, NAME_BYTES};

/// The low bits of a folio's `memcg_data` and `mapping` are flags.
pub const POINTER_FLAGS: u64 = 3;
const TMPFS_MAGIC: u64 = 0x0102_1994;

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
impl Plain for u16 {}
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

/// Costs no call, and so suits a hot path. It is only for a pointer whose type the verifier
/// knows: an fentry or LSM program's argument, the typed current task, or what is read from those.
#[inline(always)]
pub fn typed_member<T: Plain>(structure: u64, field: Field) -> T {
    // SAFETY: the verifier checks this against the kernel's types, and a fault reads as zero.
    unsafe { ((structure + lookup(field)) as *const T).read_volatile() }
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the real uid is the lower half")]
pub fn real_uid() -> u32 {
    bpf_get_current_uid_gid() as u32
}

#[inline(always)]
pub fn is_tmpfs(magic: u64) -> bool {
    magic == TMPFS_MAGIC
}

/// With its result unused, this is the one atomic instruction that kernels before 5.12 have.
#[inline(always)]
pub fn add(count: *mut i64, amount: i64) {
    // SAFETY: each caller has it from a map, where it is valid until the program returns.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(count, amount) };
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

/// Puts a slash and a C string at `start + length`, and adds them to `length`. `text` must have room
/// for one name past `LIMIT`, which is a power of two so that masking shows the verifier a bound.
///
/// `length` lies in a map, whose values the verifier does not follow. In a register, each
/// range that it could have would be one more way through the caller's loop.
#[inline(always)]
pub fn append_name<const LIMIT: usize>(
    text: &mut [u8],
    (start, length): (u32, &mut u32),
    name: u64,
) -> Option<()> {
    let length = &raw mut *length;
    // SAFETY: the pointer comes from a reference.
    let before = unsafe { length.read_volatile() };
    let slash = core::hint::black_box(start + before) as usize % LIMIT;
    *text.get_mut(slash)? = b'/';
    let added = 1 + string(name, text.get_mut(slash + 1..slash + 1 + NAME_BYTES)?)?;
    // SAFETY: as above.
    unsafe { length.write_volatile(before + added) };
    Some(())
}

/// One of the inode's names, if the kernel has any.
#[inline(always)]
pub fn dentry_of(inode: u64) -> Option<u64> {
    let alias = member::<u64>(inode, Field::InodeAliases).filter(|&first| first != 0)?;
    Some(alias - lookup(Field::DentryAlias))
}

#[inline(always)]
pub fn copy_path(path: &mut FilePath, mut dentry: u64) -> Option<()> {
    path.length = 0;
    for _ in 0..=PATH_LEVELS {
        let parent = member(dentry, Field::DentryParent)?;
        if parent == dentry {
            return Some(());
        }
        let name = member(dentry, Field::DentryName)?;
        append_name::<PATH_BYTES>(&mut path.text, (0, &mut path.length), name)?;
        dentry = parent;
    }
    None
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
