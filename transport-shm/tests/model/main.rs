//! Model checks of the real link, ring and sleep flags, over stand-ins for the system.
//!
//! loom runs each scenario under every schedule with up to the given number of preemptions, and
//! with the stale values that the memory model allows. A lost wakeup shows as a deadlock.
//! `LOOM_MAX_PREEMPTIONS` overrides the number, for a deeper and much longer search.

#![allow(dead_code, reason = "the handshake, which uses the rest, is not here")]

#[path = "../../src/flag.rs"]
mod flag;
#[path = "../../src/layout.rs"]
mod layout;
#[path = "../../src/link.rs"]
mod link;
#[path = "../../src/reader.rs"]
mod reader;
#[path = "../../src/ring/mod.rs"]
mod ring;
#[path = "../../src/width.rs"]
mod width;
#[path = "../../src/writer.rs"]
mod writer;

mod system;

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use loom::future::block_on;
use loom::thread;
use tagwire_runtime::transport::{Inbox, Link, Outbox};
use tagwire_runtime::{ErrorKind, Result};

use self::layout::SHARED_LEN;
use self::link::{CopyAgreement, RingLink};
use self::system::{datagram, doorbell, memory, process, sizes, wide};

/// The least that an outbox holds by reference.
const LOAN: usize = 1024;

fn model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(scenario);
}

/// Two links, of which the second copies from `lender` what the first lends.
fn pair(lender: Option<process::PeerProcess>) -> (RingLink, RingLink) {
    let memory = memory::SharedMemory::new(SHARED_LEN);
    let (here, there) = doorbell::pair();
    let agreement =
        |lender, lends| CopyAgreement { lender, lends, proof: Box::default(), details: Vec::new() };
    let first = RingLink::new(&memory, true, here, agreement(None, lender.is_some()));
    (first, RingLink::new(&memory, false, there, agreement(lender, false)))
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 200) as u8 + 1).collect()
}

fn packed(bytes: &[u8]) -> Outbox {
    let mut outbox = Outbox::default();
    outbox.extend(bytes);
    outbox
}

fn send(link: &mut RingLink, mut outbox: Outbox) -> Result<()> {
    block_on(poll_fn(|cx| link.poll_write(cx, &mut outbox)))
}

fn recv(link: &mut RingLink, buffer: &mut [u8]) -> Result<()> {
    let mut inbox = Inbox::new(buffer);
    block_on(poll_fn(|cx| {
        while inbox.room() > 0 {
            std::task::ready!(link.poll_read(cx, &mut inbox))?;
        }
        Poll::Ready(Ok(()))
    }))
}

fn expect(link: &mut RingLink, bytes: &[u8]) {
    let mut buffer = vec![0; bytes.len()];
    recv(link, &mut buffer).unwrap();
    assert_eq!(buffer, bytes);
}

fn idle() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

/// The links outlive the threads, since a closing doorbell would cover for a lost wakeup.
#[test]
fn a_sleeping_reader_is_woken_by_each_message() {
    model(3, || {
        let (mut a, mut b) = pair(None);
        let peer = thread::spawn(move || {
            expect(&mut b, b"ping");
            send(&mut b, packed(b"pong")).unwrap();
            b
        });
        send(&mut a, packed(b"ping")).unwrap();
        expect(&mut a, b"pong");
        peer.join().unwrap();
    });
}

#[test]
fn a_sleeping_reader_is_woken_by_a_direct_write_or_by_the_write_that_follows() {
    for more in [false, true] {
        model(3, move || {
            let (mut a, mut b) = pair(None);
            let peer = thread::spawn(move || {
                assert!(a.try_write(b"a header", b"payload", more));
                if more {
                    send(&mut a, Outbox::default()).unwrap();
                }
                a
            });
            expect(&mut b, b"a headerpayload");
            peer.join().unwrap();
        });
    }
}

#[test]
fn a_writer_sleeps_on_a_full_ring_and_laps_it() {
    model(2, || {
        let (mut a, mut b) = pair(None);
        let peer = thread::spawn(move || send(&mut a, packed(&pattern(sizes::RING))).map(|()| a));
        expect(&mut b, &pattern(sizes::RING));
        peer.join().unwrap().unwrap();
    });
}

#[test]
fn bytes_that_are_taken_where_they_lie_are_whole_and_wake_the_writer() {
    model(2, || {
        let (mut a, mut b) = pair(None);
        let (sent, mut got) = (pattern(sizes::RING), Vec::new());
        let mut outbox = packed(&sent);
        assert!(a.poll_write(&mut idle(), &mut outbox).is_pending());
        let peer = thread::spawn(move || send(&mut a, outbox).map(|()| a));
        while let Some(next) = b.peek().filter(|it| !it.is_empty()) {
            let mut bytes = vec![0; next.len()];
            next.read(0, &mut bytes);
            b.consume(bytes.len());
            got.extend(bytes);
        }
        // No read follows until the writer has finished.
        let _a = peer.join().unwrap().unwrap();
        assert_eq!(got, sent[..got.len()]);
        expect(&mut b, &sent[got.len()..]);
    });
}

#[test]
fn a_reader_that_stops_spinning_misses_nothing() {
    model(3, || {
        let (mut a, mut b) = pair(None);
        let peer = thread::spawn(move || send(&mut a, packed(b"x")).map(|()| a));
        let mut byte = [0];
        let mut polls = [false, true].into_iter().map(|spinning| {
            b.set_spinning(spinning);
            b.poll_read(&mut idle(), &mut Inbox::new(&mut byte))
        });
        if polls.all(|poll| poll.is_pending()) {
            b.set_spinning(false);
            recv(&mut b, &mut byte).unwrap();
        }
        assert_eq!(&byte, b"x");
        peer.join().unwrap().unwrap();
    });
}

#[test]
fn a_ring_that_the_writing_half_clears_still_wakes_the_reading_half() {
    model(3, || {
        let (mut a, mut b) = pair(None);
        let peer = thread::spawn(move || send(&mut b, packed(b"x")).map(|()| b));
        let (mut byte, mut outbox) = ([0], packed(&pattern(sizes::RING)));
        block_on(poll_fn(|cx| {
            let read = a.poll_read(cx, &mut Inbox::new(&mut byte));
            assert!(a.poll_write(cx, &mut outbox).is_pending());
            read
        }))
        .unwrap();
        peer.join().unwrap().unwrap();
    });
}

#[test]
fn the_last_bytes_come_before_the_end() {
    model(3, || {
        let (mut a, mut b) = pair(None);
        let peer = thread::spawn(move || send(&mut a, packed(b"last")).unwrap());
        expect(&mut b, b"last");
        assert_eq!(recv(&mut b, &mut [0]).unwrap_err().kind(), ErrorKind::PeerLost);
        peer.join().unwrap();
    });
}

#[test]
fn a_loan_is_held_until_it_is_copied_and_then_freed() {
    model(3, || {
        let (process, outbox) = process::lend(pattern(LOAN), usize::MAX);
        let freed = process.freed.clone();
        let (mut a, mut b) = pair(Some(process));
        let peer = thread::spawn(move || {
            send(&mut a, outbox).unwrap();
            block_on(poll_fn(|cx| a.poll_flush(cx))).unwrap();
            assert!(freed.load(Relaxed));
            a
        });
        expect(&mut b, &pattern(LOAN));
        peer.join().unwrap();
    });
}

#[test]
fn a_withdrawn_loan_delivers_no_freed_memory() {
    model(3, || {
        let (process, outbox) = process::lend(pattern(LOAN), usize::MAX);
        let (mut a, mut b) = pair(Some(process));
        let peer = thread::spawn(move || send(&mut a, outbox).unwrap());
        let mut buffer = [0; LOAN];
        match recv(&mut b, &mut buffer) {
            Ok(()) => assert_eq!(buffer[..], pattern(LOAN)),
            Err(error) => assert_eq!((error.kind(), buffer), (ErrorKind::PeerLost, [0; LOAN])),
        }
        peer.join().unwrap();
    });
}

#[test]
fn a_withdrawn_run_of_loans_delivers_no_freed_memory() {
    model(2, || {
        let (process, mut outbox) = process::lend(pattern(2 * LOAN), usize::MAX);
        let (mut a, mut b) = pair(Some(process));
        assert!(a.poll_write(&mut idle(), &mut outbox).is_ready());
        let peer = thread::spawn(move || drop(a));
        let mut buffer = [0; 2 * LOAN];
        let outcome = recv(&mut b, &mut buffer);
        let arrived = buffer.iter().take_while(|&&byte| byte != 0).count();
        assert_eq!(buffer[..arrived], pattern(arrived));
        assert_eq!(outcome.is_ok(), arrived == 2 * LOAN);
        assert!(buffer[arrived..].iter().all(|&byte| byte == 0));
        peer.join().unwrap();
    });
}

#[test]
fn the_rest_of_a_refused_loan_comes_through_the_spare_ring_in_order() {
    model(1, || {
        let (process, mut outbox) = process::lend(pattern(sizes::PIECE + 60), sizes::PIECE);
        outbox.extend(b"after");
        let (mut a, mut b) = pair(Some(process));
        let peer = thread::spawn(move || {
            send(&mut a, outbox).unwrap();
            block_on(poll_fn(|cx| a.poll_flush(cx))).map(|()| a)
        });
        expect(&mut b, &[&pattern(sizes::PIECE + 60)[..], b"after"].concat());
        peer.join().unwrap().unwrap();
    });
}
