//! Answers on the control socket. Anyone may connect, and the peer's credentials decide the rest.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Caller, Groups, Peer, Request, Response};
use crate::domain::text::printable;
use crate::serve::ACCEPT_PAUSE;

const MAX_REQUEST_BYTES: usize = 4096;
/// Root's connections do not count, so they cannot be crowded out.
const MAX_OF_MEMBERS: usize = 1024;
/// For users who are in neither group.
const MAX_OF_OTHERS: usize = 16;
const CROWDED: &str = "the daemon has too many clients";
const IO_TIMEOUT: Duration = Duration::from_secs(10);

/// A request from a client that may use the daemon.
pub struct Call {
    pub request: Request,
    pub caller: Caller,
    /// Completes if the client stops waiting.
    pub hung_up: oneshot::Receiver<()>,
    pub reply: oneshot::Sender<Result<Response>>,
}

struct Server {
    calls: mpsc::Sender<Call>,
    groups: Box<dyn Fn() -> Groups + Send + Sync>,
    members: Semaphore,
    others: Semaphore,
}

/// Dropping this removes the socket.
pub struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub fn listen(
    path: &Path,
    calls: mpsc::Sender<Call>,
    groups: impl Fn() -> Groups + Send + Sync + 'static,
) -> Result<Socket> {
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
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    let listener = bind().with_context(|| format!("cannot listen on {path:?}"))?;
    let [members, others] = [MAX_OF_MEMBERS, MAX_OF_OTHERS].map(Semaphore::new);
    let server = Arc::new(Server { calls, groups: Box::new(groups), members, others });
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(server.clone().serve_connection(stream))),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(Socket(path.to_owned()))
}

impl Server {
    async fn serve_connection(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        let credentials = stream.peer_cred()?;
        let (mut caller, mut peer) =
            (Caller::new(credentials), Peer::new(stream, MAX_REQUEST_BYTES));
        // The permit is held until the response has been sent.
        let (mut allocated, mut _permit) = (None, None);
        let serve = async {
            if !caller.is_privileged {
                _permit = Some(self.members.try_acquire().context(CROWDED)?);
                let groups = (self.groups)();
                caller =
                    spawn_blocking(move || caller.with_groups(credentials.gid(), groups)).await?;
            }
            if !caller.is_in_a_group() {
                _permit = Some(self.others.try_acquire().context(CROWDED)?);
            }
            let request =
                timeout(IO_TIMEOUT, peer.receive()).await?.context("malformed request")?;
            caller.check(&request)?;
            if let Request::Alloc { job, .. } = &request {
                allocated = Some(job.clone());
            }
            self.call(request, caller, async { drop(peer.0.next().await) }).await
        };
        let response =
            serve.await.unwrap_or_else(|error| Response::Error(printable(&format!("{error:#}"))));
        let delivered = matches!(timeout(IO_TIMEOUT, peer.send(&response)).await, Ok(Ok(())));
        // No one would ever release a job whose caller never learnt of it.
        if let (false, Response::Granted(_), Some(job)) = (delivered, response, allocated) {
            let release = Request::Release { job, owner: None, once_empty: false };
            self.call(release, caller, std::future::pending()).await?;
        }
        Ok(())
    }

    async fn call(
        &self,
        request: Request,
        caller: Caller,
        hang_up: impl Future<Output = ()>,
    ) -> Result<Response> {
        const STOPPING: &str = "the daemon is stopping";
        let ((reply, mut response), (tell, hung_up)) = (oneshot::channel(), oneshot::channel());
        self.calls.send(Call { request, caller, hung_up, reply }).await.ok().context(STOPPING)?;
        tokio::select! {
            response = &mut response => return response.context(STOPPING)?,
            () = hang_up => drop(tell),
        }
        response.await.context(STOPPING)?
    }
}
