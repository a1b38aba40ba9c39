//! Finds a running job's tasks, wherever they are, and records its limits while its cgroups stand.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;

use crate::domain::ids::{Pid, ProcessId, Uid};
use crate::domain::job::Scheduler;
use crate::domain::layout::job_of;
use crate::domain::path::CgroupPath;
use crate::domain::placement::{Case, Examination, Resident};
use crate::domain::roots::{Place, Roots};
use crate::domain::supervisors::Supervisors;
use crate::kernel::dir::Dir;
use crate::kernel::process::{self, Stat};
use crate::kernel::walk::Walk;
use crate::kernel::{self, limits, task};
use crate::scheduler::is_daemon;
use crate::scheduler::roll::Roll;

const MAX_TASKS: usize = 4096;
const MAX_CGROUPS: usize = 4096;
/// Slurm's limits go down to `step_N/user/task_N`.
const LIMITS_DEPTH: usize = 3;

struct Examiner<'a> {
    roots: &'a Roots,
    trusted: &'a BTreeSet<Uid>,
    supervisors: Supervisors,
    table: HashMap<Pid, Stat>,
    /// For each process, its children and the members of the session that it leads.
    kin: HashMap<Pid, Vec<Pid>>,
}

/// A job that cannot be read whole is left out.
pub fn examine(roots: &Roots, trusted: &BTreeSet<Uid>, cases: &[Case]) -> Vec<Examination> {
    if cases.is_empty() {
        return Vec::new();
    }
    let pids = process::list().unwrap_or_default().into_iter();
    let table: HashMap<_, _> =
        pids.filter_map(|(pid, _)| Some((pid, process::stat(pid).ok()?))).collect();
    let mut kin = HashMap::<_, Vec<_>>::new();
    for (&pid, stat) in &table {
        [stat.parent, stat.session]
            .into_iter()
            .for_each(|elder| kin.entry(elder).or_default().push(pid));
    }
    let examiner = Examiner { roots, trusted, supervisors: Roll::new(trusted).call(), table, kin };
    cases.iter().filter_map(|case| examiner.examine(case).ok()?).collect()
}

fn places(pid: Pid) -> Vec<Place> {
    process::cgroups(pid).unwrap_or_default().into_iter().map(|line| line.place).collect()
}

fn common_affinity(pid: Pid) -> Option<Vec<usize>> {
    let cpus = task::affinity(pid).ok()?;
    let same = |thread| task::affinity(thread).is_ok_and(|own| own == cpus);
    process::threads(pid).ok()?.into_iter().all(same).then_some(cpus)
}

impl Examiner<'_> {
    fn examine(&self, case: &Case) -> io::Result<Option<Examination>> {
        let supervisors = self.supervisors.all_of(&case.job);
        let Some(first) = supervisors.first() else { return Ok(None) };
        let mut seen = Examination {
            job: case.job.clone(),
            began: kernel::now(),
            supervisor: first.process,
            inherited: supervisors
                .iter()
                .flat_map(|supervisor| places(supervisor.process.pid))
                .collect(),
            tasks: Vec::new(),
            limits: BTreeMap::new(),
            oom_kills: 0,
        };
        let (mut queue, leftovers) = self.read_trees(case, &mut seen)?;
        let same = |process: &&ProcessId| {
            self.table.get(&process.pid).is_some_and(|stat| stat.id == **process)
        };
        queue.extend(case.suspects.iter().filter(same).map(|process| process.pid));
        // A supervisor's helpers stay where it is. A user's process that is elsewhere was moved.
        for supervisor in supervisors.iter().map(|supervisor| supervisor.process.pid) {
            let (seat, children) =
                (places(supervisor), self.kin.get(&supervisor).into_iter().flatten());
            let users = children.filter(|&&pid| {
                process::real_uid(pid).is_ok_and(|uid| !self.trusted.contains(&uid))
            });
            queue.extend(users.filter(|&&pid| places(pid) != seat));
        }

        let mut tasks = BTreeMap::new();
        while let Some(pid) = queue.pop().filter(|_| tasks.len() < MAX_TASKS) {
            let Some(process) =
                (!tasks.contains_key(&pid)).then(|| process::describe(pid).ok()).flatten()
            else {
                continue;
            };
            let is_schedulers = self.trusted.contains(&process.uid)
                && (process.comm.starts_with(case.job.scheduler().supervisor())
                    || is_daemon(process.comm.as_bytes()));
            let known = self.table.get(&pid).is_some_and(|stat| stat.id == process.id);
            let foreign = pid == Pid(1)
                || pid == Pid(std::process::id())
                || self.descends_from(pid, &leftovers);
            if known && !is_schedulers && !foreign && self.supervisors.find(process.id).is_none() {
                let cpus = common_affinity(pid).unwrap_or_default();
                tasks.insert(
                    pid,
                    Resident { process, places: places(pid), family_home: None, cpus },
                );
                queue.extend(self.kin.get(&pid).into_iter().flatten());
            }
        }
        let with_home = |task: &Resident| {
            let lost = task.home(&case.job).is_none();
            Resident {
                family_home: lost.then(|| self.family_home(case, task, &tasks)).flatten(),
                ..task.clone()
            }
        };
        seen.tasks = tasks.values().map(with_home).collect();
        Ok(Some(seen))
    }

    /// The process itself counts, and so does the leader of any session on the way up.
    fn descends_from(&self, pid: Pid, elders: &BTreeSet<Pid>) -> bool {
        let line = std::iter::successors(self.table.get(&pid), |stat| self.table.get(&stat.parent));
        line.take(MAX_TASKS)
            .any(|stat| elders.contains(&stat.id.pid) || elders.contains(&stat.session))
    }

    /// Returns the members, and those of them that an earlier job left in the slot. A tree that
    /// holds no task of this job may be that earlier job's too, and so may its limits.
    fn read_trees(
        &self,
        case: &Case,
        seen: &mut Examination,
    ) -> io::Result<(Vec<Pid>, BTreeSet<Pid>)> {
        let (mut members, mut trees) = (Vec::new(), Vec::new());
        for (tree, root) in
            case.trees.iter().filter_map(|tree| Some((tree, self.roots.of(&tree.place)?)))
        {
            let Some(top) = Dir::reopen(root, &tree.place.path, tree.id)?.filter(|_| !root.is_copy)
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
                    && let Some(limits) = limits::record(root, walk.dir())?
                {
                    recorded.push((root.place(walk.path(&tree.place.path)), limits));
                }
            }
            trees.push((first..members.len(), recorded));
        }
        let reused = case.job.scheduler() == Scheduler::Htcondor;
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

    fn family_home(
        &self,
        case: &Case,
        task: &Resident,
        tasks: &BTreeMap<Pid, Resident>,
    ) -> Option<CgroupPath> {
        let stat = self.table.get(&task.process.id.pid)?;
        let elders =
            std::iter::successors(Some(stat), |stat| self.table.get(&stat.parent)).take(MAX_TASKS);
        let mut relatives = elders.clone().map(|elder| elder.id.pid).chain([stat.session]);
        if let Some(home) = relatives.find_map(|pid| tasks.get(&pid)?.home(&case.job)) {
            return Some(home);
        }
        // With no relative left inside, it goes to the first leaf where its supervisor puts tasks.
        let start = match case.job.scheduler() {
            Scheduler::Slurm => {
                let stepd =
                    elders.into_iter().find(|elder| self.supervisors.find(elder.id).is_some())?;
                let seats =
                    places(stepd.id.pid).into_iter().filter(|seat| job_of(&seat.path).is_some());
                let seat = seats.max_by_key(|seat| seat.path.components().count())?;
                match seat.path.name() {
                    b"slurm" => Place { path: seat.path.parent()?.join(b"user"), ..seat },
                    _ => return Some(seat.path),
                }
            }
            _ => case.trees.last()?.place.clone(),
        };
        let dir = Dir::open(self.roots.of(&start)?, &start.path).ok()?;
        let scheduler_made = |name: &Vec<u8>| {
            name.starts_with(b"task_")
                || name.ends_with(b".scope") && start.path.name().ends_with(b".slice")
        };
        let leaf = dir.children().ok()?.into_iter().filter(scheduler_made).min();
        Some(leaf.map_or_else(|| start.path.clone(), |name| start.path.join(&name)))
    }
}
