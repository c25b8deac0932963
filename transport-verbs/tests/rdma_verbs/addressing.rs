//! Devices and addresses are found with no setting.

use tagwire_runtime::ErrorKind;
use tagwire_transport_verbs::{GidType, LinkLayer, PortState, devices};

use crate::rig::*;

/// The index at which `device` has `address`.
fn index_of(device: &str, address: &str) -> Option<String> {
    let device = devices().unwrap().into_iter().find(|each| each.name() == device)?;
    let gid = device.ports()[0].gids().iter().find(|gid| gid.address() == address.parse().ok())?;
    Some(gid.index().to_string())
}

guest_tests! {
    async fn the_inventory_describes_the_guests_devices() {
        let all = devices().unwrap();
        let port = |name| &all.iter().find(|device| device.name() == name).unwrap().ports()[0];
        let rxe = port("rxe0");
        assert_eq!((rxe.state(), rxe.link_layer()), (PortState::Active, LinkLayer::Ethernet));
        assert_eq!((rxe.active_mtu(), rxe.interface(), rxe.lid()), (4096, Some("roce0"), None));
        let gid = rxe.preferred_gid().unwrap();
        assert_eq!((gid.gid_type(), gid.address()), (GidType::RoceV2, "192.0.2.1".parse().ok()));
        assert_eq!(port("siw3").interface(), Some("roce3"));
        assert_eq!(port("siw3").preferred_gid().unwrap().gid_type(), GidType::Iwarp);
    }

    async fn the_route_picks_the_device() {
        let (client, server) = (worker(anywhere()), worker(anywhere()));
        for (address, device, gid) in [
            ("192.0.2.2", "rxe1", "::ffff:192.0.2.2"),
            ("192.0.2.1", "rxe0", "::ffff:192.0.2.1"),
            ("198.51.100.2", "siw3", "200:0:3::"),
        ] {
            let (a, b) = join(&client, &server, address).await.unwrap();
            assert_eq!((b.detail("device"), b.detail("gid")), (device, gid));
            exercise(&a, &b, 100_000).await;
        }
    }

    async fn ipv6_crosses_the_cable() {
        for rdma_cm in [false, true] {
            let client = worker(on("rxe0").rdma_cm(rdma_cm));
            let (a, b) = join(&client, &worker(on("rxe1")), "2001:db8:a::2").await.unwrap();
            assert_eq!((a.detail("gid"), b.detail("gid")), ("2001:db8:a::1", "2001:db8:a::2"));
            exercise(&a, &b, MIB).await;
        }
    }

    async fn a_hello_over_loopback_still_gives_a_link() {
        for (client, server, address) in [
            (anywhere(), anywhere(), "127.0.0.1"),
            (anywhere(), anywhere(), "::1"),
            (on("rxe0"), on("rxe1"), "::1"),
            (on("siw2"), anywhere(), "127.0.0.1"),
        ] {
            let (a, b) = join(&worker(client), &worker(server), address).await.unwrap();
            exercise(&a, &b, 100_000).await;
        }
    }

    async fn an_address_is_found_past_a_hole_and_after_it_has_moved() {
        let cable = Cable::lay();
        let (client, server) = (worker(on("rxe8")), worker(on("rxe9")));
        let (_, b) = join(&client, &server, "203.0.113.2").await.unwrap();
        let first = b.detail("gid_index").to_owned();
        drop(b);

        sh("ip addr del 203.0.113.2/24 dev test1");
        until(|| index_of("rxe9", "203.0.113.2").is_none()).await;
        sh("ip addr add 203.0.113.9/32 dev test1; ip addr add 203.0.113.2/24 dev test1");
        until(|| index_of("rxe9", "203.0.113.2").is_some()).await;
        sh("ip addr del 203.0.113.9/32 dev test1");
        until(|| index_of("rxe9", "203.0.113.9").is_none()).await;

        let (a, b) = join(&client, &server, "203.0.113.2").await.unwrap();
        assert_eq!(Some(b.detail("gid_index")), index_of("rxe9", "203.0.113.2").as_deref());
        assert!(b.detail("gid_index") != first && a.detail("gid_index") == first);
        exercise(&a, &b, 100_000).await;
        drop((a, b, client, server));
        cable.remove().await;
    }

    async fn what_cannot_work_is_an_error_that_says_why() {
        for (client, words) in [
            (on("mlx5_0"), "no RDMA device is named mlx5_0; this host has rxe0, rxe1"),
            (on("rxe0").gid_index(77), "port 1 of rxe0 has no GID at index 77"),
            (on("rxe0").device_port(2), "rxe0 has no port 2"),
            (on("siw2"), "this side has iWARP (IPv4)"),
        ] {
            let error = join(&worker(client), &worker(on("rxe1")), "::1").await.err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
