//! Which regions are mapped by the peers on this host, and the short way for an access to one.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::blocking::off_executor;
use super::operation::Scope;
use super::turns::{self, Debt};
use crate::context::Resources;
use crate::memory::{Effect, Quota, Share, Span, StandIn};
use crate::wire::frame::Status;
use crate::wire::key::KeyFields;
use crate::{Access, Counters, Endpoint, Fallback, Key, Result};

/// A longer region is mapped only on request, since that copies it.
const UNASKED_UP_TO: usize = 2 << 20;
/// A program that exposes more regions than this in a second has each for one transfer, and would spend more
/// on mapping them than it gains.
const UNASKED_PER_SECOND: usize = 128;
/// Each holds a descriptor, so they get this share of the process's limit.
const DESCRIPTOR_SHARE: u64 = 8;
/// Each also takes two of the 65,530 mappings that Linux allows a process by default.
const UNASKED_AT_ONCE: u64 = 4096;
/// The buffer keeps its own memory meanwhile, so this is how much the process may grow.
const UNASKED_BYTES: usize = 64 << 20;
/// A longer put or get takes its turns in the driver.
const AT_ONCE_UP_TO: usize = 256 << 10;

static REGIONS: Quota = Quota::new();
static BYTES: Quota = Quota::new();

/// What it takes to map a region of `len` bytes unasked.
fn permit(context: &Resources, len: usize) -> Option<[Share; 2]> {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTOR_SHARE;
    let mut lately = context.mapped_lately.lock().unwrap_or_else(PoisonError::into_inner);
    if lately.0.elapsed() >= Duration::from_secs(1) {
        *lately = (Instant::now(), 0);
    }
    lately.1 += 1;
    if lately.1 > UNASKED_PER_SECOND {
        return None;
    }
    Some([
        REGIONS.take(1, descriptors.min(UNASKED_AT_ONCE) as usize)?,
        BYTES.take(len, UNASKED_BYTES)?,
    ])
}

/// What a mapped region has beyond another.
pub(super) struct Mapped {
    pub(super) stand_in: StandIn,
    _permit: Option<[Share; 2]>,
}

impl Mapped {
    /// Moves the bytes of a buffer, of which `span` is the only one, to pages that peers can map, if they
    /// are to. It is a fallback if that was asked for and has failed.
    pub(super) async fn new(
        context: &Resources,
        key: &KeyFields,
        span: Span,
    ) -> Result<Option<Self>, Fallback> {
        let transport = context.memory_transports().iter().find(|it| it.maps_regions());
        let is_open = key.access.contains(Access::READ) || key.access.contains(Access::WRITE);
        let Some(transport) = transport.filter(|_| is_open && key.len > 0).map(|it| it.name())
        else {
            return Ok(None);
        };
        let (asked, terms) = (key.access.contains(Access::MAPPED), key.terms());
        let is_cheap =
            key.len <= UNASKED_UP_TO && span.block().is_some_and(|it| it.backing.is_own());
        let permit = (!asked && is_cheap).then(|| permit(context, key.len)).flatten();
        if !asked && permit.is_none() {
            tracing::debug!(len = key.len, "a region is not mapped, since it lacks Access::MAPPED");
            return Ok(None);
        }
        match off_executor(key.len, move || StandIn::new(span, terms)).await {
            Ok(stand_in) => Ok(Some(Self { stand_in, _permit: permit })),
            Err(error) => {
                tracing::warn!(transport, %error, "a region cannot be mapped, so this process serves it");
                let reason = format!("cannot make shared memory: {error}");
                if asked { Err(Fallback { transport, reason }) } else { Ok(None) }
            }
        }
    }
}

impl Endpoint {
    #[inline]
    pub(super) fn put_at_once(
        &self,
        key: &Key,
        len: usize,
        write: impl FnOnce(&Span),
    ) -> Option<Option<()>> {
        self.at_once(key, Effect::Copy, len, |data, counters| {
            counters.puts += 1;
            counters.bytes_put += len as u64;
            write(data);
        })
    }

    #[inline]
    pub(super) fn get_at_once(
        &self,
        key: &Key,
        offset: usize,
        to: &Span,
        range: Range<usize>,
    ) -> Option<Option<()>> {
        self.at_once(key, Effect::Copy, range.len(), |data, counters| {
            counters.gets += 1;
            counters.bytes_got += range.len() as u64;
            to.copy_from(range.start, data, offset..offset + range.len());
        })
    }

    /// Lets other tasks have their turns, so that the driver notices a peer's death.
    #[inline(always)]
    pub(super) fn done_at_once(&self, outcome: Option<()>) -> impl Future<Output = Result<()>> {
        let refusal = || self.blame(Status::Revoked.outcome(0).expect_err("it is a refusal"));
        poll_fn(move |cx| Debt::now().poll_pay(cx, self).map(|()| outcome.ok_or_else(refusal)))
    }

    /// Makes an access of `len` bytes here and now, if the region is mapped and the endpoint is open. The
    /// caller has checked it against the key. The inner value is `None` if a revocation overtook it.
    #[inline]
    pub(super) fn at_once<T>(
        &self,
        key: &Key,
        effect: Effect,
        len: usize,
        access: impl FnOnce(&Span, &mut Counters) -> T,
    ) -> Option<Option<T>> {
        if !self.0.info.maps_regions || len > AT_ONCE_UP_TO {
            return None;
        }
        turns::count_short(len);
        self.shared().with(|core| core.access_mapped(self.0.id, key, effect, access))
    }
}
