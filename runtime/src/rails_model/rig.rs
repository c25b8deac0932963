//! Two endpoints joined by the model's cables, on a clock that jumps whenever all tasks wait.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::cables::{Cables, SOCKET};
use crate::driver::{self, EndpointInfo};
use crate::proto::Parameters;
use crate::rails::{Made, Order, Plan, Rails};
use crate::transport::{Route, RouteChoice, Transport};
use crate::wire::hello::Features;
use crate::{Config, Endpoint, Error, ErrorKind, RailCount, Result, TransportInfo, Worker};

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) setting: RailCount,
    pub(super) count: usize,
    pub(super) falls_back: bool,
    pub(super) send_budget: usize,
    /// Whether puts and gets, and long messages, travel as frames.
    pub(super) is_stream_only: bool,
}

pub(super) struct Rig {
    pub(super) cables: Cables,
    pub(super) workers: [Worker; 2],
    pub(super) ends: [Endpoint; 2],
}

fn info(name: &'static str) -> TransportInfo {
    TransportInfo { name, details: Vec::new(), fallbacks: Vec::new() }
}

fn made(cables: &Cables, (cable, link): (usize, usize), side: usize) -> Made {
    let address = [10, 0, 0, cable as u8].into();
    let route = Route { local: address, peer: address };
    Made { link: cables.end(link, side), transport: info("model"), route }
}

/// The connecting side names a new link, and the other takes its end and says so.
async fn make(cables: Cables, order: Order, mut tunnel: DuplexStream) -> Result<Made> {
    let broken = |cause| Error::io("the tunnel broke", cause);
    let down = || Error::new(ErrorKind::Unavailable, "the cable is down");
    let cable = match order.choice {
        _ if order.is_standby && order.choice.is_some() => SOCKET,
        Some(RouteChoice::Same(route)) => usize::from(route.local.to_string().ends_with('1')),
        Some(_) => 1,
        None => {
            let cable = tunnel.read_u8().await.map_err(broken)?.into();
            let link = tunnel.read_u32().await.map_err(broken)?.checked_sub(1).ok_or_else(down)?;
            let made = made(&cables, (cable, link as usize), 1);
            return tunnel.write_u8(1).await.map(|()| made).map_err(broken);
        }
    };
    let link = cables.connect(cable);
    tunnel.write_u8(cable as u8).await.map_err(broken)?;
    tunnel.write_u32(link.map_or(0, |link| link as u32 + 1)).await.map_err(broken)?;
    let made = made(&cables, (cable, link.ok_or_else(down)?), 0);
    let answer = tokio::time::timeout(Duration::from_secs(5), tunnel.read_u8()).await;
    answer.map_err(|_| down())?.map(|_| made).map_err(broken)
}

impl Rig {
    fn new(seed: u64, shape: Shape) -> Self {
        let cables = Cables::start(seed);
        let config =
            Config::builder().liveness(None).send_budget(shape.send_budget).build().unwrap();
        let transport: Arc<dyn Transport> = Arc::new(cables.clone());
        let workers = [(); 2].map(|()| Worker::new(config.clone(), [transport.clone()]).unwrap());
        let links = [0, SOCKET].map(|cable| (cable, cables.connect(cable).unwrap()));
        let ends = [0, 1].map(|side| {
            let Shape { setting, count, falls_back, send_budget, is_stream_only } = shape;
            let plan = Plan {
                is_initiator: side == 0,
                setting,
                count,
                has_standby: true,
                falls_back,
                send_budget,
                patience: Duration::from_secs(30),
            };
            let (for_maker, [first, standby]) =
                (cables.clone(), links.map(|it| made(&cables, it, side)));
            let rails = Rails::new(
                plan,
                first,
                Some(standby),
                Box::new(move |order, tunnel| Box::pin(make(for_maker.clone(), order, tunnel))),
            );
            let parameters = Parameters {
                name: format!("peer {}", 1 - side),
                eager_limit: 16 << 10,
                piece_len: 64 << 10,
                has_deep_queues: false,
                placement: !is_stream_only,
                max_message_len: 1 << 30,
                features: Features::SUPPORTED,
            };
            let address = ([10, 0, 0, 0], 1).into();
            let info = EndpointInfo {
                local: address,
                peer: address,
                peer_context: workers[1 - side].state().context.id,
                transport: info(if is_stream_only { "another" } else { "model" }),
                maps_regions: false,
                batch_len: 0,
                calls: 0.into(),
                datagram_ports: 0.into(),
                certificate: None,
                rails: Some(rails.board()),
            };
            Endpoint(driver::start(workers[side].state(), Box::new(rails), parameters, info, None))
        });
        Self { cables, workers, ends }
    }
}

/// Runs `test`, and names the `case` if it fails or hangs.
pub(super) fn run<T>(seed: u64, shape: Shape, case: &str, test: impl AsyncFnOnce(&Rig) -> T) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        runtime.block_on(async {
            let rig = Rig::new(seed, shape);
            let outcome = tokio::time::timeout(Duration::from_secs(600), test(&rig)).await;
            outcome.unwrap_or_else(|_| {
                panic!("it hangs: {:#?}", rig.ends.each_ref().map(Endpoint::rails))
            })
        })
    }));
    outcome.unwrap_or_else(|_| panic!("failed with seed {seed}, {shape:?}, {case}"))
}
