//! Says why the kernel has refused to load a program.

use anyhow::{Context, Result};
use aya::programs::ProgramError;

const MAX_LINES: usize = 3;
/// The verifier ends each log with lines that start with these.
const STATISTICS: [&str; 3] = ["verification time ", "stack depth ", "processed "];

#[derive(Debug, thiserror::Error)]
#[error("the kernel refused to load the program {program}: {reason}")]
pub struct RefusedProgram {
    program: String,
    reason: String,
}

/// Takes the result of loading a program.
pub fn explain_load(program: &str, result: Result<(), ProgramError>) -> Result<()> {
    let Err(ProgramError::LoadError { io_error, verifier_log }) = result else {
        return result.with_context(|| format!("cannot load the program {program}"));
    };
    let log = verifier_log.to_string();
    let is_reason = |line: &&str| !STATISTICS.iter().any(|start| line.starts_with(start));
    let lines = Vec::from_iter(log.lines().filter(is_reason));
    let reason = match &lines[lines.len().saturating_sub(MAX_LINES)..] {
        [] => io_error.to_string(),
        last => format!("{io_error}; its verifier said: {}", last.join("; ")),
    };
    Err(RefusedProgram { program: program.to_owned(), reason }.into())
}
