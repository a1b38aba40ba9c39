//! With the hook that we ship, what a job left is gone before the next one starts.

use cgsteward_tests::cgroup::attach;
use cgsteward_tests::health::Installed;
use cgsteward_tests::htcondor::{Htcondor, Job};
use cgsteward_tests::leftovers::Tmpfs;
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{fake, is_alive, kill, pids_of, read, sh, wait_until, write};

const CONFIG: &str = "/etc/condor/condor_config";
const ENFORCE: &str = "enforce = ['remove', 'kill', 'purge']\nleftovers.keep_for = '0s'";

/// This HTCondor is too old for the hook, so the test takes the snippet's condition out.
#[test]
fn a_stray_is_gone_before_the_next_job_and_a_file_once_its_user_has_no_job() {
    let (condor, tmpfs) = (Htcondor::idle(""), Tmpfs::at("/mnt"));
    let steward = Steward::new(&format!("grace = '1h'\nhtcondor.timeout = '5m'\n{ENFORCE}"));
    let (_installed, daemon) = (Installed::with(&steward), steward.daemon(""));
    // Each starter reads the config for itself. With the snippet as it is, this job gets its cgroups.
    let (usual, hook) =
        (std::fs::read_to_string(CONFIG).unwrap(), read("/guest/hooks/htcondor.conf"));
    write(CONFIG, format!("{usual}\n{hook}\n"));
    // A job has a /tmp of its own.
    sh(&format!("chmod 755 {0:?} && mount --bind {0:?} /srv", steward.file("")));
    let script = "until grep -q _slot /proc/$$/cgroup; do sleep 1; done; \
                  /usr/bin/cgsteward epilog --socket /srv/socket --earlier-jobs --timeout 10m 2>/mnt/left; \
                  exec sleep 1000$1 $2";
    let once =
        "periodic_hold = NumJobStarts > 0 && JobStatus == 1\nrequirements = NumJobStarts =!= 1";
    let lost = Job::wait_for(condor.submit(script, 1, once), 0);
    sh("umount /srv");
    assert_eq!(read("/mnt/left"), "cgsteward: the caller is not a hook that runs before a job");
    kill(lost.starter);
    // HTCondor kills a lost starter's processes itself, so this stands in for one that it missed.
    wait_until("the job to die", || !is_alive(lost.sleep));
    let missed = fake::task();
    lost.cgroups().iter().for_each(|dir| attach(dir, missed.pid()));
    let refusal = steward.run("epilog --earlier-jobs --strict --timeout 10m");
    assert!(
        String::from_utf8_lossy(&refusal.stderr).contains("not a hook") && is_alive(missed.pid())
    );

    let always = hook.lines().filter(|line| !line.starts_with("if ") && *line != "endif");
    write(CONFIG, format!("{usual}\n{}\n", Vec::from_iter(always).join("\n")));
    let look = format!("grep -sc task /proc/{}/cmdline", missed.pid());
    condor.submit(&format!("{look} >/mnt/new; mv /mnt/new /mnt/found"), 1, "");
    wait_until("the next job", || tmpfs.names() == "found left");
    let advice = String::from_utf8(steward.run("doctor").stdout).unwrap();
    write(CONFIG, usual);
    assert!(advice.contains("CGSTEWARD_HOOK_PREPARE_JOB is set"), "{advice}");
    assert_eq!(read("/mnt/found"), "0");
    assert_eq!(steward.signalled("kill"), [missed.pid()]);
    assert!([lost.id, lost.slot].iter().any(|id| steward.audit()[0]["job"] == *id));

    wait_until("it to end", || pids_of("condor_starter").is_empty());
    daemon.reload(&format!("grace = '1s'\n{ENFORCE}"));
    wait_until("both jobs' files to go", || tmpfs.is_empty());
}
