//! Tests beside real HTCondor.

mod doctor;
mod leak;
mod package;
mod reattach;
