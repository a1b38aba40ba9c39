//! Dying memory cgroups: who left them, what they pin, and what to reclaim.
