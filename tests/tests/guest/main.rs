//! Each module runs in the guests that `xtask/src/guest/mod.rs` gives it to.
//!
//! Tests in a submodule named `v1` or `v2` run only there, and those in `slow` only with `--slow`.
#![cfg(test)]

mod htcondor;
mod kernel;
mod oar;
mod podman;
mod prometheus;
mod slurm;
