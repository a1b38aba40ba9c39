//! With the Epilog that we ship, what a job left is gone before the next one starts.

use std::collections::BTreeSet;

use cgsteward_tests::cgroup::{destroy, make, mount};
use cgsteward_tests::fake::sleeper;
use cgsteward_tests::leftovers::{COUNT_IPC, SmallIpcLimits, Tmpfs, mount_fuse, name};
use cgsteward_tests::service::Service;
use cgsteward_tests::slurm::{Job, Slurm};
use cgsteward_tests::steward::{Report, text};
use cgsteward_tests::{is_alive, kill, pids_of, read, sh, try_sh, wait_for, wait_until};

/// Without the Epilog, nothing would be done for an hour.
const CONFIG: &str = "grace = '1h'\nenforce = ['remove', 'kill', 'kill_orphans', 'reclaim']";
const EPILOG: &str = "$aEpilog=/usr/share/cgsteward/hooks/slurm-epilog";

/// A job with a step that has lost its stepd, and that step's task.
fn job_with_a_stray(slurm: &Slurm, seconds: u32) -> (Job, u32) {
    let script = format!("srun env sleep {seconds} & sleep 1000$SLURM_JOB_ID");
    let job = slurm.submit("--exclusive --mem=2000 --requeue", &script);
    let stray = sleeper(seconds);
    job.wait_for_sleep();
    pids_of(&format!("slurmstepd: [{job}.0]")).into_iter().for_each(kill);
    (job, stray)
}

/// The next job has no numbered step.
fn look_for_stray((_, stray): (Job, u32)) -> String {
    format!("grep -sao sleep /proc/{stray}/cmdline; find /sys/fs/cgroup -name step_0")
}

/// Starts a job that needs the whole node, ends the one that has it, and returns what the new one
/// finds of that one.
fn found_by_the_next(slurm: &Slurm, (job, task): (Job, u32), command: &str, look: &str) -> String {
    // On a tmpfs, the new job's own Epilog would purge it.
    let found = format!("/var/tmp/found.{job}");
    slurm.submit(
        "--exclusive --mem=2000",
        &format!("({look}; echo done) >{found}.new; mv {found}.new {found}"),
    );
    assert!(is_alive(task));
    sh(&format!("{command} {job}"));
    wait_until("the next job", || std::path::Path::new(&found).exists());
    assert_eq!(crate::slurm::health::reason(), "none");
    read(found)
}

/// One test has all, since to install the package and restart Slurm takes most of its time.
#[test]
fn a_requeued_jobs_stray_and_a_cancelled_jobs_memory_are_gone_before_the_next_job() {
    let (_tmp, slurm, service) = (Tmpfs::at("/tmp"), Slurm::idle(), Service::install());
    service.reload_with(CONFIG);
    let _config = slurm.edited(EPILOG);
    stray_goes(&slurm);
    memory_goes(&slurm, &service);
    what_the_user_owns_goes(&slurm, &service);
}

fn what_the_user_owns_goes(slurm: &Slurm, service: &Service) {
    // The job that is still held might come back for any file.
    sh("scancel -u alice");
    let _limits = SmallIpcLimits::set();
    // The unit has a /var/tmp of its own, and reaches the host's through this link.
    sh("mkdir -m 1777 /var/tmp/scratch; ln -s /var/tmp/scratch /scratch");
    let config = |rest: &str| {
        format!(
            "{rest}\nslurm.ask_interval = '1s'\n[leftovers]\nkeep_for = '0s'\nscratch_paths = ['/scratch']"
        )
    };
    let hoarder = || {
        let script = "set -e; ACT=ipc /guest/bin/actor; fallocate -l 8M /dev/hugepages/table
            mkdir /scratch/work; fallocate -l 300M /scratch/work/left; sleep 1000$SLURM_JOB_ID";
        let job = slurm.submit("--exclusive --mem=2000", script);
        (job, job.wait_for_sleep())
    };
    let look = format!("{COUNT_IPC} $(ls -A /scratch/)");

    service.reload_with(&config("grace = '1s'"));
    let (first, _) = hoarder();
    sh(&format!(
        "{}; install -o alice /dev/null /var/tmp/image; losetup -f /var/tmp/image",
        mount_fuse("/var/tmp/dead")
    ));
    assert!(!sh("cgsteward leftovers").contains("semaphore set "));
    sh(&format!("scancel {first}"));
    wait_until("all of it to be named", || {
        let status = sh("cgsteward status");
        ["ipc", "files", "mount"].iter().all(|kind| status.contains(&format!("leftover_{kind}  ")))
    });
    let listing = sh("cgsteward leftovers");
    assert!(listing.ends_with("4 semaphore sets, 3 message queues, 1 POSIX queue, 1 entry in hugetlbfs, 1 entry in scratch, 1 dead FUSE mount, 1 loop device"), "{listing}");
    listing
        .lines()
        .filter_map(|line| line.strip_prefix("to clear ")?.split_once(": "))
        .for_each(|(_, command)| drop(sh(command)));
    let enforce = "enforce = ['purge_ipc', 'purge_scratch']";
    service.reload_with(&config(&format!("grace = '1s'\n{enforce}")));
    wait_until("the daemon's purges", || sh(&look) == "0 0 0 0");

    service.reload_with(
        &config(&format!("grace = '1h'\n{enforce}"))
            .replace("slurm.ask_interval = '1s'", "slurm.timeout = '5m'"),
    );
    assert_eq!(found_by_the_next(slurm, hoarder(), "scancel", &look), "0 0 0 0\ndone");
    sh("rm /scratch /var/tmp/image; rmdir /var/tmp/scratch /var/tmp/dead");
}

/// The root filesystem can keep a dying cgroup in two ways that no reclaim undoes.
fn release_what_the_disk_holds() {
    // ext4's journal holds each block of metadata that has changed, and that block is charged to
    // whoever read it first. A freeze empties the journal, and writes every inode back.
    sh("fsfreeze --freeze / && fsfreeze --unfreeze /");
    // Writeback lets go of a stepd's cgroup only when another memory cgroup is removed.
    destroy(&make(mount("memory").join("unrelated")));
}

fn memory_goes(slurm: &Slurm, service: &Service) {
    let report = |command| {
        Report(serde_json::from_str(&sh(&format!("cgsteward {command} --json"))).unwrap())
    };
    let of = |job: Job, command, list| {
        Vec::from_iter(
            report(command).list(list).iter().filter(|one| one["job"] == job.to_string()).cloned(),
        )
    };
    let shared_mebibytes =
        || sh("awk '/^Shmem:/ { print $2 }' /proc/meminfo").parse::<u64>().unwrap() >> 10;
    let unused = shared_mebibytes();
    // A job that dirties an inode, if only by its atime, is kept by the writeback of that disk.
    sh("mount -o remount,noatime /");
    let wait_for_drain = |job: Job| {
        let mut last = Vec::new();
        wait_until("its dying cgroups to go", || {
            let dying = of(job, "dying", "cgroups");
            if dying != last {
                dying.iter().for_each(|cgroup| println!("still dying: {cgroup}"));
                last = dying;
            }
            if !last.is_empty() {
                release_what_the_disk_holds();
            }
            last.is_empty()
        });
        assert!(shared_mebibytes() < unused + 50);
    };
    let hoarder = || {
        let script = "fallocate -l 200M /dev/shm/left; mkdir /tmp/work; fallocate -l 200M /tmp/work/left; \
                      ACT='segment 1 200' /guest/bin/actor; sleep 1000$SLURM_JOB_ID";
        let job = slurm.submit("--exclusive --mem=2000", script);
        (job, job.wait_for_sleep())
    };
    let look = "ls -d /dev/shm/left /tmp/work; sed 1d /proc/sysvipc/shm";

    let (first, _) = hoarder();
    sh(&format!("scancel {first}"));
    let named = wait_for("its leftovers", || {
        Some(of(first, "leftovers", "items")).filter(|all| all.len() == 3)
    });
    let rows = named
        .iter()
        .map(|item| format!("{} {} {}", name(item), text(&item["user"]), item["bytes"]));
    let names = ["/dev/shm/left", "/tmp/work/left", "segment 1"];
    assert_eq!(
        BTreeSet::from_iter(rows),
        names.map(|name| format!("{name} alice {}", 200 << 20)).into()
    );
    service.reload_with("grace = '2s'\nenforce = ['remove', 'purge']\nleftovers.keep_for = '0s'\nslurm.ask_interval = '1s'");
    wait_until("the daemon's purge", || try_sh(look).stdout.is_empty());
    wait_for_drain(first);

    service.reload_with("grace = '1h'\nenforce = ['remove', 'purge']\nleftovers.keep_for = '0s'");
    let second = hoarder();
    assert_eq!(found_by_the_next(slurm, second, "scancel", look), "done");
    wait_for_drain(second.0);
}

fn stray_goes(slurm: &Slurm) {
    let left = job_with_a_stray(slurm, 5601);
    let refusal = sh(&format!("cgsteward epilog --job {} 2>&1", left.0));
    assert!(refusal.contains("not part of an Epilog"), "{refusal}");
    assert_eq!(
        found_by_the_next(slurm, left, "scontrol requeuehold", &look_for_stray(left)),
        "done"
    );
    wait_until("its history", || {
        let story = sh(&format!("cgsteward history {}", left.0));
        story.contains("cgsteward killed slurm job")
            && story.contains("cgsteward removed slurm job")
    });
}

mod v2 {
    use cgsteward_tests::kernel::{Need, lacks};
    use cgsteward_tests::slurm::{AS_ALICE, EditedConfig};
    use cgsteward_tests::write;

    use super::*;

    fn with_run_in_job() -> (Slurm, Service, EditedConfig) {
        let (slurm, service) = (Slurm::idle(), Service::install());
        let config = CONFIG.replace("'reclaim'", "'reclaim', 'purge'");
        service.reload_with(&format!("{config}\nleftovers.keep_for = '0s'"));
        let script = "#!/bin/sh\nid -u >/var/tmp/epilog-uid.$SLURM_JOB_ID\nexec /usr/share/cgsteward/hooks/slurm-epilog\n";
        write("/var/tmp/epilog", script);
        sh("chmod 755 /var/tmp/epilog");
        let edited = slurm.edited("s/^PrologFlags.*/&,RunInJob/; $aEpilog=/var/tmp/epilog");
        (slurm, service, edited)
    }

    #[test]
    fn an_epilog_inside_the_job_ends_the_other_steps_and_not_itself() {
        if lacks(&[Need::RunInJob]) {
            return;
        }
        let (_slurm, _service, _config) = with_run_in_job();
        // Slurm 24.11 can start this Epilog while another thread of the stepd has the user's uid. It
        // then runs as the user, whose call must change nothing.
        let (job, found) = wait_for("an Epilog that runs as root", || {
            let slurm = Slurm::idle();
            let left @ (job, stray) = job_with_a_stray(&slurm, 5602);
            let found = found_by_the_next(&slurm, left, "scancel", &look_for_stray(left));
            let is_root = read(format!("/var/tmp/epilog-uid.{job}")) == "0";
            assert_eq!(is_alive(stray), !is_root, "{found}");
            is_root.then_some((job, found))
        });
        assert_eq!(found, "done");
        wait_until("Slurm to remove the rest", || job.cgroups().is_empty());
    }

    /// The extern step runs the Epilog when it ends, though its allocation lives on. Before 25.05 it
    /// ends with its task.
    #[test]
    fn an_epilog_inside_a_live_allocation_leaves_its_files() {
        if lacks(&[Need::RunInJob]) {
            return;
        }
        let (_slurm, _service, _config) = with_run_in_job();
        sh(&format!("{AS_ALICE} salloc --no-shell"));
        let job = Job(sh("squeue -h -o %A").parse().unwrap());
        let step = |command| sh(&format!("{AS_ALICE} srun --jobid={job} sh -c '{command}'"));
        step("echo kept >/dev/shm/between");
        wait_until("the step to end", || job.stepds().len() == 1);
        kill(wait_for("the extern step's task", || pids_of("sleep 100000000").pop()));
        wait_until("its Epilog", || job.stepds().is_empty());
        assert_eq!((job.state().as_str(), read("/dev/shm/between").as_str()), ("RUNNING", "kept"));
        sh("rm /dev/shm/between");
    }
}
