//! Answers on the control socket. Anyone may connect, and the peer's credentials decide the rest.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::StreamExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::timeout;

use super::{Peer, Request, Response};
use crate::daemon::allocator::Allocator;
use crate::domain::ids::Uid;
use crate::domain::report::Report;
use crate::domain::text::printable;
use crate::node::Node;
use crate::serve::ACCEPT_PAUSE;

const MAX_REQUEST_BYTES: usize = 4096;
/// For the members of the group. Root's connections do not count, so they cannot be crowded out.
const MAX_CONNECTIONS: usize = 1024;
const IO_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Services {
    /// Asks the daemon's loop for its report, which it has once it has scanned.
    pub reports: mpsc::Sender<oneshot::Sender<Option<Report>>>,
    pub allocator: Result<Arc<Allocator>, String>,
    /// Its config names the group that may use the daemon, besides root.
    pub node: watch::Receiver<Arc<Node>>,
}

/// Dropping this removes the socket.
pub struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Starts the services only if the socket is ours to have.
pub fn listen(path: &Path, services: impl FnOnce() -> Services) -> Result<Socket> {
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
    let (services, seats) = (Arc::new(services()), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::spawn(converse(stream, services.clone(), seats.clone())))
                }
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(Socket(path.to_owned()))
}

async fn converse(
    stream: UnixStream,
    services: Arc<Services>,
    seats: Arc<Semaphore>,
) -> Result<()> {
    let credentials = stream.peer_cred()?;
    let (caller, mut peer) = (Uid(credentials.uid()), Peer::new(stream, MAX_REQUEST_BYTES));
    let mut allocated = None;
    let serve = async {
        let privileged = caller == Uid::ROOT || caller.0 == uzers::get_effective_uid();
        let _seat = (!privileged)
            .then(|| seats.try_acquire())
            .transpose()
            .context("the daemon has too many clients")?;
        let group = services.node.borrow().config.allocator.group;
        let admitted = match group.map(|group| group.0) {
            Some(group) if !privileged => {
                tokio::task::spawn_blocking(move || {
                    credentials.gid() == group || is_member(caller, group)
                })
                .await?
            }
            _ => privileged,
        };
        ensure!(
            admitted,
            "permission denied: only root, and the group that `group` under [allocator] names, may use the daemon"
        );
        let request = timeout(IO_TIMEOUT, peer.receive()).await?.context("malformed request")?;
        if let Request::Alloc { job, .. } = &request {
            allocated = Some(job.clone());
        }
        services.answer(request, caller, &mut peer).await
    };
    let response =
        serve.await.unwrap_or_else(|error| Response::Error(printable(&format!("{error:#}"))));
    let delivered = matches!(timeout(IO_TIMEOUT, peer.send(&response)).await, Ok(Ok(())));
    // No one would ever release a job whose caller never learnt of it.
    if let (false, Response::Granted(_), Some(job), Ok(allocator)) =
        (delivered, response, allocated, &services.allocator)
    {
        allocator.release(&job, (caller, None)).await?;
    }
    Ok(())
}

fn is_member(caller: Uid, group: u32) -> bool {
    let groups = uzers::get_user_by_uid(caller.0).and_then(|user| user.groups());
    // uzers pads the list with gid 0, which is therefore never taken from it.
    group != 0 && groups.is_some_and(|groups| groups.iter().any(|found| found.gid() == group))
}

impl Services {
    async fn answer(&self, request: Request, caller: Uid, peer: &mut Peer) -> Result<Response> {
        let allocator = || {
            self.allocator
                .as_ref()
                .map_err(|reason| anyhow!("this daemon cannot allocate: {reason}"))
        };
        Ok(match request {
            Request::Status => {
                let (reply, report) = oneshot::channel();
                self.reports.send(reply).await.context("the daemon is stopping")?;
                Response::Status(report.await?.context("the first scan has not finished")?)
            }
            Request::Alloc { job, demand, owner, wait, resumed } => {
                let hang_up = async { drop(peer.0.next().await) };
                Response::Granted(
                    allocator()?
                        .allocate((&job, demand, wait, resumed), (caller, owner), hang_up)
                        .await?,
                )
            }
            Request::Attach { job, pid } => {
                allocator()?.attach(&job, pid, caller).await.map(|()| Response::Attached)?
            }
            Request::Release { job, owner } => {
                Response::Released(allocator()?.release(&job, (caller, owner)).await?)
            }
        })
    }
}
