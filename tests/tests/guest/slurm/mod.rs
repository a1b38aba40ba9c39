//! Tests beside real Slurm.

mod kill;
mod leak;
