//! Follows `docs/rollout.md` on real Slurm, with each block as the page has it.
//!
//! The Slurm guests follow it as a single node with no hooks of its own. The `fleet` guest has clush
//! and the site's own hooks, so it uses every block.

pub mod page;

use std::path::Path;

use cgsteward_tests::service::Service;
use cgsteward_tests::slurm::{EditedConfig, Job, Slurm};
use cgsteward_tests::steward::Report;
use cgsteward_tests::{is_alive, kill, read, sh, try_sh, wait_for, wait_until, write};

use self::page::{Page, paste, try_paste};

/// The scripts that a site had before cgsteward. Each notes that it has run, in a file beside it.
pub const OWN_EPILOG: &str = "/etc/slurm/site/epilog";
pub const OWN_HEALTH_CHECK: &str = "/etc/slurm/site/health-check";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Site {
    SingleNodeWithoutHooks,
    FleetWithOwnHooks,
}

struct Rollout {
    site: Site,
    page: Page,
    slurm: Slurm,
}

pub fn follow_the_page(site: Site) {
    let page = Page::open(include_str!("../../../../docs/rollout.md"));
    let (slurm, _restore_slurm_conf) = (Slurm::idle(), EditedConfig);
    let (healthy, sleep) = slurm.sleeper("");
    let home = read(format!("/proc/{sleep}/cgroup"));
    let mut rollout = Rollout { site, page, slurm };

    let service = rollout.install();
    let (leaked, report) = rollout.observe(&service);
    let enforcing_block = rollout.enforce(&service, leaked);
    rollout.add_hooks();
    rollout.confirm();
    rollout.assert_that_the_epilog_removes_a_leak();
    rollout.assert_that_the_health_check_drains_for_a_stray();

    let ending = &report[report.find("\nenforce = [").expect("the report suggests a line")..];
    let first_line = enforcing_block.lines().find(|line| line.starts_with("enforce")).unwrap();
    paste(&enforcing_block.replace(first_line, ending));
    paste(enforcing_block);
    rollout.page.paste("99-observe.toml");
    assert!(service.enforced().is_empty());

    rollout.page.assert_finished();
    assert_eq!((read(format!("/proc/{sleep}/cgroup")), healthy.state()), (home, "RUNNING".into()));
}

impl Rollout {
    /// The next block if this site is a fleet. A single node leaves it out, as the page says.
    #[track_caller]
    fn fleet_block(&mut self, words: &str) -> Option<&'static str> {
        let block = self.page.take(words);
        if self.site == Site::FleetWithOwnHooks {
            return Some(block);
        }
        println!("left to the fleet guest: {}", block.lines().next().unwrap());
        None
    }

    fn install(&mut self) -> Service {
        let mut service = Service;
        self.page.paste("apt install");
        if let Some(block) = self.fleet_block("clush -a --copy cgsteward_") {
            // The fleet's only node must lack the package again.
            drop(service);
            service = Service;
            paste(block);
        }
        assert_eq!(
            [service.show("ActiveState"), service.show("UnitFileState")],
            ["active", "enabled"]
        );
        assert!(service.enforced().is_empty());
        service
    }

    /// Returns a leak that the daemon has only observed, and the text of the report.
    fn observe(&mut self, service: &Service) -> (Job, String) {
        set_grace("2s");
        let leaked = self.slurm.leak();
        let assert_one_removal = |json: &str| {
            let report = Report(serde_json::from_str(json).unwrap());
            let removals = report.list("repairs").iter().find(|row| row["action"] == "remove");
            assert_eq!(removals.map(|row| row["count"].as_u64()), Some(Some(1)), "{json}");
        };
        wait_until("the dry run", || service.log().contains("would remove slurm job"));
        let report = wait_for("the report to have it", || {
            Some(sh("cgsteward report --json")).filter(|json| json.contains("\"remove\""))
        });
        assert_one_removal(&report);
        let report = self.page.paste("cgsteward report");
        assert!(report.contains("remove"), "{report}");
        if let Some(block) = self.fleet_block("cgsteward report fleet.txt") {
            assert!(paste(block).contains("\nenforce = ["));
            assert_one_removal(&paste("cgsteward report --json fleet.txt"));
        }
        assert!(!leaked.cgroups().is_empty());
        (leaked, report)
    }

    /// Returns the block, which the page has its reader edit and repeat.
    fn enforce(&mut self, service: &Service, leaked: Job) -> &'static str {
        let drop_in = "/etc/cgsteward/config.d/50-site.toml";
        let block = self.page.take("check-config");
        let misspelt = try_paste(&block.replace("\"remove\"", "\"remvoe\""));
        assert_eq!(misspelt.status.code(), Some(2), "{misspelt:?}");
        assert!(!Path::new(drop_in).exists());

        paste(block);
        assert_eq!(service.enforced(), ["reclaim", "remove"]);
        wait_until("the leak to go", || leaked.cgroups().is_empty());
        for example in self.page.take("removed slurm job").lines() {
            let start = example.split_once(" job ").unwrap().0.trim().split_once(' ').unwrap().1;
            wait_until(example, || service.log().contains(&format!("{start} job {leaked}: ")));
        }

        if let Some(block) = self.fleet_block("clush -a --copy 50-site.toml") {
            sh(&format!("rm {drop_in} && systemctl reload cgsteward"));
            paste(block);
            assert_eq!(service.enforced(), ["reclaim", "remove"]);
        }
        block
    }

    fn add_hooks(&mut self) {
        let slurm_conf = || read("/etc/slurm/slurm.conf");
        let (before, block) = (slurm_conf(), self.page.take("lacks Epilog"));
        let printed = paste(block);
        let lines = [
            (OWN_EPILOG, self.page.take("cgsteward epilog")),
            (OWN_HEALTH_CHECK, self.page.take("slurm-health-check")),
        ];
        if self.site == Site::FleetWithOwnHooks {
            assert_eq!(slurm_conf(), before);
            for (script, line) in lines {
                assert!(printed.contains(script), "{printed}");
                write(script, format!("{}\n{line}", read(script)));
            }
        } else {
            println!("left to the fleet guest: the lines for a site's own scripts");
            let added = slurm_conf();
            paste(block);
            assert_eq!(slurm_conf(), added, "a second paste must add nothing");
        }
        self.page.paste("scontrol reconfigure");
        wait_until("the health check's interval to be in force", || {
            try_sh("scontrol show config | grep -E '^HealthCheckInterval += 300 '").status.success()
        });
    }

    fn confirm(&mut self) {
        // On a busy emulator, `check` can meet its timeout and answer UNKNOWN.
        let paste_until = |block: &str, start: &str| {
            wait_for(&format!("a line that starts with {start}"), || {
                let output = String::from_utf8(try_paste(block).stdout).unwrap();
                output.lines().any(|line| line.starts_with(start)).then_some(output)
            })
        };
        let output = paste_until(self.page.take("cgsteward doctor"), "OK: ");
        println!("{output}");
        assert!(output.contains("\n0 findings"));
        if let Some(block) = self.fleet_block("cgsteward check") {
            paste_until(block, "n1: OK: ");
        }
    }

    fn assert_that_the_epilog_removes_a_leak(&self) {
        // The daemon alone would now wait for an hour.
        set_grace("1h");
        let leaked = self.slurm.leak();
        wait_until("the Epilog to remove the leak", || leaked.cgroups().is_empty());
        let healthy = self.slurm.submit("", "true");
        wait_until("a healthy job to complete", || {
            self.slurm.outcomes().contains(&(healthy.0, "COMPLETED".to_owned()))
        });
        if self.site == Site::FleetWithOwnHooks {
            assert!(Path::new(&format!("{OWN_EPILOG}.ran")).exists());
        }
    }

    fn assert_that_the_health_check_drains_for_a_stray(&self) {
        set_grace("2s");
        let (lost, stray) = self.slurm.sleeper("");
        lost.lose_stepds();
        sh(&format!("scancel {lost}"));
        wait_until("the fault", || try_sh("cgsteward check").stdout.starts_with(b"CRITICAL"));
        // slurmd runs the health check when it starts, which saves waiting for the interval.
        wait_until("the node to be drained", || {
            sh("systemctl reset-failed; systemctl restart slurmd; sinfo -h -p p -o %E")
                .starts_with("stray (cgsteward: CRITICAL: ")
        });
        assert!(is_alive(stray), "the page has not enforced `kill`");
        kill(stray);
    }
}

/// Shortens the waits, in a file of the site's own that the page knows nothing of.
fn set_grace(grace: &str) {
    let config = format!("grace = '{grace}'\nslurm = {{ ask_interval = '1s', timeout = '5m' }}");
    write("/etc/cgsteward/config.d/00-test.toml", config);
    sh("systemctl reload cgsteward");
}
