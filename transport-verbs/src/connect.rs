//! Makes a link: tries pairs of addresses until one works, agrees on limits, and connects the stream's
//! queue pair.
//!
//! The connecting side says what to try, and both run the same steps on that. Every slow call to the
//! device runs on a blocking thread, and dropping the future at any point releases what was made.

use std::collections::VecDeque;
use std::sync::Arc;

use tagwire_runtime::transport::{Link, RouteChoice, Setup};
use tagwire_runtime::{Error, ErrorKind, Result};
use tokio::runtime::Handle;

use crate::device_set::{DeviceSet, DeviceSnapshot};
use crate::handshake::{Attempt, OutOfBand, Patience, SAFE_MTU, connect_queue_pair};
use crate::ibv::RegisteredPages;
use crate::inventory::GidType;
use crate::limits::{LinkParameters, QueueDepths};
use crate::link::{self, VerbsLink};
use crate::path::Path;
use crate::queues::{Member, RoutedPair};
use crate::route::{self, Candidate, LocalCandidate, Ranking};
use crate::wire::{self, AddressOffer, Choice};
use crate::{host, memlock};

const LARGEST_MTU: u32 = 4096;
/// Each of four pairs of addresses may be tried at two MTUs.
const MOST_CHOICES: usize = 8;

/// The TCP connection of the hello, as the out-of-band channel of a new link.
struct HelloChannel<'a>(&'a mut Setup);

/// When many links are made at once, each step waits its turn at the device on one side or the other.
/// So each gets the whole `connect_timeout`.
impl OutOfBand for HelloChannel<'_> {
    async fn send(&mut self, message: Vec<u8>) -> Result<()> {
        self.0.restart_deadline();
        self.0.send(&message).await
    }

    async fn recv(&mut self) -> Result<Vec<u8>> {
        let message = self.0.recv().await?;
        self.0.restart_deadline();
        Ok(message)
    }
}

/// What one side knows once the addresses have been swapped.
struct Offers<'a> {
    host: &'a Arc<DeviceSet>,
    snapshot: Arc<DeviceSnapshot>,
    locals: Vec<LocalCandidate>,
    theirs: Vec<Candidate>,
    initiator: bool,
    worker: u64,
    rdma_cm: bool,
    /// Set on the connecting side of a further rail.
    rail: Option<RouteChoice>,
}

/// A path whose stream is connected.
struct Connected {
    path: Arc<Path>,
    stream: RoutedPair,
    memory: link::StreamMemory,
}

pub(crate) async fn connect(host: &Arc<DeviceSet>, setup: &mut Setup) -> Result<Box<dyn Link>> {
    let (config, initiator, worker) = (&host.config, setup.is_initiator(), setup.worker());
    let snapshot = host.snapshot().await?;
    let locals = host.candidates(&snapshot, Some(setup.local_addr()), worker)?;
    let rail = setup.route_choice().cloned();
    let mut hello = HelloChannel(setup);
    let candidates = locals.iter().map(|local| local.candidate).collect();
    let ours = AddressOffer { rdma_cm: config.rdma_cm(), candidates };
    hello.send(ours.encode()).await?;
    let theirs = AddressOffer::decode(&hello.recv().await?)?;

    let (rdma_cm, ours, theirs) =
        (ours.rdma_cm || theirs.rdma_cm, ours.candidates, theirs.candidates);
    let offers = Offers { host, snapshot, locals, theirs, initiator, worker, rdma_cm, rail };
    let ranking = match initiator {
        true => Ranking::new(&ours, &offers.theirs, rdma_cm),
        false => Ranking::new(&offers.theirs, &ours, rdma_cm),
    };
    if ranking.attempts().is_empty() {
        return Err(route::mismatch(&ours, &offers.theirs));
    }
    let (Connected { path, stream, memory }, choice) =
        offers.try_each(&ranking, &mut hello).await?;

    // A peer that has a key must reach its region even if this side stops running now.
    let mut one_sided = None;
    if path.parameters.has_regions {
        let mut attempt = Attempt::new(&mut hello);
        let patience = Patience { answer: Some(config.connect_timeout() / 4), full_packet: None };
        let made = connect_queue_pair(&path, &mut attempt, path.one_sided_spec(), patience).await;
        one_sided = Some(attempt.conclude(made).await?);
    }
    let ports = path.local.candidate.count_ports(&ours);
    Ok(Box::new(VerbsLink::new(path, (stream, memory), one_sided, choice, ports)?))
}

impl Offers<'_> {
    /// Returns the first path that works, and why it was chosen.
    async fn try_each(
        &self,
        ranking: &Ranking<'_>,
        hello: &mut HelloChannel<'_>,
    ) -> Result<(Connected, String)> {
        let at_largest_mtu = |pair| Choice { pair, mtu: LARGEST_MTU };
        let pairs =
            self.rail.as_ref().map_or_else(|| ranking.attempts(), |it| ranking.attempts_for(it));
        let mut plan: VecDeque<_> = pairs.into_iter().map(at_largest_mtu).collect();
        let (mut failures, mut dead_pairs) = (Vec::<Error>::new(), 0);
        for _ in 0..=MOST_CHOICES {
            let next = plan.pop_front();
            let choice = match self.initiator {
                true => hello.send(wire::encode(next.as_slice())).await.map(|()| next)?,
                false => wire::decode(&hello.recv().await?, 0..=1)?.pop(),
            };
            let Some(choice) = choice else { return Err(summary(failures)) };
            if !ranking.allows(choice.pair) {
                break;
            }
            let mut attempt = Attempt::new(hello);
            let made = self.try_one(&mut attempt, choice, self.patience(dead_pairs, &plan)).await;
            let error = match attempt.conclude(made).await? {
                Ok(connected) => {
                    let reason = self.reason(ranking, choice, &failures, &connected.path);
                    return Ok((connected, reason));
                }
                Err(error) => error,
            };
            tracing::debug!(%error, "a pair of RDMA addresses does not work");
            match error.kind() {
                ErrorKind::TooLarge => plan.push_front(Choice { mtu: SAFE_MTU, ..choice }),
                _ => dead_pairs += 1,
            }
            failures.push(error);
        }
        Err(wire::violation("a choice of addresses that cannot be tried"))
    }

    /// How long each wait for the network lasts. Pairs that do not answer together get half of the timeout,
    /// so that the next transport is not long delayed. rdma_cm by itself would try for over a minute.
    fn patience(&self, dead_pairs: u32, later: &VecDeque<Choice>) -> Patience {
        let config = &self.host.config;
        let eighth = config.connect_timeout() / 8;
        let eighths = if later.is_empty() { 4u32.saturating_sub(dead_pairs).max(1) } else { 1 };
        // A full packet that was lost by chance gets the time to be sent again.
        let full_packet = (config.retry_timeout() * 3 / 2).clamp(eighth, 4 * eighth);
        Patience { answer: Some(eighths * eighth), full_packet: Some(full_packet) }
    }

    /// Why the link has this path. A path that is second best is also logged.
    fn reason(
        &self,
        ranking: &Ranking<'_>,
        choice: Choice,
        failed: &[Error],
        path: &Path,
    ) -> String {
        let Some(failure) = failed.first() else {
            let further =
                self.rail.as_ref().map(|_| "it is the best that is left for a further rail");
            return further
                .unwrap_or_else(|| ranking.reason(choice.pair, self.initiator))
                .to_owned();
        };
        let mtu = path.parameters.mtu;
        tracing::warn!(%path, mtu, %failure, "connected, but not as at first intended");
        format!("the first choice failed: {failure}")
    }

    async fn try_one(
        &self,
        attempt: &mut impl OutOfBand,
        choice: Choice,
        patience: Patience,
    ) -> Result<Connected> {
        let (host, (a, b)) = (self.host, choice.pair);
        let (own, other) = if self.initiator { (a, b) } else { (b, a) };
        let (local, peer) = (self.locals[own].clone(), self.theirs[other]);
        let rdma_cm = self.rdma_cm || peer.gid_type == GidType::Iwarp;
        let device = self.snapshot.device(local.device)?;
        let port = &self.snapshot.found[local.device].ports()[usize::from(local.port) - 1];
        let depths = QueueDepths::new(&device.limits, &host.config, port.gbps(), memlock::limit());
        let mtu = host.config.mtu().unwrap_or(LARGEST_MTU).min(choice.mtu);
        let mut ours = LinkParameters::new(&device.limits, &depths, port, mtu);
        // A key may be sent on another rail, where this one cannot hold it back until it is ready.
        ours.has_regions = !device.exposures.is_empty() || self.rail.is_some();
        ours.identity = device.identity;

        let (set, opened, worker, port) =
            (Arc::clone(host), Arc::clone(&device), self.worker, local.port);
        let prepare = move || {
            // rdma_cm takes the partition of the network interface.
            let partition = (!rdma_cm).then(|| opened.partition(port, set.config.pkey()));
            let (partition, page) = (partition.transpose()?, opened.probe_page()?);
            let target = (page.entry(0, 1).addr, RegisteredPages::rkey(page));
            let class = host::traffic_class("/sys".as_ref(), opened.name(), port);
            opened.prime()?;
            let member = Member::join(opened.queues(worker, depths.shared)?)?;
            let memory = link::StreamMemory::new(&opened, &depths)?;
            set.pins.add_device(&opened);
            Ok((partition, target, class, member, memory))
        };
        let (partition, probe_target, class, member, memory) = host.blocking(prepare).await?;
        (ours.pkey, ours.probe_target) = (partition.map_or(0, |(_, key)| key), probe_target);
        attempt.send(wire::encode(&[ours])).await?;
        let parameters = ours.agree(wire::decode_one(&attempt.recv().await?)?)?;

        let path = Arc::new(Path {
            initiator: self.initiator,
            local,
            peer,
            parameters,
            depths,
            rdma_cm,
            pkey: ours.pkey,
            traffic_class: host.config.traffic_class().or(class),
            partition: partition.map(|(index, _)| index.into()).unwrap_or_default(),
            route: Default::default(),
            member,
            runtime: Handle::current(),
            event_reader: host.event_reader(&device)?,
            device,
            host: Arc::clone(host),
        });
        tracing::debug!(%path, rdma_cm, mtu = parameters.mtu, "connecting the stream");
        let stream = connect_queue_pair(&path, attempt, path.stream_spec(), patience).await?;
        Ok(Connected { path, stream, memory })
    }
}

/// The error of a connect whose attempts have all failed.
fn summary(mut failures: Vec<Error>) -> Error {
    failures.dedup_by_key(|failure| failure.to_string());
    let texts: Vec<_> = failures.iter().map(Error::to_string).collect();
    match (failures.into_iter().next(), texts.len()) {
        (Some(only), 1) => only,
        (Some(first), _) => Error::new(first.kind(), texts.join("; then ")).caused_by(first),
        (None, _) => Error::new(ErrorKind::Unavailable, "no pair of active ports is left to try"),
    }
}
