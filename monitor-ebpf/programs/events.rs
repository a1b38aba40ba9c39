//! Reports each mkdir, rmdir, attach and change of population through a ring buffer.

use aya_ebpf::helpers::{
    bpf_get_current_comm, bpf_get_current_pid_tgid, bpf_get_current_uid_gid, bpf_ktime_get_ns,
};
use aya_ebpf::macros::{fentry, fexit, map, raw_tracepoint};
use aya_ebpf::maps::{Array, PerCpuArray, RingBuf};
use aya_ebpf::programs::{FEntryContext, FExitContext, RawTracePointContext};
use aya_log_ebpf::warn;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::event::{self, Header, PATH_BYTES};
use zerocopy::IntoBytes;

use crate::kernel::{cgroup_id, cgroup_name, element, lookup, member, string};

/// An origin's path is cut below this depth. Its top says which job it belongs to.
const ORIGIN_LEVELS: u64 = 12;
const NAME_BYTES: usize = 256;
/// A power of two with room for both paths, so that masking shows the verifier a bound.
const TEXT_BYTES: usize = 4096;

#[repr(C)]
struct Record {
    header: Header,
    text: [u8; TEXT_BYTES + NAME_BYTES + 8],
}

#[repr(C)]
struct Migration {
    task: u64,
    destination: u64,
    origin: u64,
}

/// The loader sets its size.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
/// The cgroup tracepoints fire with interrupts off, so no other use can interleave on a CPU.
#[map]
static SCRATCH: PerCpuArray<Record> = PerCpuArray::with_max_entries(1, 0);
/// One slot is enough: `cgroup_mutex` is held from before it is written until after it is read.
#[map]
static MIGRATION: Array<Migration> = Array::with_max_entries(1, 0);

/// One slot is enough: `oom_lock` lets one OOM kill run at a time.
#[map]
static OOM_SCRATCH: Array<Record> = Array::with_max_entries(1, 0);

#[raw_tracepoint(tracepoint = "cgroup_mkdir")]
pub fn mkdir(context: RawTracePointContext) -> u32 {
    report(&context, event::MKDIR, |_| Some(()))
}

#[raw_tracepoint(tracepoint = "cgroup_rmdir")]
pub fn rmdir(context: RawTracePointContext) -> u32 {
    report(&context, event::RMDIR, |_| Some(()))
}

#[raw_tracepoint(tracepoint = "cgroup_notify_populated")]
pub fn populated(context: RawTracePointContext) -> u32 {
    let kind = if context.arg::<i32>(2) == 0 { event::EMPTIED } else { event::POPULATED };
    report(&context, kind, |_| Some(()))
}

#[raw_tracepoint(tracepoint = "cgroup_attach_task")]
pub fn attach(context: RawTracePointContext) -> u32 {
    let (destination, task): (u64, u64) = (context.arg(0), context.arg(2));
    report(&context, event::ATTACH, |record| {
        describe_task(record, task)?;
        let migration = MIGRATION.get(0)?;
        if migration.task == task && migration.destination == destination {
            describe_origin(record, migration.origin);
        }
        Some(())
    })
}

/// Notes where a task is before it moves, since the tracepoint fires afterwards.
#[fentry(function = "cgroup_attach_task")]
pub fn attach_origin(context: FEntryContext) -> u32 {
    let (destination, task) = (context.arg(0), context.arg(1));
    let origin = current_cgroup(task, destination).unwrap_or(0);
    // An array's only slot can always be written.
    let _ = MIGRATION.set(0, Migration { task, destination, origin }, 0);
    0
}

/// A failed mkdir fires no tracepoint.
#[fexit(function = "cgroup_mkdir")]
pub fn mkdir_failure(context: FExitContext) -> u32 {
    let result: i32 = context.arg(3);
    if result < 0 {
        submit(Header { errno: result.unsigned_abs(), ..header(event::MKDIR_FAILED) }.as_bytes());
    }
    0
}

/// The OOM killer calls this once for each victim that it chooses. The cgroup's own counter is of
/// no use, since the scheduler removes the cgroup within milliseconds.
#[fentry(function = "mem_cgroup_get_oom_group")]
pub fn oom_kill(context: FEntryContext) -> u32 {
    let (victim, oom_domain): (u64, u64) = (context.arg(0), context.arg(1));
    let described = OOM_SCRATCH.get_ptr_mut(0).and_then(|record| {
        // SAFETY: the slot is valid, and ours while the kernel holds `oom_lock`.
        let record = unsafe { &mut *record };
        let css = element(
            member(victim, Field::TaskCgroups)?,
            Field::SetSubsys,
            lookup(Field::MemorySubsysIndex),
        )?;
        let cgroup = member(css, Field::CssCgroup)?;
        describe_cgroup(record, event::OOM_KILL, cgroup)?;
        describe_task(record, victim)?;
        string(victim + lookup(Field::TaskComm), &mut record.header.task_comm)?;
        if oom_domain != 0 {
            record.header.limit_pages = member(oom_domain, Field::MemcgMax)?;
        }
        describe_origin(record, cgroup)?;
        submit_record(record);
        Some(())
    });
    if described.is_none() {
        count_loss();
    }
    0
}

#[inline(always)]
fn describe_cgroup(record: &mut Record, kind: u32, cgroup: u64) -> Option<()> {
    record.header = header(kind);
    record.header.cgroup_id = cgroup_id(cgroup)?;
    record.header.hierarchy_id =
        member(member(cgroup, Field::CgroupRoot)?, Field::RootHierarchyId)?;
    Some(())
}

#[inline(always)]
fn describe_task(record: &mut Record, task: u64) -> Option<()> {
    let leader: u64 = member(task, Field::TaskLeader)?;
    record.header.task_pid = member(leader, Field::TaskTgid)?;
    record.header.task_start_ns = member(leader, Field::TaskStartBoottime)?;
    Some(())
}

#[inline(always)]
fn submit_record(record: &Record) {
    let text = (record.header.path_length + record.header.origin_length) as usize;
    let length = size_of::<Header>() + text % TEXT_BYTES;
    // SAFETY: the header and that much text lie within the record, which has no padding.
    submit(unsafe { core::slice::from_raw_parts((&raw const *record).cast(), length) });
}

#[inline(always)]
fn report(
    context: &RawTracePointContext,
    kind: u32,
    add_details: impl FnOnce(&mut Record) -> Option<()>,
) -> u32 {
    let (cgroup, path): (u64, u64) = (context.arg(0), context.arg(1));
    let described = SCRATCH.get_ptr_mut(0).and_then(|record| {
        // SAFETY: the slot is valid, and this CPU's alone until the program returns.
        let record = unsafe { &mut *record };
        describe_cgroup(record, kind, cgroup)?;
        record.header.path_length = string(path, &mut record.text[..PATH_BYTES])?;
        add_details(record)?;
        submit_record(record);
        Some(())
    });
    if described.is_none() {
        warn!(context, "cannot read the cgroup of an event of kind {}", kind);
        count_loss();
    }
    0
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the helpers pack two 32-bit ids in a word")]
fn header(kind: u32) -> Header {
    Header {
        kind,
        // SAFETY: this helper takes no argument and cannot fail.
        time_ns: unsafe { bpf_ktime_get_ns() },
        actor_pid: (bpf_get_current_pid_tgid() >> 32) as u32,
        actor_uid: bpf_get_current_uid_gid() as u32,
        actor_comm: bpf_get_current_comm().unwrap_or_default(),
        ..Header::default()
    }
}

#[inline(always)]
fn submit(record: &[u8]) {
    if EVENTS.output::<[u8]>(record, 0).is_err() {
        count_loss();
    }
}

#[inline(always)]
fn count_loss() {
    if let Some(lost) = LOST.get_ptr_mut(0) {
        // SAFETY: the slot is valid and this CPU's. A racing increment still shows a loss.
        unsafe { *lost += 1 };
    }
}

/// The task's cgroup in the hierarchy of `other`. Unknown on a v1 hierarchy with no controller.
#[inline(always)]
fn current_cgroup(task: u64, other: u64) -> Option<u64> {
    let (set, root) = (member(task, Field::TaskCgroups)?, member(other, Field::CgroupRoot)?);
    if member::<u32>(root, Field::RootHierarchyId)? == 0 {
        return member(set, Field::SetDefaultCgroup);
    }
    let controllers = member::<u32>(root, Field::RootSubsysMask).filter(|&mask| mask != 0)?;
    let css = element(set, Field::SetSubsys, controllers.trailing_zeros().into())?;
    member(css, Field::CssCgroup)
}

/// Appends the origin's path to the record. Leaves its length zero on any failure.
#[inline(always)]
fn describe_origin(record: &mut Record, origin: u64) -> Option<()> {
    let depth = u64::from(member::<u32>(origin, Field::CgroupLevel)?);
    let start = record.header.path_length as usize % PATH_BYTES;
    record.text[start] = b'/';
    let mut end = record.header.path_length;
    for level in 1..=ORIGIN_LEVELS {
        if level > depth {
            break;
        }
        let slash = core::hint::black_box(end) as usize % TEXT_BYTES;
        record.text[slash] = b'/';
        let ancestor = element(origin, Field::CgroupAncestors, level)?;
        end += 1 + cgroup_name(ancestor, record.text.get_mut(slash + 1..slash + 1 + NAME_BYTES)?)?;
    }
    record.header.origin_length = (end - record.header.path_length).max(1);
    Some(())
}
