//! The node's tasks that concern the record of repairs, and the report that sums it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::Node;
use crate::domain::error::TaskError;
use crate::domain::ids::Uid;
use crate::domain::repairs::sum::{Exemptions, Present, RepairReport};
use crate::domain::repairs::{LaterUse, RecordResult, RecordTask};
use crate::kernel::accounts::user_name;
use crate::kernel::{process, system};
use crate::observe::history::{date, short_boot_id};
use crate::observe::process_table::is_listed;
use crate::observe::repairs::{RepairFile, look_at};

/// This holds about 10,000 repairs.
const MAX_FILE_BYTES: u64 = 8 << 20;

impl Node {
    fn repair_file(&self) -> RepairFile {
        let path = self.config.history_file().path.with_file_name("repairs.jsonl");
        RepairFile { path, max_bytes: MAX_FILE_BYTES }
    }

    pub(super) fn record_repairs(&self, task: RecordTask) -> RecordResult {
        let file = self.repair_file();
        match task {
            RecordTask::Load => RecordResult::Loaded(file.load().map_err(TaskError::new)),
            RecordTask::Write(entries) => {
                let written = file.append(&entries);
                RecordResult::Written(written.map_err(|error| (TaskError::new(error), entries)))
            }
            RecordTask::LookAt(records) => {
                RecordResult::Seen(look_at(&records, || self.user_reader()))
            }
        }
    }

    /// Sums the record over the time that has just passed.
    pub fn report_repairs(&self, period: Duration) -> Result<RepairReport> {
        let entries = self.repair_file().read()?;
        let (executables, paths) =
            (&self.config.kill.exempt_executables, &self.config.leftovers.exempt_paths);
        let mut names = BTreeMap::new();
        let is_exempt = |user: Uid, name: &str, used: &LaterUse| {
            let tops = paths.of(user, || Some(name.to_owned()));
            let covers = |path: &String| tops.iter().any(|top| Path::new(path).starts_with(top));
            !(used.programs.is_empty() && used.paths.is_empty())
                && used.programs.iter().all(|program| is_listed(Path::new(program), executables))
                && used.paths.iter().all(covers)
        };
        let present = Present {
            node: system::host_name(),
            boot: short_boot_id()?,
            from: date(period),
            until: date(Duration::ZERO),
            exemptions: Exemptions {
                exempt_executables: executables.iter().map(|it| it.display().to_string()).collect(),
                exempt_paths: paths.patterns().iter().cloned().collect(),
            },
            is_running: &|daemon| !process::has_ended(daemon),
            user_name: &mut |uid| names.entry(uid).or_insert_with(|| user_name(uid)).clone(),
            is_exempt: &is_exempt,
        };
        Ok(RepairReport::of_node(&entries, present))
    }
}
