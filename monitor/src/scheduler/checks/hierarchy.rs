//! Checks the cgroups themselves: release agents, controllers, and the limits of running jobs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use super::Checker;
use crate::domain::checks::{CheckInput, CheckResults, JobSummary};
use crate::domain::path::CgroupPath;
use crate::domain::report::{Finding, FindingKind};
use crate::domain::roots::{CgroupRef, Root, Roots};
use crate::domain::scheduler::Scheduler;
use crate::domain::text::printable;
use crate::kernel::dir::Dir;
use crate::kernel::tree::TreeScan;
use crate::kernel::{limits, process};

/// A scheduler makes a cgroup first, and enables controllers and writes limits just afterwards.
const SECOND_READ: Duration = Duration::from_secs(1);

pub fn read(root: &Root, path: &CgroupPath, file: &str) -> Option<String> {
    Dir::open(root, path).and_then(|dir| dir.read(file)).ok()
}

/// The cgroups from the highest that we can see down to `path`.
fn levels(root: &Root, path: &CgroupPath) -> impl Iterator<Item = CgroupPath> {
    let highest = if root.is_copy { &root.top } else { &root.mount_root };
    (highest.components().count()..=path.components().count()).map(|depth| path.truncate(depth))
}

/// Each base and each job's top, parents first.
fn scheduler_cgroups<'a>(
    roots: &'a Roots,
    input: &'a CheckInput,
) -> impl Iterator<Item = (&'a Root, &'a CgroupRef, Scheduler)> {
    let bases = input.bases.iter().map(|(cgroup, scheduler)| (cgroup, *scheduler));
    let tops =
        input.jobs.iter().flat_map(|job| job.tops.iter().map(|top| (top, job.key.scheduler)));
    bases.chain(tops).filter_map(|(cgroup, scheduler)| Some((roots.of(cgroup)?, cgroup, scheduler)))
}

pub fn check_release_agents(roots: &Roots, input: &CheckInput, result: &mut CheckResults) {
    let mut found = BTreeMap::new();
    for (root, cgroup, scheduler) in
        scheduler_cgroups(roots, input).filter(|(root, ..)| !root.is_unified())
    {
        if found.contains_key(&root.hierarchy)
            || read(root, &cgroup.path, "notify_on_release").as_deref() != Some("1")
        {
            continue;
        }
        let agent =
            levels(root, &cgroup.path).find_map(|level| read(root, &level, "release_agent"));
        let fault = match agent.unwrap_or_default().as_str() {
            "" => "is empty".to_owned(),
            agent if !Path::new(agent).is_file() => {
                format!("names {}, which is missing", printable(agent))
            }
            _ => continue,
        };
        let evidence = format!(
            "{} has notify_on_release=1, but the hierarchy's release_agent {fault}",
            root.show(&cgroup.path)
        );
        let advice = "nothing removes ended jobs there: have the daemon enforce \"remove\", which needs no agent, \
                          and write 0 to notify_on_release in the scheduler's tree";
        found.insert(root.hierarchy, scheduler.finding(FindingKind::Config, evidence, advice));
    }
    result.expect_none(
        "release agent",
        "no scheduler tree relies on one that is missing",
        found.into_values(),
    );
}

impl Checker<'_> {
    /// Whether the controllers that schedulers use are on v1.
    pub fn is_v1(&self) -> bool {
        self.roots
            .iter()
            .any(|root| ["memory", "cpuset", "freezer"].iter().any(|name| root.has_v1(name)))
    }

    pub fn running_jobs(&self) -> impl Iterator<Item = &JobSummary> {
        let jobs = self.input.jobs.iter();
        jobs.filter(move |job| job.supervisor.is_some() && job.key.scheduler == self.scheduler)
    }

    /// Only on v2, where each level has to pass a controller down.
    pub fn missing_controllers(&self, needed: &[&str]) -> Vec<Finding> {
        let (scheduler, running) = (self.scheduler, self.running_jobs());
        let bases = self
            .input
            .bases
            .iter()
            .filter(|(_, owner)| *owner == scheduler)
            .map(|(base, _)| base.clone());
        let tops = self.roots.iter().map(|root| root.cgroup(root.top.clone()));
        let cgroups: Vec<_> =
            tops.chain(bases).chain(running.flat_map(|job| job.tops.clone())).collect();
        let lacking = |controller: &str| {
            let levels = cgroups.iter().filter_map(|cgroup| Some((self.roots.of(cgroup)?, cgroup)));
            let (root, level, listed) = levels
                .flat_map(|(root, cgroup)| {
                    self::levels(root, &cgroup.path).map(move |level| (root, level))
                })
                .filter_map(|(root, level)| {
                    Some((root, level.clone(), read(root, &level, "cgroup.controllers")?))
                })
                .find(|(_, _, listed)| listed.split_whitespace().all(|name| name != controller))?;
            let advice = match level
                .parent()
                .filter(|parent| read(root, parent, "cgroup.controllers").is_some())
            {
                Some(parent) => format!(
                    "run `echo +{controller} >{}/cgroup.subtree_control`, and the same at each level below; \
                     to keep it, set Delegate=yes in the scheduler's unit and remove any DisableControllers= above it",
                    root.show(&parent)
                ),
                None => format!(
                    "the kernel does not offer it here: take any cgroup_disable={controller} off its command line, and mount no v1 hierarchy with it"
                ),
            };
            let evidence = format!(
                "the {controller} controller is not enabled in {}, whose cgroup.controllers reads {listed:?}",
                root.show(&level)
            );
            Some(scheduler.finding(FindingKind::ControllerMissing, evidence, advice))
        };
        let mut suspects = Vec::from_iter(needed.iter().filter(|_| !self.is_v1()));
        suspects.retain(|controller| lacking(controller).is_some());
        if !suspects.is_empty() {
            std::thread::sleep(SECOND_READ);
        }
        suspects.into_iter().filter_map(|controller| lacking(controller)).collect()
    }

    /// Those of the running jobs that no memory limit applies to, although `setting` asks for one.
    pub fn unlimited_jobs<'j>(
        &self,
        running: impl Iterator<Item = &'j JobSummary>,
        setting: &str,
    ) -> Vec<Finding> {
        let governs = |root: &Root| {
            !root.is_copy && if self.is_v1() { root.has_v1("memory") } else { root.is_unified() }
        };
        let is_unlimited = |job: &&JobSummary| {
            let tops = || job.tops.iter().filter_map(|top| Some((self.roots.of(top)?, &top.path)));
            let limited = |(root, path): (&Root, &CgroupPath)| {
                levels(root, path).any(|level| {
                    !matches!(
                        Dir::open(root, &level).and_then(|dir| limits::memory_limit(root, &dir)),
                        Ok(None)
                    )
                })
            };
            // It may have made its memory cgroup since the scan.
            let late = |root: &Root| {
                tops().any(|(_, path)| Dir::open(root, path).is_ok() && limited((root, path)))
            };
            !self.roots.iter().filter(|root| governs(root)).any(late)
                && tops().any(|(root, path)| self.has_task(root, path))
        };
        let mut suspects: Vec<_> =
            running.filter(|_| self.roots.iter().any(governs)).filter(is_unlimited).collect();
        if !suspects.is_empty() {
            std::thread::sleep(SECOND_READ);
            suspects.retain(is_unlimited);
        }
        let evidence = format!(
            "{setting} asks for a memory limit, and none is set on the job's cgroup or above it"
        );
        let advice = "look for a failed mkdir or write in the scheduler's log, fix that, and requeue the job";
        let finding = |job: &&JobSummary| Finding {
            job: Some(job.id.clone()),
            ..job.key.scheduler.finding(FindingKind::Unlimited, &evidence, advice)
        };
        suspects.iter().map(finding).collect()
    }

    /// A job that is starting or ending has only some of its cgroups, and no task in them.
    fn has_task(&self, root: &Root, top: &CgroupPath) -> bool {
        let scan = Dir::open(root, top).and_then(|top| TreeScan::new(top, self.trusted)?.finish());
        let is_task = |pid| {
            process::describe(pid).is_ok_and(|found| {
                let is_supervisor = self.trusted.contains(&found.uid)
                    && self.scheduler.is_supervisor(found.comm.as_bytes());
                !is_supervisor && !found.exiting
            })
        };
        scan.is_ok_and(|scan| scan.processes.into_iter().any(is_task))
    }
}
