//! Reads /proc. A process can end, and its pid be reused, between any two reads.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirEntryExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use procfs::FromRead;
use procfs::process::StatFlags;
use rustix::io::Errno;
use rustix::time::ClockId;

use super::dir::value_of;
use super::{OrGone, clock};
use crate::domain::evidence::Process;
use crate::domain::ids::{HierarchyId, Pid, ProcessId, Uid};
use crate::domain::job::decimal;
use crate::domain::path::CgroupPath;
use crate::domain::roots::CgroupRef;
use crate::domain::sample::ThreadTimes;
use crate::domain::text::Printable;

const MAX_BYTES: u64 = 1 << 20;

pub struct Stat {
    pub id: ProcessId,
    pub parent: Pid,
    pub session: Pid,
    pub comm: String,
    pub state: char,
    pub threads: u64,
    pub resident_bytes: u64,
    /// The CPU that it last ran on.
    pub cpu: Option<usize>,
    /// SIGKILL is pending, or a signal is why it is exiting. Any fatal signal shows as one of those.
    pub killed: bool,
    flags: StatFlags,
}

impl Stat {
    pub fn age(&self) -> Duration {
        age(self.id)
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.flags.contains(StatFlags::PF_KTHREAD)
    }

    pub fn is_exiting(&self) -> bool {
        self.flags.contains(StatFlags::PF_EXITING)
    }

    /// It still runs its parent's program, and may yet become anything.
    pub fn has_not_executed(&self) -> bool {
        self.flags.contains(StatFlags::PF_FORKNOEXEC)
    }
}

pub struct Credentials {
    /// The real one.
    pub uid: Uid,
    /// The real gid, and the supplementary ones.
    pub groups: Vec<u32>,
    /// It is pid 1 of a PID namespace, and so adopts processes that do not descend from it.
    pub is_init: bool,
}

/// One line of `/proc/PID/cgroup`.
pub struct Membership {
    pub cgroup: CgroupRef,
    pub controllers: String,
}

pub fn nanoseconds_per_tick() -> u64 {
    1_000_000_000 / rustix::param::clock_ticks_per_second()
}

/// The `start_ticks` of a process that starts now.
pub fn ticks_now() -> u64 {
    let ticks = clock(ClockId::Boottime).as_nanos() / u128::from(nanoseconds_per_tick());
    ticks.try_into().unwrap_or(u64::MAX)
}

/// The time since it started, also if it has ended.
pub fn age(process: ProcessId) -> Duration {
    let started = u128::from(nanoseconds_per_tick()) * u128::from(process.start_ticks);
    clock(ClockId::Boottime).saturating_sub(Duration::from_nanos_u128(started))
}

/// The CPU time of all the threads that a process has or had, without that of its children.
/// This opens no file, and anyone may ask it of any process.
pub fn cpu_time(pid: Pid) -> io::Result<Duration> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.0.cast_signed()))?;
    Ok(clock.now()?.into())
}

/// Every process, with an inode number that is not the same for a later process with that pid.
pub fn list() -> io::Result<Vec<(Pid, u64)>> {
    numbered("/proc")
}

/// The processes and threads made since boot. A new one is counted after /proc lists it and before
/// it runs, so while this stands still, a listing lacks no process that has done anything.
pub fn forks() -> io::Result<u64> {
    // This runs inside the lock. `take` spares the stat and seek for a size that /proc does not give.
    let mut text = String::with_capacity(8192);
    File::open("/proc/stat")?.take(u64::MAX).read_to_string(&mut text)?;
    value_of(&text, "processes")
        .ok_or_else(|| io::Error::other("/proc/stat does not count processes"))
}

fn numbered(dir: &str) -> io::Result<Vec<(Pid, u64)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let pid = decimal(entry.file_name().as_encoded_bytes());
        found.extend(pid.map(|pid| (Pid(pid), entry.ino())));
    }
    Ok(found)
}

fn read(pid: Pid, file: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(2048);
    File::open(format!("/proc/{pid}/{file}"))?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn stat(pid: Pid) -> io::Result<Stat> {
    parse_stat(pid, &read(pid, "stat")?)
}

/// This costs the same however many threads the process has, which [`stat`] does not.
pub fn thread_stat(pid: Pid, thread: Pid) -> io::Result<Stat> {
    parse_stat(thread, &read(pid, &format!("task/{thread}/stat"))?)
}

/// How long a thread has run, and how long it has waited for a CPU.
pub fn thread_times(thread: Pid) -> io::Result<ThreadTimes> {
    // One read has the whole line, and this runs for every thread of every job.
    let mut text = [0; 80];
    let length = File::open(format!("/proc/{thread}/schedstat"))?.read(&mut text)?;
    let mut times =
        text[..length].split(|&byte| byte == b' ').filter_map(decimal).map(Duration::from_nanos);
    let (run, wait) = times.next().zip(times.next()).ok_or(Errno::INVAL)?;
    Ok(ThreadTimes { run, wait })
}

/// A number that grows whenever the process runs: its CPU time in ticks, and how often its first
/// thread has gone to sleep, which shows work that takes less than a tick.
pub fn activity(pid: Pid) -> io::Result<u64> {
    let stat =
        procfs::process::Stat::from_read(&read(pid, "stat")?[..]).map_err(io::Error::other)?;
    Ok(stat.utime + stat.stime + status::<u64>(pid, "voluntary_ctxt_switches:")?)
}

fn parse_stat(pid: Pid, text: &[u8]) -> io::Result<Stat> {
    let stat = procfs::process::Stat::from_read(text);
    let stat = stat.map_err(io::Error::other)?;
    // A process that is being reaped has no parent and no session any more.
    let other = |pid: i32| u32::try_from(pid).map(Pid).map_err(|_| Errno::SRCH);
    Ok(Stat {
        id: ProcessId { pid, start_ticks: stat.starttime },
        parent: other(stat.ppid)?,
        session: other(stat.session)?,
        comm: Printable(stat.comm.as_bytes()).to_string(),
        state: stat.state,
        threads: stat.num_threads.cast_unsigned(),
        resident_bytes: stat.rss * rustix::param::page_size() as u64,
        cpu: stat.processor.and_then(|cpu| cpu.try_into().ok()),
        killed: stat.signal & 1 << (libc::SIGKILL - 1) != 0
            || stat.flags & StatFlags::PF_EXITING.bits() != 0
                && stat.exit_code.is_some_and(|status| libc::WTERMSIG(status) != 0),
        flags: StatFlags::from_bits_retain(stat.flags),
    })
}

/// The first word on a line of `/proc/PID/status`.
fn status<T: FromStr>(pid: Pid, key: &str) -> io::Result<T> {
    let status = read(pid, "status")?;
    let number = status.split(|&byte| byte == b'\n').find_map(|line| {
        str::from_utf8(line.strip_prefix(key.as_bytes())?)
            .ok()?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    });
    number.ok_or_else(|| io::Error::other(format!("its status has no {key}")))
}

pub fn real_uid(pid: Pid) -> io::Result<Uid> {
    status(pid, "Uid:").map(Uid)
}

/// It takes no file to be opened, and so costs a fraction of what the real one does.
pub fn effective_uid(pid: Pid) -> io::Result<Uid> {
    Ok(Uid(fs::metadata(format!("/proc/{pid}"))?.uid()))
}

pub fn credentials(pid: Pid) -> io::Result<Credentials> {
    let status = read(pid, "status")?;
    let mut lines = status.split(|&byte| byte == b'\n');
    // They come in this order.
    let mut numbers = |key: &[u8]| {
        let line = lines.find_map(|line| line.strip_prefix(key)).unwrap_or_default();
        line.split(u8::is_ascii_whitespace).filter_map(decimal::<u32>)
    };
    let uid = numbers(b"Uid:").next().ok_or_else(|| io::Error::other("its status has no Uid"))?;
    let mut groups = Vec::from_iter(numbers(b"Gid:").take(1));
    groups.extend(numbers(b"Groups:"));
    Ok(Credentials { uid: Uid(uid), groups, is_init: numbers(b"NSpid:").next_back() == Some(1) })
}

/// Whose login it comes from. `None` for a service, and on a kernel without audit support.
pub fn login_uid(pid: Pid) -> Option<Uid> {
    decimal(&read(pid, "loginuid").ok()?).filter(|&uid| uid != u32::MAX).map(Uid)
}

/// A thread that is not exiting. On v1 one that is says `/` for each cgroup, and has no files.
pub fn live_thread(leader: &Stat) -> Option<Pid> {
    if !leader.is_exiting() {
        return Some(leader.id.pid);
    }
    let is_live = |&thread: &Pid| stat(thread).is_ok_and(|stat| !stat.is_exiting());
    threads(leader.id.pid).ok()?.into_iter().find(is_live)
}

/// Bit N-1 stands for signal N.
pub fn ignored_signals(pid: Pid) -> io::Result<u64> {
    u64::from_str_radix(&status::<String>(pid, "SigIgn:")?, 16).map_err(io::Error::other)
}

/// False also where that cannot be told. A main thread that has exited before its others is no end.
pub fn has_ended(process: ProcessId) -> bool {
    let is_zombie = |stat: &Stat| {
        stat.state == 'Z' && threads(process.pid).is_ok_and(|threads| threads.len() == 1)
    };
    stat(process.pid)
        .or_gone()
        .is_ok_and(|found| found.is_none_or(|stat| stat.id != process || is_zombie(&stat)))
}

/// The threads that a process has left, if each is exiting or has been killed. Otherwise none.
pub fn dying_threads(leader: &Stat) -> Vec<Stat> {
    let is_dying = |stat: &Stat| stat.is_exiting() || stat.killed;
    let is_dead = |stat: &Stat| matches!(stat.state, 'Z' | 'X');
    if !is_dying(leader) || is_dead(leader) && leader.threads <= 1 {
        return Vec::new();
    }
    let threads = threads(leader.id.pid).unwrap_or_default().into_iter();
    let left: Vec<_> = threads.filter_map(|id| stat(id).ok()).filter(|one| !is_dead(one)).collect();
    if left.iter().all(is_dying) { left } else { Vec::new() }
}

pub fn anonymous_memory(pid: Pid) -> io::Result<u64> {
    Ok((status::<u64>(pid, "RssAnon:")? + status::<u64>(pid, "RssShmem:")?) << 10)
}

pub fn threads(pid: Pid) -> io::Result<Vec<Pid>> {
    Ok(numbered(&format!("/proc/{pid}/task"))?.into_iter().map(|(thread, _)| thread).collect())
}

/// It may miss one while others exit.
pub fn children(pid: Pid) -> io::Result<Vec<Pid>> {
    let lists = threads(pid)?.into_iter().map(|one| read(pid, &format!("task/{one}/children")));
    let text = Vec::from_iter(lists.flatten()).concat();
    Ok(text.split(|&byte| byte == b' ').filter_map(decimal).map(Pid).collect())
}

/// The functions that a thread is in, innermost first. Only root may read them.
pub fn kernel_stack(thread: Pid) -> io::Result<Vec<String>> {
    let function = |line: &str| Some(line.split_once(' ')?.1.split('+').next()?.to_owned());
    Ok(String::from_utf8_lossy(&read(thread, "stack")?).lines().filter_map(function).collect())
}

/// This can block for ever: see [`super::title`].
pub(super) fn words(pid: Pid, file: &str) -> io::Result<Vec<Vec<u8>>> {
    Ok(read(pid, file)?.split(|&byte| byte == 0).map(<[u8]>::to_vec).collect())
}

/// Without the ` (deleted)` that the kernel adds after an upgrade.
pub fn executable(pid: Pid) -> io::Result<PathBuf> {
    let path = fs::read_link(format!("/proc/{pid}/exe"))?;
    let kept = path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map(PathBuf::from);
    Ok(kept.unwrap_or(path))
}

/// Whether a path means the same to the process as to us, which in a container it does not.
pub fn shares_our_root(pid: Pid) -> io::Result<bool> {
    let identity = |dir: &str| fs::metadata(dir).map(|found| (found.dev(), found.ino()));
    Ok(identity(&format!("/proc/{pid}/root/"))? == identity("/")?)
}

pub fn cgroups(pid: Pid) -> io::Result<Vec<Membership>> {
    Ok(parse_cgroups(&cgroup_file(pid)?))
}

pub fn cgroup_file(pid: Pid) -> io::Result<Vec<u8>> {
    read(pid, "cgroup")
}

/// Where the process is in one hierarchy.
pub fn cgroup_in(pid: Pid, hierarchy: HierarchyId) -> io::Result<CgroupPath> {
    let found = cgroups(pid)?.into_iter().find(|line| line.cgroup.hierarchy == hierarchy);
    Ok(found.ok_or(Errno::NOENT)?.cgroup.path)
}

/// The kernel allows no newline in a cgroup's name.
pub fn parse_cgroups(text: &[u8]) -> Vec<Membership> {
    let membership = |line: &[u8]| {
        let mut fields = line.splitn(3, |&byte| byte == b':');
        let hierarchy = HierarchyId(decimal(fields.next()?)?);
        let controllers = String::from_utf8_lossy(fields.next()?).into_owned();
        let path = CgroupPath::new(fields.next()?.to_vec());
        Some(Membership { cgroup: CgroupRef { hierarchy, path }, controllers })
    };
    text.split(|&byte| byte == b'\n').filter_map(membership).collect()
}

/// A regular file in the process's working directory, which an untrusted user may own.
pub fn file_in_working_directory(pid: Pid, name: &str) -> io::Result<Vec<u8>> {
    let careful = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file =
        File::options().read(true).custom_flags(careful).open(format!("/proc/{pid}/cwd/{name}"))?;
    let limit = if file.metadata()?.is_file() { MAX_BYTES } else { 0 };
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn describe(pid: Pid) -> io::Result<Process> {
    describe_from(stat(pid)?)
}

/// Describes a process whose `stat` has just been read.
pub fn describe_from(stat: Stat) -> io::Result<Process> {
    let pid = stat.id.pid;
    let channel = read(pid, "wchan").ok().filter(|name| !matches!(name[..], [] | [b'0']));
    Ok(Process {
        id: stat.id,
        uid: real_uid(pid)?,
        state: stat.state,
        age_seconds: stat.age().as_secs(),
        wait_channel: channel.map(|name| Printable(&name).to_string()),
        exiting: stat.is_exiting(),
        comm: stat.comm,
    })
}

/// The process's parent, that one's parent, and so on. An error ends them.
pub fn ancestors(pid: Pid) -> impl Iterator<Item = io::Result<Stat>> {
    /// Ends a loop that pid reuse could make.
    const MAX_GENERATIONS: usize = 4096;
    let read = |pid| stat(pid).or_gone().transpose();
    let line = std::iter::successors(read(pid), move |child| read(child.as_ref().ok()?.parent));
    line.filter(move |found| !found.as_ref().is_ok_and(|stat| stat.id.pid == pid))
        .take(MAX_GENERATIONS)
}
