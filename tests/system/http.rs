//! An unchanged HTTP stack on top of tagwire.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::TokioIo;

use super::DATA;
use super::pattern::{check, pattern};
use super::stage::Stage;

pub async fn hyper_runs_over_a_byte_stream(stage: Stage) {
    let [(_, near), (_, far)] = stage.pair("liveness=off").await;
    let mirror = service_fn(|request: Request<Incoming>| async {
        Response::builder().header("path", request.uri().path()).body(request.into_body())
    });
    let serving = server::conn::http1::Builder::new()
        .serve_connection(TokioIo::new(far.byte_stream(DATA)), mirror);
    let serving = tokio::spawn(serving);
    let (mut requests, connection) =
        client::conn::http1::handshake(TokioIo::new(near.byte_stream(DATA))).await.unwrap();
    let connection = tokio::spawn(connection);

    for (seed, len) in [0, 10, stage.amount(40 << 20, 4 << 20), 5000].into_iter().enumerate() {
        let path = format!("/{seed}");
        let request = Request::post(&path).body(Full::<Bytes>::new(pattern(seed, len))).unwrap();
        requests.ready().await.unwrap();
        let response = requests.send_request(request).await.unwrap();
        assert_eq!(response.headers()["path"], path);
        check(&response.into_body().collect().await.unwrap().to_bytes(), seed, len);
    }
    drop(requests);
    connection.await.unwrap().unwrap();
    serving.await.unwrap().unwrap();
}
