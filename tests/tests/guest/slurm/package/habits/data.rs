//! What users do with data in a tmpfs.

use cgsteward_tests::leftovers::segments;
use cgsteward_tests::{fake, kill, sh, wait_until};

use super::{Site, assert_unharmed};

/// All of these scripts are alice's. An empty one is left out.
struct Habit {
    name: &'static str,
    /// From a login, before the job.
    before: &'static str,
    job: &'static str,
    /// A second job, which runs at the first one's `pause`.
    overlapping: &'static str,
    /// A later job, and what it must print.
    later: &'static str,
    prints: &'static str,
}

const PLAIN: Habit =
    Habit { name: "", before: "", job: "", overlapping: "", later: "", prints: "" };

/// These hold even at a site that keeps nothing for any time.
const HABITS: [Habit; 13] = [
    Habit {
        name: "stage_once",
        before: "mkdir $HOME_FS/db; for n in $(seq 10); do echo $n >$HOME_FS/db/part$n; done
            tar -C $HOME_FS -cf $HOME_FS/db.tar db",
        job: "tar -xf $HOME_FS/db.tar; echo >db/ready; pause",
        overlapping: "cat db/ready db/part1",
        later: "test -e db/ready && cat db/part* | awk '{ sum += $1 } END { print sum }'",
        prints: "55",
    },
    Habit {
        name: "stage_with_no_directory",
        job: "for n in $(seq 10); do echo $n >flat$n; done; echo >flat.ready; pause",
        overlapping: "cat flat.ready flat1",
        later: "test -e flat.ready && cat flat[0-9]* | wc -l",
        prints: "10",
        ..PLAIN
    },
    Habit {
        name: "more_images_than_are_traced",
        before: "cd $HOME_FS; mkdir images; (cd images; seq 600 | xargs touch); tar -cf images.tar images",
        job: "tar -xf $HOME_FS/images.tar; echo >images.ready",
        later: "test -e images.ready && ls images | wc -l",
        prints: "600",
        ..PLAIN
    },
    Habit {
        name: "sed_in_place",
        before: "echo rate=1 >settings",
        job: "sed -i s/1/2/ settings",
        later: "cat settings",
        prints: "rate=2",
        ..PLAIN
    },
    Habit {
        name: "rsync_into_a_mirror",
        before: "mkdir mirror $HOME_FS/source; echo old >mirror/a
            echo newer >$HOME_FS/source/a; echo added >$HOME_FS/source/b",
        job: "rsync -a $HOME_FS/source/ mirror/",
        later: "echo $(cat mirror/a mirror/b)",
        prints: "newer added",
        ..PLAIN
    },
    Habit {
        name: "git_commit",
        before: "git init -q --template= repo; cd repo; git config user.name a; git config user.email a@b
            echo 1 >file; git add file; git commit -qm first",
        job: "cd repo; echo 2 >second; git add second; git commit -qm second",
        later: "cd repo; git fsck && git status --short && git rev-list --count HEAD",
        prints: "2",
        ..PLAIN
    },
    Habit {
        name: "compress_the_only_copy",
        before: "echo ACGT >reads.fastq",
        job: "gzip reads.fastq",
        later: "zcat reads.fastq.gz",
        prints: "ACGT",
        ..PLAIN
    },
    Habit {
        name: "shards_listed_in_an_older_index",
        before: "echo >index",
        job: "echo sample >shard.1; echo shard.1 >>index",
        later: "cat $(cat index)",
        prints: "sample",
        ..PLAIN
    },
    Habit {
        name: "make_goes_on_from_its_intermediates",
        before: "mkdir flow; ln -s $HOME_FS/flow.log flow/log
            printf 'aligned: ; echo run >>log; touch $@\\ncalled: aligned ; touch $@' >flow/Makefile",
        job: "make -C flow aligned",
        later: "make -sC flow called && cat flow/log",
        prints: "run",
        ..PLAIN
    },
    Habit {
        name: "rotate_a_checkpoint",
        before: "echo epoch 1 >model.pt",
        job: r#"python3 -Sc 'import os; open("model.tmp", "w").write("epoch 2"); os.replace("model.tmp", "model.pt")'"#,
        later: "cat model.pt",
        prints: "epoch 2",
        ..PLAIN
    },
    Habit {
        name: "load_a_genome_once",
        job: "ACT='segment 1 1' /guest/bin/actor; echo loaded >genome.lock; pause",
        overlapping: "ACT='segment 1 1' /guest/bin/actor",
        later: "echo $(cat genome.lock) $(sed 1d /proc/sysvipc/shm | wc -l)",
        prints: "loaded 1",
        ..PLAIN
    },
    Habit {
        name: "state_in_the_runtime_directory",
        job: "mkdir /run/user/1000/containers; echo running >/run/user/1000/containers/state",
        later: "cat /run/user/1000/containers/state",
        prints: "running",
        ..PLAIN
    },
    Habit {
        name: "an_exempt_directory_for_each_user",
        job: "mkdir alice; echo cached >alice/wheel",
        later: "cat alice/wheel",
        prints: "cached",
        ..PLAIN
    },
];

#[test]
fn no_job_can_tell_from_its_data_that_we_purge() {
    let site = Site::new("", "10m");
    let mut results = within_keep_for(&site);
    sh("mkdir -p /run/user; install -d -o alice -m 700 /run/user/1000");
    for habit in &HABITS {
        if !habit.before.is_empty() {
            site.log_in(habit.before);
        }
        if habit.overlapping.is_empty() {
            site.run(habit.job);
        } else {
            let first = site.run_until_pause("alice", "", habit.job);
            site.run(habit.overlapping);
            site.finish(first);
        }
    }
    // Bob has only changed into her directory when her job ends.
    let stager =
        site.run_until_pause("alice", "", "mkdir shards; seq 3 | split -l1 - shards/; pause");
    let reader = "cd shards; pause; echo $(cat *) >$HOME_FS/shards";
    let reader = site.run_until_pause("bob", "", reader);
    site.finish(stager);
    site.wait_for_purges("alice");
    site.finish(reader);
    results.push(("another_users_working_directory", site.result("shards"), "1 2 3"));

    let later = HABITS.map(|it| format!("({}) >$HOME_FS/{}.out 2>&1 || true", it.later, it.name));
    site.run(&later.join("\n"));
    results.extend(HABITS.map(|it| (it.name, site.result(&format!("{}.out", it.name)), it.prints)));
    segments().values().for_each(|shmid| drop(sh(&format!("ipcrm -m {shmid}"))));
    assert_unharmed(results);
}

/// The habits that rest on the default `keep_for`, which is zero from then on.
fn within_keep_for(site: &Site) -> Vec<(&'static str, String, &'static str)> {
    let first = site.submit("alice", "", "echo passed >chain; echo copied >results.$SLURM_JOB_ID");
    let after = format!("--dependency=afterok:{first}");
    site.wait_for(site.submit("alice", &after, "cp chain $HOME_FS/chain"));

    site.run("echo precious >output");
    site.log_in("mkdir KEEP; mv output KEEP/ || true");

    // pam_slurm_adopt puts a login into the extern step of its user's job.
    let running = site.run_until_pause("alice", "", "echo precious >table; pause");
    site.log_in_to(running.job, "mv table table.keep");
    site.finish(running);

    // Each task of an array writes one part, and only the first part is looked at.
    let task = "echo 1 >chunk.$SLURM_ARRAY_TASK_ID; sleep 591$SLURM_ARRAY_TASK_ID || true";
    let array = site.submit("alice", "--array=1-2", task);
    let sleeps = [5911, 5912].map(fake::sleeper);
    wait_until("the tasks' names", || {
        sh("cgsteward status").matches(&format!("{array}_")).count() == 2
    });
    site.log_in("cat chunk.1");
    sleeps.into_iter().for_each(kill);
    site.slurm.wait_for_empty_queue();

    let script = "if [ -z \"$SLURM_RESTART_COUNT\" ]; then echo 7 >checkpoint; pause; fi
        cp checkpoint $HOME_FS/checkpoint";
    let requeued = site.run_until_pause("alice", "--requeue", script);
    sh(&format!("scontrol requeuehold {}", requeued.job));
    wait_until("it to be pending", || requeued.job.state() == "PENDING");

    // The next job of Bob's chain waits in the queue for longer than `keep_for`.
    site.wait_for(site.submit("bob", "", "echo waited >handed"));
    let waits = format!("--nodelist=n1 --dependency=afterany:{}", requeued.job);
    let queued = site.submit("bob", &waits, "cp handed $HOME_FS/handed");

    // Once the daemon has purged this later job, it has had its chance at the others.
    site.run("echo >unwanted");
    site.set_keep_for("2s");
    wait_until("the daemon's purge", || !sh("ls /dev/shm").contains("unwanted"));
    sh(&format!("scontrol update job={0} starttime=now; scontrol release {0}", requeued.job));
    site.finish(requeued);
    site.wait_for(queued);
    site.set_keep_for("0s");
    vec![
        ("afterok_chain", site.result("chain"), "passed"),
        ("copied_back_by_the_sites_epilog", site.result("results"), "copied"),
        ("moved_from_a_login", sh("cat /dev/shm/KEEP/output || true"), "precious"),
        ("moved_from_an_adopted_login", sh("cat /dev/shm/table.keep || true"), "precious"),
        ("an_arrays_parts", sh("cat /dev/shm/chunk.* | wc -l"), "2"),
        ("a_chain_that_waits_in_the_queue", site.result("handed"), "waited"),
        ("requeued_with_a_checkpoint", site.result("checkpoint"), "7"),
    ]
}
