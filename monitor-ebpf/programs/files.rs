//! Records which lineage makes each tmpfs file and System V segment, and which others use it.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::helpers::bpf_get_current_uid_gid;
use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::files::{INITIAL_IPC_NAMESPACE, INODE, Record, SEGMENT, Settings};

use crate::descent::current_lineage;
use crate::kernel::{is_tmpfs, member, typed_member};

/// Stands for a process that has no lineage.
const UNKNOWN: u64 = u64::MAX;
const FMODE_CREATED: u32 = 1 << 20;

// The loader sets the sizes of these three.
#[map]
static FILES: HashMap<u64, Record> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// How many records name each lineage. The daemon remembers a lineage's job while any does.
#[map]
static NAMED: HashMap<u64, i64> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// From each lineage of a job to that job's first one. The daemon writes it.
#[map]
static FIRST: HashMap<u64, u64> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static TRACING: Array<Settings> = Array::with_max_entries(1, 0);

/// Whom a record would name for the current task.
#[derive(Clone, Copy)]
struct Actor {
    /// Its job's first lineage, or else its own, or [`UNKNOWN`].
    lineage: u64,
    has_job: bool,
}

impl Actor {
    #[inline(always)]
    fn current() -> Self {
        let own = current_lineage().unwrap_or(UNKNOWN);
        let first = first_of(own);
        Self { lineage: first.unwrap_or(own), has_job: first.is_some() }
    }
}

#[inline(always)]
pub fn on_new_inode(inode: u64, directory: u64) {
    let actor = Actor::current();
    if !is_roots(directory)
        && let Some(record) = FILES.get_ptr_mut(directory)
    {
        note_use(record, actor);
    }
    if !is_roots(inode) {
        on_create(inode, INODE, actor);
    }
}

#[inline(always)]
pub fn on_open(file: u64) {
    let inode = typed_member(file, Field::FileInode);
    if is_on_tmpfs(inode) && !is_new(file, inode) {
        on_use(inode);
    }
}

#[inline(always)]
pub fn on_follow(link: u64) {
    if is_on_tmpfs(link) {
        on_use(link);
    }
}

/// In another IPC namespace the same shmid is another segment, which goes with that namespace.
#[inline(always)]
pub fn on_new_segment(segment: u64) {
    // SAFETY: this helper takes no argument and cannot fail.
    let task = unsafe { bpf_get_current_task() };
    let namespace = member(task, Field::TaskNamespaces)
        .and_then(|all| member(member(all, Field::NamespacesIpc)?, Field::IpcNumber));
    if namespace == Some(INITIAL_IPC_NAMESPACE) {
        on_create(segment, SEGMENT, Actor::current());
    }
}

#[inline(always)]
pub fn is_on_tmpfs(inode: u64) -> bool {
    is_tmpfs(typed_member(typed_member(inode, Field::InodeSuperblock), Field::SuperblockMagic))
}

#[inline(always)]
fn is_roots(inode: u64) -> bool {
    typed_member::<u32>(inode, Field::InodeOwner) == 0
}

/// Whether this very open has made it. BTF does not give the flag's value, so the blocks vouch too.
#[inline(always)]
fn is_new(file: u64, inode: u64) -> bool {
    typed_member::<u32>(file, Field::FileMode) & FMODE_CREATED != 0
        && typed_member::<u64>(inode, Field::InodeBlocks) == 0
}

#[inline(always)]
fn on_create(address: u64, kind: u32, Actor { lineage: maker, .. }: Actor) -> Option<()> {
    (maker != UNKNOWN).then_some(())?;
    let (settings, count) = (TRACING.get(0)?, count_of(maker)?);
    // SAFETY: the slot is valid until the program returns.
    (unsafe { count.read_volatile() } < settings.quota.into()).then_some(())?;
    let record = Record { maker, user: 0, uses: 0, epoch: settings.epoch, kind };
    FILES.insert(address, record, BPF_ANY.into()).ok()?;
    add(count, 1);
    Some(())
}

#[inline(always)]
pub fn on_use(address: u64) -> Option<()> {
    note_use(FILES.get_ptr_mut(address)?, Actor::current())
}

/// A task can open its job's file before the daemon has learnt which job the task is in. So the
/// first stranger is only noted, for the daemon to judge.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the real uid is the lower half")]
fn note_use(record: *mut Record, Actor { lineage: user, has_job }: Actor) -> Option<()> {
    // SAFETY: the slot is valid until the program returns, and any bytes make a record.
    let record = unsafe { &mut *record };
    let is_user = |other: u64| other == user || first_of(other) == Some(user);
    // An administrator's look, a backup and a virus scan are no job's use.
    let is_admin = || !has_job && bpf_get_current_uid_gid() as u32 == 0;
    if is_user(record.maker) || is_admin() || is_user(record.user) {
        return None;
    }
    // Two that come at once both count, though one name is lost.
    add((&raw mut record.uses).cast(), 1);
    if record.user == 0 {
        record.user = user;
        add(count_of(user)?, 1);
    }
    Some(())
}

#[inline(always)]
pub fn on_free(address: u64) -> Option<()> {
    // SAFETY: the slot is valid, and any bytes make a record.
    let Record { maker, user, .. } = unsafe { FILES.get_ptr(address)?.read() };
    FILES.remove(address).ok()?;
    add(NAMED.get_ptr_mut(maker)?, -1);
    add(NAMED.get_ptr_mut(user)?, -1);
    Some(())
}

#[inline(always)]
fn first_of(lineage: u64) -> Option<u64> {
    // SAFETY: the slot is valid until the program returns.
    FIRST.get_ptr(lineage).map(|first| unsafe { first.read() })
}

#[inline(always)]
fn count_of(lineage: u64) -> Option<*mut i64> {
    NAMED.get_ptr_mut(lineage).or_else(|| {
        // Another CPU may have come first.
        let _ = NAMED.insert(lineage, 0, BPF_NOEXIST.into());
        NAMED.get_ptr_mut(lineage)
    })
}

/// With its result unused, this is the one atomic instruction that kernels before 5.12 have.
#[inline(always)]
fn add(count: *mut i64, amount: i64) {
    // SAFETY: each caller has it from a map, where it is valid until the program returns.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(count, amount) };
}
