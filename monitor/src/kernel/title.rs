//! Reads a process's arguments, environment or mappings on a thread that can be left behind.
//!
//! The read waits for the process's memory lock, which a stuck process holds for ever, and only
//! SIGKILL ends that wait.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::{now, process};
use crate::domain::ids::{Pid, ProcessId, Time};

/// A process that has kept a reader waiting for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(1);
const MAX_WAITING: usize = 256;
/// Users can make their processes stick, which must leave room to read the supervisors.
const MAX_WAITING_FOR_USERS: usize = 16;

type Words = Vec<Vec<u8>>;
type Question = Box<dyn FnOnce() + Send>;

/// Never held across a wait, so that one stuck process delays only those who ask about it.
static READERS: Mutex<Readers> = Mutex::new(Readers { idle: None, waiting: Vec::new() });

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    UntilStuck,
    /// Fail with `WouldBlock` instead. This is for a caller that holds a scheduler's lock.
    Never,
}

struct Readers {
    idle: Option<Reader>,
    /// Each has waited for one process since that time. The process is not asked again meanwhile.
    waiting: Vec<(ProcessId, Time, Reader)>,
}

/// Dropping this lets its thread end.
struct Reader {
    thread: Pid,
    questions: Sender<Question>,
    /// One for each question that it has answered.
    answers: Receiver<()>,
}

impl Reader {
    fn start() -> io::Result<Self> {
        let ((questions, asked), (answer, answers)) =
            (mpsc::channel::<Question>(), mpsc::channel());
        let (introduce, introduced) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            introduce.send(Pid(rustix::thread::gettid().as_raw_pid().cast_unsigned())).ok();
            asked.iter().map(|question| question()).try_for_each(|()| answer.send(()))
        })?;
        Ok(Self { thread: introduced.recv().map_err(io::Error::other)?, questions, answers })
    }

    fn has_answered(&self) -> bool {
        !matches!(self.answers.try_recv(), Err(TryRecvError::Empty))
    }

    /// As opposed to merely waiting for a CPU.
    fn is_blocked(&self) -> bool {
        process::stat(self.thread).is_ok_and(|stat| stat.state == 'D')
    }
}

fn readers() -> MutexGuard<'static, Readers> {
    READERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `None` if the process is stuck.
pub fn arguments(process: ProcessId, wait: Wait) -> io::Result<Option<Words>> {
    read(process, wait, move || process::words(process.pid, "cmdline"))
}

/// As it was when the program started. `None` if the process is stuck.
pub fn environment(process: ProcessId) -> io::Result<Option<Words>> {
    read(process, Wait::UntilStuck, move || process::words(process.pid, "environ"))
}

/// The same for a user's process. `None` also if many of those are stuck.
pub fn user_environment(process: ProcessId) -> io::Result<Option<Words>> {
    of_user(process, move || process::words(process.pid, "environ"))
}

/// The value of a variable in an environment.
pub fn variable<'a>(environment: &'a [Vec<u8>], name: &str) -> Option<&'a [u8]> {
    environment.iter().find_map(|word| word.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

/// For any other read of a user's process that can hang. `None` if it is stuck, or many others are.
pub(super) fn of_user<T: Send + 'static>(
    process: ProcessId,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<Option<T>> {
    if waiting_since(process)?.is_some() || readers().waiting.len() >= MAX_WAITING_FOR_USERS {
        return Ok(None);
    }
    ask(process, Wait::UntilStuck, work)
}

fn read<T: Send + 'static>(
    process: ProcessId,
    wait: Wait,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<Option<T>> {
    loop {
        match waiting_since(process)? {
            Some(since) if now() >= since + STUCK_AFTER => return Ok(None),
            Some(_) if wait == Wait::Never => return Err(io::ErrorKind::WouldBlock.into()),
            Some(_) => thread::sleep(POLL),
            None => return ask(process, wait, work),
        }
    }
}

fn waiting_since(process: ProcessId) -> io::Result<Option<Time>> {
    let mut readers = readers();
    readers.waiting.retain(|(.., reader)| !reader.has_answered());
    match readers.waiting.iter().find(|(asked, ..)| *asked == process) {
        None if readers.waiting.len() >= MAX_WAITING => {
            Err(io::Error::other(format!("{MAX_WAITING} privileged processes are stuck")))
        }
        found => Ok(found.map(|(_, since, _)| *since)),
    }
}

fn ask<T: Send + 'static>(
    process: ProcessId,
    wait: Wait,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<Option<T>> {
    let idle = readers().idle.take();
    let (reader, asked) = (idle.map_or_else(Reader::start, Ok)?, now());
    let (send, result) = mpsc::channel();
    let question = Box::new(move || drop(send.send(work())));
    reader.questions.send(question).map_err(|_| io::Error::other("its reader has ended"))?;
    loop {
        match reader.answers.recv_timeout(POLL) {
            Ok(()) => {
                readers().idle = Some(reader);
                return result.recv().map_err(io::Error::other)?.map(Some);
            }
            Err(RecvTimeoutError::Timeout) => {
                let stuck = now() >= asked + STUCK_AFTER;
                if stuck || wait == Wait::Never && reader.is_blocked() {
                    readers().waiting.push((process, asked, reader));
                    return if stuck { Ok(None) } else { Err(io::ErrorKind::WouldBlock.into()) };
                }
            }
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}
