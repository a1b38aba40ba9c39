//! Reads the scripts that a scheduler is set to run, to tell whether they call us and whether that can work.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::domain::checks::HookState;
use crate::domain::text::printable;
use crate::kernel::bounded::{Bounded, FILE_PATIENCE};

/// Where the packages put the hooks and the health checks.
pub const SHARE: &str = "/usr/share/cgsteward";
const MAX_BYTES: u64 = 1 << 20;
const MAX_ENTRIES: usize = 1024;

/// A site's scripts are often on NFS.
static FILES: Bounded = Bounded::occasional(FILE_PATIENCE);

/// How a script can call us for one purpose.
#[derive(Clone, Copy)]
pub struct Call {
    /// The command of ours that does the work.
    pub command: &'static str,
    /// The file names of the scripts that we ship to run that command.
    pub scripts: &'static [&'static str],
}

/// Runs a look at some scripts, and gives it up if their filesystem hangs.
pub fn bounded(look: impl FnOnce() -> Result<HookState> + Send + 'static) -> HookState {
    let state = FILES.call(move || Ok(look())).map_err(Into::into).and_then(|state| state);
    state.unwrap_or_else(unknown)
}

pub fn unknown(error: anyhow::Error) -> HookState {
    HookState::Unknown(printable(&format!("{error:#}")))
}

pub fn show(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// The entries of a directory in the order of their names. One that is missing has none.
pub fn entries(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let listing = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        listing => listing?.take(MAX_ENTRIES).map(|entry| Ok(entry?.path())),
    };
    let mut paths: Vec<_> = listing.collect::<io::Result<_>>()?;
    paths.sort();
    Ok(paths)
}

/// The lines of a script that are not blank or comments. What is not a regular file has none.
pub fn code_of(file: &Path) -> Result<Vec<String>> {
    let text = text_of(file)?;
    let lines = text.lines().map(|line| line.split(" #").next().unwrap_or_default().trim_end());
    let code = lines.filter(|line| !line.is_empty() && !line.trim_start().starts_with('#'));
    Ok(code.map(str::to_owned).collect())
}

fn text_of(file: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    if file.is_file() {
        let read = File::open(file).and_then(|it| it.take(MAX_BYTES).read_to_end(&mut bytes));
        anyhow::Context::with_context(read, || format!("cannot read {file:?}"))?;
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Call {
    /// Judges a program that a scheduler runs. `None` if it has nothing to do with us.
    pub fn judge_program(self, program: &Path) -> Result<Option<HookState>> {
        let inside = match self.judge_script(program)? {
            Some(state) => state,
            None if self.is_our_script(program)
                || program.starts_with(SHARE) && !program.exists() =>
            {
                HookState::Working(show(program))
            }
            None => return Ok(None),
        };
        Ok(Some(cannot_run(program)?.unwrap_or(inside)))
    }

    /// Judges what a script calls, but not whether the script itself can be started.
    pub fn judge_script(self, script: &Path) -> Result<Option<HookState>> {
        let code = code_of(script)?;
        let call =
            code.iter().enumerate().find_map(|(index, line)| Some((index, self.callee(line)?)));
        let Some((index, callee)) = call else { return Ok(None) };
        if code[..index].last().is_some_and(|line| is_plain_exit(line)) {
            return Ok(Some(HookState::Broken {
                evidence: format!("{} exits just before it would call cgsteward", show(script)),
                advice: "move the call above the `exit`".to_owned(),
            }));
        }
        // What a bare name or a variable stands for is known only when the script runs.
        let broken = if callee.is_absolute() { cannot_run(&callee)? } else { None };
        Ok(Some(broken.unwrap_or_else(|| HookState::Working(show(script)))))
    }

    fn is_our_script(self, path: &Path) -> bool {
        path.to_string_lossy().contains("cgsteward")
            && self.scripts.iter().any(|name| path.ends_with(name))
    }

    /// The program of ours that a line of shell or Python runs.
    fn callee(self, line: &str) -> Option<PathBuf> {
        let line = line.replace(['"', '\''], "");
        let words = line.split(|c: char| c.is_whitespace() || "()[],;|&=`".contains(c));
        let words = Vec::from_iter(words.map(|word| word.trim_end_matches('}')));
        let has_command = |index: usize| words[index..].contains(&self.command);
        let is_ours = |(index, word): &(usize, &&str)| {
            self.is_our_script(word.as_ref())
                || Path::new(word).ends_with("cgsteward") && has_command(*index)
        };
        words.iter().enumerate().find(is_ours).map(|(_, word)| PathBuf::from(word))
    }
}

/// Whether the line ends the script whatever has happened, as `exit 0` does with no indent.
fn is_plain_exit(line: &str) -> bool {
    line == "exit" || line.strip_prefix("exit ").is_some_and(|status| !status.contains([' ', ';']))
}

/// Why a program cannot be started, if that is so.
fn cannot_run(program: &Path) -> Result<Option<HookState>> {
    let name = show(program);
    let (fault, advice) = match fs::metadata(program) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => (
            "does not exist",
            "install cgsteward's package on this node, or correct the path".to_owned(),
        ),
        Err(error) => anyhow::bail!("cannot read {program:?}: {error}"),
        Ok(found) if !found.is_file() || found.mode() & 0o111 == 0 => {
            ("is not executable", format!("run `chmod +x {name}`"))
        }
        Ok(_) if has_crlf_interpreter_line(&text_of(program)?) => (
            "has CRLF line ends, so its interpreter is not found",
            "save it with LF line ends".into(),
        ),
        Ok(_) => return Ok(None),
    };
    Ok(Some(HookState::Broken { evidence: format!("{name} {fault}"), advice }))
}

fn has_crlf_interpreter_line(text: &str) -> bool {
    text.starts_with("#!") && text.split('\n').next().is_some_and(|line| line.ends_with('\r'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_found_in_each_script_that_we_ship_and_not_in_a_mention() {
        for (script, command) in [
            ("hooks/slurm-epilog", "epilog"),
            ("hooks/slurm-unkillable-step", "unkillable"),
            ("hooks/htcondor-prepare-job", "epilog"),
            ("hooks/pbs-epilogue.py", "epilog"),
            ("health-checks/slurm-health-check", "check"),
            ("health-checks/htcondor-health-check", "check"),
            ("health-checks/pbs-health-check.py", "check"),
        ] {
            let code = code_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join(script)).unwrap();
            let calls = |command| {
                code.iter().filter_map(|line| Call { command, scripts: &[] }.callee(line)).count()
            };
            assert_eq!((calls(command), calls("daemon")), (1, 0), "{script}");
        }
        let call = Call { command: "epilog", scripts: &[] };
        assert_eq!(call.callee("echo epilog >>/var/log/cgsteward"), None);
        assert_eq!(call.callee("\"$TOP\"/bin/cgsteward epilog"), Some("$TOP/bin/cgsteward".into()));
    }
}
