//! Tests beside real Slurm.

mod allocator;
mod doctor;
mod health;
mod kill;
mod leak;
mod memory;
mod package;
mod reattach;
mod soak;
