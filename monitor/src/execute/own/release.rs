//! Ends one of our own jobs. Its owner asked for that, so this needs no `--enforce`.

use std::io;
use std::time::Duration;

use super::Home;
use crate::config::KillConfig;
use crate::domain::action::{Action, Deed, Outcome, Subject};
use crate::domain::allocation::{JobId, Usage};
use crate::domain::evidence::Tree;
use crate::domain::job::JobKey;
use crate::execute::audit::Record;
use crate::execute::kill::Killer;
use crate::execute::{Attempt, Executor, remove};
use crate::kernel::dir::Dir;
use crate::kernel::tree::Survey;
use crate::kernel::{OrGone, now};
use crate::observe::usage::consumption;

const POLL: Duration = Duration::from_millis(5);

impl Executor {
    /// Kills what remains, reads the final usage, reclaims and removes.
    pub fn release(&self, home: &Home, job: &JobId, reason: &str) -> (Action, Attempt<Usage>) {
        let action = |trees| Action {
            subject: Subject::Job { key: JobKey::Own(job.clone()), id: job.to_string(), trees },
            deed: Deed::Release,
            evidence: reason.to_owned(),
        };
        let survey = || {
            self.survey(home, job)
                .map_err(|error| Outcome::Failed(format!("cannot read job {job}: {error}")))
        };
        let first = match survey() {
            Ok(trees) => action(trees),
            Err(outcome) => return (action(Vec::new()), Err(outcome)),
        };
        let guard = || self.guard(&home.roots);
        let no_exemptions = KillConfig::default();
        let attempt = || {
            let kill = Action {
                deed: Deed::Kill { proof_expires: now() + Duration::from_hours(1) },
                ..first.clone()
            };
            let mut killer_guard = guard();
            let killer = is_populated(&first.subject)
                .then(|| Killer::prepare(&mut killer_guard, &no_exemptions, &kill))
                .transpose()?;
            let mut intent = Record::intent(&first, &home.roots);
            intent.processes = killer.iter().flat_map(Killer::victims).collect();
            let mut usage = Usage::default();
            self.audited(&first, intent, |result| {
                if let Some(mut killer) = killer {
                    let attempt = killer.kill();
                    result.processes = killer.signalled();
                    attempt?;
                }
                let (killed, mut last) = (now(), first.clone());
                while is_populated(&last.subject) {
                    if now() > killed + self.config.kill.stuck_after {
                        return Err(Outcome::Busy(
                            "its processes outlive SIGKILL, so it keeps its resources".to_owned(),
                        ));
                    }
                    self.shutdown.check()?;
                    std::thread::sleep(POLL.max(now().since(killed) / 4));
                    last = action(survey()?);
                }
                usage = read_usage(home, job);
                remove::remove(&mut guard(), &last.subject, true)
            })?;
            Ok(usage)
        };
        let result = attempt();
        (first, result)
    }

    /// The tree with the record comes last, so that it outlasts the others.
    fn survey(&self, home: &Home, job: &JobId) -> io::Result<Vec<Tree>> {
        let tree = |(root, path)| {
            let top = Dir::open(root, &path)?;
            Ok(Tree {
                id: top.id,
                contents: Some(Survey::new(top, &self.trusted)?.finish()?.contents),
                place: root.place(path),
            })
        };
        home.places(job)
            .rev()
            .filter_map(|place| io::Result::or_gone(tree(place)).transpose())
            .collect()
    }
}

fn is_populated(subject: &Subject) -> bool {
    matches!(subject, Subject::Job { trees, .. } if trees.iter().any(|tree| tree.contents.is_some_and(|contents| contents.populated)))
}

fn read_usage(home: &Home, job: &JobId) -> Usage {
    let open = |(root, path)| Some((root, Dir::open(root, &path).ok()?));
    let used = consumption(&Vec::from_iter(home.places(job).filter_map(open)));
    Usage {
        peak_bytes: used.peak_bytes,
        cpu_microseconds: used.cpu.and_then(|time| time.as_micros().try_into().ok()),
        oom_kills: used.oom_kills,
    }
}
