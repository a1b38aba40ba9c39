//! Reads a process's arguments on a thread that can be left behind.
//!
//! The read waits for the process's memory lock, which a stuck process holds for ever, and only
//! SIGKILL ends that wait.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use super::process;
use crate::domain::ids::{Pid, ProcessId};

const PATIENCE: Duration = Duration::from_secs(1);
const MAX_STUCK: usize = 256;

type Arguments = Vec<Vec<u8>>;

static READERS: Mutex<Readers> = Mutex::new(Readers { idle: None, stuck: Vec::new() });

struct Readers {
    idle: Option<Reader>,
    /// Each waits for one process, which is not asked again meanwhile.
    stuck: Vec<(ProcessId, Reader)>,
}

/// Dropping this lets its thread end.
struct Reader {
    questions: Sender<Pid>,
    answers: Receiver<io::Result<Arguments>>,
}

impl Reader {
    fn start() -> io::Result<Self> {
        let ((questions, asked), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        let serve = move || asked.iter().try_for_each(|pid| answer.send(process::arguments(pid)));
        thread::Builder::new().spawn(serve)?;
        Ok(Self { questions, answers })
    }

    fn is_waiting(&self) -> bool {
        matches!(self.answers.try_recv(), Err(TryRecvError::Empty))
    }
}

/// `None` if the process is stuck.
pub fn read(process: ProcessId) -> io::Result<Option<Arguments>> {
    let mut readers = READERS.lock().unwrap_or_else(PoisonError::into_inner);
    readers.stuck.retain(|(_, reader)| reader.is_waiting());
    if readers.stuck.iter().any(|(stuck, _)| *stuck == process) {
        return Ok(None);
    }
    if readers.stuck.len() == MAX_STUCK {
        return Err(io::Error::other(format!("{MAX_STUCK} privileged processes are stuck")));
    }
    let reader = readers.idle.take().map_or_else(Reader::start, Ok)?;
    reader.questions.send(process.pid).map_err(io::Error::other)?;
    match reader.answers.recv_timeout(PATIENCE) {
        Ok(answer) => {
            readers.idle = Some(reader);
            answer.map(Some)
        }
        Err(RecvTimeoutError::Timeout) => {
            readers.stuck.push((process, reader));
            Ok(None)
        }
        Err(error) => Err(io::Error::other(error)),
    }
}
