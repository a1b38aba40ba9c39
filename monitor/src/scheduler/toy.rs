//! A whole scheduler in one file, which one line in `testing.rs` registers.
//!
//! It has a single daemon for the node, which is asked about one job at a time.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::checks::Checker;
use super::{Controller, Driver, JobLife, SupervisorProcesses};
use crate::domain::action::{ActionResult, Operation};
use crate::domain::controller::{ControllerAnswer, ControllerQuery, Verdict};
use crate::domain::devices::ScheduledDevices;
use crate::domain::epilog::{Caller, UnseenJobs};
use crate::domain::evidence::{Inspection, JobSnapshot, Members, Scan, Tree, TreeContents};
use crate::domain::exit::Script;
use crate::domain::ids::{CgroupId, HierarchyId, Pid, Time, Uid};
use crate::domain::job::{JobKey, JobName, decimal};
use crate::domain::layout::{Layout, Locking};
use crate::domain::model::{Input, Model, Task};
use crate::domain::outcome::Outcome;
use crate::domain::path::CgroupPath;
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::scheduler::{ControllerRules, Naming, ProofOfEnd, Rules, SignOfLife};
use crate::domain::supervisors::{JobListing, Liveness, Supervisors};
use crate::testing::{daemon_policy, registry, root};

static TOY: Rules = Rules {
    name: "toy",
    layout: &|names| match names {
        [b"toy"] => Some(Layout::Base),
        [b"toy", job, ..] => Some(Layout::Job {
            name: JobName::Number(decimal(job)?),
            top: 2,
            lock: Locking::Nothing,
            node: None,
        }),
        _ => None,
    },
    examples: &["/toy/1"],
    rename_suffix: None,
    cgroup_owner: None,
    naming: Naming::Job,
    daemons_cgroup: None,
    v1_limit_depth: 0,
    script: Script::Unknown,
    prolog: None,
    how_to_ask: |_| None,
    life: SignOfLife::Other("entry in toyd"),
    end: ProofOfEnd::Controller(ControllerRules {
        nodes: |_, _| Ok([None].into()),
        cancel_advice: |id| format!("`toydel {id}`"),
    }),
};

/// What the toy's daemon and its server know.
#[derive(Default)]
struct Cluster {
    in_daemon: BTreeSet<u32>,
    in_server: BTreeSet<u32>,
    seconds: Duration,
}

thread_local!(static CLUSTER: RefCell<Cluster> = RefCell::default());

pub struct Toy;

impl Driver for Toy {
    fn rules(&self) -> &'static Rules {
        &TOY
    }

    fn account(&self) -> Option<&'static str> {
        None
    }

    fn daemons(&self) -> &'static [&'static str] {
        &["toyd"]
    }

    fn supervisor_processes(&self) -> Option<&dyn SupervisorProcesses> {
        None
    }

    fn listing(&self) -> Option<JobListing> {
        None
    }

    fn lock_file(&self, _: &str) -> anyhow::Result<PathBuf> {
        anyhow::bail!("the toy locks no file")
    }

    fn liveness(&self, job: &JobKey, _: &[Tree], _: (&Roots, &Supervisors)) -> JobLife {
        let listed = CLUSTER.with_borrow(|cluster| {
            cluster.in_daemon.iter().any(|&id| job.name == JobName::Number(id))
        });
        if listed { Liveness::Active("toyd has it".into()) } else { Liveness::Absent }.into()
    }

    fn controller(&self) -> Option<&dyn Controller> {
        Some(self)
    }

    fn devices(&self, _: &[Pid], _: &BTreeSet<Uid>) -> ScheduledDevices {
        ScheduledDevices::default()
    }

    fn check_settings(&self, _: &mut Checker) -> anyhow::Result<()> {
        Ok(())
    }
}

impl Controller for Toy {
    fn prove_epilog(&self, _: &str, _: Pid, _: &BTreeSet<Uid>) -> Option<anyhow::Result<Caller>> {
        None
    }

    fn unseen_jobs(&self, _: &BTreeSet<Uid>) -> UnseenJobs {
        UnseenJobs::Possible("its jobs need no process")
    }

    fn ask_interval(&self) -> Duration {
        Duration::from_secs(5)
    }

    fn ask(&self, query: ControllerQuery, _: &BTreeSet<Uid>) -> ControllerAnswer {
        CLUSTER.with_borrow(|cluster| {
            let verdict = |id: &str| match cluster.in_server.contains(&id.parse().unwrap()) {
                true => (id.to_owned(), Verdict::Listed("R".into())),
                false => (id.to_owned(), Verdict::Ended),
            };
            let verdicts = query.scopes().into_keys().map(verdict).collect();
            ControllerAnswer { asked: Time(cluster.seconds), query, verdicts, users: None }
        })
    }
}

/// Each cgroup, with whether it holds a process.
struct Node(BTreeMap<CgroupPath, bool>);

impl Node {
    fn snapshot(&self, path: &CgroupPath, roots: &Roots, now: Time) -> JobSnapshot {
        let (registry, id) = (registry(), CgroupId(decimal(path.name()).unwrap()));
        let job = registry.job_of(path).unwrap().key;
        let trees = Vec::from_iter(self.0.get(path).map(|&populated| Tree {
            cgroup: CgroupRef { hierarchy: HierarchyId::UNIFIED, path: path.clone() },
            id,
            contents: Some(TreeContents { directories: 1, populated, newest: id }),
        }));
        let life =
            registry.driver(job.scheduler).liveness(&job, &trees, (roots, &Supervisors::default()));
        JobSnapshot {
            job,
            began: now,
            finished: now,
            trees,
            partial: false,
            members: Members::default(),
            liveness: life.liveness,
            id: None,
        }
    }

    /// `None` for a task that has nothing to do with jobs' ends, which is left unanswered.
    fn perform(&mut self, task: Task, roots: &Arc<Roots>, now: Time) -> Option<Input> {
        let actions = match task {
            Task::Scan => {
                let mut scan = Scan::new(now, roots.clone());
                scan.snapshots =
                    self.0.keys().map(|path| self.snapshot(path, roots, now)).collect();
                let ids = scan.snapshots.iter().map(|snapshot| snapshot.trees[0].id);
                scan.cgroups.insert(HierarchyId::UNIFIED, ids.collect());
                return Some(Input::Scanned(Ok(scan)));
            }
            Task::Inspect(jobs) => {
                let snapshots = jobs.iter().map(|job| self.snapshot(&job.paths[0], roots, now));
                return Some(Input::Inspected(Inspection {
                    snapshots: snapshots.collect(),
                    huge: Vec::new(),
                }));
            }
            Task::ReadSupervisors => return Some(Input::Supervisors(Supervisors::default())),
            Task::AskController(query) => {
                let answer =
                    registry().driver(query.scheduler).controller()?.ask(query, &BTreeSet::new());
                return Some(Input::ControllerAnswered(answer));
            }
            Task::Act(actions) => actions,
            _ => return None,
        };
        for action in &actions {
            let path = action.cgroups()[0].0.path.clone();
            match action.operation {
                Operation::Kill { .. } => self.0.insert(path, false),
                _ => self.0.remove(&path).inspect(|populated| assert!(!populated)),
            };
        }
        Some(Input::Acted(
            actions
                .into_iter()
                .map(|action| ActionResult::unchanged(action, Outcome::Done))
                .collect(),
        ))
    }

    /// Runs the model for five minutes. Returns each job's state and finding.
    fn run(&mut self, model: &mut Model) -> Vec<String> {
        let mut now = CLUSTER.with_borrow(|cluster| Time(cluster.seconds));
        let end = now + Duration::from_mins(5);
        while now < end {
            for task in model.plan(now) {
                if let Some(input) = self.perform(task, &model.roots().clone(), now) {
                    model.apply(input, now);
                }
            }
            now = now + Duration::from_millis(500);
            CLUSTER.with_borrow_mut(|cluster| cluster.seconds = now.0);
        }
        let report = model.report(now);
        let jobs = report
            .jobs
            .iter()
            .map(|job| format!("{} {} {}", job.scheduler, job.id, job.state.name()));
        jobs.chain(report.findings.iter().map(|one| format!("{}: {}", one.kind.name(), one.advice)))
            .collect()
    }
}

#[test]
fn a_new_scheduler_is_found_judged_and_cleaned() {
    let jobs = [("/toy/1", true), ("/toy/2", false), ("/toy/3", true), ("/toy/4", true)];
    let mut node = Node(jobs.map(|(path, populated)| (CgroupPath::new(path), populated)).into());
    CLUSTER.set(Cluster {
        in_daemon: [1].into(),
        in_server: [1, 4].into(),
        seconds: Duration::ZERO,
    });
    let roots = Arc::new(Roots::new(vec![root(HierarchyId::UNIFIED)]));
    let mut model = Model::new(daemon_policy(10), roots, Time(Duration::ZERO));

    let advice = "stray: the job may still be using them; to end it, `toydel 4`; \
         then run `cgsteward clean --kill`, or add \"kill\" to `enforce` in the config file";
    assert_eq!(node.run(&mut model), ["toy 1 running", "toy 4 unknown", advice]);
    assert_eq!(
        node.0,
        [("/toy/1", true), ("/toy/4", true)]
            .map(|(path, alive)| (CgroupPath::new(path), alive))
            .into()
    );

    // No event and no scan tells of this.
    CLUSTER.with_borrow_mut(|cluster| (cluster.in_daemon, cluster.in_server) = Default::default());
    assert!(node.run(&mut model).is_empty() && node.0.is_empty());
}
