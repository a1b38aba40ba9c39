//! Checks for the setting under which systemd takes tasks out of their jobs.

use std::path::Path;
use std::time::Duration;

use super::Checker;
use crate::domain::checks::Status;
use crate::domain::report::FindingKind;
use crate::scheduler::command;

impl Checker<'_> {
    pub fn check_delegation(&mut self, unit: &str, timeout: Duration) {
        const NAME: &str = "delegation";
        if !Path::new("/run/systemd/system").exists() {
            return self.result.note(NAME, Status::Skipped, "systemd is not running");
        }
        let mut systemctl = command::new(None, "systemctl");
        systemctl.args(["show", "--property=LoadState,Delegate", unit]);
        let properties = match command::output(systemctl, timeout) {
            Ok(properties) if properties.contains("LoadState=loaded") => properties,
            Ok(_) => return self.result.note(NAME, Status::Skipped, format!("there is no {unit}")),
            Err(error) => return self.result.note(NAME, Status::Unchecked, error.to_string()),
        };
        let finding = self.scheduler.finding(
            FindingKind::Config,
            format!("{unit} does not have Delegate=yes, so systemd moves its jobs' tasks whenever another unit changes"),
            format!("put `Delegate=yes` under [Service] with `systemctl edit {unit}`, and restart it"),
        );
        let found = properties.contains("Delegate=no").then_some(finding);
        self.result.expect_none(NAME, format!("{unit} has Delegate=yes"), found);
    }
}
