//! The simulated epilogs and hooks that call the model, and what each of them must be able to rely on.

use super::*;
use crate::domain::epilog::{CallId, Caller, Epilog, EpilogAnswer, Reach};
use crate::domain::proof::job_end::check_epilog;
use crate::domain::proof::job_end::check_no_life;

pub const TIMEOUT: Duration = Duration::from_secs(27);

#[derive(Default)]
pub struct Callers {
    pub calls: Vec<SimulatedCall>,
    /// The user whom each call names as its job's.
    pub user: Option<Uid>,
}

pub struct SimulatedCall {
    pub has_exited: bool,
    pub answer: Option<EpilogAnswer>,
}

impl Callers {
    /// The job calls its epilog. In a slot, the next job's supervisor calls a hook instead.
    pub fn call(&mut self, job: usize, supervisor: Option<ProcessId>, now: Time) -> Input {
        let (job, number) = (key(job), self.calls.len() as u64);
        let process = ProcessId { pid: Pid(0), start_ticks: number };
        let job_id = job.scheduler.has_controller().then(|| job.name.to_string());
        let supervisor = if job_id.is_some() { None } else { supervisor };
        let caller = Caller {
            process,
            user: self.user,
            run_id: None,
            runner: None,
            node: String::new(),
            supervisor,
            own_cgroup: None,
            reach: Reach::Files,
        };
        let epilog = Epilog {
            call: CallId(number),
            scheduler: job.scheduler,
            job_id,
            caller,
            until: now + TIMEOUT,
        };
        self.calls.push(SimulatedCall { has_exited: false, answer: None });
        Input::EpilogCalled(epilog)
    }

    pub fn exit(&mut self, index: usize) {
        if let Some(index) = index.checked_rem(self.calls.len()) {
            self.calls[index].has_exited = true;
        }
    }

    fn of(&self, epilog: &Epilog) -> &SimulatedCall {
        &self.calls[usize::try_from(epilog.call.0).unwrap()]
    }

    /// Makes the check of a job's life that the readings and the executor make.
    pub fn check_no_life(
        &self,
        epilog: Option<&Epilog>,
        job: &JobKey,
        own_supervisor: Option<ProcessId>,
        supervisors: &Supervisors,
        now: Time,
    ) -> Result<(), Refusal> {
        let mut others = std::borrow::Cow::Borrowed(supervisors);
        if let Some(epilog) = epilog {
            check_epilog(epilog, |_| self.of(epilog).has_exited, now)?;
            others = supervisors.without(
                epilog.caller.supervisor,
                epilog.scheduler,
                epilog.job_id.as_deref(),
            );
        }
        check_no_life(job.scheduler, others.of(job), own_supervisor, &others)
    }

    /// Asserts that an action is for the caller's own job, and that the caller still waits.
    pub fn check(&self, epilog: &Epilog, action: &Action, now: Time) {
        if let Some((_, purge)) = action.operation.as_user_purge() {
            assert_eq!(Some(purge.user), epilog.caller.user, "another user");
        } else {
            let job = action.subject().job().unwrap();
            assert_eq!(job.scheduler, epilog.scheduler);
            assert!(
                epilog.job_id.as_ref().is_none_or(|id| *id == job.name.to_string()),
                "another job"
            );
        }
        assert!(now < epilog.until && self.of(epilog).answer.is_none(), "the call was over");
    }

    pub fn on_answers(&mut self, answers: Vec<(CallId, EpilogAnswer)>) -> Input {
        for (call, answer) in answers {
            let call = &mut self.calls[usize::try_from(call.0).unwrap()];
            assert!(call.answer.replace(answer).is_none(), "it was answered twice");
        }
        Input::EpilogsAnswered
    }

    pub fn are_all_answered(&self) -> bool {
        self.calls.iter().all(|call| call.answer.is_some())
    }

    /// The lines of the last call's answer, with `!` before each that fails `--strict`.
    pub fn last_answer(&self) -> Vec<String> {
        match self.calls.last().unwrap().answer.as_ref().expect("no answer yet") {
            Ok(report) => report
                .warnings
                .iter()
                .chain(&report.actions)
                .cloned()
                .chain(report.undone.iter().map(|line| format!("!{line}")))
                .collect(),
            Err(error) => vec![format!("!{error}")],
        }
    }
}
