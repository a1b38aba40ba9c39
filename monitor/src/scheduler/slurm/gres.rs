//! The device files in `gres.conf`.

use std::path::PathBuf;

use super::conf::Conf;

const MAX_FILES: usize = 4096;

/// Lines for other nodes count too. Their files are the same devices here, or are not here at all.
pub fn files(gres: &Conf) -> Vec<PathBuf> {
    let names_files = |key: &str| {
        ["File", "Files", "MultipleFiles"].iter().any(|name| key.eq_ignore_ascii_case(name))
    };
    let entries =
        gres.entries.iter().chain(&gres.in_records).filter(|entry| names_files(&entry.key));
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
    fn a_config_that_hangs_keeps_its_devices_and_rules_out_no_job() {
        in_own_process(|stall| {
            let (conf, trusted) = (stall.directory().join("slurm.conf"), BTreeSet::new());
            std::fs::write(&conf, "PrologFlags=Contain").unwrap();
            std::fs::write(conf.with_file_name("gres.conf"), "Name=gpu File=/a").unwrap();
            let slurm = Slurm { conf: Some(conf), ..Slurm::default() };
            assert_eq!(slurm.devices(&[], &trusted), [PathBuf::from("/a")]);
            assert!(matches!(slurm.unseen_jobs(&trusted), UnseenJobs::Impossible));
            stall.begin();
            assert_eq!(slurm.devices(&[], &trusted), [PathBuf::from("/a")]);
            assert!(matches!(slurm.unseen_jobs(&trusted), UnseenJobs::AskController));
        });
    }
}
