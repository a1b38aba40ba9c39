//! Each module runs in the guests that `xtask/src/guest/mod.rs` gives it to.
//!
//! Tests in a submodule named `v1` or `v2` run only there, and those in `slow` only with `--slow`.
//! `rollout` has no tests: `slurm` and `fleet` share it.
#![cfg(test)]

mod fleet;
mod htcondor;
mod kernel;
mod oar;
mod podman;
mod prometheus;
mod rollout;
mod slurm;
