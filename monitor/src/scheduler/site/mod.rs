//! The schedulers that a site describes with a `[[layout]]`. Their jobs are only reported on.

mod pattern;
mod unmatched;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use self::pattern::Pattern;
pub use self::unmatched::unmatched_trees;
use super::checks::Checker;
use super::{Controller, Driver, JobLife, SupervisorProcesses};
use crate::domain::devices::ScheduledDevices;
use crate::domain::evidence::Tree;
use crate::domain::exit::Script;
use crate::domain::ids::{Pid, Uid};
use crate::domain::job::{JobKey, JobName};
use crate::domain::layout::{Layout, Locking};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Roots;
use crate::domain::scheduler::{Naming, ProofOfEnd, Rules, Schedulers, SignOfLife};
use crate::domain::supervisors::{Doubt, JobListing, Liveness, Supervisors};
use crate::domain::text::printable;
use crate::kernel::accounts::UserName;
use crate::kernel::bounded::{Bounded, FILE_PATIENCE, Hung};
use crate::kernel::tree::members_of;
use crate::kernel::{OrGone, process};

const MAX_LAYOUTS: usize = 8;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteLayout {
    name: Spanned<String>,
    path: Spanned<Pattern>,
    /// A whole path, or a bare file name.
    supervisor: Option<PathBuf>,
    #[serde(default, deserialize_with = "alive_file")]
    alive_file: Option<String>,
    pub account: Option<UserName>,
    /// A daemon keeps its first layouts through every reload, so these are leaked again only if
    /// the account's uid changes.
    #[serde(skip)]
    rules: Arc<OnceLock<LeakedRules>>,
    #[serde(skip, default = "files")]
    files: Arc<Bounded>,
}

fn files() -> Arc<Bounded> {
    Arc::new(Bounded::new(FILE_PATIENCE))
}

struct LeakedRules(&'static Rules);

impl std::fmt::Debug for LeakedRules {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.name)
    }
}

impl PartialEq for SiteLayout {
    fn eq(&self, other: &Self) -> bool {
        let Self { name, path, supervisor, alive_file, account, rules: _, files: _ } = self;
        (name, path, supervisor, alive_file, account)
            == (&other.name, &other.path, &other.supervisor, &other.alive_file, &other.account)
    }
}

fn alive_file<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let file = String::deserialize(input)?;
    if !file.starts_with('/') || !file.contains("{job}") {
        return Err(de::Error::custom("this must start with / and have `{job}` in it"));
    }
    Ok(Some(file))
}

/// Fails with the first mistake, and its place in the config file.
pub fn check(layouts: &[SiteLayout], known: &Schedulers) -> Result<(), Spanned<anyhow::Error>> {
    for (index, layout) in layouts.iter().enumerate() {
        let earlier = &layouts[..index];
        check_name(layout.name.get_ref(), known, earlier)
            .map_err(|error| Spanned::new(layout.name.span(), error))?;
        if let Some(other) = layout.overlapped(known, earlier) {
            let error = anyhow!("this path overlaps the cgroups of {other}");
            return Err(Spanned::new(layout.path.span(), error));
        }
    }
    Ok(())
}

fn check_name(name: &str, known: &Schedulers, earlier: &[SiteLayout]) -> Result<()> {
    ensure!(earlier.len() < MAX_LAYOUTS, "there may be {MAX_LAYOUTS} layouts at most");
    let is_taken = known.named(name).is_some()
        || ["other", "unknown"].contains(&name)
        || earlier.iter().any(|other| other.name.get_ref() == name);
    ensure!(!is_taken, "the name {name:?} is taken");
    let is_label = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
    ensure!(
        (1..=32).contains(&name.len()) && name.bytes().all(is_label),
        "a name has 1 to 32 lower-case letters, digits, `_` or `-`"
    );
    Ok(())
}

impl SiteLayout {
    /// Has the rules made again if the account has been found, or has another uid now.
    pub fn follow_account(&mut self) {
        let uid = self.account.as_ref().and_then(UserName::uid);
        if self.rules.get().is_some_and(|rules| rules.0.cgroup_owner != uid) {
            self.rules = Arc::default();
        }
    }

    /// The name of a scheduler whose cgroups would be in this one's jobs, or hold them.
    fn overlapped<'a>(&self, known: &Schedulers, earlier: &'a [Self]) -> Option<&'a str> {
        let own = CgroupPath::new(self.path.get_ref().example());
        let holder = (1..=self.path.get_ref().depth())
            .find_map(|depth| known.classify(&own.truncate(depth)));
        let held = || known.iter().find(|one| one.examples.iter().any(|path| self.matches(path)));
        let is_crossed = |other: &&Self| {
            self.matches(&other.path.get_ref().example())
                || other.matches(&self.path.get_ref().example())
        };
        let built_in = holder.map(|role| role.scheduler()).or_else(held).map(|one| one.name);
        built_in.or_else(|| Some(earlier.iter().find(is_crossed)?.name.get_ref()))
    }

    fn matches(&self, path: &str) -> bool {
        let names = Vec::from_iter(path.split('/').skip(1).map(str::as_bytes));
        (0..names.len()).any(|start| self.path.get_ref().job(&names[start..]).is_some())
    }

    fn leak_rules(&self) -> LeakedRules {
        let pattern = self.path.get_ref().clone();
        let recognise = move |names: &[&[u8]]| {
            let name = JobName::Text(pattern.job(names)?.into());
            Some(Layout::Job { name, top: pattern.depth(), lock: Locking::Unknown, node: None })
        };
        let signs = self.supervisor.iter().map(|program| program.display().to_string());
        let signs = Vec::from_iter(signs.chain(self.alive_file.clone()));
        let life = if signs.is_empty() { "process".to_owned() } else { signs.join(" or ") };
        LeakedRules(Box::leak(Box::new(Rules {
            name: self.name.get_ref().clone().leak(),
            layout: Box::leak(Box::new(recognise)),
            examples: &[],
            rename_suffix: None,
            cgroup_owner: self.account.as_ref().and_then(UserName::uid),
            naming: Naming::Job,
            daemons_cgroup: None,
            v1_limit_depth: 0,
            script: Script::Unknown,
            prolog: None,
            how_to_ask: |_| None,
            life: SignOfLife::Other(printable(&life).leak()),
            end: ProofOfEnd::Never,
        })))
    }

    fn find_life(&self, job: &JobKey, trees: &[Tree], roots: &Roots) -> io::Result<Liveness> {
        let mut without_file = Liveness::Absent;
        if let Some(pattern) = &self.alive_file {
            let file = PathBuf::from(pattern.replace("{job}", &job.name.to_string()));
            let evidence = printable(&format!("{} exists", file.display()));
            match self.files.call(move || file.symlink_metadata().or_gone()) {
                Ok(Some(_)) => return Ok(Liveness::Active(evidence)),
                Ok(None) => {}
                Err(error) if Hung::caused(&error) => {
                    without_file = Liveness::Unknown(Doubt::Hung(printable(pattern)));
                }
                Err(error) => return Err(error),
            }
        }
        let life = match (&self.supervisor, &self.alive_file) {
            (Some(program), _) => find_supervisor(program, members(trees, roots)?)?,
            (None, Some(_)) => Liveness::Absent,
            (None, None) if trees.is_empty() => Liveness::Absent,
            (None, None) if members(trees, roots)?.is_empty() => Liveness::Unknown(Doubt::Other(
                "it has no process, and its layout names no supervisor or alive_file",
            )),
            (None, None) => Liveness::Active("it has a process".to_owned()),
        };
        Ok(if life == Liveness::Absent { without_file } else { life })
    }
}

fn members(trees: &[Tree], roots: &Roots) -> io::Result<BTreeSet<Pid>> {
    let mut members = BTreeSet::new();
    for Tree { cgroup, id, .. } in trees {
        let root = roots.of(cgroup).ok_or(io::ErrorKind::NotFound)?;
        members.append(&mut members_of(root, &cgroup.path, *id)?);
    }
    Ok(members)
}

/// A site's supervisor may run as the job's user, so finding one proves nothing. No repair rests on it.
fn find_supervisor(program: &Path, members: BTreeSet<Pid>) -> io::Result<Liveness> {
    for pid in members {
        if process::executable(pid).or_gone()?.is_some_and(|found| found.ends_with(program)) {
            let evidence = format!("{} {pid} is alive", program.display());
            return Ok(Liveness::Active(printable(&evidence)));
        }
    }
    Ok(Liveness::Absent)
}

impl Driver for SiteLayout {
    fn rules(&self) -> &'static Rules {
        self.rules.get_or_init(|| self.leak_rules()).0
    }

    fn account(&self) -> Option<&'static str> {
        None
    }

    fn daemons(&self) -> &'static [&'static str] {
        &[]
    }

    fn supervisor_processes(&self) -> Option<&dyn SupervisorProcesses> {
        None
    }

    fn listing(&self) -> Option<JobListing> {
        None
    }

    fn lock_file(&self, _: &str) -> Result<PathBuf> {
        bail!("its lock is not known")
    }

    fn liveness(
        &self,
        job: &JobKey,
        trees: &[Tree],
        (roots, supervisors): (&Roots, &Supervisors),
    ) -> JobLife {
        let is_copy = |tree: &Tree| roots.of(&tree.cgroup).is_some_and(|root| root.is_copy);
        let copied =
            trees.iter().any(is_copy).then_some(Doubt::Other("its tree is another node's"));
        let unreadable = |error: io::Error| {
            Liveness::Unknown(Doubt::Unreadable {
                what: "its signs of life".into(),
                error: error.to_string(),
            })
        };
        match supervisors.doubt_of_all().cloned().or(copied) {
            Some(doubt) => Liveness::Unknown(doubt).into(),
            None => self.find_life(job, trees, roots).unwrap_or_else(unreadable).into(),
        }
    }

    fn controller(&self) -> Option<&dyn Controller> {
        None
    }

    fn devices(&self, _: &[Pid], _: &BTreeSet<Uid>) -> ScheduledDevices {
        ScheduledDevices::default()
    }

    fn check_settings(&self, _: &mut Checker) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::config::Config;
    use crate::testing::stall::in_own_process;

    const FLUX: &str = include_str!("../../../layouts/flux.toml");
    const OAR: &str = include_str!("../../../layouts/oar.toml");

    #[test]
    fn the_shipped_stanzas_name_their_jobs_and_nothing_else() {
        let both = [FLUX, OAR].concat().replace("account = ", "account = 990 # ");
        let registry = Config::parse(both.as_bytes()).unwrap().registry();
        let apps = "/user.slice/user-990.slice/user@990.service/app.slice";
        for (path, expected) in [
            (format!("{apps}/shell-0-fPY66riwfnP.service"), "flux job fPY66riwfnP"),
            (format!("{apps}/imp-shell-12-fPY66riwfnP.service/own"), "flux job fPY66riwfnP"),
            (format!("{apps}/dbus.socket"), ""),
            ("/oar.slice/oar-u1000.slice/oar-u1000-j7.slice/a.scope".into(), "oar job 7"),
            ("/oar.slice/oar-u1000.slice".into(), ""),
        ] {
            let job = registry.job_of(&CgroupPath::new(path.clone()));
            assert_eq!(job.map(|job| job.key.to_string()).unwrap_or_default(), expected, "{path}");
        }
        assert!(!registry.trusted.contains(&Uid(990)));
    }

    #[test]
    fn a_bad_stanza_is_refused_with_its_line() {
        let error = |name: &str, path: &str, more: &str| {
            let first = "[[layout]]\nname = 'first'\npath = 'first/{job}'\n";
            let text = format!("{first}[[layout]]\nname = '{name}'\npath = '{path}'\n{more}");
            Config::parse(text.as_bytes()).unwrap_err().to_string()
        };
        for (path, fault) in [
            ("batch/*", "`{job}` once"),
            ("{job}/x{job}", "`{job}` once"),
            ("batch/{id}", "only wildcards"),
            ("batch/{job}/step", "must end at"),
            ("batch/*{job}", "between two wildcards"),
            ("batch//{job}", "may be empty"),
            ("/sys/fs/cgroup/batch/{job}", "mount point"),
            ("{job}", "overlaps the cgroups of slurm"),
            ("system.slice/{job}.scope", "overlaps the cgroups of slurm"),
            ("slurm/uid_*/job_{job}", "overlaps the cgroups of slurm"),
            ("slurmstepd.scope/mine/{job}", "overlaps the cgroups of slurm"),
            ("*.service/jobid/{job}", "overlaps the cgroups of pbs"),
            ("htcondor/{job}", "overlaps the cgroups of htcondor"),
            ("first/x/{job}", "overlaps the cgroups of first"),
        ] {
            let error = error("own", path, "");
            assert!(error.starts_with("line 6: ") && error.contains(fault), "{path}: {error}");
        }
        for name in ["slurm", "first", "other", "My Site", ""] {
            assert!(error(name, "b/{job}", "").starts_with("line 5: "), "{name}");
        }
        assert!(error("own", "b/{job}", "alive_file = '/run/a'").starts_with("line 7: "));
    }

    #[test]
    fn an_alive_file_that_hangs_makes_only_its_own_layouts_jobs_unknown() {
        in_own_process(|stall| {
            let stanza = |name: &str, directory: &Path| {
                std::fs::write(directory.join("1"), "").unwrap();
                let file = directory.join("{job}");
                format!(
                    "[[layout]]\nname = '{name}'\npath = '{name}/{{job}}'\nalive_file = {file:?}\n"
                )
            };
            let disk = tempfile::tempdir().unwrap();
            let text = stanza("far", &stall.directory()) + &stanza("near", disk.path());
            let registry = Config::parse(text.as_bytes()).unwrap().registry();
            let life = |path: String| {
                let job = registry.job_of(&CgroupPath::new(path)).unwrap().key;
                let node = (&Roots::default(), &Supervisors::default());
                registry.driver(job.scheduler).liveness(&job, &[], node).liveness
            };
            let runs = |path: &str| matches!(life(path.to_owned()), Liveness::Active(_));
            stall.begin();
            for id in 1..=1000 {
                assert!(matches!(life(format!("/far/{id}")), Liveness::Unknown(Doubt::Hung(_))));
            }
            assert!(runs("/near/1") && life("/near/2".into()) == Liveness::Absent);
            stall.end();
            cgsteward_tests::wait_until("the job to be seen again", || runs("/far/1"));
        });
    }
}
