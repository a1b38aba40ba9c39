//! Cuts a report down to one user's allocations.

use std::collections::BTreeSet;

use super::driver::RULES;
use crate::domain::report::{Finding, Report};
use crate::domain::verdict::Verdict;

const NOTE: &str =
    "only your own allocations are shown; root and `reader_group` see the whole node";

/// The result names no cgroup root, so that no command takes it for a report on the whole node.
pub fn keep_to_jobs(ids: &BTreeSet<String>, report: Report) -> Report {
    let is_own = |scheduler: &str, id: &str| scheduler == RULES.name && ids.contains(id);
    let is_about_own = |finding: &Finding| match (&finding.scheduler, &finding.job) {
        (Some(scheduler), Some(id)) => is_own(scheduler, id) && !finding.kind.can_outlast_its_job(),
        _ => false,
    };
    let mut jobs = report.jobs;
    jobs.retain(|job| is_own(&job.scheduler, &job.id) && !job.cgroups.is_empty());
    let used = jobs.iter_mut().filter_map(|job| job.used.as_mut());
    used.flat_map(|used| &mut used.verdicts).for_each(Verdict::keep_to_user);
    Report {
        schema: report.schema,
        cgroups: report.cgroups,
        jobs,
        findings: report.findings.into_iter().filter(is_about_own).collect(),
        notes: vec![NOTE.to_owned()],
        ..Report::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::report::{FindingKind, JobReport, State};

    fn job(scheduler: &str, id: &str, cgroups: &[&str], reason: &str) -> JobReport {
        JobReport {
            scheduler: scheduler.to_owned(),
            id: id.to_owned(),
            state: State::Running,
            reason: reason.to_owned(),
            cgroups: cgroups.iter().map(|path| path.to_string()).collect(),
            cgroup_ids: Vec::new(),
            oom_kills: 0,
            user: None,
            array_id: None,
            used: None,
        }
    }

    fn finding(kind: FindingKind, id: Option<&str>, evidence: &str) -> Finding {
        Finding { job: id.map(str::to_owned), ..RULES.finding(kind, evidence, "") }
    }

    #[test]
    fn nothing_of_another_job_stays_even_if_it_had_the_same_id() {
        let secret = || vec!["secret".to_owned()];
        let report = Report {
            jobs: vec![
                job("cgsteward", "1", &["/job_1"], "own"),
                job("cgsteward", "1", &[], "secret"),
                job("cgsteward", "2", &["/job_2"], "secret"),
                job("slurm", "1", &["/slurm/job_1"], "secret"),
            ],
            findings: vec![
                finding(FindingKind::Stuck, Some("1"), "own"),
                finding(FindingKind::Stuck, Some("2"), "secret"),
                finding(FindingKind::Escaped, Some("1"), "secret"),
                finding(FindingKind::Orphan, Some("1"), "secret"),
                finding(FindingKind::LeftoverMemory, Some("1"), "secret"),
                finding(FindingKind::KmemPressure, None, "secret"),
            ],
            roots: secret(),
            notes: secret(),
            unchecked: secret(),
            ..Report::default()
        };
        let own = keep_to_jobs(&["1".to_owned()].into(), report);
        assert_eq!((own.jobs.len(), own.findings.len()), (1, 1));
        assert!(!format!("{own:?}").contains("secret"), "{own:?}");
    }
}
