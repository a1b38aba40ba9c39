//! Runs a test in a process of its own, in which a directory server and a filesystem can be hung.

use std::path::PathBuf;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

/// Only a test that fails by hanging takes this long.
const TIMEOUT: Duration = Duration::from_mins(3);

pub struct Stall(PathBuf);

impl Stall {
    /// From now on, each lookup of a uid waits, and so does each call on a file in [`Self::directory`].
    pub fn begin(&self) {
        fs::write(&self.0, "").unwrap();
    }

    pub fn end(&self) {
        fs::remove_file(&self.0).unwrap();
    }

    pub fn directory(&self) -> PathBuf {
        let directory = self.0.with_file_name("hung");
        fs::create_dir_all(&directory).unwrap();
        directory
    }
}

/// The closure must be the whole of a test, since that test is found by its name and run again.
pub fn in_own_process(test: impl FnOnce(Stall)) {
    if let Some(switch) = env::var_os("STALL") {
        thread::spawn(|| {
            thread::sleep(TIMEOUT);
            process::exit(1)
        });
        return test(Stall(switch.into()));
    }
    let name = std::any::type_name_of_val(&test).trim_end_matches("::{{closure}}");
    let scratch = tempfile::tempdir().unwrap();
    let [library, switch] = ["stall.so", "on"].map(|it| scratch.path().join(it));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/testing/stall.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(&library);
    assert!(compiler.status().unwrap().success());

    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", name.split_once("::").unwrap().1]);
    let output = again.env("LD_PRELOAD", library).env("STALL", switch).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "it failed or hung: {said}");
}
