//! What operators see: the status page, `/metrics`, `/healthz` and `/readyz`.

pub mod console;
mod listener;
mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::get;
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::client::Frontend;

const WAIT_BUCKETS: &[f64] = &[0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];

/// Must come before anything registers a metric.
pub fn record_metrics() -> Result<PrometheusHandle, BuildError> {
    let metrics = PrometheusBuilder::new().set_buckets(WAIT_BUCKETS)?.install_recorder()?;
    let upkeep = metrics.clone();
    // Histograms keep every sample until this folds them in.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(metrics)
}

/// The database's health is no part of readiness: an outage would take every instance out at once.
pub async fn serve_http(
    listener: TcpListener,
    metrics: PrometheusHandle,
    is_ready: Arc<AtomicBool>,
    frontend: Arc<Frontend>,
) -> std::io::Result<()> {
    let ready = async move || {
        if is_ready.load(Relaxed) {
            (StatusCode::OK, "ready\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "warming up or shutting down\n")
        }
    };
    let routes = status::routes(frontend)
        .route("/metrics", get(async move || ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render())))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        // A connection that was kept could reach the end of its life in mid-answer.
        .layer(map_response(async |response: Response| ([(header::CONNECTION, "close")], response)));
    axum::serve(listener::Bounded::new(listener), routes).await
}
