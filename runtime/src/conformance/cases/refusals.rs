//! What a key does not open.

use super::*;

pub(super) async fn wrong_rights_and_bounds_write_nothing(rig: Rig) {
    let pair = &rig.pair().await;
    let Pair { a, b, worker_a, worker_b } = pair;
    let (readable, read_key) = expose(worker_b, 1000, Access::READ).await;
    let (writable, write_key) = expose(worker_b, 1000, Access::WRITE).await;
    let (private, private_key) = expose(worker_b, 1000, Access::empty()).await;
    fails(a.put(&read_key, 0, "x").await, ErrorKind::Refused);
    fails(a.get(&write_key, 0, 1).await, ErrorKind::Refused);
    fails(a.put(&private_key, 0, "x").await, ErrorKind::Refused);
    fails(a.get(&private_key, 0, 1).await, ErrorKind::Refused);
    for (offset, len) in [(0, 1001), (999, 2), (1000, 1), (1001, 0), (usize::MAX, 2)] {
        fails(a.put(&write_key, offset, vec![1; len]).await, ErrorKind::Refused);
        fails(a.get(&read_key, offset, len).await, ErrorKind::Refused);
        assert!(writable.write(offset, &vec![1; len]).is_err());
        assert!(writable.read(offset, &mut vec![1; len]).is_err());
    }
    fails(a.get(&read_key, 1, usize::MAX).await, ErrorKind::Refused);
    let blocks = [(0, Bytes::from("fits")), (999, Bytes::from("does not"))];
    fails(a.put_many(&write_key, blocks).await, ErrorKind::Refused);
    fails(a.get_many(&read_key, [0..1, 999..1001]).await, ErrorKind::Refused);
    fails(a.put_notify(&read_key, 0, "x", TAG, "notice").await, ErrorKind::Refused);

    let local = worker_a.expose(vec![1; 10], Access::empty()).await.unwrap();
    assert!(a.put_from(&write_key, 0, &local, 5..11).await.is_err());
    assert!(a.get_into(&read_key, 0, &local, 5..11).await.is_err());
    pair.sync().await;
    assert!(b.probe(TAG).is_none(), "a refused put sent its notice");
    check_all(&contents(&local), 1);
    for region in [&readable, &writable, &private] {
        check_all(&contents(region), 0);
    }
    a.put(&write_key, 999, "x").await.unwrap();
    check_all(&a.get(&read_key, 0, 1000).await.unwrap(), 0);
}

pub(super) async fn a_revoked_key_opens_nothing_even_at_the_same_address(rig: Rig) {
    let pair = &rig.pair().await;
    let Pair { a, b, worker_b, .. } = pair;
    let (region, stale) = expose(worker_b, LARGE, BOTH).await;
    a.put(&stale, 0, pattern(1, LARGE)).await.unwrap();
    let again = worker_b.expose(region.revoke().await, BOTH).await.unwrap();
    fails(a.put(&stale, 0, pattern(2, LARGE)).await, ErrorKind::Refused);
    fails(a.get(&stale, 0, 8).await, ErrorKind::Refused);
    fails(a.put_notify(&stale, 0, "x", TAG, "notice").await, ErrorKind::Refused);
    fails(a.fetch_add(&stale, 0, 1u64).await, ErrorKind::Refused);
    fails(a.lock(&stale, 0).await, ErrorKind::Refused);
    check(&a.get(again.key(), 0, LARGE).await.unwrap(), 1, LARGE);
    pair.sync().await;
    assert!(b.probe(TAG).is_none(), "a refused put sent its notice");
}

pub(super) async fn dropping_a_region_revokes_it(rig: Rig) {
    let Pair { a, worker_b, .. } = &rig.pair().await;
    let (region, key) = expose(worker_b, 100, BOTH).await;
    a.put(&key, 0, "x").await.unwrap();
    drop(region);
    fails(a.put(&key, 0, "x").await, ErrorKind::Refused);
}

pub(super) async fn a_refusal_harms_no_message(rig: Rig) {
    let Pair { a, b, worker_a, worker_b } = &rig.pair().await;
    let (_good, key) = expose(worker_b, 100_000, BOTH).await;
    let (_back, back_key) = expose(worker_a, 100_000, BOTH).await;
    let (gone, stale) = expose(worker_b, 100, BOTH).await;
    gone.revoke().await;
    for seed in 0..3 {
        for end in [a, b] {
            end.send(TAG, pattern(seed, LARGE)).await.unwrap();
            end.send(TAG, pattern(seed, SMALL)).await.unwrap();
        }
        let (before, refused, after, opposite) = join!(
            a.put(&key, 0, pattern(seed, 100_000)),
            a.put(&stale, 0, "x"),
            a.get(&key, 0, 100_000).map_ok(drop),
            b.put(&back_key, 0, pattern(seed, 100_000)),
        );
        fails(refused, ErrorKind::Refused);
        for error in [before, after, opposite].into_iter().filter_map(Result::err) {
            assert_eq!(error.kind(), ErrorKind::Aborted, "{error}");
        }
        for end in [a, b] {
            check(&end.recv(TAG).await.unwrap(), seed, LARGE);
            check(&end.recv(TAG).await.unwrap(), seed, SMALL);
        }
        for (end, key) in [(a, &key), (b, &back_key)] {
            end.put(key, 0, pattern(seed + 9, 100_000)).await.unwrap();
            check(&end.get(key, 0, 100_000).await.unwrap(), seed + 9, 100_000);
        }
    }
}

pub(super) async fn revoking_under_fire_gives_back_quiet_memory(rig: Rig) {
    let pair = &rig.pair().await;
    let payload = pattern(1, LARGE);
    for polls in [0, 1, 3, 10, 100] {
        let (region, key) = expose(&pair.worker_b, LARGE, BOTH).await;
        let firing = async {
            loop {
                let put = pair.a.put(&key, 0, payload.clone());
                let (put, got) = join!(put, pair.a.get(&key, 0, LARGE));
                if let Ok(got) = &got {
                    let leaked = got.chunks(4096).any(|page| page == [0xcc; 4096]);
                    assert!(!leaked, "a get read memory that had been given back");
                }
                if let Err(error) = put.and(got) {
                    break error;
                }
            }
        };
        let revoking = async {
            advance(&mut std::future::pending::<()>(), polls).await;
            let mut buffer = region.revoke().await;
            buffer.fill(0xcc);
            buffer
        };
        let (error, buffer) = join!(firing, revoking);
        assert!(matches!(error.kind(), ErrorKind::Refused | ErrorKind::Aborted), "{error}");
        pair.sync().await;
        check_all(&buffer, 0xcc);
    }
}

pub(super) async fn a_key_of_another_worker_opens_nothing(rig: Rig) {
    let Pair { a, worker_a, worker_b, .. } = &rig.pair().await;
    let (theirs, _) = expose(worker_b, 100, BOTH).await;
    let (ours, our_key) = expose(worker_a, 100, BOTH).await;
    fails(a.put(&our_key, 0, "x").await, ErrorKind::Refused);
    fails(a.fetch_add(&our_key, 0, 1u32).await, ErrorKind::Refused);
    check_all(&contents(&theirs), 0);
    check_all(&contents(&ours), 0);
}

/// The initiator's own checks believe the key, so here the target has to refuse.
pub(super) async fn a_damaged_key_gains_no_rights_and_no_room(rig: Rig) {
    let pair = &rig.pair().await;
    let (region, key) = expose(&pair.worker_b, 1000, Access::READ).await;
    let packed = key.to_bytes();
    for len in 0..packed.len() {
        fails(Key::from_bytes(&packed[..len]), ErrorKind::InvalidInput);
    }
    for bit in 0..packed.len() * 8 {
        let mut damaged = packed.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        let Ok(damaged) = Key::from_bytes(&damaged) else { continue };
        if damaged.access().contains(Access::WRITE) {
            fails(pair.a.put(&damaged, 0, "x").await, ErrorKind::Refused);
            fails(pair.a.fetch_add(&damaged, 0, 1u32).await, ErrorKind::Refused);
        }
        if (1001..3000).contains(&damaged.len()) {
            fails(pair.a.get(&damaged, 1000, 1).await, ErrorKind::Refused);
        }
    }
    check_all(&contents(&region), 0);
    check_all(&pair.a.get(&key, 0, 1000).await.unwrap(), 0);
}
