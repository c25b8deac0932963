//! The sizes of the rings, and the thresholds that choose a payload's path.

use std::time::Duration;

/// The ring of one direction. With the spare rings, a link shares 274 KiB.
pub(crate) const RING: usize = 128 << 10;
/// The ring of a busy direction, which lasts for several wakeups of a sleeping peer.
pub(crate) const WIDE_RING: usize = 2 << 20;
/// How many of those a process reads and writes at once.
pub(crate) const WIDE_RINGS: usize = 16;
/// A writer offers one after this many laps in which it found its ring mostly full.
pub(crate) const CROWDED_LAPS: u32 = 16;
/// It leaves that when its laps take longer than this.
pub(crate) const CALM_AFTER: Duration = Duration::from_secs(1);
/// The ring for loans that the reader could not copy. No loans are made after the first such
/// failure, so it is used once at most.
pub(crate) const SPARE_RING: usize = 8 << 10;
/// From this length on, a record is worth a wakeup and a read of its own.
pub(crate) const LARGE_RECORD: usize = 8 << 10;
/// A task that sends without pause writes at this much, so that the ring does not run dry.
pub(crate) const BATCH: usize = 16 << 10;
/// How often a spinning writer looks for room before it queues a message. That takes some microseconds.
pub(crate) const AWAITS_ROOM: usize = 512;
/// A read takes no further record once it has this much, so that the bytes are parsed while they are in the cache.
pub(crate) const ENOUGH: usize = 4 << 10;
/// A shorter payload crosses the ring faster than the kernel copies it.
pub(crate) const LEND_FROM: usize = 64 << 10;
/// Shorter pieces are lent if they are this long and together reach `LEND_FROM`, as scattered pages do.
pub(crate) const LEND_PIECES_FROM: usize = 2 << 10;
/// The most loans that one cross-process copy moves.
pub(crate) const LOANS_AT_ONCE: usize = 256;
/// The most bytes on loan, which is what a small message may have to wait behind. With less, the copy runs dry
/// while a sleeping writer wakes.
pub(crate) const MAX_LENT: usize = 2 << 20;
/// The most that one cross-process copy moves.
pub(crate) const PIECE: usize = 1 << 20;
/// The size into which the runtime cuts payloads, and so lets small messages pass.
pub(crate) const FRAME: usize = 256 << 10;
/// The longest message that is sent eagerly, before the receiver asks for it.
pub(crate) const EAGER_LIMIT: usize = 1 << 20;
/// The longest message whose answer is expected to fit one cache line.
pub(crate) const CLAIMS_UP_TO: usize = 56;
/// The longest message whose lines are all watched for.
pub(crate) const FETCHES_UP_TO: usize = 504;
