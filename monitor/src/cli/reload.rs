//! `cgsteward reload`

use anyhow::{Result, anyhow, bail};
use serde_json::json;

use super::{BadInput, Shared, output, tell};
use crate::domain::report::SCHEMA;
use crate::serve::control::{self, Request, Response};

pub fn run(shared: &Shared) -> Result<()> {
    match shared.ask_daemon(|socket| control::call(socket, &Request::Reload))? {
        Response::Reloaded { warnings } if shared.json => {
            output::json(&json!({"schema": SCHEMA, "warnings": warnings}))
        }
        Response::Reloaded { warnings } => {
            warnings.iter().for_each(|warning| tell(warning));
            Ok(())
        }
        Response::ConfigRefused(reason) => {
            Err(BadInput(anyhow!("the daemon keeps its old config: {reason}")).into())
        }
        _ => bail!("the daemon answered another question"),
    }
}
