//! Keeps our own record of descent: the kernel's map, and the file for the next daemon.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::domain::descent::{Lineage, SavedDescent};
use crate::domain::processes::{KernelLineages, ProcessEntry};
use crate::domain::text::Printable;
use crate::kernel::ebpf::descent::DescentMap;
use crate::kernel::{boot_file, process};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct SavedFile {
    descents: Vec<SavedDescent>,
}

/// Also removes the entry of any process that was moved or seeded while it exited.
pub fn sweep(map: &DescentMap) -> KernelLineages {
    let mut found = KernelLineages::default();
    for (process, lineage) in map.entries() {
        if process::has_ended(process) {
            map.remove(process);
        } else {
            found.in_use.insert(lineage);
            found.processes += 1;
        }
    }
    found
}

/// A move that comes before the check of the cgroups fails that check. One that comes after it
/// makes an entry, which a seed never replaces.
pub fn seed(map: &DescentMap, entry: &ProcessEntry, lineage: Lineage) {
    let id = entry.process.id;
    if map.get(id) != entry.lineage {
        return;
    }
    entry.lineage.inspect(|_| map.remove(id));
    let cgroups = process::cgroup_file(entry.thread).map(|text| Printable(&text).to_string());
    if cgroups.is_ok_and(|cgroups| cgroups == entry.location.cgroups) {
        map.insert_new(id, lineage, entry.process.uid);
    }
}

pub fn save(path: &Path, descents: Vec<SavedDescent>) -> Result<()> {
    boot_file::save(path, FORMAT, SavedFile { descents })
}

pub fn load(path: &Path) -> Result<Vec<SavedDescent>> {
    Ok(boot_file::load(path, FORMAT)?.map(|saved: SavedFile| saved.descents).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::kernel::system;

    const DESCENTS: &str = r#"[{"scheduler":"slurm","name":8,"supervisor":null,"id":"8","users":[1000],"top":[0,"/a"],"moved":null,"cgroups":"0::/\\n","processes":[{"pid":5,"start_ticks":7}]}]"#;

    #[test]
    fn format_1_is_written_and_read_within_one_boot() {
        let dir = tempfile::tempdir().unwrap();
        let (path, boot) = (dir.path().join("descent"), system::boot_id().unwrap());
        assert_eq!(load(&path).unwrap(), []);
        let descents: Vec<SavedDescent> = serde_json::from_str(DESCENTS).unwrap();
        save(&path, descents.clone()).unwrap();
        let text = fs::read_to_string(&path).unwrap();
        assert_eq!(text, format!(r#"{{"format":1,"boot_id":"{boot}","descents":{DESCENTS}}}"#));
        assert_eq!(load(&path).unwrap(), descents);

        fs::write(&path, text.replace(&boot, "earlier")).unwrap();
        assert_eq!(load(&path).unwrap(), []);
        fs::write(&path, &text[..text.len() / 2]).unwrap();
        assert!(load(&path).is_err());
    }
}
