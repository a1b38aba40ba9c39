//! Checks that pam_slurm_adopt puts ssh logins in a job, and that pam_systemd leaves them there.

use std::fs;
use std::path::Path;

use crate::domain::report::FindingKind;
use crate::scheduler::checks::Checker;
use crate::scheduler::slurm::SLURM;

const PAM: &str = "/etc/pam.d";
const MAX_PAM_FILES: usize = 32;

pub fn check(checker: &mut Checker) {
    let modules = ssh_modules(PAM.as_ref());
    let file_with =
        |module| modules.iter().find(|(_, name)| name.ends_with(module)).map(|(file, _)| file);
    let found = file_with("pam_slurm_adopt.so").and(file_with("pam_systemd.so")).map(|file| {
            SLURM.finding(
                FindingKind::Config,
                format!("ssh logins run both pam_slurm_adopt and, from {PAM}/{file}, pam_systemd, which takes them out of the job again"),
                format!("comment out the pam_systemd.so line in {PAM}/{file}"),
            )
        });
    checker.result.expect_none("PAM", "pam_systemd does not undo pam_slurm_adopt", found);
}

pub fn ssh_makes_sessions() -> bool {
    ssh_modules(PAM.as_ref()).iter().any(|(_, name)| name.ends_with("pam_systemd.so"))
}

/// It is no finding, since a site may want it so.
pub fn check_adoption(checker: &mut Checker) {
    let modules = ssh_modules(PAM.as_ref());
    let adopts = modules.iter().any(|(_, name)| name.ends_with("pam_slurm_adopt.so"));
    if !modules.is_empty() && !adopts {
        checker.result.notes.push(format!(
            "ssh logins run outside any job; to adopt them, add \
             `account required pam_slurm_adopt.so` to {PAM}/sshd"
        ));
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
