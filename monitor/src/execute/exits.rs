//! Waits for the victims of some kills to exit, and records each kill's result as soon as it is known.

use std::time::Duration;

use super::{Announced, Attempt, Executor, conclude};
use crate::domain::action::{Action, ActionResult};
use crate::domain::evidence::Process;
use crate::domain::outcome::{Effect, Outcome};
use crate::domain::repairs::Targets;
use crate::kernel::{now, process};

/// How long processes that are all asleep get to act on their SIGKILL.
const EXIT_TIME: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(5);

/// A kill that has sent all the signals that it will.
pub struct SentKill<'a> {
    pub action: &'a Action,
    /// Its record lists the processes that were signalled.
    pub announced: Announced<'a>,
    pub attempt: Attempt,
    pub has_changed: bool,
    pub targets: Option<Box<Targets>>,
}

impl Executor {
    /// A kill is done once all of its victims have gone. A victim that runs is freeing its memory, and
    /// gets longer.
    pub(super) fn await_exits(&self, kills: Vec<SentKill>) -> Vec<ActionResult> {
        let (began, mut results) = (now(), Vec::new());
        let mut waiting = Vec::from_iter(
            kills.into_iter().map(|kill| (kill.announced.record.processes.clone(), kill)),
        );
        while !waiting.is_empty() {
            let waited = now().since(began);
            let is_settled = |(left, kill): &mut (Vec<Process>, SentKill)| {
                left.retain(|victim| !process::has_ended(victim.id));
                let may_exit = waited < EXIT_TIME
                    || waited < self.kill.stuck_after && left.iter().any(is_running);
                kill.attempt.is_err()
                    || left.is_empty()
                    || !may_exit
                    || self.shutdown.check().is_err()
            };
            for (left, kill) in waiting.extract_if(.., is_settled) {
                let attempt = kill.attempt.and(if left.is_empty() {
                    Ok(())
                } else {
                    Err(Outcome::Signalled(left))
                });
                kill.announced.record_result(&attempt);
                results.push(conclude(
                    kill.action,
                    attempt,
                    Effect {
                        changed: kill.has_changed,
                        targets: kill.targets,
                        ..Effect::default()
                    },
                ));
            }
            if !waiting.is_empty() {
                std::thread::sleep(POLL.max(waited / 4));
            }
        }
        results
    }
}

fn is_running(victim: &Process) -> bool {
    let threads = process::stat(victim.id.pid).map(|stat| process::dying_threads(&stat));
    threads.is_ok_and(|threads| threads.iter().any(|thread| thread.state == 'R'))
}
