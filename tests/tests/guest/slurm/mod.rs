//! Tests beside real Slurm.

mod kill;
mod leak;
mod memory;
mod reattach;
