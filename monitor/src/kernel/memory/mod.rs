//! The memory controller: its counts, its statistics and reclaim.
