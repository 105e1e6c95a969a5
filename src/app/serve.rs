//! Starts the pooler, and runs it until a signal stops it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::{FusedFuture, FutureExt};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::descriptors;
use super::shutdown::{Manner, Shutdown, drain};
use super::supervisor::{self, PidFile};
use crate::admin;
use crate::admission::Bucket;
use crate::auth::Access;
use crate::client::{Entrance, Frontend};
use crate::config::Config;
use crate::net::{Listener, Threads, bind_tcp, vital};

const ACCEPTS_PER_TURN: usize = 16;
const MEND_EVERY: Duration = Duration::from_secs(1);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub async fn run(config: Config) -> anyhow::Result<()> {
    let config = Arc::new(config);
    let ((shutdowns, orders), (changes, change_requests)) = (mpsc::channel(1), mpsc::channel(1));
    // Until they are caught, these end the process.
    let mut shutdown = Shutdown::listen(orders)?;
    let hang_up = signal(SignalKind::hangup())?;
    let (pause, resume) = (signal(SignalKind::user_defined1())?, signal(SignalKind::user_defined2())?);
    let metrics = admin::record_metrics()?;
    let limits = descriptors::client_limits(&config);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let most = config.threads.0.map_or(usize::MAX, usize::from);
    let fewest = config.min_threads.get().min(most);
    let threads = Threads::start(fewest, most.min(cores).max(fewest))?;
    let access = Access::read(&config).map_err(anyhow::Error::msg)?;
    let frontend = Arc::new(Frontend::new(
        config.clone(),
        Entrance::new(&config)?,
        access,
        threads,
        limits.clients,
        limits.connections,
    ));
    admin::console::start(frontend.clone(), changes, shutdowns);
    tokio::spawn(super::reload::serve(frontend.clone(), hang_up, change_requests));
    tokio::spawn(obey_pauses(frontend.clone(), pause, resume));

    let mut warm_up = std::pin::pin!(super::warm::warm_up(&frontend).fuse());
    if config.reuse_port {
        // Until then the port's clients are better served by the process that has it.
        tokio::select! {
            _ = shutdown.requested() => return Ok(()),
            () = &mut warm_up => {}
        }
    }
    let is_ready = Arc::new(AtomicBool::new(false));
    let mut http = JoinSet::new();
    if let Some(address) = config.http.listen {
        let listener = bind_tcp(address, config.reuse_port).with_context(|| format!("cannot listen on {address}"))?;
        tracing::info!(address = %listener.local_addr()?, "serving HTTP");
        http.spawn(admin::serve_http(listener, metrics, is_ready.clone(), frontend.clone()));
    }
    let (mut accepting, is_open) = (JoinSet::new(), watch::Sender::new(()));
    let listeners = Listener::open_all(&config)?;
    let _pid_file = config.pid_file.as_deref().map(|path| PidFile::write(path, config.reuse_port)).transpose()?;
    for listener in listeners {
        tracing::info!(address = %listener, max_clients = limits.clients, "listening");
        accepting.spawn(vital(accept_until(is_open.subscribe(), listener, frontend.clone())));
    }
    supervisor::ready();
    tokio::spawn(frontend.clone().follow_secrets());

    let warm_up = async {
        if !warm_up.is_terminated() {
            warm_up.await;
        }
        is_ready.store(true, Relaxed);
        std::future::pending().await
    };
    let manner = tokio::select! {
        manner = shutdown.requested() => manner,
        never = warm_up => never,
    };
    is_ready.store(false, Relaxed);
    supervisor::stopping();
    tracing::info!(?manner, clients = frontend.clients().len(), "shutting down");
    let config = frontend.config();
    let stop = async {
        if manner == Manner::Spread && !config.shutdown_delay.is_zero() {
            // Load balancers send clients here until they notice.
            tokio::time::sleep(config.shutdown_delay).await;
        }
        drop(is_open);
        accepting.join_all().await;
        if config.reuse_port {
            // Or probes that are meant for the successor would find this process unready.
            http.shutdown().await;
        }
        tracing::info!("stopped listening");
        drain(manner, &frontend, config.shutdown_grace).await;
    };
    shutdown.unless_hurried(stop).await;
    Ok(())
}

async fn obey_pauses(frontend: Arc<Frontend>, mut pause: Signal, mut resume: Signal) {
    loop {
        tokio::select! {
            _ = pause.recv() => {
                frontend.pools.pause(None);
                tracing::info!("pausing on USR1");
            }
            _ = resume.recv() => tracing::info!(was_paused = frontend.pools.resume(None), "resuming on USR2"),
        }
    }
}

async fn accept_until(mut is_open: watch::Receiver<()>, mut listener: Listener, frontend: Arc<Frontend>) {
    loop {
        tokio::select! {
            () = accept(&listener, &frontend) => {}
            () = tokio::time::sleep(MEND_EVERY) => listener.mend(&frontend.config()),
            _ = is_open.changed() => break,
        }
    }
    listener.close().await.into_iter().for_each(|stream| frontend.accept(stream));
}

async fn accept(listener: &Listener, frontend: &Arc<Frontend>) {
    let log = Bucket::for_log();
    for turn in (0..ACCEPTS_PER_TURN).cycle() {
        match listener.accept().await {
            Ok(stream) => frontend.accept(stream),
            Err(error) => {
                if log.take(std::time::Instant::now()).is_ok() {
                    tracing::warn!(%error, "cannot accept a connection");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
        // In a storm, established clients go between newcomers.
        if turn == 0 {
            tokio::task::yield_now().await;
        }
    }
}
