//! Finds the prologs and epilogs that the schedulers' daemons are running.

use std::collections::HashSet;

use super::{ProcessReader, daemons};
use crate::domain::processes::{ProcessEntry, ProcessTable, SchedulerScript};
use crate::domain::scheduler::Scheduler;
use crate::domain::text::{Printable, shorten};
use crate::kernel::title::{self, Wait};

const MAX_COMMAND: usize = 200;

impl ProcessReader<'_> {
    /// A scheduler builds a script's whole environment. A user's task has another uid, or another parent.
    pub fn find_scripts(&self, table: &mut ProcessTable) {
        let daemons = HashSet::<_>::from_iter(daemons(&table.entries));
        let script = |entry: &ProcessEntry| {
            let id = entry.process.id;
            if !daemons.contains(self.trusted_parents.get(&id.pid)?) || daemons.contains(&id.pid) {
                return None;
            }
            let environment = title::environment(id).ok()??;
            let role_in =
                |scheduler: Scheduler| Some((scheduler, (scheduler.prolog?.script)(&environment)?));
            let (scheduler, role) = self.registry.iter().find_map(role_in)?;
            let words = title::arguments(id, Wait::UntilStuck).ok().flatten().unwrap_or_default();
            let command = shorten(Printable(&words.join(&b' ')).to_string().trim(), MAX_COMMAND);
            Some(SchedulerScript { scheduler, role, process: entry.process.clone(), command })
        };
        table.scripts = table.entries.iter().filter_map(script).collect();
    }
}
