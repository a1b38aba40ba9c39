//! Runs the PBS hooks that we ship, with stand-ins for the `pbs` module and for cgsteward.
#![cfg(test)]

use std::path::Path;
use std::process::Command;

/// Takes the hook, PBS_HOME, cgsteward's output, and the server's state and comment for the vnode.
/// Prints what the hook did.
const HARNESS: &str = r#"
import runpy, subprocess, sys
from types import SimpleNamespace as Object
hook, home, output, state, comment = sys.argv[1:]
vnode = Object()
def on_server(name):
    print("asked")
    return Object(state=int(state), comment=comment or None)
def run(arguments, **options):
    if not output:
        raise FileNotFoundError(arguments[0])
    return Object(stdout=output.replace("ARGUMENTS", " ".join(arguments)))
event = Object(job=Object(id="1[2].h"), vnode_list={"n1": vnode}, accept=lambda: print("accepted"))
sys.modules["pbs"] = Object(
    event=lambda: event, server=lambda: Object(vnode=on_server), pbs_conf={"PBS_HOME": home},
    logmsg=lambda level, line: print(line), LOG_WARNING=0, ND_FREE=0, ND_OFFLINE=1)
subprocess.run = run
runpy.run_path(hook)
print(*vars(vnode).values())
"#;

fn run(hook: &str, home: &Path, arguments: [&str; 3]) -> String {
    let hook = Path::new(env!("CARGO_MANIFEST_DIR")).join(hook);
    let mut python = Command::new("python3");
    let output = python.args(["-c", HARNESS]).arg(hook).arg(home).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    Vec::from_iter(str::from_utf8(&output.stdout).unwrap().split_whitespace()).join(" ")
}

#[test]
fn the_health_check_goes_offline_only_if_critical_and_undoes_only_that() {
    let home = tempfile::tempdir().unwrap();
    std::fs::create_dir(home.path().join("mom_priv")).unwrap();
    let ours = "stuck (cgsteward: CRITICAL: 1 stuck, 2 leaked)";
    let critical = "CRITICAL: 1 stuck, 2 leaked; not checked: PBS";
    let first_release = "cgsteward: CRITICAL: 1 stuck (pbs job 1.h: 12 (secret, uid 1002))";
    for (summary, state, comment, done) in [
        ("WARNING: 1 leaked", "0", "", "accepted"),
        ("WARNING: 1 stray; undecided: stray", "0", "", "accepted"),
        (critical, "1", "bad DIMM", "asked accepted"),
        (critical, "0", "", &format!("asked accepted 1 {ours}")),
        (critical, "1", ours, "asked accepted"),
        (critical, "1", first_release, &format!("asked accepted {ours}")),
        ("WARNING: 1 stray; undecided: stray, stuck", "1", ours, "asked accepted"),
        ("OK: no findings, 0 running; undecided: leaked", "1", ours, "asked accepted"),
        ("WARNING: 1 stuck; undecided: stuck", "1", first_release, "asked accepted"),
        ("OK: no findings, 0 running; undecided: orphan", "1", ours, "asked accepted 0 None"),
        ("UNKNOWN: no result", "1", ours, "accepted"),
        ("OK: 0 jobs", "1", ours, "asked accepted 0 None"),
        ("OK: 0 jobs", "1", first_release, "asked accepted 0 None"),
        ("WARNING: 1 stray", "1", ours, "asked accepted 0 None"),
        ("OK: 0 jobs", "1", &format!("{ours}, and a bad DIMM"), "asked accepted"),
        ("OK: 0 jobs", "1", "bad DIMM", "accepted"),
    ] {
        let hook = "health-checks/pbs-health-check.py";
        assert_eq!(run(hook, home.path(), [summary, state, comment]), done, "{summary}");
    }
}

#[test]
fn the_epilogue_names_its_job_and_accepts_even_with_no_cgsteward() {
    let run = |output| run("hooks/pbs-epilogue.py", "/".as_ref(), [output, "0", ""]);
    assert_eq!(run("ARGUMENTS"), "/usr/bin/cgsteward epilog --job 1[2].h accepted");
    assert_eq!(run(""), "cannot run cgsteward: /usr/bin/cgsteward accepted");
}
