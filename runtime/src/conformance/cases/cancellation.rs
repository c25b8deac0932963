//! Futures that are dropped or forgotten, at each poll.

use super::*;

/// Above the budgets of [`tight`], so it moves only once a receive has matched it.
const HELD: usize = 400_000;

pub(super) async fn a_dropped_receive_puts_its_message_back_in_place(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair().await;
    for len in [SMALL, LARGE] {
        let first = begin(b.recv(TAG)).await;
        let second = begin(worker_b.recv_into(Filter::ANY, vec![0; len])).await;
        for seed in 0..3 {
            a.send(TAG, pattern(seed, len)).await.unwrap();
        }
        a.flush().await.unwrap();
        drop(first);
        drop(second);
        for seed in 0..3 {
            check(&b.recv(TAG).await.unwrap(), seed, len);
        }
    }
}

pub(super) async fn a_dropped_receive_hands_over_to_a_waiting_one(rig: Rig) {
    let pair = &rig.pair_with(tight()).await;
    for len in [SMALL, HELD] {
        let first = begin(pair.b.recv_into(TAG, vec![0; len])).await;
        // In a task of its own, so that only a wakeup makes it look again.
        let worker = pair.worker_b.clone();
        let second = tokio::spawn(async move { worker.recv(TAG).await });
        pair.a.send(TAG, pattern(1, len)).await.unwrap();
        pair.a.flush().await.unwrap();
        drop(first);
        check(&second.await.unwrap().unwrap(), 1, len);
    }
}

pub(super) async fn a_receive_dropped_at_each_poll_loses_nothing(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair_with(tight()).await;
    for (len, into) in [(SMALL, false), (SMALL, true), (HELD, false), (HELD, true)] {
        for (seed, polls) in poll_counts().enumerate() {
            a.send(TAG, pattern(seed, len)).await.unwrap();
            let mut receive = Box::pin(async {
                match into {
                    true => worker_b.recv_into(TAG, vec![0; len]).await.unwrap().1.into(),
                    false => b.recv(TAG).await.unwrap().into_bytes(),
                }
            });
            if let Some(payload) = advance(&mut receive, polls).await {
                check(&payload, seed, len);
                break;
            }
            drop(receive);
            match seed % 2 {
                0 => check(&b.recv(TAG).await.unwrap(), seed, len),
                _ => check(&b.recv_into(TAG, vec![0; len]).await.unwrap().1, seed, len),
            }
            a.flush().await.unwrap();
        }
    }
    assert!(b.probe(Filter::ANY).is_none());
}

pub(super) async fn a_send_dropped_at_each_poll_is_whole_or_absent(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair_with(tight()).await;
    for (len, matched) in [(SMALL, false), (SMALL, true), (HELD, false), (HELD, true)] {
        for (seed, polls) in poll_counts().enumerate() {
            let sending = async {
                // The send under test starts behind a full budget.
                a.send(Tag(0), pattern(0, HELD)).await.unwrap();
                let mut send = match matched {
                    true => a.send_matched(Tag(1), pattern(seed, len)).boxed(),
                    false => a.send(Tag(1), pattern(seed, len)).boxed(),
                };
                let resolved = advance(&mut send, polls).await.transpose().unwrap().is_some();
                drop(send);
                a.send(Tag(2), "end").await.unwrap();
                resolved
            };
            let receiving = async {
                check(&b.recv(Filter::ANY).await.unwrap(), 0, HELD);
                let message = b.recv(Filter::ANY).await.unwrap();
                if message.tag() == Tag(1) {
                    check(&message, seed, len);
                    assert_eq!(b.recv(Filter::ANY).await.unwrap().tag(), Tag(2));
                }
                message.tag() == Tag(1)
            };
            let (resolved, arrived) = join!(sending, receiving);
            assert!(arrived || !resolved, "a send resolved and was lost");
            assert!(!arrived || polls > 0, "a send that was never polled arrived");
            if resolved {
                break;
            }
        }
    }
}

/// Runs `future` for `polls` and then gets rid of it. True if it finished first.
async fn abandon(future: impl Future<Output = Result<()>>, polls: usize, forget: bool) -> bool {
    let mut future = Box::pin(future);
    let finished = advance(&mut future, polls).await.transpose().unwrap().is_some();
    if forget {
        std::mem::forget(future);
    }
    finished
}

/// Memory that was freed under a device would most likely be handed out again here.
async fn assert_nothing_scribbles(pair: &Pair, mut returned: Buffer, key: &Key) {
    returned.fill(0xcc);
    let mut pooled = pair.worker_a.alloc(HELD).await.unwrap();
    pooled.fill(0xcc);
    let heap = vec![0xcc; HELD];
    pair.a.get(key, 0, HELD).await.unwrap();
    pair.sync().await;
    for canary in [&returned[..], &pooled, &heap] {
        check_all(canary, 0xcc);
    }
}

pub(super) async fn an_abandoned_get_touches_no_freed_memory(rig: Rig) {
    let pair = &rig.pair().await;
    let Pair { a, worker_a, worker_b, .. } = pair;
    let source = worker_b.expose_bytes(pattern(1, HELD)).await.unwrap();
    let key = source.key();
    for forget in [false, true] {
        for polls in poll_counts().step_by(rig.fixture.slowdown.min(3)) {
            let (local, _) = expose(worker_a, HELD, Access::empty()).await;
            let gets = async {
                let many = a.get_many(key, [0..10, 5000..9000]);
                try_join!(a.get_into(key, 0, &local, 0..HELD), a.get(key, 0, HELD), many).map(drop)
            };
            let finished = abandon(gets, polls, forget).await;
            assert_nothing_scribbles(pair, local.revoke().await, key).await;
            if finished {
                break;
            }
        }
    }
}

pub(super) async fn an_abandoned_put_sends_no_freed_memory(rig: Rig) {
    let pair = &rig.pair().await;
    let Pair { a, worker_a, worker_b, .. } = pair;
    let (target, key) = expose(worker_b, 2 * HELD, BOTH).await;
    for forget in [false, true] {
        for polls in poll_counts().step_by(rig.fixture.slowdown.min(3)) {
            let local = worker_a.expose(vec![1; HELD], Access::empty()).await.unwrap();
            let puts = async {
                try_join!(a.put_from(&key, 0, &local, 0..HELD), a.put(&key, HELD, vec![1; HELD]))
                    .map(drop)
            };
            let finished = abandon(puts, polls, forget).await;
            assert_nothing_scribbles(pair, local.revoke().await, &key).await;
            assert!(!contents(&target).contains(&0xcc), "a put read memory that it had given back");
            if finished {
                check_all(&contents(&target), 1);
                break;
            }
        }
    }
}

pub(super) async fn a_forgotten_receive_or_send_harms_no_other(rig: Rig) {
    let pair = &rig.pair().await;
    let Pair { a, b, worker_b, .. } = pair;
    let (_region, key) = expose(worker_b, HELD, BOTH).await;
    for (index, polls) in poll_counts().step_by(rig.fixture.slowdown.min(3)).enumerate() {
        let tag = Tag(1000 + index as u64);
        let transfer = async {
            let receive = a.recv_into(tag, vec![0; HELD]).map_err(Error::from);
            try_join!(receive, b.send_matched(tag, pattern(index, HELD))).map(drop)
        };
        let finished = abandon(transfer, polls, true).await;
        assert_nothing_scribbles(pair, vec![0; HELD].into(), &key).await;
        if finished {
            break;
        }
    }
}

pub(super) async fn a_dropped_flush_or_atomic_confuses_no_later_one(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair().await;
    let (_region, key) = expose(worker_b, 16, BOTH).await;
    for (round, polls) in poll_counts().enumerate() {
        let both = async { try_join!(a.flush(), a.swap(&key, 8, u64::MAX)).map(drop) };
        let finished = abandon(both, polls, false).await;
        assert_eq!(a.fetch_add(&key, 0, 1u64).await.unwrap(), round as u64);
        a.send(TAG, pattern(round, 70_000)).await.unwrap();
        a.flush().await.unwrap();
        check(&b.try_recv(TAG).unwrap().unwrap(), round, 70_000);
        if finished {
            break;
        }
    }
}
