//! `cgsteward generate`: the files that packages ship, made from the definitions of the flags.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Command, Subcommand};
use clap_complete::Shell;

#[derive(Subcommand)]
pub enum GenerateTarget {
    /// Print the completions for a shell
    Completions { shell: Shell },
    /// Write a man page for each command into a directory
    Man { dir: PathBuf },
}

pub fn run(mut cli: Command, product: &GenerateTarget) -> Result<()> {
    match product {
        GenerateTarget::Completions { shell } => {
            // clap_complete panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut cli, "cgsteward", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        GenerateTarget::Man { dir } => {
            clap_mangen::generate_to(cli, dir).with_context(|| format!("cannot write to {dir:?}"))
        }
    }
}
