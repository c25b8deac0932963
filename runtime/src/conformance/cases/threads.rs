//! Many tasks on the multi-thread scheduler.

use super::*;

pub(super) async fn tasks_share_one_endpoint_for_everything(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair_with(tight()).await;
    let (_region, key) = expose(worker_b, 6 * 100_000, BOTH).await;
    let rounds = rig.scaled(300);
    let mut tasks = Vec::new();
    for task in 0..6 {
        let (a, b, key, tag) = (a.clone(), b.clone(), key.clone(), Tag(task as u64));
        let len = move |round: usize| [8, 700, 100_000, 0, 9000][(round + task) % 5];
        tasks.push(tokio::spawn(async move {
            for round in 0..rounds {
                a.put(&key, task * 100_000, pattern(round, len(round))).await.unwrap();
                let got = a.get(&key, task * 100_000, len(round)).await.unwrap();
                a.send(tag, got).await.unwrap();
            }
        }));
        tasks.push(tokio::spawn(async move {
            for round in 0..rounds {
                check(&b.recv(tag).await.unwrap(), round, len(round));
            }
        }));
    }
    try_join_all(tasks).await.unwrap();
}

pub(super) async fn racing_and_cancelling_receivers_get_each_message_once(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair_with(tight()).await;
    let count = rig.scaled(10_000);
    let len = |seed: usize| if seed % 100 == 3 { 150_000 } else { seed % 300 };
    let mut receivers = Vec::new();
    for task in 0..4 {
        let (b, worker) = (b.clone(), worker_b.clone());
        receivers.push(tokio::spawn(async move {
            let mut seen = Vec::new();
            loop {
                if task % 2 == 0
                    && let Some(message) = advance(&mut worker.recv(Filter::ANY).boxed(), 1).await
                {
                    seen.push(message.unwrap());
                }
                match b.recv(Filter::ANY).await {
                    Ok(message) => seen.push(message),
                    Err(error) => break (seen, error),
                }
            }
        }));
    }
    for seed in 0..count {
        a.send(Tag(seed as u64), pattern(seed, len(seed))).await.unwrap();
    }
    a.close().await.unwrap();
    let mut all = Vec::new();
    for (seen, error) in try_join_all(receivers).await.unwrap() {
        assert_eq!(error.kind(), ErrorKind::Closed);
        all.extend(seen);
    }
    all.sort_by_key(|message| message.tag().0);
    assert_eq!(all.len(), count);
    for (seed, message) in all.iter().enumerate() {
        check(message, seed, len(seed));
    }
}

pub(super) async fn a_plain_thread_uses_an_endpoint_without_tokio(rig: Rig) {
    /// Parks the thread between polls, as the simplest of executors does.
    struct Unpark(std::thread::Thread);
    impl std::task::Wake for Unpark {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.unpark();
        }
    }

    let Pair { a, b, .. } = &rig.pair().await;
    let (b, (done, ended)) = (b.clone(), tokio::sync::oneshot::channel());
    std::thread::spawn(move || {
        let waker = std::sync::Arc::new(Unpark(std::thread::current())).into();
        let mut echo = Box::pin(async {
            while let Ok(message) = b.recv(TAG).await {
                b.send(TAG, message.into_bytes()).await.unwrap();
            }
        });
        while echo.poll_unpin(&mut std::task::Context::from_waker(&waker)).is_pending() {
            std::thread::park();
        }
        done.send(()).unwrap();
    });
    for len in [SMALL, LARGE, 0] {
        a.send(TAG, pattern(1, len)).await.unwrap();
        check(&a.recv(TAG).await.unwrap(), 1, len);
    }
    a.close().await.unwrap();
    ended.await.unwrap();
}

pub(super) async fn futures_outside_any_task_send_and_receive_bursts(rig: Rig) {
    let (Pair { a, b, .. }, count) = (&rig.pair().await, rig.scaled(100_000));
    let on_thread = |side: BoxFuture<'static, ()>| {
        let (runtime, (done, ended)) =
            (tokio::runtime::Handle::current(), tokio::sync::oneshot::channel());
        std::thread::spawn(move || {
            runtime.block_on(side);
            done.send(())
        });
        ended
    };
    for (from, to) in [(a, b), (b, a)] {
        let sides =
            [send_burst(from.clone(), count).boxed(), receive_burst(to.clone(), count).boxed()];
        try_join_all(sides.map(on_thread)).await.unwrap();
    }
}
