//! Slurm: the title of a slurmstepd, its config files, and the controller's view.

pub mod allocation;
pub mod cluster;
pub mod conf;
pub mod controller;
pub mod keys;

use super::Claim;
use crate::domain::job::{JobKey, decimal};

/// Reads `slurmstepd: [JOB.STEP]`. A stepd sets it before it touches a cgroup, and keeps it.
///
/// One with no brackets is starting, or is `infinity` or `spank`: it has no job's cgroups. From
/// 25.11 `[JOB:namespace]` holds a job's namespaces. It joins the job, and can outlive every step.
pub fn claim(arguments: &[Vec<u8>]) -> Option<Claim> {
    let title = arguments.first()?;
    let (program, step) = title.split_at(title.windows(3).position(|window| window == b": [")?);
    if !program.starts_with(b"slurmstepd") {
        return None;
    }
    let step = &step[3..];
    let end = step.iter().position(|byte| b".:]".contains(byte)).unwrap_or(0);
    let job = decimal(&step[..end]).map(JobKey::Slurm).or_else(|| JobKey::sluid(&step[..end]));
    Some(match job {
        Some(_) if step[end..].starts_with(b":namespace") => Claim::Nothing,
        Some(job) => Claim::Supervises(job),
        None => Claim::Unreadable,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn titles_name_their_job() {
        let claim = |title: &str| claim(&[title.into(), Vec::new()]);
        for step in ["batch", "extern", "interactive", "0", "0+1", "extern stepmgr"] {
            let title = format!("slurmstepd: [123.{step}]");
            assert_eq!(claim(&title), Some(Claim::Supervises(JobKey::Slurm(123))));
        }
        let sluid = JobKey::Sluid("s8FXKTA79XAR00".into());
        assert_eq!(claim("slurmstepd: [s8FXKTA79XAR00.0]"), Some(Claim::Supervises(sluid)));
        assert_eq!(claim("slurmstepd: [123:namespace]"), Some(Claim::Nothing));
        assert_eq!(claim("slurmstepd: [Invalid]"), Some(Claim::Unreadable));
        assert_eq!(claim("slurmstepd: [12"), Some(Claim::Unreadable));
        assert_eq!(claim("/usr/sbin/slurmstepd"), None);
        assert_eq!(claim("grep slurmstepd: [1.0]"), None);
    }
}
