//! Tests beside real HTCondor.

mod leak;
