//! Finds a running job's tasks, wherever they are, and records its limits while its cgroups stand.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use crate::domain::ids::{Pid, ProcessId};
use crate::domain::path::CgroupPath;
use crate::domain::placement::Limits;
use crate::domain::placement::{PlacementQuery, PlacementReport, TaskInfo};
use crate::domain::roots::Root;
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::scheduler::Naming;
use crate::domain::supervisors::Supervisors;
use crate::kernel::dir::Dir;
use crate::kernel::ebpf::LendPrograms;
use crate::kernel::fence;
use crate::kernel::process::{self, Stat};
use crate::kernel::walk::Walk;
use crate::kernel::{self, limits, task};
use crate::scheduler::Registry;
use crate::scheduler::supervisors::SupervisorCache;

const MAX_TASKS: usize = 4096;
const MAX_CGROUPS: usize = 4096;
/// The deepest limits that a scheduler sets are on `step_N/user/task_N`.
const LIMITS_DEPTH: usize = 3;

struct TaskFinder<'a> {
    /// `None` in a command that repairs no placement, and so needs no device rules.
    programs: Option<&'a LendPrograms<'a>>,
    roots: &'a Roots,
    registry: &'a Registry,
    supervisors: Supervisors,
    table: HashMap<Pid, Stat>,
    /// For each process, its children and the members of the session that it leads.
    relatives: HashMap<Pid, Vec<Pid>>,
    affinities: Shared<usize>,
    memberships: Shared<CgroupRef>,
}

/// A job that cannot be read whole is left out.
pub fn check_placement<'a>(
    roots: &'a Roots,
    registry: &'a Arc<Registry>,
    programs: Option<&'a LendPrograms<'a>>,
    queries: &[PlacementQuery],
) -> Vec<PlacementReport> {
    if queries.is_empty() {
        return Vec::new();
    }
    let pids = process::list().unwrap_or_default().into_iter();
    let table: HashMap<_, _> =
        pids.filter_map(|(pid, _)| Some((pid, process::stat(pid).ok()?))).collect();
    let mut relatives = HashMap::<_, Vec<_>>::new();
    for (&pid, stat) in &table {
        [stat.parent, stat.session]
            .into_iter()
            .for_each(|ancestor| relatives.entry(ancestor).or_default().push(pid));
    }
    let finder = TaskFinder {
        roots,
        registry,
        supervisors: SupervisorCache::new(registry).read_all(),
        table,
        relatives,
        affinities: Shared::default(),
        memberships: Shared::default(),
        programs,
    };
    queries.iter().filter_map(|query| finder.check_placement(query).ok()?).collect()
}

/// Lists of which thousands of tasks have only a few different ones.
type Shared<T> = RefCell<BTreeSet<Arc<[T]>>>;

fn share<T: Ord>(known: &Shared<T>, list: Vec<T>) -> Arc<[T]> {
    let found = known.borrow().get(list.as_slice()).cloned();
    found.unwrap_or_else(|| {
        let list = Arc::from(list);
        known.borrow_mut().insert(Arc::clone(&list));
        list
    })
}

fn cgroups(pid: Pid) -> Vec<CgroupRef> {
    process::cgroups(pid).unwrap_or_default().into_iter().map(|line| line.cgroup).collect()
}

fn common_affinity(pid: Pid) -> Option<Vec<usize>> {
    let cpus = task::affinity(pid).ok()?;
    let same = |thread| task::affinity(thread).is_ok_and(|own| own == cpus);
    process::threads(pid).ok()?.into_iter().all(same).then_some(cpus)
}

impl TaskFinder<'_> {
    fn check_placement(&self, query: &PlacementQuery) -> io::Result<Option<PlacementReport>> {
        let supervisors = self.supervisors.all_of(&query.job);
        let Some(first) = supervisors.first() else { return Ok(None) };
        let mut seen = PlacementReport {
            job: query.job.clone(),
            began: kernel::now(),
            supervisor: first.process,
            supervisor_cgroups: supervisors
                .iter()
                .flat_map(|supervisor| cgroups(supervisor.process.pid))
                .collect(),
            tasks: Vec::new(),
            limits: BTreeMap::new(),
            oom_kills: 0,
        };
        let (mut queue, leftovers) = self.read_trees(query, &mut seen)?;
        let same = |process: &&ProcessId| {
            self.table.get(&process.pid).is_some_and(|stat| stat.id == **process)
        };
        queue.extend(query.seen_leaving.iter().filter(same).map(|process| process.pid));
        // A supervisor's helpers stay where it is. A user's process that is elsewhere was moved.
        for supervisor in supervisors.iter().map(|supervisor| supervisor.process.pid) {
            let (own_cgroups, children) =
                (cgroups(supervisor), self.relatives.get(&supervisor).into_iter().flatten());
            let users = children.filter(|&&pid| {
                process::real_uid(pid).is_ok_and(|uid| !self.registry.trusted.contains(&uid))
            });
            queue.extend(users.filter(|&&pid| cgroups(pid) != own_cgroups));
        }

        let mut tasks = BTreeMap::new();
        while let Some(pid) = queue.pop().filter(|_| tasks.len() < MAX_TASKS) {
            let Some(process) =
                (!tasks.contains_key(&pid)).then(|| process::describe(pid).ok()).flatten()
            else {
                continue;
            };
            let is_schedulers = self.registry.trusted.contains(&process.uid)
                && (query.job.scheduler.is_supervisor(process.comm.as_bytes())
                    || self.registry.is_daemon(process.comm.as_bytes()));
            let known = self.table.get(&pid).is_some_and(|stat| stat.id == process.id);
            let foreign = pid == Pid(1)
                || pid == Pid(std::process::id())
                || self.descends_from(pid, &leftovers);
            if known && !is_schedulers && !foreign && self.supervisors.find(process.id).is_none() {
                let cpus = share(&self.affinities, common_affinity(pid).unwrap_or_default());
                let cgroups = share(&self.memberships, cgroups(pid));
                tasks.insert(pid, TaskInfo { process, cgroups, relative_cgroup: None, cpus });
                queue.extend(self.relatives.get(&pid).into_iter().flatten());
            }
        }
        let with_relative = |task: &TaskInfo| {
            let lost = task.deepest_in(self.registry, &query.job).is_none();
            TaskInfo {
                relative_cgroup: lost.then(|| self.relative_cgroup(query, task, &tasks)).flatten(),
                ..task.clone()
            }
        };
        seen.tasks = tasks.values().map(with_relative).collect();
        Ok(Some(seen))
    }

    /// The process itself counts, and so does the leader of any session on the way up.
    fn descends_from(&self, pid: Pid, ancestors: &BTreeSet<Pid>) -> bool {
        let line = std::iter::successors(self.table.get(&pid), |stat| self.table.get(&stat.parent));
        line.take(MAX_TASKS)
            .any(|stat| ancestors.contains(&stat.id.pid) || ancestors.contains(&stat.session))
    }

    /// Returns the members, and those of them that an earlier job left in the slot. A tree that
    /// holds no task of this job may be that earlier job's too, and so may its limits.
    fn read_trees(
        &self,
        query: &PlacementQuery,
        seen: &mut PlacementReport,
    ) -> io::Result<(Vec<Pid>, BTreeSet<Pid>)> {
        let (mut members, mut trees) = (Vec::new(), Vec::new());
        for (tree, root) in
            query.trees.iter().filter_map(|tree| Some((tree, self.roots.of(&tree.cgroup)?)))
        {
            let Some(top) =
                Dir::reopen(root, &tree.cgroup.path, tree.id)?.filter(|_| !root.is_copy)
            else {
                continue;
            };
            seen.oom_kills += top.read_key("memory.events", "oom_kill")?.unwrap_or(0);
            let (mut walk, mut visited) = (Walk::new(top), 0);
            let (first, mut recorded) = (members.len(), Vec::new());
            while visited < MAX_CGROUPS && walk.enter_next()?.is_some() {
                visited += 1;
                members.extend(walk.dir().processes()?);
                if root.has_v1("memory") {
                    seen.oom_kills +=
                        walk.dir().read_key("memory.oom_control", "oom_kill")?.unwrap_or(0);
                }
                if walk.names().len() <= LIMITS_DEPTH
                    && let Some(limits) = self.limits(root, walk.dir())?
                {
                    recorded.push((root.cgroup(walk.path(&tree.cgroup.path)), limits));
                }
            }
            trees.push((first..members.len(), recorded));
        }
        let reused = query.job.scheduler.naming == Naming::Slot;
        let started = seen.supervisor.start_ticks;
        let older = |pid: &Pid| {
            reused && self.table.get(pid).is_some_and(|stat| stat.id.start_ticks < started)
        };
        let leftovers = members.iter().copied().filter(older).collect();
        for (held, recorded) in trees {
            if !reused || members[held].iter().any(|&pid| !self.descends_from(pid, &leftovers)) {
                seen.limits.extend(recorded);
            }
        }
        Ok((members, leftovers))
    }

    /// `None` where they cannot be read back.
    fn limits(&self, root: &Root, dir: &Dir) -> io::Result<Option<Limits>> {
        match root.label == "devices" {
            true => Ok(self.programs.and_then(|programs| fence::limits_of_v1(dir, programs).ok())),
            false => limits::record(root, dir),
        }
    }

    fn relative_cgroup(
        &self,
        query: &PlacementQuery,
        task: &TaskInfo,
        tasks: &BTreeMap<Pid, TaskInfo>,
    ) -> Option<CgroupPath> {
        let stat = self.table.get(&task.process.id.pid)?;
        let ancestors =
            std::iter::successors(Some(stat), |stat| self.table.get(&stat.parent)).take(MAX_TASKS);
        let mut relatives = ancestors.clone().map(|ancestor| ancestor.id.pid).chain([stat.session]);
        if let Some(path) =
            relatives.find_map(|pid| tasks.get(&pid)?.deepest_in(self.registry, &query.job))
        {
            return Some(path);
        }
        let supervisor =
            ancestors.into_iter().find(|ancestor| self.supervisors.find(ancestor.id).is_some());
        let in_jobs = supervisor.into_iter().flat_map(|supervisor| cgroups(supervisor.id.pid));
        let deepest = in_jobs
            .filter(|cgroup| self.registry.job_of(&cgroup.path).is_some())
            .max_by_key(|cgroup| cgroup.path.components().count());
        let processes = self.registry.driver(query.job.scheduler).supervisor_processes()?;
        processes.task_cgroup(self.roots, &query.trees, deepest)
    }
}
