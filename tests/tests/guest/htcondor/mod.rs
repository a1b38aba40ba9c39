//! Tests beside real HTCondor.

mod doctor;
mod leak;
mod reattach;
