//! The cases, in one module for each group of promises, and the names that they share.

mod atomics;
mod budgets;
mod calls;
mod cancellation;
mod closing;
mod connecting;
mod context;
mod counters;
mod datagrams;
mod failure;
mod in_place;
mod isolation;
mod lifecycle;
mod list;
mod locks;
mod matching;
mod messages;
mod reentrancy;
mod refusals;
mod regions;
mod streams;
mod threads;
mod transfers;
mod waiting;

use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{BoxFuture, join_all, try_join_all};
use futures::{FutureExt, SinkExt, StreamExt, TryFutureExt, join, try_join};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::yield_now;
use tokio::time::timeout;

use super::pattern::{check, check_all, edges, fill, pattern};
use super::polling::{advance, assert_waits, begin, poll_counts, start};
use super::rig::{Pair, Rig, contents, expose, settings, tight};
use crate::{
    Access, Buffer, Config, ConfigBuilder, Endpoint, Error, ErrorKind, Filter, Key, Region, Result,
    Tag,
};

const TAG: Tag = Tag(7);
const OTHER: Tag = Tag(8);
const BOTH: Access = Access::READ.union(Access::WRITE);
/// A length that every transport sends eagerly.
const SMALL: usize = 100;
/// A length above any eager limit and any piece.
const LARGE: usize = (1 << 20) + 4321;

/// Being boxed like this, the cases compile only if every future of the API is `Send`.
pub(super) type Case = fn(Rig) -> BoxFuture<'static, ()>;

macro_rules! table {
    ([] $($group:ident { $($case:ident)* })*) => {
        const CASES: &[(&str, Case)] = &[$($((
            concat!(stringify!($group), "::", stringify!($case)),
            |rig| Box::pin($group::$case(rig)),
        ),)*)*];
    };
}
crate::__conformance_cases!(table, []);

pub(super) fn find(name: &str) -> Option<Case> {
    CASES.iter().find(|(known, _)| *known == name).map(|(_, case)| *case)
}

#[track_caller]
fn fails<T>(result: Result<T>, kind: ErrorKind) -> Error {
    let Err(error) = result else { panic!("it succeeded instead of failing with {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// Mostly tiny, as the messages of a burst are.
fn length_in_burst(index: usize) -> usize {
    if index % 64 == 63 { 3000 } else { index % 40 }
}

async fn send_burst(to: Endpoint, count: usize) {
    for index in 0..count {
        to.send(TAG, pattern(index, length_in_burst(index))).await.unwrap();
    }
}

async fn receive_burst(from: Endpoint, count: usize) {
    for index in 0..count {
        check(&from.recv(TAG).await.unwrap(), index, length_in_burst(index));
    }
}
