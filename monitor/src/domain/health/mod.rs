//! Checks of a node and of its scheduler settings.
