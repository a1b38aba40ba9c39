//! slurmstepd: its title, and where it puts a step's tasks.

use anyhow::Result;

use super::Slurm;
use super::layout::sluid;
use crate::domain::evidence::Tree;
use crate::domain::ids::ProcessId;
use crate::domain::job::{JobName, decimal};
use crate::domain::path::CgroupPath;
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::scheduler::Scheduler;
use crate::domain::supervisors::{DoubtScope, Supervisor};
use crate::domain::usage::JobPart;
use crate::kernel::dir::Dir;
use crate::kernel::title::variable;
use crate::scheduler::{Claim, JobLimits, SupervisorProcesses};

impl SupervisorProcesses for Slurm {
    fn claim(&self, arguments: &[Vec<u8>]) -> Option<Claim> {
        claim(arguments)
    }

    /// A starting or ending stepd is outside its job. If its title has a SLUID in place of the job id,
    /// it may be the stepd of any job that is known by its id.
    fn doubt(&self, slurm: Scheduler, claim: &Claim, in_job: bool) -> Option<DoubtScope> {
        match claim {
            _ if in_job => None,
            Claim::Supervises(JobName::Text(_)) | Claim::Unreadable => {
                Some(DoubtScope::Scheduler(slurm))
            }
            Claim::Supervises(JobName::Number(_)) | Claim::NoJob => None,
        }
    }

    /// A stepd can be in another job's cgroup, whose number its title must not replace.
    fn job_id(&self, job: &JobName, stepd: &Supervisor) -> Option<String> {
        match (job, &stepd.title) {
            (JobName::Text(_), Some(JobName::Number(id))) => Some(id.to_string()),
            _ => None,
        }
    }

    fn array_id(&self, id: &str, environment: &[Vec<u8>]) -> Option<String> {
        let number = |name| decimal::<u32>(variable(environment, name)?);
        let (array, task) = (number("SLURM_ARRAY_JOB_ID")?, number("SLURM_ARRAY_TASK_ID")?);
        (number("SLURM_JOB_ID")?.to_string() == id).then(|| format!("{array}_{task}"))
    }

    /// Tasks lie in `step_S/task_N` on v1, and in `step_S/user/task_N` on v2.
    fn parts(&self, top: &Dir, limit: usize) -> Vec<(JobPart, Dir)> {
        let step = |name: Vec<u8>| {
            let step = str::from_utf8(&name).ok()?.strip_prefix("step_")?;
            step.chars()
                .all(|letter| letter.is_ascii_alphanumeric() || letter == '+')
                .then_some(())?;
            Some((JobPart { step: step.to_owned(), task: None }, top.child(&name).ok()?))
        };
        let steps = top.children().unwrap_or_default().into_iter().filter_map(step);
        let (mut parts, mut tasks) = (Vec::from_iter(steps.take(limit)), Vec::new());
        for (JobPart { step, .. }, dir) in &parts {
            let user = dir.child(b"user");
            let above = user.as_ref().unwrap_or(dir);
            let task = |name: Vec<u8>| {
                let task = Some(decimal(name.strip_prefix(b"task_")?)?);
                Some((JobPart { step: step.clone(), task }, above.child(&name).ok()?))
            };
            let room = limit - parts.len() - tasks.len();
            tasks.extend(
                above.children().unwrap_or_default().into_iter().filter_map(task).take(room),
            );
        }
        parts.append(&mut tasks);
        parts
    }

    /// On v1 the stepd is in its step's cgroup. On v2 it is in `slurm`, beside `user/task_N`.
    fn task_cgroup(
        &self,
        roots: &Roots,
        _: &[Tree],
        stepd: Option<CgroupRef>,
    ) -> Option<CgroupPath> {
        let stepd = stepd?;
        if stepd.path.name() != b"slurm" {
            return Some(stepd.path);
        }
        let user = stepd.path.parent()?.join(b"user");
        let children = Dir::open(roots.of(&stepd)?, &user).ok()?.children().ok()?;
        let first = children.into_iter().filter(|name| name.starts_with(b"task_")).min();
        Some(first.map_or_else(|| user.clone(), |name| user.join(&name)))
    }

    fn limits(&self, _: &JobName, _: ProcessId) -> Option<Result<JobLimits>> {
        None
    }
}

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
    let job = decimal(&step[..end]).map(JobName::Number).or_else(|| sluid(&step[..end]));
    Some(match job {
        Some(_) if step[end..].starts_with(b":namespace") => Claim::NoJob,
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
            assert_eq!(claim(&title), Some(Claim::Supervises(JobName::Number(123))));
        }
        let sluid = JobName::Text("s8FXKTA79XAR00".into());
        assert_eq!(claim("slurmstepd: [s8FXKTA79XAR00.0]"), Some(Claim::Supervises(sluid)));
        assert_eq!(claim("slurmstepd: [123:namespace]"), Some(Claim::NoJob));
        assert_eq!(claim("slurmstepd: [Invalid]"), Some(Claim::Unreadable));
        assert_eq!(claim("slurmstepd: [12"), Some(Claim::Unreadable));
        assert_eq!(claim("/usr/sbin/slurmstepd"), None);
        assert_eq!(claim("grep slurmstepd: [1.0]"), None);
    }
}
