//! What users do in a scratch directory, at a site that keeps nothing there past a user's last job.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::fake::{ALICE, Running};
use cgsteward_tests::{sh, wait_until};

use super::{Site, assert_unharmed};

/// What is left of a file in the scratch directory.
fn left(path: &str) -> String {
    sh(&format!("cat /scratch/{path} || true"))
}

#[test]
fn no_user_loses_scratch_files_that_anyone_still_needs() {
    let (site, mut results) = (Site::new("", "0s"), Vec::new());
    // Each Epilog has had its chance by the time that its job has left the queue.
    let login = Running::start(Command::new("sleep").arg("7601").uid(ALICE));
    site.run("echo login >/scratch/notes");
    results.push(("a_login_with_no_job", left("notes"), "login"));
    let running = site.run_until_pause(
        "alice",
        "",
        "echo running >/scratch/input; pause; cp /scratch/input $HOME_FS/input",
    );
    drop(login);
    site.run("true");

    site.log_in("cd /scratch; mkdir -m 777 project; mkdir alice shards bound linked junk; echo home >$HOME_FS/home
        for top in project alice shards bound linked; do echo $top >$top/data; done; ln -s $HOME_FS junk/home");
    let bob = "echo bob >/scratch/project/bobs; echo bob >$HOME_FS/bobs; cd /scratch/shards; pause; cp data $HOME_FS/shards";
    let bob = site.run_until_pause("bob", "", bob);
    sh("ln /var/tmp/habits/bobs /scratch/linked/bobs; mount --bind /scratch/bound /mnt");
    site.finish(running);
    assert_eq!(sh("ls -A /scratch | xargs"), "alice bound linked project shards");
    results.push(("a_bind_mount", sh("cat /mnt/data; umount /mnt"), "bound"));
    site.finish(bob);
    results.extend([
        ("a_job_that_still_runs", site.result("input"), "running"),
        (
            "a_directory_that_two_users_share",
            left("project/data") + &left("project/bobs"),
            "projectbob",
        ),
        ("another_users_working_directory", site.result("shards"), "shards"),
        ("an_exempt_path", left("alice/data"), "alice"),
        ("a_link_to_a_home", site.result("home"), "home"),
        ("a_hard_link_to_another_users_file", left("linked/data"), "linked"),
    ]);

    let script = "if [ -z \"$SLURM_RESTART_COUNT\" ]; then echo 7 >/scratch/checkpoint; pause; fi
        cp /scratch/checkpoint $HOME_FS/checkpoint";
    let requeued = site.run_until_pause("alice", "--requeue", script);
    sh(&format!("scontrol requeuehold {}", requeued.job));
    wait_until("the daemon's verdict", || {
        left("checkpoint").is_empty() || sh("cgsteward status").contains("the job was requeued")
    });
    sh(&format!("scontrol update job={0} starttime=now; scontrol release {0}", requeued.job));
    site.finish(requeued);
    results.push(("requeued_with_a_checkpoint", site.result("checkpoint"), "7"));
    wait_until("the rest to go", || sh("ls -A /scratch | xargs") == "alice linked project");
    assert_unharmed(results);
}
