//! The error of a task, in the form in which the model keeps and shows it.

/// Why a reading, a write or a question to a controller has failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TaskError(String);

impl TaskError {
    pub fn new(cause: impl std::fmt::Display) -> Self {
        Self(format!("{cause:#}"))
    }
}
