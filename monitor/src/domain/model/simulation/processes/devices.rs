//! Whose each device is while jobs start, end, lose their fences and open what is not theirs.

use super::Step::*;
use super::*;
use crate::domain::devices::{Access, Device, DeviceNumber, FenceRule, GpuName};

fn number(minor: u32) -> DeviceNumber {
    DeviceNumber { is_block: false, major: 195, minor }
}

fn path(minor: u32) -> String {
    format!("/dev/nvidia{minor}")
}

impl World {
    pub(super) fn with_gpus(mut self) -> Self {
        let gpu = |minor| Some(GpuName { index: minor as usize, uuid: format!("GPU-{minor}") });
        let devices =
            BTreeMap::from([0, 1].map(|it| (number(it), Device { path: path(it), gpu: gpu(it) })));
        let rule = FenceRule {
            devices: devices.keys().copied().collect(),
            are_shared: false,
            setting: "a fence",
        };
        self.devices = DeviceInventory { devices, rules: [(key(0).scheduler, rule)].into() };
        self.model.node.policy.writes_gpu_mapping = true;
        self
    }

    /// Gives the job a list of denials, as on v1.
    pub(super) fn fence(&mut self, job: usize, given: &[u32]) {
        let access =
            |it| (number(it), if given.contains(&it) { Access::Unnamed } else { Access::Denied });
        self.fences.insert(
            key(job),
            Fence::Present { access: [0, 1].map(access).into(), only_denies: true },
        );
    }

    /// The jobs of each GPU, which the report and the mapping must agree on.
    fn gpu_jobs(&self) -> Vec<String> {
        let report = self.model.report(self.now).devices;
        let reported = Vec::from_iter(
            report.iter().map(|it| it.jobs.iter().map(|job| job.id.as_str()).collect()),
        );
        let mapped = self
            .mapping
            .iter()
            .map(|(_, jobs)| String::from_iter(jobs.iter().map(|(id, _)| id.as_str())));
        assert_eq!(Vec::from_iter(mapped), reported);
        reported
    }

    fn hold(&mut self, job: Option<usize>, minor: u32) {
        self.processes.values_mut().find(|it| it.descends_from == job).unwrap().holds =
            vec![path(minor)];
        self.apply(RunNormally(200));
    }

    fn evidence_of(&self, kind: FindingKind) -> String {
        self.model.node_findings().find(|finding| finding.kind == kind).unwrap().evidence
    }
}

fn two_jobs() -> World {
    let mut world = World::new().with_gpus();
    world.fence(0, &[1]);
    world.fence(2, &[0]);
    world.go_on([Launch(0), Launch(2), RunNormally(100)]);
    assert_eq!(world.gpu_jobs(), ["2", "0"]);
    world
}

#[test]
fn a_gpu_is_its_jobs_through_a_crash_and_until_the_jobs_end() {
    let mut world = two_jobs();
    world.hold(Some(0), 1);
    let unopened =
        |device: usize| world.model.report(world.now).devices[device].jobs[0].unopened_seconds;
    assert!(unopened(0) > Some(200) && unopened(1) == Some(0));
    world.apply(Crash);
    for _ in 0..5 {
        world.apply(RunNormally(1));
        assert!(world.mapping.iter().all(|(_, jobs)| jobs.len() == 1));
    }
    assert_eq!((world.gpu_jobs(), world.findings()), (vec!["2".into(), "0".into()], vec![]));
    world.go_on([Exit(0), LoseSupervisor(0), Cancel(0), RunNormally(70)]);
    assert_eq!(world.gpu_jobs(), ["2", ""]);
}

#[test]
fn a_job_that_loses_its_fence_is_reported_and_gains_no_gpu() {
    for fence in [None, Some([0, 1])] {
        let mut world = two_jobs();
        world.fences.remove(&key(0));
        fence.inspect(|given| world.fence(0, given));
        world.apply(RunNormally(100));
        assert_eq!(world.findings(), ["device_unfenced slurm job 0"]);
        assert_eq!(world.gpu_jobs(), ["2", "0"]);
    }
}

#[test]
fn a_fence_that_cannot_be_understood_gives_no_gpu_and_no_finding() {
    let mut world = World::new().with_gpus();
    world.fences.insert(key(0), Fence::Unknown("it calls a helper".to_owned()));
    world.go_on([Launch(0), RunNormally(100)]);
    assert_eq!((world.gpu_jobs(), world.findings()), (vec![String::new(); 2], vec![]));
    assert!(world.model.unchecked().iter().any(|entry| entry.ends_with("since it calls a helper")));
}

#[test]
fn whoever_holds_anothers_gpu_is_reported_with_the_job_that_is_robbed() {
    let mut world = two_jobs();
    world.hold(Some(0), 0);
    assert_eq!(world.findings(), ["device_held slurm job 0"]);
    assert!(world.evidence_of(FindingKind::DeviceHeld).ends_with("; allocated to slurm job 2"));

    // The same GPU as shards of two jobs.
    let mut world = World::new().with_gpus();
    [0, 2].into_iter().for_each(|job| world.fence(job, &[0]));
    world.go_on([Launch(0), Launch(2), RunNormally(100)]);
    world.hold(Some(0), 0);
    assert_eq!((world.gpu_jobs(), world.findings()), (vec!["02".into(), String::new()], vec![]));
}
