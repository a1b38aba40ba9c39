//! Gathers evidence for the model. Nothing here changes anything.

pub mod descent;
pub mod details;
pub mod epilog;
pub mod exempt;
pub mod features;
pub mod fences;
pub mod history;
mod inspect;
pub mod leftovers;
pub mod memory;
mod placement;
pub mod process_table;
pub mod processes;
pub mod ram;
pub mod repairs;
pub mod sample;
mod scan;
pub mod self_check;
pub mod usage;
pub mod user_leftovers;

pub use self::inspect::{inspect, supervisor_ancestor};
pub use self::placement::check_placement;
pub use self::scan::scan;
