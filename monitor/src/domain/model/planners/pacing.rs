//! Spaces out one kind of question to a controller.

use std::time::Duration;

use super::controller::MAX_DOUBLINGS;
use crate::domain::ids::Time;

#[derive(Default)]
pub struct Pacing {
    pub asking: bool,
    answered: Option<Time>,
    /// Answers in a row that led to no repair.
    fruitless: u32,
}

impl Pacing {
    /// When to ask next. A question that has not been put before does not wait out the back-off.
    pub fn due(&self, interval: Duration, is_new: bool, now: Time) -> Option<Time> {
        let doublings =
            if is_new { 0 } else { self.fruitless.saturating_sub(1).min(MAX_DOUBLINGS) };
        let due = self.answered.map_or(now, |then| then + interval * (1 << doublings));
        (!self.asking).then_some(due)
    }

    /// The last answer has led to a repair after all.
    pub fn end_back_off(&mut self) {
        self.fruitless = 0;
    }

    pub fn on_answer(&mut self, fruitful: bool, now: Time) {
        let fruitless = if fruitful { 0 } else { self.fruitless.saturating_add(1) };
        *self = Self { asking: false, answered: Some(now), fruitless };
    }
}
