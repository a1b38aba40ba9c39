//! Follows descent through fork, exec and exit. An ordinary fork reports nothing.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_ANY;
use aya_ebpf::helpers::bpf_probe_read_user_buf;
use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_current_task_btf, bpf_get_prandom_u32,
};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray};
use aya_ebpf::programs::RawTracePointContext;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::descent::{Entry, FROM_KERNEL, Settings, TITLE_BYTES, key};
use cgsteward_ebpf::event::{self, Header};
use cgsteward_ebpf::shares::{Pool, Share};
use zerocopy::{Immutable, IntoBytes};

use crate::events::{describe_task, header, submit, submit_script};
use crate::kernel::{has, member, real_uid, string, typed_member};
use crate::{exits, shares};

/// The loader sets its size. It is preallocated, as a tracepoint's map must be before Linux 6.1.
#[map]
static DESCENT: HashMap<u64, Entry> = HashMap::with_max_entries(1, 0);
#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
/// The dentry of the daemon's root directory. Until it is set, no lineage starts.
#[map]
static ROOT: Array<u64> = Array::with_max_entries(1, 0);

/// A program never runs twice at once on a CPU.
#[map]
static LAUNCH: PerCpuArray<Launch> = PerCpuArray::with_max_entries(1, 0);

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Launch {
    header: Header,
    title: [u64; TITLE_BYTES / 8],
}

#[derive(Clone, Copy)]
struct Process {
    pid: u32,
    key: u64,
}

/// The daemon runs this once the other three are attached. aya's macro would drop its result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn descent_start(_: *mut c_void) -> u32 {
    // SAFETY: this helper takes no argument and cannot fail.
    let root = root_directory(unsafe { bpf_get_current_task() });
    root.and_then(|root| ROOT.set(0, root, 0).ok()).is_some().into()
}

/// It fires before the child first runs, and for a new thread too.
#[raw_tracepoint(tracepoint = "sched_process_fork")]
pub fn fork(context: RawTracePointContext) -> u32 {
    on_fork(context.arg(0), context.arg(1));
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
pub fn exec(context: RawTracePointContext) -> u32 {
    on_exec(context.arg(0));
    0
}

/// It fires for each thread, after that has been taken off its process's count of live ones.
#[raw_tracepoint(tracepoint = "sched_process_exit")]
pub fn exit(context: RawTracePointContext) -> u32 {
    on_exit(context.arg(0));
    0
}

#[inline(always)]
fn on_fork(task: u64, new_task: u64) -> Option<()> {
    let settings = settings()?;
    let (parent, child) = (Process::of(task, settings)?, Process::of(new_task, settings)?);
    if child.pid == parent.pid {
        return None;
    }
    let (inherited, uid) = (parent.entry(), real_uid());
    let mut program = [0; 2];
    if supervisor_program(task, settings, &mut program).is_none() {
        if inherited.lineage != 0 {
            child.set(
                Entry { share: inherited.share.inherited(uid), is_watched: 0, ..inherited },
                uid,
            );
        }
        return None;
    }
    // SAFETY: the slot is valid, and this CPU's alone until the program returns.
    let launch = unsafe { &mut *LAUNCH.get_ptr_mut(0)? };
    launch.header = header(event::LAUNCH);
    launch.title.fill(0);
    let title_checksum = read_title(task, launch)?;
    let mut entry = Entry { title_checksum, share: Share::SUPERVISORS, is_watched: 0, ..inherited };
    if inherited.title_checksum == title_checksum {
        child.set(entry, uid);
        return None;
    }
    entry.lineage = new_lineage();
    parent.set(entry, uid);
    child.set(entry, uid);
    describe_task(&mut launch.header, task)?;
    launch.header.lineage = entry.lineage;
    launch.header.task_comm = zerocopy::transmute!(program);
    submit(launch.as_bytes());
    Some(())
}

/// The real uid with which a supervisor's child runs its first program is that of the job.
#[inline(always)]
fn on_exec(task: u64) -> Option<()> {
    let settings = settings()?;
    let process = Process::of(task, settings)?;
    let entry = process.entry();
    if entry.title_checksum == 0 {
        return on_script(task, process, settings);
    }
    // Replacing the entry could undo an attach that comes at the same moment.
    let slot = DESCENT.get_ptr_mut(process.key)?;
    // SAFETY: the slot is valid. If another process has it by now, that loses only its checksum.
    unsafe { (*slot).title_checksum = 0 };
    if !is_trusted(settings) {
        // SAFETY: as above.
        unsafe { (*slot).is_watched = 1 };
        submit(Header { lineage: entry.lineage, ..header(event::EXEC) }.as_bytes());
    }
    Some(())
}

/// Only a prolog's environment says which job it is for. What it starts then has its lineage.
#[inline(always)]
fn on_script(task: u64, process: Process, settings: &Settings) -> Option<()> {
    (real_uid() == 0 && has(Field::TaskParent) && has(Field::MmEnvironmentStart)).then_some(())?;
    let mut name = [0; 2];
    program_name(member(task, Field::TaskParent)?, &mut name)?;
    settings.prolog_parent.matches(name).then_some(())?;
    name = [0; 2];
    program_name(task, &mut name)?;
    let is_supervisor = settings.programs.iter().any(|program| program.matches(name));
    (!is_supervisor && root_directory(task)? == *ROOT.get(0)?).then_some(())?;
    let mm = member(task, Field::TaskMm)?;
    let start: u64 = member(mm, Field::MmEnvironmentStart)?;
    let length = member::<u64>(mm, Field::MmEnvironmentEnd)?.wrapping_sub(start);
    let lineage = new_lineage();
    process.set(Entry { lineage, share: Share::new(0, false), ..Entry::default() }, 0);
    submit_script(lineage, start, length);
    Some(())
}

#[inline(always)]
fn program_name(task: u64, name: &mut [u64; 2]) -> Option<u32> {
    let file = member(member(task, Field::TaskMm)?, Field::MmExecutable)?;
    string(member(member(file, Field::FileDentry)?, Field::DentryName)?, name.as_mut_bytes())
}

#[inline(always)]
fn on_exit(task: u64) -> Option<()> {
    let process = Process::of(task, settings()?)?;
    let entry = process.entry();
    if entry.lineage == 0 {
        return exits::count_late_thread(task, process.key);
    }
    // A supervisor's own work is not its job's.
    let is_task = entry.title_checksum == 0;
    if is_task {
        exits::count_thread(task, entry.lineage);
    }
    let live: u32 = member(member(task, Field::TaskSignal)?, Field::SignalLive)?;
    if live == 0 {
        if is_task {
            exits::note_ended(process.key, entry.lineage);
        }
        process.remove();
        if is_task && entry.is_watched != 0 {
            exits::report_exit(task, process.key, entry);
        }
    }
    Some(())
}

/// The key of the thread's process, if that is watched.
#[inline(always)]
pub fn watched_key(task: u64) -> Option<u64> {
    let process = Process::of(task, settings()?)?;
    (process.entry().is_watched != 0).then_some(process.key)
}

/// For a task that has been moved: only the daemon can tell whether that was into another job.
/// Returns the old lineage, or zero, and the new one.
#[inline(always)]
pub fn start_lineage(task: u64) -> Option<(u64, u64)> {
    let process = Process::of(task, settings()?)?;
    let (old, lineage) = (process.entry(), new_lineage());
    let uid = member(member(task, Field::TaskRealCredentials).unwrap_or(0), Field::CredentialsUid);
    let uid = uid.unwrap_or(0);
    process.set(Entry { lineage, share: Share::new(uid, false), is_watched: 1, ..old }, uid);
    Some((old.lineage, lineage))
}

#[inline(always)]
pub fn current_entry() -> Entry {
    settings().and_then(Process::current).map_or_else(Entry::default, Process::entry)
}

impl Process {
    /// A thread that calls `exec` takes over its leader's pid and start time.
    #[inline(always)]
    fn of(task: u64, settings: &Settings) -> Option<Self> {
        let leader = member(task, Field::TaskLeader)?;
        let pid = member(leader, Field::TaskTgid)?;
        Self::new(pid, member(leader, Field::TaskStartBoottime)?, settings)
    }

    /// The verifier drops the branch that is not taken, and with it a helper that the kernel lacks.
    #[inline(always)]
    fn current(settings: &Settings) -> Option<Self> {
        if !has(Field::TypedTaskHelper) {
            // SAFETY: this helper takes no argument and cannot fail.
            return Self::of(unsafe { bpf_get_current_task() }, settings);
        }
        // SAFETY: nor can this one.
        let leader = typed_member(unsafe { bpf_get_current_task_btf() } as u64, Field::TaskLeader);
        let pid = typed_member(leader, Field::TaskTgid);
        Self::new(pid, typed_member(leader, Field::TaskStartBoottime), settings)
    }

    #[inline(always)]
    fn new(pid: u32, started: u64, settings: &Settings) -> Option<Self> {
        Some(Self { pid, key: key(pid, started.checked_div(settings.nanoseconds_per_tick)?) })
    }

    /// It is all zeros if the process has none. An `Option` here has made the compiler read
    /// uninitialised stack, which RHEL 8 refuses.
    #[inline(always)]
    fn entry(self) -> Entry {
        let Some(slot) = DESCENT.get_ptr(self.key) else { return Entry::default() };
        // SAFETY: the slot is valid, and any bytes make an entry.
        let entry = unsafe { slot.read_volatile() };
        if entry.pid == self.pid { entry } else { Entry::default() }
    }

    /// A process stays in the share that it has. With no room it is left with no entry, and never
    /// with an old one.
    #[inline(always)]
    fn set(self, entry: Entry, uid: u32) {
        let old = self.entry();
        let is_new = old.lineage == 0;
        let share = if is_new { entry.share } else { old.share };
        let entry = Entry { pid: self.pid, share, padding: 0, ..entry };
        if is_new && !shares::has_room(Pool::Processes, share)
            || DESCENT.insert(self.key, entry, BPF_ANY.into()).is_err()
        {
            self.remove();
            shares::note_failure(Pool::Processes, entry.lineage, uid);
        } else if is_new {
            shares::count(Pool::Processes, share, 1);
        }
    }

    #[inline(always)]
    fn remove(self) {
        let entry = self.entry();
        if entry.lineage != 0 && DESCENT.remove(self.key).is_ok() {
            shares::count(Pool::Processes, entry.share, -1);
        }
    }
}

#[inline(always)]
fn settings() -> Option<&'static Settings> {
    ROOT.get(0).filter(|&&root| root != 0).and(SETTINGS.get(0))
}

#[inline(always)]
fn new_lineage() -> u64 {
    // SAFETY: this helper takes no argument and cannot fail.
    let random = || u64::from(unsafe { bpf_get_prandom_u32() });
    FROM_KERNEL | random() << 32 | random()
}

#[inline(always)]
fn is_trusted(settings: &Settings) -> bool {
    settings.accounts.contains(&real_uid())
}

#[inline(always)]
fn root_directory(task: u64) -> Option<u64> {
    member(member(task, Field::TaskFs)?, Field::FsRootDentry)
}

/// Proves the current task a supervisor by its real uid and its executable. One in a container
/// does not count, since its job ids are another cluster's.
#[inline(always)]
fn supervisor_program(task: u64, settings: &Settings, name: &mut [u64; 2]) -> Option<()> {
    is_trusted(settings).then_some(())?;
    program_name(task, name)?;
    settings.programs.iter().any(|program| program.matches(*name)).then_some(())?;
    (root_directory(task)? == *ROOT.get(0)?).then_some(())
}

/// A title that is longer than the arguments runs on into the environment. Returns its checksum,
/// which is never zero.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the lengths are bounded first")]
fn read_title(task: u64, launch: &mut Launch) -> Option<u32> {
    let mm = member(task, Field::TaskMm)?;
    let start: u64 = member(mm, Field::MmArgumentsStart)?;
    let length_to = |end| Some(member::<u64>(mm, end)?.wrapping_sub(start));
    launch.header.path_length = length_to(Field::MmArgumentsEnd)?.min(u32::MAX.into()) as u32;
    let length = length_to(Field::MmEnvironmentEnd)?.min(TITLE_BYTES as u64 - 1) as usize;
    let title =
        launch.title.as_mut_bytes().get_mut(..core::hint::black_box(length) % TITLE_BYTES)?;
    // SAFETY: the helper fails on a bad address, and writes only within the buffer.
    unsafe { bpf_probe_read_user_buf(start as *const u8, title) }.ok()?;
    let mix = |sum: u64, word: &u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Some((launch.title.iter().fold(0, mix) >> 32) as u32 | 1)
}
