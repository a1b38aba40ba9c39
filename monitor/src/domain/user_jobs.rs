//! The last check, before a purge or a kill outside the cgroups, that a user has no job on this node.

use std::collections::BTreeMap;

use super::ids::{ProcessId, Uid};
use super::job::JobKey;
use super::outcome::Refusal;
use super::processes::{ProcessTable, inherit};
use super::scheduler::Scheduler;

pub struct UserCheck<'a> {
    pub user: Uid,
    /// An ended job that does not count.
    pub except: Option<&'a JobKey>,
    /// Whether this account is the scheduler's, and so does not tell whose job it works in.
    pub is_schedulers: &'a dyn Fn(Scheduler, Uid) -> bool,
    /// Whether this process is older than a controller's answer that listed no job of the user.
    pub predates_answer: &'a dyn Fn(ProcessId) -> bool,
}

impl UserCheck<'_> {
    /// Each job must be known to be another user's. One that has no task yet may be anyone's.
    pub fn run(&self, table: &ProcessTable) -> Result<(), Refusal> {
        if let Some(doubt) = table.supervisors.any_doubt() {
            return Err(Refusal::Unknown(doubt.clone()));
        }
        let jobs = inherit(&table.entries, |entry| entry.job().cloned());
        let mut is_anothers = BTreeMap::<_, bool>::new();
        for (entry, job) in table.entries.iter().zip(&jobs) {
            let Some(job) = job.as_ref().filter(|&job| Some(job) != self.except) else { continue };
            let uid = entry.process.uid;
            let runs_as = (!(self.is_schedulers)(job.scheduler, uid)).then_some(uid);
            let users = [runs_as, entry.location.job.as_ref().and_then(|job| job.user)];
            if users.contains(&Some(self.user)) {
                return Err(Refusal::UserHasJob(entry.process.id.pid));
            }
            let was_listed = table.supervisors.has_controller_for(job.scheduler)
                && (self.predates_answer)(entry.process.id);
            *is_anothers.entry(job).or_default() |= was_listed || users != [None, None];
        }
        match is_anothers.into_iter().find(|(_, is_anothers)| !is_anothers) {
            Some((job, _)) => Err(Refusal::AnonymousJob(job.clone())),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::domain::evidence::Process;
    use crate::domain::ids::{Pid, Time};
    use crate::domain::job::JobName;
    use crate::domain::processes::{JobLocation, Location, ProcessEntry};
    use crate::testing::schedulers;

    const ALICE: u32 = 1000;
    /// The controller answered at this tick, and listed no job of alice's.
    const ANSWERED: u64 = 100;

    fn job(number: u32) -> JobKey {
        JobKey { scheduler: schedulers().named("slurm").unwrap(), name: JobName::Number(number) }
    }

    /// Takes each process's job, uid and start. Job 1 is the one that has ended.
    fn check(processes: &[(Option<u32>, u32, u64)]) -> Result<(), Refusal> {
        let entry = |&(number, uid, start_ticks): &(Option<u32>, u32, u64)| ProcessEntry {
            process: Process {
                id: ProcessId { pid: Pid(7), start_ticks },
                uid: Uid(uid),
                comm: String::new(),
                state: 'S',
                age_seconds: 0,
                wait_channel: None,
                exiting: false,
            },
            thread: Pid(7),
            resident_bytes: 0,
            parent: None,
            location: Arc::new(Location {
                job: number.map(|number| JobLocation { key: job(number), tree: None, user: None }),
                ..Location::default()
            }),
            lineage: None,
            supervises: None,
            spared: None,
            is_exempt: false,
            devices: Vec::new(),
        };
        let table = ProcessTable {
            began: Time(Duration::ZERO),
            finished: Time(Duration::ZERO),
            entries: processes.iter().map(entry).collect(),
            supervisors: Default::default(),
            running: BTreeMap::new(),
            users: BTreeMap::new(),
            kernel: None,
            unreadable: 0,
        };
        let check = UserCheck {
            user: Uid(ALICE),
            except: Some(&job(1)),
            is_schedulers: &|_, uid| uid == Uid::ROOT,
            predates_answer: &|process| process.start_ticks < ANSWERED,
        };
        check.run(&table)
    }

    #[test]
    fn every_job_must_be_known_to_be_another_users() {
        assert_eq!(check(&[(None, ALICE, 1), (Some(1), ALICE, 1)]), Ok(()));
        assert_eq!(check(&[(Some(2), ALICE, 1)]), Err(Refusal::UserHasJob(Pid(7))));
        assert_eq!(check(&[(Some(2), 0, 101)]), Err(Refusal::AnonymousJob(job(2))));
        assert_eq!(check(&[(Some(2), 0, 99)]), Ok(()));
        assert_eq!(check(&[(Some(2), 0, 101), (Some(2), ALICE + 1, 102)]), Ok(()));
    }
}
