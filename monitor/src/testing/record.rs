//! Stands in for the file of repairs, and for the looks at their targets.

use std::collections::BTreeMap;

use crate::domain::error::TaskError;
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::repairs::{
    Entry, LoadedRecord, RecordResult, RecordTask, RepairRecord, Sighting,
};

#[derive(Default)]
pub struct FakeRecord {
    /// The latest entry of each repair, by its id.
    pub file: BTreeMap<String, RepairRecord>,
    /// What each look finds.
    pub sighting: Sighting,
    pub is_disk_full: bool,
}

impl FakeRecord {
    pub fn perform(&mut self, task: RecordTask) -> RecordResult {
        match task {
            RecordTask::Load => RecordResult::Loaded(Ok(LoadedRecord {
                boot: "boot".to_owned(),
                daemon: ProcessId { pid: Pid(1), start_ticks: 1 },
                pending: self.file.values().filter(|it| it.is_pending).cloned().collect(),
            })),
            RecordTask::Write(entries) if self.is_disk_full => {
                RecordResult::Written(Err((TaskError::new("the disk is full"), entries)))
            }
            RecordTask::Write(entries) => {
                for entry in entries {
                    if let Entry::Repair(record) = entry {
                        self.file.insert(record.id.clone(), *record);
                    }
                }
                RecordResult::Written(Ok(()))
            }
            RecordTask::LookAt(records) => RecordResult::Seen(
                records.into_iter().map(|record| (record.id, self.sighting.clone())).collect(),
            ),
        }
    }

    /// The evidence of each later use.
    pub fn evidence(&self) -> Vec<&str> {
        self.file.values().filter_map(|it| Some(it.later_use.as_ref()?.evidence.as_str())).collect()
    }
}
