//! The executor's part of a whole repair that only the unit tests have. It checks, and changes nothing.

use super::audit::AuditRecord;
use super::guard::{Guard, Preconditions};
use super::{Attempt, Executor};
use crate::domain::action::Action;

impl Executor {
    pub(super) fn toy(&self, guard: &mut Guard, action: &Action) -> Attempt {
        let intent = AuditRecord::intent(action, guard.roots);
        self.audited(action, intent, |_| guard.enter(&Preconditions::ended(&self.registry, action)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;
    use std::time::Duration;

    use crate::domain::action::Repair;
    use crate::domain::model::{DaemonPolicy, Input, Task};
    use crate::kernel::now;
    use crate::node::Node;
    use crate::node::config::Config;

    #[test]
    fn a_new_repair_is_configured_budgeted_checked_and_audited() {
        let scratch = tempfile::tempdir().unwrap();
        let (tree, audit) = (scratch.path().join("tree"), scratch.path().join("audit"));
        for job in ["condor_x_slot1@toy", "condor_x_slot2@toy"] {
            fs::create_dir_all(tree.join("htcondor").join(job)).unwrap();
        }
        let text = format!(
            "grace = '0s'\nenforce = ['toy']\nbudget.toy = 1\ncgroup_roots = [{tree:?}]\naudit_log = {audit:?}"
        );
        let node = Node::new(Config::parse(text.as_bytes()).unwrap());
        let budgets = node.config.budget.0.clone();
        let daemon = DaemonPolicy {
            scan_interval: Duration::MAX,
            has_events: true,
            budgets,
            epilog_budget: 0,
            lacks: [].into(),
        };
        let mut model = node.model(node.policy(Some(daemon), true)).unwrap();
        let scan = model.plan(now()).into_iter().find(|task| matches!(task, Task::Scan));
        model.apply(node.perform(scan.unwrap(), model.roots()), now());

        let mut play = |time| {
            let mut lines = Vec::new();
            for task in model.plan(time) {
                if matches!(&task, Task::Act(actions) if actions[0].repair() == Some(Repair::Toy)) {
                    let Input::Acted(results) = node.perform(task, model.roots()) else { panic!() };
                    lines.push(results[0].describe());
                }
            }
            lines.join("\n")
        };
        let first = play(now());
        assert!(
            first.starts_with("played with htcondor job slot1") && !first.contains("slot2"),
            "{first}"
        );
        assert_eq!(play(now()), "");
        assert!(play(now() + Duration::from_mins(1)).starts_with("played with htcondor job slot2"));
        assert_eq!(fs::read_to_string(audit).unwrap().matches(r#""action":"toy""#).count(), 4);
    }

    #[test]
    fn a_new_repair_touches_at_most_six_files() {
        let mut grep = Command::new("grep");
        grep.args([
            "-rlE",
            "(Repair|Operation)::Toy|ToyPlanner",
            concat!(env!("CARGO_MANIFEST_DIR"), "/src"),
        ]);
        let files = String::from_utf8(grep.output().unwrap().stdout).unwrap();
        assert!((1..=6).contains(&files.lines().count()), "{files}");
    }
}
