//! Tests beside real HTCondor.

mod doctor;
mod hook;
mod leak;
mod package;
mod reattach;
