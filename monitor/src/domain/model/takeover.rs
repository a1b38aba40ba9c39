//! Starts the model from what an earlier daemon knew, and from what its probes have seen since.

use super::{Model, run_ids};
use crate::domain::checkpoint::Takeover;
use crate::domain::descent::{DescentEvent, JobInstance, RestoredDescent};
use crate::domain::ids::Time;

impl Model {
    pub(super) fn restore(&mut self, restored: RestoredDescent, now: Time) {
        let RestoredDescent { saved, traced_since, takeover } = restored;
        run_ids::restore(&mut self.node, &saved);
        takeover.iter().for_each(|it| run_ids::restore_latest(&mut self.node, &it.checkpoint.jobs));
        let (descent, schedulers) =
            (&mut self.processes.state.descent, &self.node.policy.schedulers);
        let Some(Takeover { checkpoint, events, has_gap, job_lineages }) = takeover else {
            descent.on_new_probes(traced_since, &saved, schedulers);
            return descent.restore_processes(saved, schedulers);
        };
        descent.restore_checkpoint(checkpoint, job_lineages.as_deref(), schedulers, now);
        descent.restore_processes(saved, schedulers);
        if has_gap {
            descent.note_gap(now);
        }
        let saved_jobs = descent.instances();
        events.into_iter().for_each(|event| self.replay(event, now));
        let job_lineages = job_lineages.unwrap_or_default();
        self.processes.state.descent.finish_takeover(&saved_jobs, &job_lineages);
    }

    /// The earlier daemon may have written the event's job to the history, so this leaves that out.
    fn replay(&mut self, event: DescentEvent, now: Time) {
        match event {
            DescentEvent::Launch { lineage, job, supervisor, time } => {
                let run = self.node.run_ids.on_title(supervisor, &job);
                if let Some(instance) = JobInstance::new(job, Some(supervisor)) {
                    let descent = &mut self.processes.state.descent;
                    descent.on_launch(lineage, &instance, supervisor, time, now);
                }
                if let Some((run, job)) = run {
                    self.on_run_id(&run, job, now);
                }
            }
            DescentEvent::Exec { lineage, user, pid, program } => {
                self.processes.state.descent.on_exec(lineage, user, pid, &program);
            }
            DescentEvent::Exit { lineage, pid, .. } => {
                self.processes.state.descent.on_exit(lineage, pid);
            }
            DescentEvent::Script { lineage, environment } => {
                let (prologs, schedulers) =
                    (&mut self.processes.state.descent.prologs, &self.node.policy.schedulers);
                prologs.on_script(lineage, &environment, schedulers, now);
            }
            DescentEvent::Move { old, lineage, event } => {
                if let Some(dir) = self.node.policy.schedulers.job_of(&event.path) {
                    self.learn_run_id_from_event(&dir.key, &event, now);
                }
                self.processes.state.descent.on_move((old, lineage, &event), &self.node, now);
            }
            DescentEvent::Untraced { lineage, no_room } => {
                self.processes.state.descent.on_untraced(lineage, no_room, now);
            }
        }
    }
}
