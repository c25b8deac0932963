//! Which receive gets which message.

use super::*;

pub(super) async fn all_64_bits_of_a_tag_count(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair().await;
    let tags: Vec<u64> = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]).collect();
    for tag in tags.clone() {
        a.send(Tag(tag), tag.to_le_bytes().to_vec()).await.unwrap();
    }
    for tag in tags.into_iter().rev() {
        let message = b.recv(Tag(tag)).await.unwrap();
        assert_eq!((message.tag(), &message[..]), (Tag(tag), &tag.to_le_bytes()[..]));
    }
}

pub(super) async fn a_mask_takes_the_earliest_message_that_fits(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair().await;
    let high = 1 << 63;
    for (tag, len) in [(0x201, 1), (0x1ff, LARGE), (0x100, 1), (high | 0x300, 1), (0x101, 0)] {
        a.send(Tag(tag), pattern(0, len)).await.unwrap();
    }
    a.flush().await.unwrap();
    // Bits of the filter's tag outside its mask mean nothing.
    assert_eq!(b.recv(Tag(0x1aa).masked(0xf00)).await.unwrap().tag(), Tag(0x1ff));
    assert_eq!(worker_b.recv(Tag(0x100).masked(0xf00)).await.unwrap().tag(), Tag(0x100));
    assert_eq!(b.recv(Tag(high).masked(high)).await.unwrap().tag(), Tag(high | 0x300));
    assert!(b.try_recv(Tag(0x300).masked(0xf00)).unwrap().is_none());
    assert_eq!(b.recv(Tag(0x999).masked(0)).await.unwrap().tag(), Tag(0x201));
    assert_eq!(b.recv(Tag(0x101).masked(u64::MAX)).await.unwrap().tag(), Tag(0x101));
}

pub(super) async fn the_earliest_receive_wins_whatever_its_kind(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair().await;
    let filters = [Filter::from(TAG), TAG.masked(0xff), Filter::ANY];
    for first in 0..6 {
        let mut receives = Vec::new();
        for kind in (first..first + 6).map(|kind| kind % 6) {
            receives.push(match kind % 2 {
                0 => begin(b.recv(filters[kind / 2]).boxed()).await,
                _ => begin(worker_b.recv(filters[kind / 2]).boxed()).await,
            });
        }
        let lens = [SMALL, 200_000, 0, SMALL, 100_000, 1];
        for (seed, len) in lens.into_iter().enumerate() {
            a.send(TAG, pattern(seed, len)).await.unwrap();
        }
        for (seed, receive) in receives.into_iter().enumerate().rev() {
            check(&receive.await.unwrap(), seed, lens[seed]);
        }
    }
}

pub(super) async fn the_first_poll_fixes_the_place_in_line(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair().await;
    let made_first = b.recv(TAG);
    let polled_first = begin(b.recv(TAG)).await;
    let made_first = begin(made_first).await;
    let (late, early) = (a.send(TAG, "late"), a.send(TAG, "early"));
    early.await.unwrap();
    late.await.unwrap();
    assert_eq!(&made_first.await.unwrap()[..], b"late");
    assert_eq!(&polled_first.await.unwrap()[..], b"early");
}

/// Most of these sends wait for the budget, and small ones must not slip past large ones.
pub(super) async fn waiting_sends_keep_their_places(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair_with(tight()).await;
    let len = |seed: usize| [200_000, 1, 30_000, 0, 500][seed % 5];
    let mut waiting = Vec::new();
    for seed in 0..40 {
        let mut send = Box::pin(a.send(TAG, pattern(seed, len(seed))));
        match futures::poll!(&mut send) {
            Poll::Ready(sent) => sent.unwrap(),
            Poll::Pending => waiting.push(send),
        }
    }
    assert!(!waiting.is_empty());
    waiting.reverse();
    let receiving = async {
        for seed in 0..40 {
            check(&b.recv(TAG).await.unwrap(), seed, len(seed));
        }
    };
    join!(try_join_all(waiting), receiving).0.unwrap();
}

pub(super) async fn an_endpoint_hears_one_peer_and_a_worker_all(rig: Rig) {
    let hub = rig.hub(settings()).await;
    let (one, two) = (rig.join(&hub, settings()).await, rig.join(&hub, settings()).await);
    let mut from_two = begin(two.b.recv(Filter::ANY)).await;
    one.a.send(TAG, "one").await.unwrap();
    one.a.flush().await.unwrap();
    assert_waits(&mut from_two).await;
    assert!(two.b.probe(TAG).is_none());
    two.a.send(TAG, "two").await.unwrap();
    assert_eq!(&from_two.await.unwrap()[..], b"two");

    two.a.send(TAG, "two again").await.unwrap();
    for _ in 0..2 {
        let message = hub.worker.recv(TAG).await.unwrap();
        message.source().send(OTHER, message.to_vec()).await.unwrap();
    }
    assert_eq!(&one.a.recv(OTHER).await.unwrap()[..], b"one");
    assert_eq!(&two.a.recv(OTHER).await.unwrap()[..], b"two again");
}

/// Together the payloads exceed the receive budget, so the last ones stay with the sender.
pub(super) async fn the_last_of_2000_is_delivered_first(rig: Rig) {
    let settings = settings().receive_budget(rig.scaled(16 << 20).max(64 << 10));
    let Pair { a, b, .. } = &rig.pair_with(settings).await;
    let len = rig.scaled(12_000);
    for seed in 0..2000 {
        a.send(Tag(seed as u64), pattern(seed, len)).await.unwrap();
    }
    check(&b.recv(Tag(1999)).await.unwrap(), 1999, len);
    for seed in 0..1999 {
        check(&b.recv(Filter::ANY).await.unwrap(), seed, len);
    }
}

pub(super) async fn long_queues_match_in_reverse(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair().await;
    let count = rig.scaled(50_000);
    for tag in 0..count {
        a.send(Tag(tag as u64), pattern(tag, 8)).await.unwrap();
    }
    let mut receives = Vec::new();
    for tag in (0..count).rev() {
        check(&b.recv(Tag(tag as u64)).await.unwrap(), tag, 8);
        receives.push((tag, begin(worker_b.recv(Tag(tag as u64))).await));
    }
    for tag in 0..count {
        a.send(Tag(tag as u64), pattern(tag, 9)).await.unwrap();
    }
    for (tag, receive) in receives {
        check(&receive.await.unwrap(), tag, 9);
    }
}
