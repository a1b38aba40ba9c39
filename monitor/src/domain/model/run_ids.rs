//! Learns which job each run id stands for, and tells the subjects that know a job by its id.

use super::Model;
use super::jobs::NodeState;
use crate::domain::checkpoint::SavedJob;
use crate::domain::descent::SavedDescent;
use crate::domain::epilog::Epilog;
use crate::domain::event::{Change, Event};
use crate::domain::evidence::JobSnapshot;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::path::CgroupPath;

impl Model {
    pub(super) fn on_run_id(&mut self, run: &JobKey, job: JobKey, now: Time) {
        self.node.add_run_id(run, job);
        let run_ids = &self.node.run_ids;
        self.processes.state.descent.on_run_id(run, run_ids.job_of(run));
        if run_ids.job_if_latest(run) != run {
            self.history.runs.on_run_id(run, run_ids.job_of(run), now);
        }
    }

    /// Takes an event in the directory with this key. A supervisor moves itself into its own job.
    pub(super) fn learn_run_id_from_event(&mut self, key: &JobKey, event: &Event, now: Time) {
        if let Change::Attach { task, .. } = event.change
            && key.is_run_id()
            && task.pid == event.actor.pid
            && self.node.policy.trusted.contains(&event.actor.uid)
            && let Some((run, job)) = self.node.run_ids.on_join(task, key)
        {
            self.on_run_id(&run, job, now);
        }
    }

    /// The scheduler itself gives an epilog both names, so they replace what was inferred.
    pub(super) fn learn_run_id_from_epilog(&mut self, epilog: &Epilog, now: Time) {
        if let Some((run, id)) = epilog.run().zip(epilog.job_id.as_ref())
            && let Some(job) = run.job_of_run(id)
        {
            if *self.node.run_ids.job_of(&run) != job {
                self.node.run_ids.remove(&run);
            }
            self.on_run_id(&run, job, now);
        }
    }
}

/// Learns the id that a snapshot has, or gives the snapshot the id that is known. Returns the job if the
/// snapshot's key is a known run id.
pub fn apply_to_snapshot(node: &mut NodeState, snapshot: &mut JobSnapshot) -> Option<JobKey> {
    let run = &snapshot.job;
    if let Some(job) = snapshot.id.as_ref().and_then(|id| run.job_of_run(id)) {
        node.add_run_id(run, job);
    }
    let id = node.run_ids.id_of(run)?;
    snapshot.liveness = snapshot.liveness.clone().given_id(&id);
    snapshot.id = Some(id);
    Some(node.run_ids.job_of(run).clone())
}

/// An earlier daemon has saved each job's id, with the path of its top cgroup.
pub fn restore(node: &mut NodeState, saved: &[SavedDescent]) {
    for SavedDescent { id, top, .. } in saved {
        let top = top.as_ref().map(|(_, path)| CgroupPath::new(path.clone()));
        if let Some(dir) = top.and_then(|top| node.policy.schedulers.job_of(&top))
            && let Some(job) = dir.key.job_of_run(id)
        {
            node.add_run_id(&dir.key, job);
        }
    }
}

/// A requeued job's top cgroup is its first run's, and events since the checkpoint name its latest.
pub fn restore_latest(node: &mut NodeState, saved: &[SavedJob]) {
    for SavedJob { scheduler, name, run_id, .. } in saved {
        if let Some((scheduler, run)) = node.policy.schedulers.named(scheduler).zip(run_id.clone())
        {
            node.add_run_id(
                &JobKey { scheduler, name: run },
                JobKey { scheduler, name: name.clone() },
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::domain::descent::{DescentEvent, Lineage, RestoredDescent};
    use crate::domain::event::Actor;
    use crate::domain::evidence::{Members, Tree, TreeContents};
    use crate::domain::ids::{CgroupId, HierarchyId, Pid, ProcessId, Uid};
    use crate::domain::job::JobName;
    use crate::domain::model::Input;
    use crate::domain::model::jobs::JobState;
    use crate::domain::roots::Roots;
    use crate::domain::supervisors::{Liveness, Supervisors};
    use crate::testing::{daemon_policy, root, schedulers};

    const NOW: Time = Time(Duration::from_secs(100));
    const FIRST: &str = "/slurmstepd.scope/s8FXKTA79XAR00";
    const SECOND: &str = "/slurmstepd.scope/s8FXKTA79XAR01";

    fn model() -> Model {
        Model::new(daemon_policy(10), Arc::new(Roots::new(vec![root(HierarchyId::UNIFIED)])), NOW)
    }

    fn run(path: &'static str) -> JobKey {
        schedulers().job_of(&CgroupPath::new(path)).unwrap().key
    }

    fn job(id: u32) -> JobKey {
        JobKey { name: JobName::Number(id), ..run(FIRST) }
    }

    fn process(pid: u32) -> ProcessId {
        ProcessId { pid: Pid(pid), start_ticks: pid.into() }
    }

    fn launch(supervisor: u32, id: u32) -> Input {
        let (lineage, supervisor) = (Lineage(supervisor.into()), process(supervisor));
        Input::Descent(DescentEvent::Launch { lineage, job: job(id), supervisor, time: NOW })
    }

    fn attach(task: u32, by: u32, path: &'static str) -> Event {
        Event {
            change: Change::Attach { task: process(task), from: None },
            hierarchy: HierarchyId::UNIFIED,
            id: CgroupId(1),
            path: CgroupPath::new(path),
            time: NOW,
            actor: Actor { pid: Pid(by), uid: Uid::ROOT, comm: "slurmstepd".into() },
        }
    }

    fn start(model: &mut Model, supervisor: u32, id: u32, path: &'static str) {
        model.apply(launch(supervisor, id), NOW);
        model.apply(Input::Event(attach(supervisor, supervisor, path)), NOW);
    }

    fn inspect(model: &mut Model, path: &'static str, liveness: Liveness) -> JobState {
        let cgroup = root(HierarchyId::UNIFIED).cgroup(CgroupPath::new(path));
        let contents = TreeContents { directories: 1, populated: false, newest: CgroupId(1) };
        let later = NOW + Duration::from_secs(1);
        let snapshot = JobSnapshot {
            job: run(path),
            began: later,
            finished: later,
            trees: vec![Tree::new(cgroup, CgroupId(1), Some(contents))],
            partial: false,
            members: Members::default(),
            liveness,
            id: None,
        };
        model.node.track(&run(path));
        model.apply(Input::HugeInspected(vec![snapshot]), later);
        model.node.jobs[&run(path)].state(Duration::ZERO)
    }

    fn live_runs(model: &Model) -> Vec<JobKey> {
        model.history.runs.live().map(|(key, _)| key.clone()).collect()
    }

    #[test]
    fn a_job_that_no_reading_saw_is_one_job_whichever_event_comes_first() {
        let join = || Input::Event(attach(5, 5, FIRST));
        for inputs in [[launch(5, 7), join()], [join(), launch(5, 7)]] {
            let mut model = model();
            inputs.into_iter().for_each(|input| model.apply(input, NOW));
            let (old, event) = (Some(Lineage(5)), attach(6, 5, FIRST));
            let task = DescentEvent::Move { old, lineage: Lineage(6), event };
            model.apply(Input::Descent(task), NOW);
            assert_eq!(model.lineages()[&Lineage(6)].name, JobName::Number(7));
            assert_eq!(live_runs(&model), [job(7)]);
            assert_eq!(model.history.runs.details(&job(7)).run_id.unwrap(), "s8FXKTA79XAR00");
            inspect(&mut model, FIRST, Liveness::Absent);
            assert_eq!(model.report(NOW).jobs[0].id, "7");
            assert_eq!(live_runs(&model), []);
        }
    }

    #[test]
    fn another_jobs_supervisor_gives_a_directory_no_id() {
        let mut model = model();
        model.apply(launch(9, 8), NOW);
        model.apply(Input::Event(attach(9, 1, FIRST)), NOW);
        assert_eq!(model.id_of_run(&run(FIRST)), None);
        start(&mut model, 5, 7, FIRST);
        start(&mut model, 9, 8, FIRST);
        assert_eq!(model.id_of_run(&run(FIRST)).unwrap(), "7");
    }

    #[test]
    fn the_leak_of_an_earlier_run_does_not_end_a_requeued_job() {
        let mut model = model();
        start(&mut model, 5, 7, FIRST);
        start(&mut model, 6, 7, SECOND);
        inspect(&mut model, FIRST, Liveness::Absent);
        assert_eq!(live_runs(&model), [job(7)]);
    }

    #[test]
    fn a_supervisor_outside_its_cgroup_leaves_unknown_only_what_could_be_its_own() {
        let (mut model, mut supervisors) = (model(), Supervisors::default());
        start(&mut model, 5, 7, FIRST);
        let mut states_beside = |id| {
            supervisors.add_unplaced(job(id).scheduler, id, Pid(id));
            [FIRST, SECOND].map(|path| inspect(&mut model, path, supervisors.of(&run(path))))
        };
        assert_eq!(states_beside(3), [JobState::Leaked { confirmed: true }, JobState::Unknown]);
        assert_eq!(states_beside(7), [JobState::Unknown; 2]);
    }

    #[test]
    fn a_restart_keeps_the_id_of_a_directory() {
        let saved = SavedDescent {
            scheduler: "slurm".to_owned(),
            name: JobName::Number(7),
            supervisor: None,
            id: "7".to_owned(),
            users: Vec::new(),
            top: Some((0, FIRST.to_owned())),
            moved: None,
            cgroups: String::new(),
            processes: Vec::new(),
        };
        let (mut model, saved) = (model(), vec![saved]);
        model.apply(
            Input::DescentRestored(RestoredDescent { saved, ..Default::default() }.into()),
            NOW,
        );
        inspect(&mut model, FIRST, Liveness::Absent);
        assert_eq!(model.report(NOW).jobs[0].id, "7");
    }
}
