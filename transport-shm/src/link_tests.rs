//! Two real links in one thread, stepped by hand, with the test free to scribble between them.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::net::{AddressFamily, SocketType, socketpair};
use tagwire_runtime::transport::{Inbox, Link, Outbox};
use tagwire_runtime::{ErrorKind, Result};

use crate::doorbell::Doorbell;
use crate::layout::{CONTROL, EXTENDED, SHARED_LEN};
use crate::link::{CopyAgreement, RingLink};
use crate::memory::{self, SharedMemory};
use crate::process::PeerProcess;
use crate::sizes::{BATCH, CALM_AFTER, CROWDED_LAPS, LEND_FROM, MAX_LENT, PIECE, RING, WIDE_RING};
use crate::socket::FLAGS;

const HEAD: usize = 12;

struct LinkPair {
    sender: RingLink,
    receiver: RingLink,
    memory: SharedMemory,
    outbox: Outbox,
    received: Vec<u8>,
    _reactor: tokio::runtime::Runtime,
}

impl LinkPair {
    fn new(lends: bool) -> Self {
        let reactor = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let _entered = reactor.enter();
        let file = memory::create(SHARED_LEN).unwrap();
        let memory = SharedMemory::map(file.as_fd(), SHARED_LEN).unwrap();
        let (here, there) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).unwrap();
        let proof = Box::new([7; 16]);
        let lender = PeerProcess::open(std::process::id() as i32, proof.as_ptr() as u64, *proof);
        let link = |initiator, socket, lender, proof| {
            let agreement = CopyAgreement { lender, lends, proof, details: Vec::new() };
            RingLink::new(&memory, initiator, Doorbell::new(socket).unwrap(), agreement)
        };
        let sender = link(true, here, None, proof);
        let receiver = link(false, there, lends.then(|| lender.unwrap()), Box::default());
        let (outbox, received) = Default::default();
        Self { sender, receiver, memory, outbox, received, _reactor: reactor }
    }

    fn write(&mut self) -> Poll<Result<()>> {
        self.sender.poll_write(&mut Context::from_waker(Waker::noop()), &mut self.outbox)
    }

    /// Offers `bytes` as a header and a payload.
    fn try_write(&mut self, bytes: &[u8], more: bool) -> bool {
        let (head, payload) = bytes.split_at(bytes.len().min(HEAD));
        self.outbox.is_empty() && self.sender.try_write(head, payload, more)
    }

    fn read(&mut self, most: usize) -> Poll<Result<()>> {
        let mut buffer = vec![0; most];
        let mut inbox = Inbox::new(&mut buffer);
        let poll = self.receiver.poll_read(&mut Context::from_waker(Waker::noop()), &mut inbox);
        let filled = inbox.filled();
        self.received.extend(&buffer[..filled]);
        poll
    }

    /// Steps both sides until neither gets further.
    fn run(&mut self, most: usize) -> Result<()> {
        loop {
            let _ = self.write()?;
            if self.read(most)?.is_pending() {
                let _ = self.write()?;
                if self.read(most)?.is_pending() {
                    return Ok(());
                }
            }
        }
    }
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (seed..seed + len).map(|index| (index ^ (index >> 8)) as u8).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_cutting_of_the_stream_gives_the_same_bytes(
        lends: bool,
        steps in prop::collection::vec(
            (prop_oneof![1..200_usize, 1..9000_usize, 1..3 * LEND_FROM], 1..RING), 1..40,
        ),
    ) {
        let (mut pair, mut sent) = (LinkPair::new(lends), Vec::new());
        for (len, most) in steps {
            let payload = pattern(len, sent.len());
            sent.extend(&payload);
            if most % 2 == 0 && pair.try_write(&payload, most % 4 == 0) {
                continue;
            }
            let payload = Bytes::from(payload);
            for piece in payload.chunks(if len % 2 == 0 { len } else { 3000 }) {
                pair.outbox.push(payload.slice_ref(piece).into());
            }
            let _ = pair.write()?;
            let _ = pair.read(most)?;
        }
        pair.run(RING)?;
        prop_assert!(pair.received == sent);
    }

    #[test]
    fn a_scribbled_header_is_an_error(word in 1_u64 << 32..(1 << 63), lends: bool) {
        let mut pair = LinkPair::new(lends);
        pair.memory.at(CONTROL).store(word, Relaxed);
        prop_assert_eq!(pair.run(RING).unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn a_record_that_passes_the_end_is_empty_or_is_an_unagreed_loan_is_an_error() {
    let padded_past_the_end = (1 | 1 << 2) << 24 | (RING as u64 - 8);
    let unoffered_move = 3 << 24 | 2;
    for word in
        [1 << 24 | RING as u64, 1 << 24, 2 << 24, 3 << 24 | 8, padded_past_the_end, unoffered_move]
    {
        let mut pair = LinkPair::new(false);
        pair.memory.at(CONTROL).store(word, Relaxed);
        pair.memory.at(CONTROL + 16).store(100, Relaxed);
        assert_eq!(pair.run(RING).unwrap_err().kind(), ErrorKind::Protocol, "{word:x}");
        assert_eq!(pair.received, []);
    }
}

#[test]
fn an_impossible_read_position_is_an_error() {
    for position in [1, 2 * RING as u64, u64::MAX] {
        let mut pair = LinkPair::new(false);
        pair.memory.at(0).store(position, Relaxed);
        pair.outbox.extend(&pattern(2 * RING, 0));
        let Poll::Ready(Err(error)) = pair.write() else { panic!("{position} was believed") };
        assert_eq!(error.kind(), ErrorKind::Protocol);
    }
}

#[test]
fn old_payload_is_never_taken_for_a_record() {
    let mut pair = LinkPair::new(false);
    // Each line of the first lap's payload looks like the record that the second lap will put there.
    let forged = |offset: usize| (((RING + offset) / 64) as u64) << 32 | 1 << 24 | 8;
    let payload: Vec<u8> = (8..1024).step_by(8).flat_map(|at| forged(at).to_ne_bytes()).collect();
    pair.outbox.extend(&payload);
    pair.run(RING).unwrap();
    for _ in 0..2 * RING / 64 {
        pair.received.clear();
        pair.outbox.extend(b"x");
        pair.run(64).unwrap();
        assert_eq!(pair.received, b"x");
    }
}

#[test]
fn only_a_sleeper_is_signalled() {
    let mut pair = LinkPair::new(true);
    let exchange = |pair: &mut LinkPair| {
        for len in [8, RING, 8, PIECE] {
            pair.outbox.push(Bytes::from(pattern(len, 0)).into());
            pair.run(RING).unwrap();
        }
        pair.sender.counters().operations + pair.receiver.counters().operations
    };
    let asleep = exchange(&mut pair);
    assert!(asleep > 0);
    pair.sender.set_spinning(true);
    pair.receiver.set_spinning(true);
    assert_eq!(exchange(&mut pair), asleep);
}

#[test]
fn a_reader_that_takes_nothing_is_lent_a_bounded_amount() {
    let mut pair = LinkPair::new(true);
    let piece = Bytes::from(pattern(PIECE, 0));
    for _ in 0..2 * MAX_LENT / PIECE {
        pair.outbox.push(piece.clone().into());
    }
    assert!(pair.write().is_pending());
    assert_eq!(pair.outbox.len(), MAX_LENT);
    pair.run(PIECE).unwrap();
    assert!(piece.is_unique(), "the loans were not let go");
}

#[test]
fn adjacent_pages_are_copied_in_one_call_and_lone_ones_cross_the_ring() {
    let pages = Bytes::from(pattern(100 * 4096, 0));
    let mut pair = LinkPair::new(true);
    pages.chunks(4096).for_each(|page| pair.outbox.push(pages.slice_ref(page).into()));
    assert!(pair.write().is_ready() && pair.read(PIECE).is_ready());
    assert!(pair.received == pages);

    pair.run(PIECE).unwrap();
    for page in pages.chunks(4096).take(20) {
        pair.outbox.extend(b"header");
        pair.outbox.push(pages.slice_ref(page).into());
    }
    assert!(pair.write().is_ready() && pages.is_unique(), "a lone page was lent");
}

#[test]
fn a_flush_does_not_cancel_the_wakeup_of_a_blocked_write() {
    let mut pair = LinkPair::new(false);
    pair.outbox.extend(&pattern(2 * RING, 0));
    assert!(pair.write().is_pending());
    assert!(pair.sender.poll_flush(&mut Context::from_waker(Waker::noop())).is_ready());
    while pair.read(RING).is_ready() {}
    assert_eq!(pair.receiver.counters().operations, 1, "the writer was not woken");
}

#[test]
fn what_was_flushed_arrives_after_the_sender_is_dropped() {
    let cx = &mut Context::from_waker(Waker::noop());
    for len in [100, LEND_FROM, PIECE] {
        let mut pair = LinkPair::new(true);
        pair.outbox.push(Bytes::from(pattern(len, 0)).into());
        pair.outbox.extend(b"end");
        assert!(pair.write().is_ready());
        while pair.sender.poll_flush(cx).is_pending() {
            let _ = pair.read(LEND_FROM);
        }
        // The other link only fills the field, so that the sender can be dropped.
        drop(std::mem::replace(&mut pair.sender, LinkPair::new(false).sender));
        while let Poll::Ready(Ok(())) = pair.read(RING) {}
        assert!(pair.received == [&pattern(len, 0)[..], b"end"].concat(), "{len} bytes");
    }
}

#[test]
fn a_message_is_never_cut_at_the_end_of_the_ring() {
    let mut pair = LinkPair::new(false);
    for len in (0..2000).map(|step| HEAD + step * 37 % 4097) {
        let sent = pattern(len, len);
        assert!(pair.try_write(&sent, false));
        let (shown, mut got) = (pair.receiver.peek().unwrap(), vec![0; len]);
        assert_eq!(shown.len(), len);
        shown.read(0, &mut got);
        pair.receiver.consume(len);
        assert!(got == sent);
    }
}

#[test]
fn a_sleeper_hears_of_a_batch_when_it_is_long_or_over() {
    let mut pair = LinkPair::new(false);
    for count in [1, BATCH / 1024] {
        pair.run(RING).unwrap();
        let rings = pair.sender.counters().operations;
        assert!((0..count).all(|_| pair.try_write(&[7; 1024], true)));
        assert_eq!(pair.sender.counters().operations, rings + u64::from(count > 1));
        assert!(pair.write().is_ready());
        assert_eq!(pair.sender.counters().operations, rings + 1);
    }
}

/// Other tests' links may hold some of the process's wide rings meanwhile, but never all.
mod widths {
    use super::*;

    /// Sends `len` bytes, and returns how many of them the link took while its reader did nothing.
    fn flood(pair: &mut LinkPair, len: usize) -> usize {
        let sent = pattern(len, len);
        pair.received.clear();
        pair.outbox.extend(&sent);
        let _ = pair.write();
        let taken = len - pair.outbox.len();
        pair.run(RING).unwrap();
        assert!(pair.received == sent);
        taken
    }

    /// Keeps filling the ring, and returns whether it has come to take twice as much.
    fn widens(pair: &mut LinkPair) -> bool {
        (0..2 * CROWDED_LAPS).any(|_| flood(pair, 2 * RING) == 2 * RING)
    }

    #[test]
    fn a_ring_widens_while_it_keeps_filling_and_narrows_after_a_calm() {
        let pair = &mut LinkPair::new(false);
        for _ in 0..2 {
            assert!(widens(pair));
            // These writes never narrow the ring, however slow the machine is.
            let held = (0..).take_while(|_| pair.try_write(&[7; 4096], false)).count() * 4096;
            assert!(held > WIDE_RING - RING);
            pair.run(RING).unwrap();
            for _ in 0..2 {
                std::thread::sleep(CALM_AFTER);
                flood(pair, 1);
            }
            assert!(flood(pair, 2 * RING) < RING);
        }
    }

    #[test]
    fn a_burst_that_is_long_past_does_not_keep_a_ring_wide() {
        let pair = &mut LinkPair::new(false);
        assert!(widens(pair));
        flood(pair, WIDE_RING);
        std::thread::sleep(2 * CALM_AFTER);
        assert!(flood(pair, 2 * RING) < RING);
    }

    #[test]
    fn a_gap_of_a_whole_lap_is_an_error() {
        let mut pair = LinkPair::new(false);
        pair.memory.at(CONTROL).store(3 << 24, Relaxed);
        assert!(
            matches!(pair.read(RING), Poll::Ready(Err(it)) if it.kind() == ErrorKind::Protocol)
        );
    }

    #[test]
    fn an_older_reader_gets_no_extended_record() {
        let pair = &mut LinkPair::new(false);
        pair.memory.at(EXTENDED).store(0, Relaxed);
        assert!(!widens(pair));
        let fits = |_: &usize| pair.try_write(&[7; 4100], false) && pair.run(RING).is_ok();
        assert!((0..RING / 4096).take_while(fits).count() < RING / 4096, "it has left a gap");
    }

    #[test]
    fn an_offer_without_memory_is_declined_and_an_endless_row_of_them_is_an_error() {
        for (offers, is_ok) in [(1, true), (100, false)] {
            let mut pair = LinkPair::new(false);
            for line in 0..offers {
                pair.memory
                    .at(CONTROL + 64 * line)
                    .store((line as u64) << 32 | 3 << 24 | 1, Relaxed);
            }
            assert_eq!(matches!(pair.read(RING), Poll::Pending), is_ok);
            assert_eq!(pair.memory.at(EXTENDED + 8).load(Relaxed), 0);
        }
    }

    #[test]
    fn what_follows_a_move_arrives_after_the_sender_is_dropped() {
        let mut pair = LinkPair::new(false);
        let (sent, lap) = (pattern(RING, 0), RING / 4);
        // The write that moves is the first after which nothing is left over.
        loop {
            pair.run(lap).unwrap();
            pair.received.clear();
            pair.outbox.extend(&sent);
            if pair.write().is_ready() {
                break;
            }
            assert!(pair.sender.counters().operations < 1000, "it never moves");
        }
        drop(std::mem::replace(&mut pair.sender, LinkPair::new(false).sender));
        while let Poll::Ready(Ok(())) = pair.read(RING) {}
        assert!(pair.received == sent);
    }
}
