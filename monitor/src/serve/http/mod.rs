//! Serves the metrics, `/healthz`, `/readyz` and a landing page.

mod auth;
mod settings;
mod tls;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use self::auth::BasicAuth;
pub use self::settings::WebSettings;
use super::ACCEPT_PAUSE;
use super::metrics::Metrics;

/// Past this the oldest is dropped, so that idle clients cannot keep a scrape out.
const MAX_CONNECTIONS: usize = 128;
/// A client that finds the queue full tries again only after a second.
const BACKLOG: u32 = 4096;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const IDLE_TIMEOUT: Duration = Duration::from_mins(2);
/// For a TLS handshake, and for the last answer on a connection.
const IO_TIMEOUT: Duration = Duration::from_secs(10);
/// Bounds a client that never reads, and how long a withdrawn certificate goes on working.
const CONNECTION_LIFETIME: Duration = Duration::from_mins(10);

const TEXT: &str = "text/plain; charset=utf-8";

struct Server {
    metrics: Arc<Metrics>,
    web: watch::Receiver<Arc<WebSettings>>,
    auth: BasicAuth,
}

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

pub async fn serve(
    listener: TcpListener,
    metrics: Arc<Metrics>,
    web: watch::Receiver<Arc<WebSettings>>,
) {
    let server = Arc::new(Server { metrics, web, auth: BasicAuth::new() });
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        connections.push_back(tokio::spawn(server.clone().receive(stream)));
        // A request that has already come is answered before a crowd can push it out.
        tokio::task::yield_now().await;
    }
}

impl Server {
    async fn receive(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        let web = self.web.borrow().clone();
        match &web.tls {
            Some(tls) => {
                self.serve_connection(timeout(IO_TIMEOUT, tls.accept(stream)).await??, true).await
            }
            None => self.serve_connection(stream, false).await,
        }
    }

    async fn serve_connection(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        secure: bool,
    ) -> Result<()> {
        let service = service_fn(|request| async move {
            Ok::<_, Infallible>(self.respond(request, secure).await)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(MAX_REQUEST_BYTES)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        let mut connection = pin!(connection);
        if timeout(CONNECTION_LIFETIME, connection.as_mut()).await.is_err() {
            connection.as_mut().graceful_shutdown();
            timeout(IO_TIMEOUT, connection).await??;
        }
        Ok(())
    }

    async fn respond(&self, request: Request<Incoming>, secure: bool) -> Response<String> {
        let web = self.web.borrow().clone();
        let mut response = if web.tls.is_some() && !secure {
            reply(StatusCode::FORBIDDEN, TEXT, "TLS is now required\n")
        } else if self.auth.admits(&web.users, request.headers().get(AUTHORIZATION)).await {
            self.route(&request, &web.telemetry_path)
        } else {
            let mut refusal = reply(StatusCode::UNAUTHORIZED, TEXT, "unauthorized\n");
            refusal.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic"));
            refusal
        };
        response.headers_mut().extend(web.headers.clone());
        response
    }

    fn route(&self, request: &Request<Incoming>, telemetry_path: &str) -> Response<String> {
        match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n")
            }
            path if path == telemetry_path => match self.metrics.render() {
                Ok(text) => reply(StatusCode::OK, prometheus::TEXT_FORMAT, text),
                Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error}\n")),
            },
            "/healthz" if self.metrics.is_stalled() => {
                reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "a reading of the jobs is overdue\n")
            }
            "/healthz" => reply(StatusCode::OK, TEXT, "ok\n"),
            "/readyz" if self.metrics.is_ready() => reply(StatusCode::OK, TEXT, "ready\n"),
            "/readyz" => {
                reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "the first scan has not finished\n")
            }
            "/" => {
                let (version, about) = (env!("CARGO_PKG_VERSION"), env!("CARGO_PKG_DESCRIPTION"));
                let page = format!(
                    include_str!("landing.html"),
                    version = version,
                    about = about,
                    metrics = telemetry_path
                );
                reply(StatusCode::OK, "text/html; charset=utf-8", page)
            }
            _ => reply(StatusCode::NOT_FOUND, TEXT, "not found\n"),
        }
    }
}

fn reply(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<String>,
) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
