//! The control socket's protocol, and its client. Each frame is a 32-bit length and that much JSON.

mod server;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

pub use self::server::{Services, listen};
use crate::domain::allocation::{Demand, Grant, JobId, Usage};
use crate::domain::ids::Pid;
use crate::domain::report::Report;

const MAX_RESPONSE_BYTES: usize = 256 << 20;
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Status,
    Alloc { job: JobId, demand: Demand, owner: Option<Pid>, wait: bool },
    Attach { job: JobId, pid: Pid },
    Release { job: JobId, owner: Option<Pid> },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Status(Report),
    Granted(Grant),
    Attached,
    /// With nothing, there was no such job.
    Released(Option<Usage>),
    Error(String),
}

/// Sends one request, and waits as long as it takes. A refusal is an error.
pub fn call(path: &Path, request: &Request) -> Result<Response> {
    exchange(path, request, Duration::MAX)
}

/// What the daemon behind this socket knows.
pub fn status(path: &Path) -> Result<Report> {
    match exchange(path, &Request::Status, STATUS_TIMEOUT)? {
        Response::Status(report) => Ok(report),
        _ => bail!("the daemon answered another question"),
    }
}

fn exchange(path: &Path, request: &Request, patience: Duration) -> Result<Response> {
    let ask = async {
        let stream = UnixStream::connect(path).await;
        let stream = stream.with_context(|| {
            format!("no daemon answers on {path:?}; start one with `sudo cgsteward daemon`")
        })?;
        let mut peer = Peer::new(stream, MAX_RESPONSE_BYTES);
        // A daemon that refuses us says why and hangs up, without reading.
        peer.send(request).await.ok();
        match peer.receive().await.context("the daemon gave no answer")? {
            Response::Error(error) => bail!(error),
            response => Ok(response),
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        timeout(patience, ask).await.context("the daemon gave no answer in time")?
    })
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
        Ok(serde_json::from_slice(&self.0.next().await.context("the connection was closed")??)?)
    }
}
