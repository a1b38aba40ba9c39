//! Checks for the settings under which systemd takes tasks out of their jobs.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::Clinic;
use crate::domain::checkup::Status;
use crate::domain::job::Scheduler;
use crate::domain::report::Kind;
use crate::scheduler::command;

const PAM: &str = "/etc/pam.d";
const MAX_PAM_FILES: usize = 32;

impl Clinic<'_> {
    pub(super) fn check_delegation(&mut self, scheduler: Scheduler, unit: &str, timeout: Duration) {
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
        let finding = scheduler.finding(
            Kind::Config,
            format!("{unit} does not have Delegate=yes, so systemd moves its jobs' tasks whenever another unit changes"),
            format!("put `Delegate=yes` under [Service] with `systemctl edit {unit}`, and restart it"),
        );
        let found = properties.contains("Delegate=no").then_some(finding);
        self.result.expect_none(NAME, format!("{unit} has Delegate=yes"), found);
    }

    pub(super) fn check_pam(&mut self) {
        let modules = ssh_modules(PAM.as_ref());
        let file_with =
            |module| modules.iter().find(|(_, name)| name.ends_with(module)).map(|(file, _)| file);
        let found = file_with("pam_slurm_adopt.so").and(file_with("pam_systemd.so")).map(|file| {
            Scheduler::Slurm.finding(
                Kind::Config,
                format!("ssh logins run both pam_slurm_adopt and, from {PAM}/{file}, pam_systemd, which takes them out of the job again"),
                format!("comment out the pam_systemd.so line in {PAM}/{file}"),
            )
        });
        self.result.expect_none("PAM", "pam_systemd does not undo pam_slurm_adopt", found);
    }
}

/// Each word of sshd's stack that names a module, with the file that it is in.
fn ssh_modules(directory: &Path) -> Vec<(String, String)> {
    let (mut files, mut modules, mut next) = (vec!["sshd".to_owned()], Vec::new(), 0);
    while let Some(file) = files.get(next).cloned().filter(|_| next < MAX_PAM_FILES) {
        next += 1;
        let text = fs::read(directory.join(&file)).unwrap_or_default();
        for line in String::from_utf8_lossy(&text).lines() {
            match line.split('#').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>()
                [..]
            {
                ["@include", other] | [_, "include" | "substack", other] => {
                    files.push(other.to_owned())
                }
                ref words => modules.extend(
                    words
                        .iter()
                        .filter(|word| word.ends_with(".so"))
                        .map(|&word| (file.clone(), word.to_owned())),
                ),
            }
        }
    }
    modules
}
