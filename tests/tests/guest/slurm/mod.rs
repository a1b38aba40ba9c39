//! Tests beside real Slurm.

mod doctor;
mod kill;
mod leak;
mod memory;
mod reattach;
