//! Keeps the record of repairs in its file, and looks at the targets of the repairs that were not made.

mod file;
mod sighting;

use std::time::SystemTime;

pub use self::file::RepairFile;
pub use self::sighting::look_at;

/// A time as the record holds it, counted from 1970.
pub fn milliseconds(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_millis().try_into().unwrap_or(u64::MAX)
}
