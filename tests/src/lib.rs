//! Support for the tests that run in guests.
