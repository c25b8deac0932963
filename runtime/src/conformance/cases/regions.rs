//! Puts and gets that are allowed.

use super::*;

pub(super) async fn put_and_get_at_every_threshold(rig: Rig) {
    let Pair { a, worker_b, .. } = &rig.pair().await;
    let top = rig.scaled(4 << 20).ilog2().max(19);
    let (region, key) = expose(worker_b, (1 << top) + 16, BOTH).await;
    assert_eq!((key.len(), key.access()), (region.len(), BOTH));
    for (seed, len) in edges(top).into_iter().enumerate() {
        let offset = 1 + seed % 8;
        let mut around = vec![0xee; len + 2];
        region.write(offset - 1, &around).unwrap();
        a.put(&key, offset, pattern(seed, len)).await.unwrap();
        check(&a.get(&key, offset, len).await.unwrap(), seed, len);
        region.read(offset - 1, &mut around).unwrap();
        check(&around[1..=len], seed, len);
        assert_eq!((around[0], around[len + 1]), (0xee, 0xee), "beside {len} bytes");
    }
}

pub(super) async fn both_sides_put_and_get_at_once(rig: Rig) {
    let Pair { a, b, worker_a, worker_b } = &rig.pair().await;
    let (count, len) = (rig.scaled(400), 40_000);
    let (_at_a, key_a) = expose(worker_a, count * len, BOTH).await;
    let (_at_b, key_b) = expose(worker_b, count * len, BOTH).await;
    let mut transfers = Vec::new();
    for seed in 0..count {
        for (end, key) in [(a, &key_b), (b, &key_a)] {
            transfers.push(async move {
                end.put(key, seed * len, pattern(seed, len)).await.unwrap();
                check(&end.get(key, seed * len, len).await.unwrap(), seed, len);
            });
        }
    }
    join_all(transfers).await;
}

pub(super) async fn local_ranges_are_sources_and_destinations(rig: Rig) {
    let Pair { a, worker_a, worker_b, .. } = &rig.pair().await;
    for len in [0, 1, SMALL, LARGE] {
        let (remote, key) = expose(worker_b, len + 5, BOTH).await;
        let local = worker_a.expose(vec![0xee; 2 * len + 9], Access::empty()).await.unwrap();
        local.write(3, &pattern(1, len)).unwrap();
        a.put_from(&key, 5, &local, 3..3 + len).await.unwrap();
        a.get_into(&key, 5, &local, len + 7..2 * len + 7).await.unwrap();
        let local = local.revoke().await;
        check(&local[len + 7..2 * len + 7], 1, len);
        check_all(&local[len + 3..len + 7], 0xee);
        check_all(&local[2 * len + 7..], 0xee);
        let remote = remote.revoke().await;
        check_all(&remote[..5], 0);
        check(&remote[5..], 1, len);
    }
}

pub(super) async fn a_message_after_a_put_sees_its_bytes(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair().await;
    let (region, key) = expose(worker_b, LARGE, BOTH).await;
    let lens = [1, SMALL, 5000, 70_000, LARGE];
    for (seed, put_len) in lens.into_iter().flat_map(|len| [len; 5]).enumerate() {
        let writing = async {
            a.put(&key, 0, pattern(seed, put_len)).await.unwrap();
            a.send(TAG, pattern(0, lens[seed % 5] - 1)).await.unwrap();
        };
        let reading = async {
            let mut seen = vec![0; put_len];
            b.recv(TAG).await.unwrap();
            region.read(0, &mut seen).unwrap();
            check(&seen, seed, put_len);
        };
        join!(reading, writing);
    }
}

pub(super) async fn a_notice_arrives_after_its_put(rig: Rig) {
    let Pair { a, b, worker_b, .. } = &rig.pair().await;
    for (seed, len) in [0, 1, 70_000, LARGE].into_iter().enumerate() {
        let (region, key) = expose(worker_b, len, BOTH).await;
        let reading = async {
            check(&b.recv(TAG).await.unwrap(), 9, SMALL);
            check(&contents(&region), seed, len);
        };
        let put = a.put_notify(&key, 0, pattern(seed, len), TAG, pattern(9, SMALL));
        join!(reading, put).1.unwrap();
    }
}

pub(super) async fn thousands_of_scattered_blocks_take_one_await(rig: Rig) {
    let Pair { a, worker_b, .. } = &rig.pair().await;
    let (count, stride) = (rig.scaled(5000).max(1200), 256);
    let (region, key) = expose(worker_b, count * stride + LARGE, BOTH).await;
    let mut ranges: Vec<Range<usize>> = (0..count)
        .map(|index| index * 7919 % count)
        .map(|slot| slot * stride..slot * stride + slot % 200)
        .collect();
    ranges.insert(count / 2, count * stride..count * stride + LARGE);
    let (mut blocks, mut expected) = (Vec::new(), vec![0; region.len()]);
    for (seed, range) in ranges.iter().enumerate() {
        blocks.push((range.start, pattern(seed, range.len())));
        fill(seed, &mut expected[range.clone()]);
    }
    a.put_many(&key, blocks).await.unwrap();
    let got = a.get_many(&key, ranges.clone()).await.unwrap();
    assert_eq!(got.len(), ranges.len());
    for (seed, (block, range)) in got.iter().zip(ranges).enumerate() {
        check(block, seed, range.len());
    }
    assert!(contents(&region) == expected, "bytes between the blocks changed");
    a.put_many(&key, [(0, ""); 0]).await.unwrap();
    assert!(a.get_many(&key, []).await.unwrap().is_empty());
}

pub(super) async fn any_bytes_are_exposed_read_only(rig: Rig) {
    let Pair { a, b, worker_a, worker_b } = &rig.pair().await;
    // A static lies in pages that cannot be written, as a mapped file does.
    let fixed = Bytes::from_static(b"in a read-only segment");
    for bytes in [fixed, Bytes::new(), pattern(1, LARGE).slice(3..)] {
        let region = worker_b.expose_bytes(bytes.clone()).await.unwrap();
        let key = region.key();
        assert_eq!((key.access(), key.len()), (Access::READ, bytes.len()));
        assert!(a.get(key, 0, bytes.len()).await.unwrap()[..] == bytes[..]);
        fails(a.put(key, 0, "x").await, ErrorKind::Refused);
        assert!(region.write(0, b"x").is_err());

        let (copy, copy_key) = expose(worker_a, bytes.len(), BOTH).await;
        b.put_from(&copy_key, 0, &region, 0..bytes.len()).await.unwrap();
        if !bytes.is_empty() {
            assert!(b.get_into(&copy_key, 0, &region, 0..1).await.is_err());
        }
        assert!(copy.revoke().await[..] == bytes[..]);
        assert!(region.revoke().await == bytes);
    }
}

#[allow(unsafe_code)]
pub(super) async fn foreign_memory_is_exposed_in_place(rig: Rig) {
    let Pair { a, worker_b, .. } = &rig.pair().await;
    // If an assertion fails, the memory leaks instead of being freed under the region.
    let mut memory = std::mem::ManuallyDrop::new(vec![0xee_u8; LARGE + 6]);
    let start = std::ptr::NonNull::from(&mut memory[3..]).cast::<u8>();
    // SAFETY: the memory is neither used nor freed until `revoke` has returned.
    let exposing = unsafe { worker_b.expose_raw(start, LARGE, BOTH) };
    let region = exposing.await.unwrap();
    a.put(region.key(), 0, pattern(1, LARGE)).await.unwrap();
    check(&a.get(region.key(), 0, LARGE).await.unwrap(), 1, LARGE);
    region.revoke().await;
    let memory = std::mem::ManuallyDrop::into_inner(memory);
    check(&memory[3..LARGE + 3], 1, LARGE);
    assert_eq!([&memory[..3], &memory[LARGE + 3..]], [[0xee; 3]; 2]);
}

pub(super) async fn one_key_serves_peers_that_come_later(rig: Rig) {
    let hub = rig.hub(settings()).await;
    let (_region, key) = expose(&hub.worker, 5000, BOTH | Access::RELAXED_ORDERING).await;
    let first = rig.join(&hub, settings()).await;
    first.a.put(&key, 0, pattern(1, 5000)).await.unwrap();
    first.a.close().await.unwrap();
    let second = rig.join(&hub, settings()).await;
    check(&second.a.get(&key, 0, 5000).await.unwrap(), 1, 5000);
}
