//! Makes calls that can hang, and that cannot be cancelled, on threads that can be left behind.
//!
//! A directory server or a network filesystem can keep a call waiting for ever. Each such source has
//! its own [`Bounded`], so that a dead one costs its callers little time and the others none.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{now, process};
use crate::domain::ids::{Pid, Time};

/// The patience for a scheduler's files. `check` must still answer within its 4 s.
pub const FILE_PATIENCE: Duration = Duration::from_secs(2);
/// A source's patience is for all of its calls in this time, so a slow one delays as little as a dead one.
const PERIOD: Duration = Duration::from_secs(30);
/// Each call may block for this long besides, which is enough for a source that has recovered.
const FREE_WAIT: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(10);
/// A thread that only waits for a CPU gets this many times as long as one that is blocked.
const RUNNABLE_FACTOR: u32 = 10;
/// While this many calls have not returned, a new call fails at once.
const MAX_LEFT_BEHIND: usize = 8;

type Call = Box<dyn FnOnce() + Send>;

/// A call was given up. It may still take effect.
#[derive(Debug, thiserror::Error)]
#[error("no answer came in time")]
pub struct Hung;

impl Hung {
    pub fn caused(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

impl From<Hung> for io::Error {
    fn from(hung: Hung) -> Self {
        Self::new(io::ErrorKind::TimedOut, hung)
    }
}

/// The calls to one source.
#[derive(Debug)]
pub struct Bounded {
    patience: Duration,
    keeps_a_thread: bool,
    /// This is never held across a wait.
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    idle: Option<Worker>,
    left_behind: Vec<JoinHandle<()>>,
    period_began: Time,
    /// How much of the patience has been used in this period.
    waited: Duration,
}

/// Dropping `calls` lets the thread end.
#[derive(Debug)]
struct Worker {
    id: Pid,
    calls: Sender<Call>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn start() -> io::Result<Self> {
        let (calls, queue) = mpsc::channel::<Call>();
        let (introduce, introduced) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || {
            introduce.send(Pid(rustix::thread::gettid().as_raw_pid().cast_unsigned())).ok();
            queue.iter().for_each(|call| call());
        })?;
        Ok(Self { id: introduced.recv().map_err(io::Error::other)?, calls, thread })
    }

    fn is_runnable(&self) -> bool {
        process::stat(self.id).is_ok_and(|stat| stat.state == 'R')
    }
}

impl Bounded {
    /// For frequent calls, which share a thread. The kernel counts a new thread as a fork, and after
    /// each fork we list `/proc` again.
    pub const fn new(patience: Duration) -> Self {
        Self::build(patience, true)
    }

    /// For rare calls, each of which gets a new thread.
    pub const fn occasional(patience: Duration) -> Self {
        Self::build(patience, false)
    }

    const fn build(patience: Duration, keeps_a_thread: bool) -> Self {
        let state = State {
            idle: None,
            left_behind: Vec::new(),
            period_began: Time(Duration::ZERO),
            waited: Duration::ZERO,
        };
        Self { patience, keeps_a_thread, state: Mutex::new(state) }
    }

    /// Fails with [`Hung`] if the call takes too long. Its result is then dropped when it comes.
    pub fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let worker = self.take_worker()?;
        let (sender, result) = mpsc::channel();
        let call = Box::new(move || drop(sender.send(call())));
        worker.calls.send(call).map_err(|_| io::Error::other("its thread has ended"))?;
        // Polls are counted, and not the clock's time, in which we may have been stopped.
        let mut waited = Duration::ZERO;
        loop {
            match result.recv_timeout(POLL) {
                Ok(result) => {
                    if self.keeps_a_thread {
                        self.state().idle = Some(worker);
                    }
                    return result;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(error) => return Err(io::Error::other(error)),
            }
            let cost = if worker.is_runnable() { POLL / RUNNABLE_FACTOR } else { POLL };
            waited += cost;
            if waited > FREE_WAIT && !self.use_patience(cost) {
                self.state().left_behind.push(worker.thread);
                return Err(Hung.into());
            }
        }
    }

    fn take_worker(&self) -> io::Result<Worker> {
        let mut state = self.state();
        state.left_behind.retain(|thread| !thread.is_finished());
        if state.left_behind.len() >= MAX_LEFT_BEHIND {
            return Err(Hung.into());
        }
        if now().since(state.period_began) >= PERIOD {
            (state.period_began, state.waited) = (now(), Duration::ZERO);
        }
        let idle = state.idle.take();
        drop(state);
        idle.map_or_else(Worker::start, Ok)
    }

    /// Returns whether any patience is left.
    fn use_patience(&self, time: Duration) -> bool {
        let mut state = self.state();
        state.waited += time;
        state.waited < self.patience
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_hang_are_given_up_and_leave_few_threads_until_they_return() {
        let (source, mut server) = (Bounded::new(Duration::ZERO), Vec::new());
        for _ in 0..2 * MAX_LEFT_BEHIND {
            let (answer, question) = mpsc::channel::<()>();
            server.push(answer);
            assert!(Hung::caused(&source.call(move || Ok(question.recv())).unwrap_err()));
        }
        assert_eq!(source.state().left_behind.len(), MAX_LEFT_BEHIND);
        drop(server);
        cgsteward_tests::wait_until("an answer", || source.call(|| Ok(())).is_ok());
    }

    #[test]
    fn slow_calls_share_one_patience() {
        let source = Bounded::new(Duration::from_secs(1));
        let slow = || {
            thread::sleep(Duration::from_millis(500));
            Ok(())
        };
        assert!(source.call(slow).is_ok());
        assert!((0..20).any(|_| source.call(slow).is_err()));
    }

    #[test]
    fn frequent_calls_start_no_new_thread() {
        let source = Bounded::new(FILE_PATIENCE);
        let [first, second] = [(); 2].map(|()| source.call(|| Ok(thread::current().id())).unwrap());
        assert_eq!(first, second);
    }
}
