//! What a daemon knows when it has taken over the probes of one that was killed.

use super::Step::*;
use super::*;
use crate::domain::checkpoint::{FeedPosition, Takeover};
use crate::domain::history::JobDetails;

impl World {
    pub(super) fn position(&self) -> FeedPosition {
        FeedPosition { journal_bytes: self.journal.len() as u64, losses: 0 }
    }

    /// With no checkpoint the next daemon would have new probes, which is another story.
    pub(super) fn crash(&mut self) {
        self.crash_with(|_| ());
    }

    fn crash_with(&mut self, change: impl FnOnce(&mut Takeover)) {
        let Some(checkpoint) = &self.checkpoint else { return };
        let checkpoint: Checkpoint =
            serde_json::from_str(&serde_json::to_string(checkpoint).unwrap()).unwrap();
        self.journal.append(&mut self.events);
        let events = self.journal[checkpoint.position.journal_bytes.try_into().unwrap()..].to_vec();
        let mut takeover = Takeover { checkpoint, events, has_gap: false, job_lineages: None };
        change(&mut takeover);
        let (policy, roots) = (self.model.node.policy.clone(), self.model.roots().clone());
        self.model = Model::new(policy, roots, self.now);
        (self.tasks, self.results, self.queries) = Default::default();
        for call in &mut self.callers.calls {
            call.answer.get_or_insert_with(|| Ok(Default::default()));
        }
        let (saved, takeover) = (self.saved.clone(), Some(takeover));
        self.tell(Input::DescentRestored(
            RestoredDescent { saved, traced_since: u64::MAX, takeover }.into(),
        ));
        self.tell(Input::FeedRead(self.position()));
    }

    /// The daemon reads none of the events.
    fn while_down(&mut self, story: impl IntoIterator<Item = Step>) {
        self.go_on(story);
        self.crash();
    }
}

fn work(job: usize) -> [Step; 3] {
    [Launch(job), MakeFile(0), Exit(0)]
}

fn end(job: usize) -> [Step; 3] {
    [LoseSupervisor(job), Cancel(job), RunNormally(3600)]
}

fn after_a_checkpoint() -> World {
    World::after(work(0).into_iter().chain([RunNormally(70)]))
}

#[test]
fn a_job_that_spans_crashes_has_all_its_files_purged_and_its_orphan_killed() {
    let mut world = after_a_checkpoint();
    // These events have left the ring buffer, and no checkpoint covers them.
    world.go_on(work(0).into_iter().chain([DeliverEvent, DeliverEvent]));
    world.while_down([Launch(0), MakeFile(0), Leave(0)]);
    world.while_down(work(0).into_iter().take(2));
    world.go_on([RunNormally(70), Crash, RunNormally(3600)]);
    assert_eq!((world.files.len(), world.processes.len()), (4, 2));
    world.go_on(end(0));
    assert_eq!((world.files.len(), world.processes.len()), (0, 0));
}

#[test]
fn what_the_last_daemon_did_not_see_whole_stays() {
    let gap = |takeover: &mut Takeover| takeover.has_gap = true;
    let dropped = |takeover: &mut Takeover| takeover.job_lineages = Some(Vec::new());
    for (change, reason) in [(gap as fn(&mut _), Kept::Gap), (dropped, Kept::Incomplete)] {
        let mut world = after_a_checkpoint();
        world.crash_with(change);
        world.go_on([RunNormally(70), Crash].into_iter().chain(end(0)));
        assert_eq!(world.kept(), Some(reason));
        world.go_on(work(2).into_iter().chain([RunNormally(5)]).chain(end(2)));
        assert_eq!(world.files.len(), 1);
    }
}

#[test]
fn no_seed_names_two_jobs() {
    let unseen = |job| [Launch(job), DropEvent, DropEvent];
    let mut world = after_a_checkpoint();
    for (process, job) in [0, 2].into_iter().enumerate() {
        world.go_on(unseen(job).into_iter().chain([Join(process, job), DropEvent]));
        world.go_on([RunNormally(70), Crash]);
    }
    let labels = world.model.lineages();
    let jobs = world.processes.values().map(|it| labels[&it.lineage.unwrap()].id.as_str());
    assert_eq!(Vec::from_iter(jobs), ["0", "2"]);
}

#[test]
fn a_lineage_that_only_the_kernel_still_counts_as_a_jobs_is_dropped_there() {
    let mut world = World::after([LogIn(0), Leave(0), RunNormally(70)]);
    world.crash_with(|takeover| takeover.job_lineages = Some(vec![Lineage(7)]));
    assert_eq!(world.model.take_lineage_changes(), [(Lineage(7), None)]);
}

#[test]
fn a_job_that_no_daemon_saw_run_goes_or_stays_with_its_users_array() {
    for held_back in [0, 2] {
        let mut world = World::new();
        [0, 2].into_iter().for_each(|job| world.jobs[job].is_in_array = true);
        world.go_on(work(0).into_iter().chain([RunNormally(5)]));
        let details = JobDetails { array_id: Some("9_1".to_owned()), ..JobDetails::default() };
        world.tell(Input::Details(vec![(key(0), details, true)]));
        world.go_on([LoseSupervisor(0), Cancel(0), RunNormally(70)]);
        world.while_down(work(2).into_iter().chain([LoseSupervisor(2), Cancel(2)]));
        world.jobs[held_back].is_shared = true;
        world.go_on([RunNormally(3600)]);
        assert_eq!(world.files.len(), 2);
        world.jobs[held_back].is_shared = false;
        world.go_on([RunNormally(3600)]);
        assert_eq!(world.files.len(), 0);
    }
}

#[test]
fn the_next_daemon_knows_a_requeued_jobs_latest_run_before_it_replays_an_event() {
    let mut world = after_a_checkpoint();
    let run = JobKey { name: crate::domain::job::JobName::Text("sF8ZK0C5M3R100".into()), ..key(0) };
    world.model.node.add_run_id(&run, key(0));
    world.go_on([RunNormally(70), Crash]);
    assert_eq!(world.model.node.run_ids.job_of(&run), &key(0));
}
