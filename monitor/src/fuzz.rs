//! What must hold of each of our parsers, whatever it is given.
//!
//! `cargo xtask fuzz` searches these with libFuzzer, and the test below with a fixed seed. Both
//! start from the samples in `tests/fuzz/seeds`.

use std::fmt::Display;
use std::fs;
use std::sync::LazyLock;

use cgsteward_ebpf::event::Header;
use zerocopy::FromBytes;

use crate::domain::path::CgroupPath;
use crate::kernel::ebpf::feed;
use crate::node::config::Config;
use crate::scheduler::slurm::allocation::NodeAllocation;
use crate::scheduler::slurm::conf::Conf;
use crate::scheduler::slurm::{controller, gres, keys};
use crate::scheduler::{Claim, Registry, htcondor, pbs, slurm};
use crate::serve::control::{Request, Response};

pub type Parser = fn(&[u8]);

pub const PARSERS: [(&str, Parser); 8] = [
    ("paths", |bytes| lines(bytes).for_each(path)),
    ("titles", |bytes| lines(bytes).for_each(title)),
    ("config", config),
    ("slurm-conf", slurm_conf),
    ("scheduler-output", scheduler_output),
    ("pbs-text", pbs_text),
    ("event-records", event_record),
    ("frames", |bytes| lines(bytes).for_each(frame)),
];

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|&byte| byte == b'\n')
}

#[track_caller]
fn assert_text(shown: impl Display) {
    let text = format!("{shown:#}");
    assert!(!text.contains(char::is_control), "{text:?}");
}

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| Config::default().registry());

fn path(bytes: &[u8]) {
    let job_of = |path: &CgroupPath| REGISTRY.job_of(path);
    let raw = CgroupPath::new(bytes.to_vec());
    job_of(&raw);
    let path = raw.components().fold(CgroupPath::root(), |path, name| path.join(name));
    assert_text(&path);
    if let Some(job) = job_of(&path) {
        assert_text(&job.key);
        assert!(
            path.is_within(&job.top)
                && job.lock.directory().is_none_or(|lock| job.top.is_within(lock))
        );
        // Nothing that a user makes below a job is another job.
        assert_eq!(job_of(&path.join(b"slurmstepd.scope").join(b"job_1")).as_ref(), Some(&job));
        assert_eq!(job_of(&job.top), Some(job));
    }
}

/// Tabs part the arguments.
fn title(bytes: &[u8]) {
    let arguments: Vec<_> = bytes.split(|&byte| byte == b'\t').map(Vec::from).collect();
    for claim in [slurm::stepd::claim(&arguments), htcondor::starter::claim(&arguments)] {
        if let Some(Claim::Supervises(job)) = claim {
            assert_text(job);
        }
    }
}

fn config(bytes: &[u8]) {
    match Config::parse(bytes) {
        Ok(config) => drop(config.policy(&REGISTRY, None, true)),
        Err(error) => assert_text(error),
    }
}

fn slurm_conf(bytes: &[u8]) {
    let file = std::env::temp_dir().join(format!("cgsteward-fuzz-{}", std::process::id()));
    fs::write(&file, bytes).expect("a temporary file");
    let conf = Conf::read(&file);
    fs::remove_file(file).expect("a temporary file");
    let conf = conf.inspect_err(|error| assert_text(error)).unwrap_or_default();
    conf.refusals.iter().for_each(|(_, reason)| assert_text(reason));
    gres::files(&conf);
    for entry in &conf.entries {
        assert_text(&entry.key);
        keys::judge(entry, None);
    }
}

fn pbs_text(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    match pbs::server::live_state("1.h", &text) {
        Ok(Some(state)) => assert_text(state),
        // A running job that went unheard could be killed.
        Ok(None) => assert!(text.lines().all(|line| line != "    job_state = R")),
        Err(error) => assert_text(error),
    }
    pbs::server::jobs_of_node(&text).iter().flatten().for_each(assert_text);
    assert!(pbs::conf::Conf::parse(&text).iter().all(|conf| conf.mom_priv.is_absolute()));
}

/// Form feeds part the answers: squeue's two, scontrol's, and a version.
fn scheduler_output(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut answers = text.split('\x0c');
    let [states, listing, account, version] = [(); 4].map(|()| answers.next().unwrap_or_default());
    match controller::parse_jobs(states) {
        Ok(unfinished) => {
            // A running job that went unheard could be killed.
            let running =
                states.lines().filter_map(|line| line.strip_suffix(" RUNNING")?.parse().ok());
            running.for_each(|job| assert!(unfinished.contains_key(&job)));
            unfinished.values().for_each(assert_text);
        }
        Err(error) => assert_text(error),
    }
    match NodeAllocation::parse(account, listing) {
        Ok(allocation) => assert_text(allocation.surplus().unwrap_or_default()),
        Err(error) => assert_text(error),
    }
    version.parse::<keys::Version>().map_or_else(assert_text, assert_text);
}

fn event_record(bytes: &[u8]) {
    let Ok((header, text)) = Header::read_from_prefix(bytes) else { return };
    feed::launch(&header, text);
    if let Some(event) = feed::decode(&header, text) {
        assert!(event.path.as_bytes().len() <= text.len() + 1);
        path(event.path.as_bytes());
    }
}

fn frame(bytes: &[u8]) {
    drop(serde_json::from_slice::<Response>(bytes));
    if let Ok(
        Request::Alloc { job, .. } | Request::Attach { job, .. } | Request::Release { job, .. },
    ) = serde_json::from_slice(bytes)
    {
        assert_text(&job);
        assert_eq!(CgroupPath::new(job.directory()).name(), job.directory().as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::testing::seeded;

    fn seed(name: &str) -> Vec<u8> {
        fs::read(format!("{}/../tests/fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_damaged_sample_breaks_no_parser(
            edits in prop::collection::vec(
                (any::<Index>(), 0..8_usize, prop::collection::vec(any::<u8>(), 0..4)),
                0..4,
            )
        ) {
            for (name, parser) in PARSERS {
                let mut bytes = seed(name);
                for (place, cut, inserted) in &edits {
                    let start = place.index(bytes.len());
                    bytes.splice(start..bytes.len().min(start + cut), inserted.iter().copied());
                }
                parser(&bytes);
            }
        }
    }
}
