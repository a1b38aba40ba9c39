//! Loads the kernel programs and reads what they report.
