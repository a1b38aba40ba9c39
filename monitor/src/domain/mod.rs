//! What cgsteward knows and decides. Nothing here does I/O, and time is an argument.

pub mod action;
pub mod allocation;

pub mod blindness;
pub mod checkpoint;
pub mod checks;
pub mod controller;
pub mod descent;
pub mod devices;
pub mod epilog;
pub mod error;
pub mod event;
pub mod evidence;
pub mod exit;
pub mod health;
pub mod history;
pub mod ids;
pub mod inventory;
pub mod job;
pub mod layout;
pub mod leftovers;
pub mod memory;
pub mod model;
pub mod outcome;
pub mod path;
pub mod placement;
pub mod processes;
pub mod proof;
pub mod ram;
pub mod repairs;
pub mod report;
pub mod roots;
pub mod sample;
pub mod scheduler;
pub mod supervisors;
pub mod text;
pub mod usage;

pub mod used;
pub mod values;
pub mod verdict;
