//! What users do with processes that outlive a job, where Slurm does not end those.

use cgsteward_tests::{fake, is_alive, kill, pids_of, read, sh, wait_until};

use super::{CONFIG, Site, assert_unharmed};
use crate::slurm::orphans::LINUXPROC;

#[test]
fn no_work_is_lost_in_what_an_earlier_job_started() {
    let site = Site::new(LINUXPROC, "0s");
    site.service
        .reload_with(&format!("{}\nkeep_for = '0s'", CONFIG.replace("'kill_containers', ", "")));

    // Dave's group is exempt. His session goes on writing after his job.
    let session = "mkdir dave.out; echo first >dave.out/log; mkfifo $HOME_FS/cue
        tmux new-session -d 'cat '$HOME_FS'/cue; echo second >>/dev/shm/dave.out/log; echo $(cat /dev/shm/dave.out/log) >'$HOME_FS/session";
    site.wait_for(site.submit("dave", "", session));

    // A container's monitor needs its state to stop the container. This site lets Carol's run on.
    let conmon = fake::program("conmon");
    let container = format!("mkdir state; echo 42 >state/pid; (cd /; setsid {conmon:?} &)");
    site.wait_for(site.submit("carol", "", &container));

    // The second job works in the first one's tmux server.
    let first = site.run_until_pause("alice", "", "cd /; tmux new-session -d 'sleep 5901'; pause");
    let work = "tmux new-window -d 'sleep 5902; echo finished >'$HOME_FS/window; pause";
    let second = site.run_until_pause("alice", "", work);
    let (server_task, work) = (fake::sleeper(5901), fake::sleeper(5902));
    let ended = first.job;
    site.finish(first);
    wait_until("a verdict on the server", || {
        let waits = format!("slurm job {} is the same user's", second.job);
        !is_alive(work) || sh("cgsteward status").contains(&waits)
    });
    site.wait_for_purges("bob");
    let is_working = is_alive(work);
    kill(work);
    wait_until("its result", || !is_working || !site.result("window").is_empty());
    site.finish(second);
    wait_until(&format!("the orphans of job {ended} to die"), || !is_alive(server_task));

    // `fs.protected_fifos` refuses an open that could create the file.
    sh("echo | dd of=/var/tmp/habits/cue conv=nocreat,notrunc");
    wait_until("the session to end", || pids_of("tmux").is_empty());
    let session = site.result("session");
    let state = sh("cat /dev/shm/state/pid || true");
    let monitors = pids_of(&conmon.display().to_string());
    monitors.iter().copied().for_each(kill);
    assert_unharmed([
        ("work_in_an_earlier_jobs_tmux", site.result("window"), "finished"),
        ("an_exempt_users_session", session, "first second"),
        ("a_container_and_its_state", format!("{} {state}", monitors.len()), "1 42"),
    ]);
    assert!(read("/var/log/cgsteward/audit.jsonl").contains("kill_orphans"));
}
