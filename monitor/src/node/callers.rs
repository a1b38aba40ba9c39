//! The epilogs that wait for the model's answer.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;

use crate::domain::epilog::{CallId, EpilogAnswer};

#[derive(Default)]
pub struct Callers {
    calls: AtomicU64,
    waiting: Mutex<BTreeMap<CallId, oneshot::Sender<EpilogAnswer>>>,
}

impl Callers {
    /// Numbers a new call, and gives the way to wait for its answer.
    pub fn add(&self) -> (CallId, oneshot::Receiver<EpilogAnswer>) {
        let (call, (sender, answer)) =
            (CallId(self.calls.fetch_add(1, Ordering::Relaxed)), oneshot::channel());
        self.waiting().insert(call, sender);
        (call, answer)
    }

    pub(super) fn answer(&self, call: CallId, answer: EpilogAnswer) {
        if let Some(sender) = self.waiting().remove(&call) {
            // The caller may have left.
            sender.send(answer).ok();
        }
    }

    fn waiting(&self) -> MutexGuard<'_, BTreeMap<CallId, oneshot::Sender<EpilogAnswer>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
