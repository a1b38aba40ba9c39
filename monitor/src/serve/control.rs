//! The control socket, and its client. Each frame is a 32-bit length and that much JSON.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::ACCEPT_PAUSE;
use crate::domain::model::Model;
use crate::domain::report::Report;

const MAX_REQUEST_BYTES: usize = 4096;
const MAX_RESPONSE_BYTES: usize = 256 << 20;
const SERVER_TIMEOUT: Duration = Duration::from_secs(10);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
enum Request {
    Status,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Response {
    Status(Report),
    Error(String),
}

/// A request that waits for the daemon's loop.
pub struct Call(Request, oneshot::Sender<Response>);

impl Call {
    pub fn answer(self, model: &Model) {
        let response = match self.0 {
            Request::Status if model.is_ready() => Response::Status(model.report()),
            Request::Status => Response::Error("the first scan has not finished".to_owned()),
        };
        // The client may have left.
        let _ = self.1.send(response);
    }
}

/// Dropping this removes the socket.
pub struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Only the daemon's own user may connect.
pub fn listen(path: &Path, calls: mpsc::Sender<Call>) -> Result<Socket> {
    let bind = || {
        ensure!(
            std::os::unix::net::UnixStream::connect(path).is_err(),
            "another daemon is using it"
        );
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(listener)
    };
    let listener = bind().with_context(|| format!("cannot listen on {path:?}"))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::spawn(timeout(SERVER_TIMEOUT, converse(stream, calls.clone()))))
                }
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(Socket(path.to_owned()))
}

async fn converse(stream: UnixStream, calls: mpsc::Sender<Call>) -> Result<()> {
    let mut peer = Peer::new(stream, MAX_REQUEST_BYTES);
    let response = match peer.receive().await {
        Ok(request) => {
            let (reply, answer) = oneshot::channel();
            ensure!(calls.send(Call(request, reply)).await.is_ok(), "the daemon is stopping");
            answer.await?
        }
        Err(error) => Response::Error(format!("malformed request: {error}")),
    };
    peer.send(&response).await
}

/// What the daemon behind this socket knows.
pub fn status(path: &Path) -> Result<Report> {
    let ask = async {
        let mut peer = Peer::new(UnixStream::connect(path).await?, MAX_RESPONSE_BYTES);
        peer.send(&Request::Status).await?;
        match peer.receive().await? {
            Response::Status(report) => Ok(report),
            Response::Error(error) => bail!(error),
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answer = runtime.block_on(async { timeout(CLIENT_TIMEOUT, ask).await? });
    answer.with_context(|| format!("no answer from a daemon on {path:?}"))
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
