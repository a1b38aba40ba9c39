//! The device files in `gres.conf`, and which of them Slurm fences on this node.

use std::path::PathBuf;

use super::conf::{Conf, Entry};
use super::nodes::{self, hostlist_has};
use crate::domain::devices::FenceRule;
use crate::kernel::devices::usual_gpus;

const MAX_FILES: usize = 4096;

/// Lines for other nodes count too. Their files are the same devices here, or are not here at all.
pub fn files(gres: &Conf) -> Vec<PathBuf> {
    files_among(gres.entries.iter().chain(&gres.in_records))
}

/// Takes this node's names. `None` unless Slurm keeps each job here from the devices of the others.
pub fn fence_rule(
    gres: &Conf,
    slurm: &Conf,
    cgroup: &Conf,
    names: &[String],
) -> Option<FenceRule<Vec<PathBuf>>> {
    (cgroup.is_on("ConstrainDevices") && slurm.word("TaskPlugin").contains("cgroup"))
        .then_some(())?;
    // slurmd ignores the lines for a resource that slurm.conf does not give its node.
    let offered =
        names.iter().find_map(|name| nodes::setting(slurm, name, "Gres"))?.value.to_lowercase();
    let is_offered = |name: &str| offered.split(',').any(|one| one.split(':').next() == Some(name));
    let all = || gres.entries.iter().chain(&gres.in_records);
    let beside = |entry: &Entry, key: &str| {
        all().find(|it| it.line == entry.line && it.key.eq_ignore_ascii_case(key))
    };
    let is_here = |entry: &&Entry| {
        beside(entry, "NodeName")
            .is_none_or(|list| names.iter().any(|name| hostlist_has(&list.value, name)))
            && beside(entry, "Name").is_none_or(|name| is_offered(&name.value.to_lowercase()))
    };
    let is_key =
        |entry: &&Entry| names_files(&entry.key) || entry.key.eq_ignore_ascii_case("AutoDetect");
    let here = Vec::from_iter(all().filter(is_key).filter(is_here));
    let mut devices = files_among(here.iter().copied());
    let detects =
        here.iter().rfind(|entry| !names_files(&entry.key)).map(|entry| entry.value.to_lowercase());
    if let Some(library) =
        detects.filter(|it| it != "off" && devices.is_empty() && is_offered("gpu"))
    {
        let directory = if library.starts_with("nv") { "/dev" } else { "/dev/dri" };
        devices.extend(usual_gpus().filter(|path| path.parent() == Some(directory.as_ref())));
    }
    let are_shared = is_offered("shard") || is_offered("mps");
    Some(FenceRule { devices, are_shared, setting: "ConstrainDevices=yes" })
}

fn names_files(key: &str) -> bool {
    ["File", "Files", "MultipleFiles"].iter().any(|name| key.eq_ignore_ascii_case(name))
}

fn files_among<'c>(entries: impl Iterator<Item = &'c Entry>) -> Vec<PathBuf> {
    let entries = entries.filter(|entry| names_files(&entry.key));
    let mut values: Vec<_> = entries.map(|entry| entry.value.as_str()).collect();
    values.sort_unstable();
    values.dedup();
    values.into_iter().flat_map(split).flat_map(expand).take(MAX_FILES).map(PathBuf::from).collect()
}

/// At the commas that are not in brackets.
pub(super) fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    list.split(move |c| {
        in_brackets = c == '[' || in_brackets && c != ']';
        c == ',' && !in_brackets
    })
}

/// `/dev/nvidia[0-1,04]` names three files.
fn expand(pattern: &str) -> Vec<String> {
    let parts =
        pattern.split_once('[').and_then(|(start, rest)| Some((start, rest.split_once(']')?)));
    let Some((start, (ranges, end))) = parts else { return vec![pattern.to_owned()] };
    let numbers = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (numbers, width) =
            (first.parse::<u32>().ok()?..=last.parse().ok()?, first.len().min(16));
        Some(numbers.map(move |number| format!("{start}{number:0width$}{end}")))
    };
    ranges.split(',').filter_map(numbers).flatten().take(MAX_FILES).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::domain::epilog::UnseenJobs;
    use crate::scheduler::slurm::Slurm;
    use crate::scheduler::{Controller, Driver};
    use crate::testing::stall::in_own_process;

    fn files_in(text: &str) -> Vec<PathBuf> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        files(&Conf::read(file.path()).unwrap())
    }

    #[test]
    fn every_way_to_name_a_file_is_read() {
        let text = "\u{feff}# File=/no\r\nName=gpu Type=a100 File=/a[0-1,04] Cores=0-3\r\n\
                    NodeName=n[1-2] Name=gpu \\\n file = \"/b\"\nName=gpu MultipleFiles=/c[9-10]x,/d";
        let expected = ["/a0", "/a1", "/a04", "/b", "/c9x", "/c10x", "/d"];
        assert_eq!(files_in(text), expected.map(PathBuf::from));
        assert_eq!(files_in("Name=gpu File=/a[0-4000000000]").len(), MAX_FILES);
    }

    #[test]
    fn only_this_nodes_own_devices_are_fenced_and_only_where_the_config_asks() {
        let conf = |text: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            Conf::read(file.path()).unwrap()
        };
        let gres = conf(
            "NodeName=n[1-2] Name=gpu File=/a\nNodeName=n3 Name=gpu File=/b\nName=nic File=/c",
        );
        let rule = |node: &str, cgroup| {
            let slurm = conf(&format!("TaskPlugin=task/affinity,task/cgroup\nNodeName=n1 {node}"));
            let rule = fence_rule(&gres, &slurm, &conf(cgroup), &["n1".to_owned()])?;
            Some((rule.devices, rule.are_shared))
        };
        assert_eq!(
            rule("Gres=gpu:a100:1", "ConstrainDevices=yes"),
            Some((vec!["/a".into()], false))
        );
        assert_eq!(
            rule("Gres=gpu:1,shard:4,nic:1", "constraindevices=true"),
            Some((vec!["/a".into(), "/c".into()], true))
        );
        assert_eq!([rule("CPUs=1", "ConstrainDevices=yes"), rule("Gres=gpu:1", "")], [None, None]);
    }

    #[test]
    fn a_config_that_hangs_keeps_its_devices_and_rules_out_no_job() {
        in_own_process(|stall| {
            let (conf, trusted) = (stall.directory().join("slurm.conf"), BTreeSet::new());
            std::fs::write(&conf, "PrologFlags=Contain").unwrap();
            std::fs::write(conf.with_file_name("gres.conf"), "Name=gpu File=/a").unwrap();
            let slurm = Slurm { conf: Some(conf), ..Slurm::default() };
            assert_eq!(slurm.devices(&[], &trusted).paths, [PathBuf::from("/a")]);
            assert!(matches!(slurm.unseen_jobs(&trusted), UnseenJobs::Impossible));
            stall.begin();
            assert_eq!(slurm.devices(&[], &trusted).paths, [PathBuf::from("/a")]);
            assert!(matches!(slurm.unseen_jobs(&trusted), UnseenJobs::AskController));
        });
    }
}
