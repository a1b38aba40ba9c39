//! Reports each mkdir, rmdir, attach and change of population through a ring buffer.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_probe_read_user};
use aya_ebpf::helpers::{
    bpf_get_current_comm, bpf_get_current_pid_tgid, bpf_get_current_uid_gid, bpf_ktime_get_ns,
};
use aya_ebpf::macros::{fentry, fexit, kprobe, kretprobe, map, raw_tracepoint};
use aya_ebpf::maps::{Array, PerCpuArray, RingBuf};
use aya_ebpf::programs::{
    FEntryContext, FExitContext, ProbeContext, RawTracePointContext, RetProbeContext,
};
use aya_log_ebpf::warn;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::census::NAME_BYTES;
use cgsteward_ebpf::event::{self, ENVIRONMENT_BYTES, Header, PATH_BYTES};
use zerocopy::IntoBytes;

use crate::descent;
use crate::kernel::{append_name, cgroup_id, cgroup_name, element, has, lookup, member, string};

/// An origin's path is cut below this depth. Its top says which job it belongs to.
const ORIGIN_LEVELS: u32 = 12;
/// Where a cgroup does not list its ancestors, one that lies this much deeper has no known path.
const MAX_CLIMB: u32 = 256;
/// A power of two with room for both paths, so that masking shows the verifier a bound.
const TEXT_BYTES: usize = 4096;

#[repr(C)]
struct Record {
    header: Header,
    text: [u8; TEXT_BYTES + NAME_BYTES + 8],
}

#[repr(C)]
struct Script {
    header: Header,
    text: [u8; ENVIRONMENT_BYTES],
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
    report(&context, event::RMDIR, |record| {
        describe_memory(&mut record.header, context.arg(0));
        Some(())
    })
}

#[raw_tracepoint(tracepoint = "cgroup_notify_populated")]
pub fn populated(context: RawTracePointContext) -> u32 {
    let kind = if context.arg::<i32>(2) == 0 { event::EMPTIED } else { event::POPULATED };
    report(&context, kind, |_| Some(()))
}

#[raw_tracepoint(tracepoint = "cgroup_attach_task")]
pub fn attach(context: RawTracePointContext) -> u32 {
    let (destination, task): (u64, u64) = (context.arg(0), context.arg(2));
    // This comes first, so that an event that cannot be reported still ends the old lineage.
    let (old_lineage, lineage) = descent::start_lineage(task).unwrap_or_default();
    report(&context, event::ATTACH, |record| {
        describe_task(&mut record.header, task)?;
        (record.header.old_lineage, record.header.lineage) = (old_lineage, lineage);
        let migration = MIGRATION.get(0)?;
        if migration.task == task && migration.destination == destination {
            describe_origin(record, migration.origin);
        }
        Some(())
    })
}

// Each probe on a function has a kprobe as well, for kernels that have no BPF trampolines.

#[fentry(function = "cgroup_attach_task")]
pub fn attach_origin(context: FEntryContext) -> u32 {
    note_origin(context.arg(0), context.arg(1))
}

#[kprobe]
pub fn attach_origin_kprobe(context: ProbeContext) -> u32 {
    note_origin(register(&context, Field::FirstArgument), register(&context, Field::SecondArgument))
}

#[fexit(function = "cgroup_mkdir")]
pub fn mkdir_failure(context: FExitContext) -> u32 {
    report_mkdir_result(context.arg(3))
}

#[kretprobe]
#[expect(clippy::cast_possible_truncation, reason = "the function returns an int")]
pub fn mkdir_failure_kprobe(context: RetProbeContext) -> u32 {
    report_mkdir_result(register(&context, Field::ReturnValue) as i32)
}

#[fentry(function = "mem_cgroup_get_oom_group")]
pub fn oom_kill(context: FEntryContext) -> u32 {
    report_oom_kill(context.arg(0), context.arg(1))
}

#[kprobe]
pub fn oom_kill_kprobe(context: ProbeContext) -> u32 {
    let victim = register(&context, Field::FirstArgument);
    report_oom_kill(victim, register(&context, Field::SecondArgument))
}

/// A kprobe's context is the `pt_regs` of the call.
#[inline(always)]
fn register(context: &impl EbpfContext, which: Field) -> u64 {
    member(context.as_ptr() as u64, which).unwrap_or(0)
}

/// Notes where a task is before it moves, since the tracepoint fires afterwards.
#[inline(always)]
fn note_origin(destination: u64, task: u64) -> u32 {
    let origin = current_cgroup(task, destination).unwrap_or(0);
    // An array's only slot can always be written.
    let _ = MIGRATION.set(0, Migration { task, destination, origin }, 0);
    0
}

/// A failed mkdir fires no tracepoint.
#[inline(always)]
fn report_mkdir_result(result: i32) -> u32 {
    if result < 0 {
        submit(Header { errno: result.unsigned_abs(), ..header(event::MKDIR_FAILED) }.as_bytes());
    }
    0
}

/// The OOM killer calls `mem_cgroup_get_oom_group` once for each victim that it chooses. The
/// cgroup's own counter is of no use, since the scheduler removes the cgroup within milliseconds.
#[inline(always)]
fn report_oom_kill(victim: u64, oom_domain: u64) -> u32 {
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
        describe_task(&mut record.header, victim)?;
        string(victim + lookup(Field::TaskComm), &mut record.header.task_comm)?;
        if has(Field::MemcgUsage) {
            record.header.peak_pages =
                member::<u64>(css, Field::MemcgUsage)?.try_into().unwrap_or(0);
        }
        if oom_domain != 0 {
            record.header.limit_pages = member(oom_domain, Field::MemcgMax)?;
            record.header.limit_level =
                member(member(oom_domain, Field::CssCgroup)?, Field::CgroupLevel)?;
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

/// A removed cgroup's files are gone before anyone could read them, and its counters are not.
#[inline(always)]
fn describe_memory(header: &mut Header, cgroup: u64) -> Option<()> {
    (has(Field::CgroupSubsys) && has(Field::MemcgWatermark) && has(Field::MemcgMax))
        .then_some(())?;
    let memcg = element(cgroup, Field::CgroupSubsys, lookup(Field::MemorySubsysIndex));
    let memcg = memcg.filter(|&memcg| memcg != 0)?;
    header.limit_pages = member(memcg, Field::MemcgMax)?;
    header.peak_pages = member::<u64>(memcg, Field::MemcgWatermark)?.try_into().ok()?;
    Some(())
}

#[inline(always)]
fn describe_cgroup(record: &mut Record, kind: u32, cgroup: u64) -> Option<()> {
    record.header = header(kind);
    record.header.cgroup_id = cgroup_id(cgroup)?;
    record.header.hierarchy_id =
        member(member(cgroup, Field::CgroupRoot)?, Field::RootHierarchyId)?;
    Some(())
}

/// Replaces the thread's name by its process's. A supervisor is known by that, and may give each of its
/// threads another.
#[inline(always)]
pub fn name_process(comm: &mut [u8; 16]) -> Option<()> {
    (has(Field::TaskLeader) && has(Field::TaskComm)).then_some(())?;
    // SAFETY: this helper takes no argument and cannot fail.
    let leader: u64 = member(unsafe { bpf_get_current_task() }, Field::TaskLeader)?;
    string(leader + lookup(Field::TaskComm), comm).map(drop)
}

#[inline(always)]
pub fn describe_task(header: &mut Header, task: u64) -> Option<()> {
    let leader: u64 = member(task, Field::TaskLeader)?;
    header.task_pid = member(leader, Field::TaskTgid)?;
    header.task_start_ns = member(leader, Field::TaskStartBoottime)?;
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
        name_process(&mut record.header.actor_comm);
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
pub fn header(kind: u32) -> Header {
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
pub fn submit(record: &[u8]) {
    if EVENTS.output::<[u8]>(record, 0).is_err() {
        count_loss();
    }
}

/// Reports a script with the start of the current task's environment, which lies in its own memory.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the length is bounded first")]
pub fn submit_script(lineage: u64, environment: u64, length: u64) {
    let Some(mut slot) = EVENTS.reserve::<Script>(0) else { return count_loss() };
    let length = core::hint::black_box(length.min(ENVIRONMENT_BYTES as u64 - 1)) as usize
        % ENVIRONMENT_BYTES;
    let script = slot.as_mut_ptr();
    // SAFETY: the slot is ours until it is submitted, and the helper writes only within its text. A
    // text that cannot be read is zeros.
    unsafe {
        (*script).header = Header { lineage, path_length: length as u32, ..header(event::SCRIPT) };
        bpf_probe_read_user(
            (&raw mut (*script).text).cast(),
            length as u32,
            environment as *const _,
        );
    }
    slot.submit(0);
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
    let appended = append_origin(record, origin);
    record.header.origin_length = appended.map_or(0, |()| record.header.origin_length.max(1));
    appended
}

#[inline(always)]
fn append_origin(Record { header, text }: &mut Record, origin: u64) -> Option<()> {
    let mut cgroup = cut_to_levels(origin)?;
    text[header.path_length as usize % PATH_BYTES] = b'/';
    for _ in 0..ORIGIN_LEVELS {
        if member::<u32>(cgroup, Field::CgroupLevel)? == 0 {
            break;
        }
        let place = (header.path_length, &mut header.origin_length);
        append_name::<TEXT_BYTES>(text, place, cgroup_name(cgroup)?)?;
        cgroup = parent(cgroup)?;
    }
    Some(())
}

/// The cgroup itself, or its ancestor at `ORIGIN_LEVELS` if it lies deeper.
#[inline(always)]
fn cut_to_levels(mut cgroup: u64) -> Option<u64> {
    for _ in 0..MAX_CLIMB {
        if member::<u32>(cgroup, Field::CgroupLevel)? <= ORIGIN_LEVELS {
            return Some(cgroup);
        }
        if has(Field::CgroupAncestors) {
            return element(cgroup, Field::CgroupAncestors, ORIGIN_LEVELS.into());
        }
        cgroup = parent(cgroup)?;
    }
    None
}

#[inline(always)]
fn parent(cgroup: u64) -> Option<u64> {
    member(member(cgroup, Field::CgroupParent)?, Field::CssCgroup)
}
