//! The packaged daemon reads Slurm's fences, and keeps the exporters' files, inside its unit's sandbox.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use cgsteward_tests::service::Service;
use cgsteward_tests::slurm::{AS_ALICE, Job, Slurm};
use cgsteward_tests::steward::Report;
use cgsteward_tests::{read, sh, try_sh, wait_until};

use crate::slurm::devices::{CONFIG, PAUSE, minor_of, with_gpus};

/// Waits until the packaged daemon's report and both exporters' files give each minor to this job.
#[track_caller]
fn assert_given(jobs: [Option<Job>; 2]) {
    let ids = jobs.map(|job| job.map(|job| job.to_string()).unwrap_or_default());
    let with_uids = jobs.map(|job| job.map(|job| format!("{job} 1000")).unwrap_or_default());
    let (wanted, mut last) = ([ids.clone(), ids, with_uids].concat(), Vec::new());
    wait_until(&format!("{wanted:?}"), || {
        let status = serde_json::from_slice(&try_sh("/usr/bin/cgsteward status --json").stdout);
        let mut found = status.map(|it| Report(it).device_jobs()).unwrap_or_default();
        let files = ["cgsteward/dcgm/1", "cgsteward/dcgm/0", "gpustat/GPU-0", "gpustat/GPU-1"];
        let texts = files.iter().flat_map(|file| std::fs::read_to_string(format!("/run/{file}")));
        found.extend(texts.map(|text| text.trim().to_owned()));
        if std::mem::replace(&mut last, found) != last {
            println!("the report and the files have {last:?}");
        }
        last == wanted
    });
}

/// Stops the reader also when the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn each_gpu_is_its_jobs_in_the_report_the_metrics_and_the_exporters_files() {
    let slurm = Slurm::idle();
    let _gpus = with_gpus(&slurm, "");
    // Some versions of systemd give the unit a new /proc, which would hide the driver's stand-in.
    let drop_in = "/run/systemd/system/cgsteward.service.d";
    sh(&format!(
        "mkdir -p {drop_in}; printf '[Service]\\nBindReadOnlyPaths=/proc/driver\\n' >{drop_in}/driver.conf"
    ));
    let service = Service::install();
    let files =
        "devices = { dcgm_directory = '/run/cgsteward/dcgm', jobstats_directory = '/run/gpustat' }";
    service.reload_with(&format!("{CONFIG}{files}"));
    assert_given([None, None]);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            rustix::process::nice(19).unwrap();
            while !is_over.load(Ordering::Relaxed) {
                let text = std::fs::read_to_string("/run/gpustat/GPU-0").unwrap();
                assert!(text.is_empty() || text.ends_with(" 1000\n"), "{text:?}");
            }
        });
        let forged = slurm.submit(
            "--gres=gpu:1",
            &format!("CUDA_VISIBLE_DEVICES=1,0 SLURM_JOB_GPUS=1 exec {PAUSE}"),
        );
        assert_eq!(minor_of(forged), 0);
        assert_given([Some(forged), None]);
        let granted = sh(&format!("{AS_ALICE} salloc --no-shell --gres=gpu:1 2>&1"));
        let bare = Job(granted.split_whitespace().find_map(|word| word.parse().ok()).unwrap());
        assert_given([Some(forged), Some(bare)]);

        sh("systemctl restart cgsteward");
        assert_eq!(read("/run/cgsteward/dcgm/0"), bare.to_string());
        assert_given([Some(forged), Some(bare)]);
        let series = format!(
            r#"cgsteward_job_device_info{{UUID="GPU-1",device="/dev/nvidia1",gpu="0",job_id="{bare}",scheduler="slurm"}} 1"#
        );
        wait_until("its series", || service.metrics().contains(&series));
        println!("{}", sh("/usr/bin/cgsteward devices"));
        sh(&format!("scancel {forged}"));
        assert_given([None, Some(bare)]);
        sh(&format!("scancel {bare}"));
        assert_given([None, None]);

        let stepping = slurm.submit("--gres=gpu:2", &format!("srun --gres=gpu:1 sh -c '{PAUSE}'"));
        stepping.wait_for_sleep();
        assert_given([Some(stepping); 2]);
    });
    assert!(!service.log().contains("device_"), "{}", service.log());
    sh(&format!("rm -r {drop_in}"));
}
