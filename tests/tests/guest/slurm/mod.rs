//! Tests beside real Slurm.

mod allocator;
mod devices;
mod doctor;
mod health;
mod history;
mod kill;
mod leak;
mod memory;
pub mod orphans;
mod outside;
mod package;
mod ram;
mod reattach;
mod soak;
mod verdicts;
