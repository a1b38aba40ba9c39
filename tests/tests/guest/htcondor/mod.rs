//! Tests beside real HTCondor.

mod leak;
mod reattach;
