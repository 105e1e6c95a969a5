//! The status page. Its script draws what `/metrics` says, so all that is served here is its files and the shapes.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use serde_json::{Value, json};

use crate::client::Frontend;
use crate::pool::Pools;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/status/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/status/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/status/page.js", SCRIPT, include_str!("page.js")),
    ("/status/draw.js", SCRIPT, include_str!("draw.js")),
    ("/status/figures.js", SCRIPT, include_str!("figures.js")),
];
const MAX_SHAPES: usize = 500;

pub fn routes(frontend: Arc<Frontend>) -> Router {
    let shapes = async move || {
        // It looks at every shape, which must not hold up the clients on this thread.
        let listed = tokio::task::spawn_blocking(move || busiest_shapes(&frontend.pools).to_string()).await;
        listed.map(|body| (headers("application/json"), body)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    FILES.into_iter().fold(Router::new().route("/status/shapes", get(shapes)), |routes, (path, kind, body)| {
        routes.route(path, get(async move || (headers(kind), body)))
    })
}

fn headers(kind: &'static str) -> [(header::HeaderName, &'static str); 4] {
    [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ]
}

fn busiest_shapes(pools: &Pools) -> Value {
    let rows = pools.busiest_shapes(MAX_SHAPES).into_iter().map(|(database, shape)| {
        let seconds = shape.backend_time.as_secs_f64();
        json!({"database": database, "shape": shape.label, "runs": shape.runs, "seconds": seconds})
    });
    rows.collect()
}
