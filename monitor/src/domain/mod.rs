//! What cgsteward knows and decides. Nothing here does I/O, and time is an argument.

pub mod action;
pub mod allocation;
pub mod budget;
pub mod checkup;
pub mod event;
pub mod evidence;
pub mod ids;
pub mod inventory;
pub mod job;
pub mod layout;
pub mod memory;
pub mod model;
pub mod path;
pub mod placement;
pub mod report;
pub mod roots;
pub mod supervisors;
pub mod text;
pub mod usage;
