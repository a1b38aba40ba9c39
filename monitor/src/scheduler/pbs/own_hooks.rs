//! Checks that pbs_mom has been sent our two hooks, and that they can run.

use anyhow::Result;

use super::conf::Conf;
use super::hook;
use crate::domain::checks::{Hook, HookState};
use crate::domain::text::printable;
use crate::scheduler::checks::Checker;
use crate::scheduler::checks::scripts::{self, Call, SHARE};

/// A hook that we ship. A site may have installed it under any name.
struct Shipped {
    check: &'static str,
    command: &'static str,
    purpose: &'static str,
    usual_name: &'static str,
    event: &'static str,
    attributes: &'static str,
    file: &'static str,
}

static SHIPPED: [Shipped; 2] = [
    Shipped {
        check: "PBS epilogue",
        command: "epilog",
        purpose: "to have the repairs done before the next job starts",
        usual_name: "cgsteward_epilogue",
        event: "execjob_epilogue",
        attributes: "order=200,alarm=40",
        file: "hooks/pbs-epilogue.py",
    },
    Shipped {
        check: "PBS health check",
        command: "check",
        purpose: "to take this node offline for a fault that would harm the next job",
        usual_name: "cgsteward_health",
        event: "exechost_periodic",
        attributes: "freq=300,alarm=60",
        file: "health-checks/pbs-health-check.py",
    },
];

pub fn check(conf: &Conf, checker: &mut Checker) {
    for shipped in &SHIPPED {
        let conf = conf.clone();
        checker.result.hooks.push(Hook {
            name: shipped.check,
            scheduler: checker.scheduler,
            needs_daemon: shipped.command == "epilog",
            state: scripts::bounded(move || judge(&conf, shipped)),
        });
    }
}

fn judge(conf: &Conf, shipped: &Shipped) -> Result<HookState> {
    let Shipped { command, purpose, usual_name, event, attributes, file, .. } = *shipped;
    let mut how = format!(
        "`qmgr -c 'create hook {usual_name} event={event},{attributes}'` and \
         `qmgr -c 'import hook {usual_name} application/x-python default {SHARE}/{file}'`"
    );
    for script in scripts::entries(&conf.mom_priv.join("hooks"))? {
        let name = script.file_name().and_then(|name| name.to_str()?.strip_suffix(".PY"));
        let Some(name) = name else { continue };
        let Some(state) = Call { command, scripts: &[] }.judge_script(&script)? else { continue };
        let set = |attribute: &str| format!("`qmgr -c 'set hook {} {attribute}'`", printable(name));
        match hook::events(conf, name)? {
            // Disabling a hook is how a site switches it off.
            None => how = set("enabled = true"),
            Some(events) if events.contains(event) => return Ok(state),
            Some(_) => {
                return Ok(HookState::Broken {
                    evidence: format!("the hook {} lacks the {event} event", printable(name)),
                    advice: format!("run {} on the server", set(&format!("event += {event}"))),
                });
            }
        }
    }
    Ok(HookState::Absent(format!("{purpose}, run {how} on the server")))
}
