//! Reads the ring buffer, and turns its records into events.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{MapData, PerCpuArray, RingBuf};
use aya_log::EbpfLogger;
use bytes::Bytes;
use cgsteward_ebpf::descent::TITLE_BYTES;
use cgsteward_ebpf::event::{self, Header};
use cgsteward_ebpf::exits;
use cgsteward_ebpf::shares::Mark;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use zerocopy::FromBytes;

use super::journal::Journal;
use super::path_from_last_name;
use super::shares::no_room;
use crate::domain::checkpoint::FeedPosition;
use crate::domain::descent::{DescentEvent, Lineage};
use crate::domain::event::{Actor, Change, Event, FailedMkdir, FinalUsage, MkdirErrno};
use crate::domain::exit::{Sender, WaitStatus};
use crate::domain::ids::{CgroupId, HierarchyId, Pid, ProcessId, Time, Uid};
use crate::domain::path::CgroupPath;
use crate::kernel::system::page_size;
use crate::kernel::{self, process};

const MAX_BATCH: usize = 2048;
/// The kernel wakes us only when the buffer was empty, so a pause turns many wake-ups into one.
const GATHER: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub struct Batch {
    pub events: Vec<Event>,
    pub failed_mkdirs: Vec<FailedMkdir>,
    /// Each comes with the event of its rmdir.
    pub final_usages: Vec<FinalUsage>,
    /// Each of `descents` may depend on any of these.
    pub launches: Vec<Launch>,
    pub descents: Vec<DescentEvent>,
    /// Events that did not fit in the buffer. All that came before them have been delivered.
    pub lost: u64,
    /// Where the batch ends, if the feed has a journal.
    pub position: Option<FeedPosition>,
}

/// A process with a trusted uid and a supervisor's executable has started a lineage.
#[derive(Debug)]
pub struct Launch {
    pub lineage: Lineage,
    pub supervisor: ProcessId,
    /// The start of its executable's name.
    pub program: Bytes,
    pub arguments: Vec<Vec<u8>>,
    pub time: Time,
}

impl Batch {
    fn is_empty(&self) -> bool {
        let Self { events, failed_mkdirs, final_usages: _, launches, descents, lost, position: _ } =
            self;
        events.len() + failed_mkdirs.len() + launches.len() + descents.len() == 0 && *lost == 0
    }

    /// Returns the record's header.
    fn add_record(&mut self, record: &[u8]) -> Result<Header> {
        let (header, text) =
            Header::read_from_prefix(record).ok().context("a record is cut short")?;
        self.add(&header, text).context("a record is malformed")?;
        Ok(header)
    }

    fn add(&mut self, header: &Header, text: &[u8]) -> Option<()> {
        let lineage = Lineage(header.lineage);
        match header.kind {
            event::MKDIR_FAILED => self.failed_mkdirs.push(failed_mkdir(header)),
            event::LAUNCH => self.launches.extend(launch(header, text)),
            event::EXEC => {
                let Actor { pid, uid: user, comm: program } = actor(header);
                self.descents.push(DescentEvent::Exec { lineage, user, pid, program });
            }
            event::SCRIPT => {
                let environment = text.get(..header.path_length as usize)?;
                // The last variable may have been cut short.
                let whole = environment
                    .split_inclusive(|&byte| byte == 0)
                    .filter_map(|it| it.strip_suffix(&[0]));
                self.descents.push(DescentEvent::Script {
                    lineage,
                    environment: whole.map(Vec::from).collect(),
                });
            }
            event::EXIT => {
                let (pid, time) =
                    (Pid(header.task_pid), Time(Duration::from_nanos(header.time_ns)));
                self.descents.push(DescentEvent::Exit {
                    lineage,
                    pid,
                    status: wait_status(header),
                    time,
                });
            }
            event::UNTRACED => {
                let no_room = no_room(Mark { pool: header.errno, uid: header.actor_uid })?;
                self.descents.push(DescentEvent::Untraced { lineage, no_room });
            }
            _ => {
                let event = decode(header, text)?;
                if header.lineage != 0 {
                    let old = (header.old_lineage != 0).then_some(Lineage(header.old_lineage));
                    self.descents.push(DescentEvent::Move { old, lineage, event: event.clone() });
                }
                self.final_usages.extend(
                    (header.kind == event::RMDIR && header.peak_pages > 0).then(|| FinalUsage {
                        path: event.path.clone(),
                        time: event.time,
                        peak_bytes: u64::from(header.peak_pages) * page_size() as u64,
                        limit_bytes: limit_bytes(header),
                    }),
                );
                self.events.push(event);
            }
        }
        Some(())
    }
}

pub struct Feed {
    ring: RingBuf<MapData>,
    logger: EbpfLogger<&'static dyn log::Log>,
    losses: PerCpuArray<MapData, u64>,
    reported: u64,
    /// A count of losses that has yet to be reported, and when it was read.
    noticed: Option<(u64, Time)>,
    drained: bool,
    journal: Option<Arc<Journal>>,
}

impl Feed {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let mut map =
            |name| ebpf.take_map(name).with_context(|| format!("the object has no map {name}"));
        let (ring, losses) = (map("EVENTS")?.try_into()?, map("LOST")?.try_into()?);
        let logger = EbpfLogger::init(ebpf)?;
        Ok(Self { ring, logger, losses, reported: 0, noticed: None, drained: true, journal: None })
    }

    /// Gives all that has happened since `from`: what is in the journal, and then what waits in the ring
    /// buffer. From now on the feed keeps that journal.
    pub fn resume(&mut self, file: File, from: FeedPosition) -> Result<(Batch, Arc<Journal>)> {
        let mut batch = Batch::default();
        let journal = Arc::new(Journal::resume(file, from.journal_bytes, |record| {
            if record.is_none_or(|record| batch.add_record(record).is_err()) {
                batch.lost += 1;
            }
        })?);
        (self.journal, self.reported) = (Some(journal.clone()), from.losses);
        self.read(&mut batch)?;
        while self.noticed.is_some() {
            self.read(&mut batch)?;
        }
        Ok((batch, journal))
    }

    /// Blocks until there is something to report.
    pub fn wait(&mut self) -> Result<Batch> {
        loop {
            if self.drained && self.count_losses()? == self.reported {
                let mut sources = [self.ring.as_fd(), self.logger.as_fd()]
                    .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
                retry_on_intr(|| poll(&mut sources, None))?;
                std::thread::sleep(GATHER);
            }
            self.logger.flush();
            let mut batch = Batch::default();
            self.read(&mut batch)?;
            if !batch.is_empty() {
                return Ok(batch);
            }
        }
    }

    fn count_losses(&self) -> Result<u64> {
        Ok(self.losses.get(&0, 0)?.iter().sum())
    }

    fn read(&mut self, batch: &mut Batch) -> Result<()> {
        let count = self.count_losses()?;
        let (losses, counted) = *self.noticed.get_or_insert((count, kernel::now()));
        let mut caught_up = false;
        self.drained = false;
        for _ in 0..MAX_BATCH {
            let Some(record) = self.ring.next() else {
                self.drained = true;
                break;
            };
            let header = batch.add_record(&record)?;
            caught_up |= Time(Duration::from_nanos(header.time_ns)) > counted;
            // The record leaves the ring buffer only after this, when it is dropped.
            if let Some(journal) = self.journal.as_ref().filter(|_| header.lineage != 0) {
                journal.append(&record).context("cannot write the journal of events")?;
            }
        }
        if self.drained || caught_up {
            batch.lost += losses - self.reported;
            (self.reported, self.noticed) = (losses, None);
        }
        let position =
            |it: &Arc<Journal>| FeedPosition { journal_bytes: it.end(), losses: self.reported };
        batch.position = self.journal.as_ref().map(position);
        Ok(())
    }
}

pub fn decode(header: &Header, text: &[u8]) -> Option<Event> {
    let (path, rest) = text.split_at_checked(header.path_length as usize)?;
    let origin = rest.get(..header.origin_length as usize)?;
    let task = task(header);
    let change = match header.kind {
        event::MKDIR => Change::Mkdir,
        event::RMDIR => Change::Rmdir,
        event::POPULATED => Change::Populated,
        event::EMPTIED => Change::Emptied,
        event::ATTACH => {
            Change::Attach { task, from: (!origin.is_empty()).then(|| path_from_last_name(origin)) }
        }
        event::OOM_KILL => Change::OomKill {
            task,
            comm: comm(&header.task_comm),
            limit_bytes: limit_bytes(header),
            limit_depth: header.limit_level as usize,
            charged_bytes: u64::from(header.peak_pages) * page_size() as u64,
        },
        _ => return None,
    };
    Some(Event {
        change,
        hierarchy: HierarchyId(header.hierarchy_id),
        id: CgroupId(header.cgroup_id),
        path: match header.kind {
            event::OOM_KILL => path_from_last_name(origin),
            _ => CgroupPath::new(path.to_vec()),
        },
        time: Time(Duration::from_nanos(header.time_ns)),
        actor: actor(header),
    })
}

/// Reads the title as `/proc/PID/cmdline` would. `None` if it may have been cut short.
pub fn launch(header: &Header, text: &[u8]) -> Option<Launch> {
    let text = text.get(..TITLE_BYTES - 1)?;
    let title = match text.get(..header.path_length as usize)? {
        whole @ [.., 0] => whole,
        _ => &text[..text.iter().position(|&byte| byte == 0)?],
    };
    Some(Launch {
        lineage: Lineage(header.lineage),
        supervisor: task(header),
        program: comm(&header.task_comm),
        arguments: title.split(|&byte| byte == 0).map(Vec::from).collect(),
        time: Time(Duration::from_nanos(header.time_ns)),
    })
}

/// With no limit, the kernel's counter has the most pages that fit in a signed count of bytes.
fn limit_bytes(header: &Header) -> Option<u64> {
    let (pages, size) = (header.limit_pages, page_size() as u64);
    (1..i64::MAX.cast_unsigned() / size).contains(&pages).then(|| pages * size)
}

fn task(header: &Header) -> ProcessId {
    let start_ticks = header.task_start_ns / process::nanoseconds_per_tick();
    ProcessId { pid: Pid(header.task_pid), start_ticks }
}

fn wait_status(header: &Header) -> WaitStatus {
    let status = header.errno.cast_signed();
    if libc::WIFEXITED(status) {
        return WaitStatus::Exited(libc::WEXITSTATUS(status).cast_unsigned());
    }
    let sender = match header.actor_uid {
        exits::UNSEEN => None,
        exits::KERNEL => Some(Sender::Kernel),
        uid => Some(Sender::Process { uid: Uid(uid), comm: comm(&header.actor_comm) }),
    };
    WaitStatus::Signalled(libc::WTERMSIG(status).cast_unsigned(), sender)
}

fn failed_mkdir(header: &Header) -> FailedMkdir {
    let errno = match header.errno.cast_signed() {
        libc::ENOSPC => MkdirErrno::NoSpace,
        libc::ENOMEM => MkdirErrno::NoMemory,
        libc::EAGAIN => MkdirErrno::Again,
        _ => MkdirErrno::Other,
    };
    FailedMkdir { errno, actor: actor(header) }
}

fn actor(header: &Header) -> Actor {
    Actor { pid: Pid(header.actor_pid), uid: Uid(header.actor_uid), comm: comm(&header.actor_comm) }
}

fn comm(padded: &[u8]) -> Bytes {
    Bytes::copy_from_slice(padded.split(|&byte| byte == 0).next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_is_read_whole_or_not_at_all() {
        let read = |start: &[u8], path_length| {
            let text = [start, &[b'x'; TITLE_BYTES]].concat();
            let launch = launch(&Header { path_length, ..Header::default() }, &text)?;
            String::from_utf8(launch.arguments.join(&b'|')).ok()
        };
        assert_eq!(read(b"starter\0-a\0slot1\0A=b\0", 17).unwrap(), "starter|-a|slot1|");
        assert_eq!(read(b"stepd: [1234.batch]\0", 6).unwrap(), "stepd: [1234.batch]");
        assert_eq!(read(b"starter\0-a\0slot1", 300), None);
        assert_eq!(read(b"stepd: [1", 6), None);
    }
}
