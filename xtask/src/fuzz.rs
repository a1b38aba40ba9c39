//! Runs each parser under libFuzzer.

use std::fs;

use anyhow::Result;

use crate::setup;
use crate::shell::{cache, run};

const CARGO_FUZZ: &str = "0.13.1";

/// The corpus grows from run to run in the cache, and an input that fails is kept beside it.
pub fn run_each(minutes: u32) -> Result<()> {
    setup::install(&[("c++", "g++")])?;
    let tool = setup::cargo_install("cargo-fuzz", CARGO_FUZZ, &[])?;
    for seed in fs::read_dir("tests/fuzz/seeds")? {
        let seed = seed?;
        let corpus = cache()?.join("fuzz").join(seed.file_name());
        fs::create_dir_all(&corpus)?;
        fs::copy(seed.path(), corpus.join("seed"))?;
        eprintln!("xtask: fuzzing {}", seed.file_name().display());
        // The parsers are safe Rust, and a sanitizer would need a nightly compiler.
        run(std::process::Command::new(&tool)
            .args(["fuzz", "run", "--fuzz-dir=tests/fuzz", "--sanitizer=none", "parser"])
            .arg(&corpus)
            .args(["--", "-timeout=5", "-verbosity=0", "-print_final_stats=1"])
            .arg(format!("-max_total_time={}", minutes * 60))
            .arg(format!("-artifact_prefix={}-", corpus.display()))
            .env("PARSER", seed.file_name()))?;
    }
    Ok(())
}
