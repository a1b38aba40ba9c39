//! Puts failed epilog calls in the daemon's log, since Slurm usually drops an Epilog's output.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Caller;
use crate::domain::text::{count, printable, shorten};

/// Any user can call, and a faulty Epilog fails after every job.
const WARNING_INTERVAL: Duration = Duration::from_mins(1);
const MAX_ID_CHARS: usize = 64;

/// Root's calls are paced apart from those of other users, so that no user can hide them.
#[derive(Default)]
pub struct FailedEpilogs {
    of_root: Mutex<Pace>,
    of_others: Mutex<Pace>,
}

#[derive(Default)]
struct Pace {
    warned: Option<Instant>,
    /// The failures since then.
    unlogged: usize,
}

impl FailedEpilogs {
    /// Returns the line to log for this failure, unless the last one was too recent.
    pub fn warning(&self, caller: &Caller, job: &str, cause: &str, now: Instant) -> Option<String> {
        let pace = if caller.is_privileged { &self.of_root } else { &self.of_others };
        let mut pace = pace.lock().unwrap_or_else(PoisonError::into_inner);
        if pace.warned.is_some_and(|then| now < then + WARNING_INTERVAL) {
            pace.unlogged += 1;
            return None;
        }
        pace.warned = Some(now);
        let earlier = match std::mem::take(&mut pace.unlogged) {
            0 => String::new(),
            calls => format!("; {} failed too", count(calls, "earlier call", "earlier calls")),
        };
        let (job, uid) = (printable(&shorten(job, MAX_ID_CHARS)), caller.uid.0);
        Some(format!("an epilog call for job {job} by uid {uid} failed: {cause}{earlier}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::ids::Uid;

    fn caller(uid: u32) -> Caller {
        Caller::new(Uid(uid), uid, None)
    }

    #[test]
    fn a_users_many_calls_give_one_line_a_minute_and_hide_none_of_roots() {
        let (failed, start) = (FailedEpilogs::default(), Instant::now());
        let warning = |uid, seconds| {
            failed.warning(&caller(uid), "8", "refused", start + Duration::from_secs(seconds))
        };
        assert_eq!(
            warning(4001, 0).unwrap(),
            "an epilog call for job 8 by uid 4001 failed: refused"
        );
        assert_eq!([warning(4001, 1), warning(4002, 59)], [None, None]);
        assert_eq!(warning(0, 59).unwrap(), "an epilog call for job 8 by uid 0 failed: refused");
        assert!(warning(4001, 60).unwrap().ends_with("refused; 2 earlier calls failed too"));
        assert!(warning(4001, 120).unwrap().ends_with("refused"));
    }

    #[test]
    fn a_job_id_stays_short_and_on_one_line() {
        let id = format!("8\n{}", "9".repeat(4000));
        let line = FailedEpilogs::default().warning(&caller(4001), &id, "refused", Instant::now());
        let line = line.unwrap();
        assert!(line.contains(r"job 8\n99") && line.len() < 200, "{line}");
    }
}
