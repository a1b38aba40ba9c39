//! Keeps the counters of threads that exit, and reports how each watched process ended.

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::RawTracePointContext;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::descent::Entry;
use cgsteward_ebpf::event::{self, Header};
use cgsteward_ebpf::exits::{Exited, KERNEL, Sender, UNSEEN};
use zerocopy::IntoBytes;

use crate::descent::watched_key;
use crate::events::{header, name_process, submit};
use crate::kernel::{add, has, member, read, real_uid};

/// SIGCHLD, SIGCONT, the four that stop a process, SIGURG and SIGWINCH. Bit N stands for signal N.
const NEVER_FATAL: u64 = 0b111_1111 << 17 | 1 << 28;
/// SIGPIPE and SIGXFSZ, which the kernel sends in the name of the process that it signals.
const FROM_A_WRITE: u64 = 1 << 13 | 1 << 25;
/// What the tracepoint gives for a signal that is neither ignored nor pending already.
const TRACE_SIGNAL_DELIVERED: u32 = 0;
/// These two stand in for the address of a siginfo. Old kernels have one more, for the kernel's own.
const SEND_SIG_NOINFO: u64 = 0;
const SEND_SIG_FORCED: u64 = 2;
const SI_CODE_OFFSET: u64 = 8;
/// SI_USER, SI_QUEUE and SI_TKILL.
const FROM_A_PROCESS: [i32; 3] = [0, -1, -6];

// The loader sets the sizes of these three. Nothing is decided on them, so the oldest entries may go.
/// By lineage. The daemon takes those of jobs.
#[map]
static EXITED: LruHashMap<u64, Exited> = LruHashMap::with_max_entries(1, 0);
/// By the key of the process that was signalled.
#[map]
static SENDERS: LruHashMap<u64, Sender> = LruHashMap::with_max_entries(1, 0);
/// The lineage of each process that has lost its entry at its exit, by its key. Some of its threads may
/// have left the count of live ones and not yet have reached the tracepoint.
#[map]
static ENDED: LruHashMap<u64, u64> = LruHashMap::with_max_entries(1, 0);

#[raw_tracepoint(tracepoint = "signal_generate")]
pub fn signal(context: RawTracePointContext) -> u32 {
    let signal: u32 = context.arg(0);
    let is_among = |signals: u64| signal < 64 && signals >> signal & 1 == 1;
    if !is_among(NEVER_FATAL)
        && context.arg::<u32>(4) == TRACE_SIGNAL_DELIVERED
        && let Some(key) = watched_key(context.arg(2))
    {
        let is_from_process = match context.arg::<u64>(1) {
            SEND_SIG_NOINFO => !is_among(FROM_A_WRITE),
            1..=SEND_SIG_FORCED => false,
            info => {
                let code = read::<u32>(info + SI_CODE_OFFSET).unwrap_or(1).cast_signed();
                FROM_A_PROCESS.contains(&code) && !is_among(FROM_A_WRITE)
            }
        };
        let uid = if is_from_process { real_uid() } else { KERNEL };
        let mut sender = Sender { comm: [0; 16], uid, signal };
        name_process(&mut sender.comm);
        // A sender that is not kept is reported as unseen.
        let _ = SENDERS.insert(key, sender, BPF_ANY.into());
    }
    0
}

/// Takes a thread that exits, and its process's lineage.
#[inline(always)]
pub fn count_thread(task: u64, lineage: u64) -> Option<()> {
    if EXITED.get_ptr(lineage).is_none() {
        // Another CPU may come first.
        let _ = EXITED.insert(lineage, Exited::default(), BPF_NOEXIST.into());
    }
    // SAFETY: the slot is valid until the program returns, and any bytes make sums.
    let sums = unsafe { &mut *EXITED.get_ptr_mut(lineage)? };
    let counter = |field| if has(field) { member::<i64>(task, field).unwrap_or(0) } else { 0 };
    add(&raw mut sums.runtime_ns, counter(Field::TaskRuntime));
    add(&raw mut sums.wait_ns, counter(Field::TaskRunDelay));
    add(&raw mut sums.read_bytes, counter(Field::TaskReadBytes));
    add(&raw mut sums.written_bytes, counter(Field::TaskWriteBytes));
    Some(())
}

#[inline(always)]
pub fn note_ended(key: u64, lineage: u64) {
    // Without it, only some threads' counters are lost.
    let _ = ENDED.insert(key, lineage, BPF_ANY.into());
}

/// Takes a thread whose process has no entry.
#[inline(always)]
pub fn count_late_thread(task: u64, key: u64) -> Option<()> {
    // SAFETY: the slot is valid, and any bytes make a lineage.
    count_thread(task, unsafe { ENDED.get_ptr(key)?.read() })
}

/// Takes the last thread of a watched process, whose exit code is the whole process's.
#[inline(always)]
pub fn report_exit(task: u64, key: u64, entry: Entry) -> Option<()> {
    has(Field::TaskExitCode).then_some(())?;
    let status: u32 = member(task, Field::TaskExitCode)?;
    let mut exit = Header {
        lineage: entry.lineage,
        task_pid: entry.pid,
        errno: status,
        actor_uid: UNSEEN,
        ..header(event::EXIT)
    };
    if let Some(sender) = SENDERS.get_ptr(key) {
        // SAFETY: the slot is valid, and any bytes make a sender.
        let sender = unsafe { sender.read() };
        if sender.signal == status & 0x7f {
            (exit.actor_uid, exit.actor_comm) = (sender.uid, sender.comm);
        }
        // It may have been evicted since.
        let _ = SENDERS.remove(key);
    }
    submit(exit.as_bytes());
    Some(())
}
