//! Tells why a repair that is enforced cannot work.

use super::policy::Policy;
use crate::domain::action::ActionResult;
use crate::domain::blindness::Blindness;
use crate::domain::outcome::{Failure, Outcome};

#[derive(Default)]
pub struct Impediments {
    /// Why the audit log could not be written, until a repair has been carried out again.
    audit_failure: Option<Failure>,
}

impl Impediments {
    pub fn on_result(&mut self, result: &ActionResult) {
        match &result.outcome {
            Outcome::Failed(failure) if failure.operation == Failure::WRITE_AUDIT_LOG => {
                self.audit_failure = Some(failure.clone());
            }
            Outcome::Done => self.audit_failure = None,
            _ => {}
        }
    }

    /// The entries of `unchecked`.
    pub fn describe(&self, policy: &Policy) -> Vec<String> {
        let lacks = policy.daemon.iter().flat_map(|daemon| &daemon.lacks);
        let mut reasons = Vec::from_iter(
            lacks
                .filter(|(repair, _)| policy.enforce.contains(repair))
                .map(|(repair, lack)| format!("`{repair}` cannot work, since {lack}")),
        );
        if let Some(failure) = self.audit_failure.as_ref().filter(|_| !policy.enforce.is_empty()) {
            reasons.push(format!("no repair can work: {failure}"));
        }
        reasons.iter().map(|reason| Blindness::Enforce.entry(reason)).collect()
    }
}
