//! The control socket's protocol, and its client. Each frame is a 32-bit length and that much JSON.

mod access;
mod failed_epilogs;
mod server;
mod shares;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

pub use self::access::{Caller, Groups};
pub use self::server::{Call, listen};
use crate::domain::allocation::{Grant, JobId, ResourceRequest, Usage};
use crate::domain::descent::JobLabel;
use crate::domain::epilog::EpilogReport;
use crate::domain::evidence::UnkillableProcess;
use crate::domain::history::History;
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::leftovers::Listing;
use crate::domain::ram::Account;
use crate::domain::report::Report;

const MAX_RESPONSE_BYTES: usize = 256 << 20;
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const HISTORY_TIMEOUT: Duration = Duration::from_mins(1);
const LEFTOVERS_TIMEOUT: Duration = Duration::from_mins(5);
const UNKILLABLE_TIMEOUT: Duration = Duration::from_secs(30);
const MEMORY_TIMEOUT: Duration = Duration::from_secs(30);
const DESCENT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Status,
    /// Asks for the job of each process whose descent is known.
    Descent,
    /// Asks for the history of the jobs that the caller may see.
    History {
        job: Option<String>,
    },
    /// Does now what is enforced for the job whose epilog the caller is.
    Epilog {
        job: String,
        timeout: Duration,
    },
    /// Does what `Epilog` does, for every job whose supervisor has gone. A hook sends this before a
    /// slot's next job.
    EarlierJobs {
        timeout: Duration,
    },
    Leftovers,
    /// Asks who has the node's memory.
    Memory,
    /// Lists the processes that outlive SIGKILL, for a caller whose namespaces hide them.
    Unkillable {
        /// The Slurm job to whose history they are added.
        record: Option<u32>,
        /// That job's SLUID.
        run_id: Option<String>,
    },
    /// Reads the config file again, and answers once the new config is in force or refused.
    Reload,
    Alloc {
        job: JobId,
        demand: ResourceRequest,
        owner: Option<Pid>,
        wait: bool,
        /// An earlier daemon got the same request, and gave no answer.
        #[serde(default)]
        resumed: bool,
    },
    Attach {
        job: JobId,
        pid: Pid,
    },
    Release {
        job: JobId,
        owner: Option<Pid>,
        /// Answer as soon as its processes have gone, and then reclaim and remove it.
        #[serde(default)]
        once_empty: bool,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Status(Report),
    Descent(Vec<(JobLabel, Vec<ProcessId>)>),
    History(History),
    Epilog(EpilogReport),
    Leftovers(Listing),
    Memory(Account),
    Unkillable(Vec<UnkillableProcess>),
    Reloaded {
        warnings: Vec<String>,
    },
    /// The daemon keeps its old config, for this reason.
    ConfigRefused(String),
    Granted(Grant),
    Attached,
    /// Holds `None` if there was no such job.
    Released(Option<Usage>),
    Error(String),
}

/// A request had no answer, as opposed to a refusal.
#[derive(Debug, thiserror::Error)]
pub enum Unanswered {
    #[error("no daemon answers on {0:?}; start one with `sudo cgsteward daemon`")]
    NoDaemon(PathBuf),
    #[error("the daemon gave no answer")]
    HungUp,
}

/// Sends one request, and waits as long as it takes. A refusal is an error.
pub fn call(path: &Path, request: &Request) -> Result<Response> {
    exchange(path, request, Duration::MAX)
}

/// What the daemon behind this socket knows.
pub fn status(path: &Path) -> Result<Report> {
    status_within(path, STATUS_TIMEOUT)
}

pub fn status_within(path: &Path, timeout: Duration) -> Result<Report> {
    match exchange(path, &Request::Status, timeout)? {
        Response::Status(report) => Ok(report),
        _ => bail!("the daemon answered another question"),
    }
}

pub fn descent(path: &Path) -> Result<Vec<(JobLabel, Vec<ProcessId>)>> {
    match exchange(path, &Request::Descent, DESCENT_TIMEOUT)? {
        Response::Descent(jobs) => Ok(jobs),
        _ => bail!("the daemon answered another question"),
    }
}

pub fn history(path: &Path, job: Option<String>) -> Result<History> {
    match exchange(path, &Request::History { job }, HISTORY_TIMEOUT)? {
        Response::History(history) => Ok(history),
        _ => bail!("the daemon answered another question"),
    }
}

pub fn leftovers(path: &Path) -> Result<Listing> {
    match exchange(path, &Request::Leftovers, LEFTOVERS_TIMEOUT)? {
        Response::Leftovers(listing) => Ok(listing),
        _ => bail!("the daemon answered another question"),
    }
}

pub fn memory(path: &Path) -> Result<Account> {
    match exchange(path, &Request::Memory, MEMORY_TIMEOUT)? {
        Response::Memory(account) => Ok(account),
        _ => bail!("the daemon answered another question"),
    }
}

pub fn unkillable(
    path: &Path,
    record: Option<u32>,
    run_id: Option<String>,
) -> Result<Vec<UnkillableProcess>> {
    match exchange(path, &Request::Unkillable { record, run_id }, UNKILLABLE_TIMEOUT)? {
        Response::Unkillable(processes) => Ok(processes),
        _ => bail!("the daemon answered another question"),
    }
}

fn exchange(path: &Path, request: &Request, limit: Duration) -> Result<Response> {
    let ask = async {
        let stream = UnixStream::connect(path).await;
        let stream = stream.with_context(|| Unanswered::NoDaemon(path.to_owned()))?;
        let mut peer = Peer::new(stream, MAX_RESPONSE_BYTES);
        // A daemon that refuses us says why and hangs up, without reading.
        peer.send(request).await.ok();
        let frame = peer.next_frame().await.context(Unanswered::HungUp)?;
        match serde_json::from_slice(&frame).context("the daemon's answer is malformed")? {
            Response::Error(error) => bail!(error),
            response => Ok(response),
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime
        .block_on(async { timeout(limit, ask).await.context("the daemon gave no answer in time")? })
}

struct Peer(Framed<UnixStream, LengthDelimitedCodec>);

impl Peer {
    fn new(stream: UnixStream, max_incoming: usize) -> Self {
        Self(LengthDelimitedCodec::builder().max_frame_length(max_incoming).new_framed(stream))
    }

    async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.0.codec_mut().set_max_frame_length(MAX_RESPONSE_BYTES);
        Ok(self.0.send(bytes::Bytes::from(serde_json::to_vec(message)?)).await?)
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_slice(&self.next_frame().await?)?)
    }

    async fn next_frame(&mut self) -> Result<bytes::BytesMut> {
        Ok(self.0.next().await.context("the connection was closed")??)
    }
}
