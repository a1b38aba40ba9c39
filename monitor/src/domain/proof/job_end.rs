//! The proof that a job has ended.
//!
//! It has two parts. The job must show no sign of life now, which is [`check_no_life`]. And that must
//! be confirmed, by the grace period and the controller or by the job's epilog, which gives an
//! [`EndProof`] that is good for a short time.

use std::time::Duration;

use crate::domain::controller::JobAnswer;
use crate::domain::epilog::Epilog;
use crate::domain::ids::{ProcessId, Time};
use crate::domain::outcome::Refusal;
use crate::domain::scheduler::{ProofOfEnd, Scheduler};
use crate::domain::supervisors::{Liveness, Supervisors};

/// A requeued job can come back to this node, so evidence of an end is good for a short time only.
pub const PROOF_LIFETIME: Duration = Duration::from_secs(10);

/// Fails if the job shows life, or if that is unknown. For a job in a slot, `own_supervisor` is the
/// supervisor that it had: any other supervisor there is a later job's.
pub fn check_no_life(
    scheduler: Scheduler,
    liveness: Liveness,
    own_supervisor: Option<ProcessId>,
    supervisors: &Supervisors,
) -> Result<(), Refusal> {
    let alive = |process: ProcessId| Refusal::SupervisorAlive {
        program: scheduler.supervisor(),
        pid: process.pid,
    };
    match (liveness, own_supervisor) {
        (_, Some(own)) if supervisors.find(own).is_some() => Err(alive(own)),
        (Liveness::Absent, _) | (Liveness::Supervised(_), Some(_)) => Ok(()),
        (Liveness::Supervised(found), None) => Err(alive(found.process)),
        (Liveness::Active(evidence), _) => Err(Refusal::JobActive(evidence)),
        (Liveness::Unknown(doubt), _) => Err(Refusal::Unknown(doubt)),
    }
}

/// The readings in a row that have found no sign of a job's life.
#[derive(Clone, Copy, Debug)]
pub struct Silence {
    /// When the first of the readings ended.
    pub since: Time,
    /// When the latest began.
    pub last_seen: Time,
}

impl Silence {
    pub fn has_lasted(self, span: Duration) -> bool {
        span.is_zero() || self.last_seen >= self.since + span
    }
}

/// Allows a kill or a purge until it expires. Only this module can make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndProof {
    expires: Time,
}

/// Why a job that shows no life is not yet proved to have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unproved {
    InGracePeriod,
    /// The controller has not said, since the silence began, that the job has ended.
    AwaitsController,
    /// The job's scheduler ends its own jobs, or too little is known of it.
    Unprovable,
}

/// Confirms the end of a job that shows no life. `answer` is its controller's latest word.
pub fn prove_end(
    scheduler: Scheduler,
    silence: Silence,
    grace: Duration,
    answer: Option<&JobAnswer>,
) -> Result<EndProof, Unproved> {
    if !silence.has_lasted(grace) {
        return Err(Unproved::InGracePeriod);
    }
    match (scheduler.end, answer) {
        (ProofOfEnd::Inspection, _) => Ok(EndProof::dated(silence.last_seen)),
        (ProofOfEnd::Controller(_), Some(answer))
            if answer.has_ended() && answer.asked >= silence.since =>
        {
            Ok(EndProof::dated(answer.asked))
        }
        (ProofOfEnd::Controller(_), _) => Err(Unproved::AwaitsController),
        (ProofOfEnd::SelfManaged | ProofOfEnd::Never, _) => Err(Unproved::Unprovable),
    }
}

/// Fails once an epilog's call no longer stands in for the grace period and the controller.
pub fn check_epilog(
    epilog: &Epilog,
    has_exited: impl Fn(ProcessId) -> bool,
    now: Time,
) -> Result<(), Refusal> {
    let caller = &epilog.caller;
    if now > epilog.until || caller.runner.is_some_and(&has_exited) || has_exited(caller.process) {
        return Err(Refusal::EpilogOver);
    }
    Ok(())
}

/// Fails if evidence that dates from `then` is too old to act on.
pub fn check_is_fresh(then: Time, now: Time) -> Result<(), Refusal> {
    EndProof::dated(then).check(now)
}

impl EndProof {
    fn dated(evidence: Time) -> Self {
        Self { expires: evidence + PROOF_LIFETIME }
    }

    /// An action that rests on this proof must also pass [`check_epilog`].
    pub fn by_epilog(epilog: &Epilog) -> Self {
        Self { expires: epilog.until }
    }

    /// Gives the proof anew, for a job of which later evidence has said again that it has ended.
    pub fn renewed(self, evidence: Time) -> Self {
        Self { expires: self.expires.max(evidence + PROOF_LIFETIME) }
    }

    /// Gives a proof that lasts longer by the time that the executor's own checks have taken.
    pub fn extended(self, by: Duration) -> Self {
        Self { expires: self.expires + by }
    }

    pub fn check(self, now: Time) -> Result<(), Refusal> {
        if now < self.expires { Ok(()) } else { Err(Refusal::ProofExpired) }
    }
}
