//! Hosts with several ports, of which some do not work or may not be used.

use std::collections::HashSet;
use std::time::Duration;

use tagwire_transport_verbs::devices;

use crate::rig::*;

/// Runs a script when it is dropped.
struct Undo(String);

impl Drop for Undo {
    fn drop(&mut self) {
        sh(&self.0);
    }
}

guest_tests! {
    async fn a_dead_path_gives_way_to_the_next_pair_of_ports() {
        let _outage = Netem::new("loss 100%");
        for rdma_cm in [false, true] {
            let settings = || anywhere().connect_timeout(Duration::from_secs(16)).rdma_cm(rdma_cm);
            let client = worker(settings().devices(["rxe0", "siw2"]));
            let server = worker(settings().devices(["rxe1", "siw3"]));
            let (a, b) = join(&client, &server, "127.0.0.1").await.unwrap();
            assert_eq!((a.detail("device"), b.detail("device")), ("siw2", "siw3"));
            for end in [&a, &b] {
                assert!(end.detail("choice").contains("first choice failed"), "{}", end.peer.transport());
            }
            exercise(&a, &b, 100_000).await;
        }
    }

    async fn rdma_cm_takes_the_first_pair_although_its_neighbour_is_not_known_yet() {
        sh("ip -4 neigh flush all");
        let settings = || anywhere().connect_timeout(Duration::from_secs(24)).rdma_cm(true);
        let client = worker(settings().devices(["rxe0", "siw2"]));
        let server = worker(settings().devices(["rxe1", "siw3"]));
        let (a, _b) = join(&client, &server, "127.0.0.1").await.unwrap();
        assert_eq!(a.detail("device"), "rxe0", "{}", a.peer.transport());
    }

    async fn a_lost_arp_request_fails_no_link_and_no_datagram_port() {
        let repeat_after = |ms| format!(
            "for end in 0 1; do echo {ms} >/proc/sys/net/ipv4/neigh/roce$end/retrans_time_ms; done"
        );
        // By default the request is repeated just as the kernel stops waiting, and either may come first.
        sh(&repeat_after(1500));
        let _undo = Undo(repeat_after(1000));
        let lose_the_next_request = || {
            // This chain loses the first packet on each end, and no other.
            let netem = Netem::new("loss gemodel 100% 0% 0% 100%");
            sh("ip -4 neigh flush all");
            netem
        };
        let netem = lose_the_next_request();
        let (a, b) = roce().await;
        assert!(!a.detail("choice").contains("failed"), "{}", a.peer.transport());
        exercise(&a, &b, MIB).await;
        drop(netem);
        let _netem = lose_the_next_request();
        swap_datagrams(&a, &b).await;
    }

    async fn a_path_that_drops_full_packets_one_way_gets_a_smaller_mtu() {
        for (route, rdma_cm) in [("192.0.2.2 dev roce0", false), ("192.0.2.1 dev roce1", true)] {
            sh(&format!("ip route add {route} mtu lock 1500"));
            let _undo = Undo(format!("ip route del {route}"));
            let settings = |device| on(device).connect_timeout(Duration::from_secs(16)).rdma_cm(rdma_cm);
            let (client, server) = (worker(settings("rxe0")), worker(settings("rxe1")));
            let (a, b) = join(&client, &server, "127.0.0.1").await.unwrap();
            for end in [&a, &b] {
                assert_eq!(end.detail("mtu"), "1024");
                assert!(end.detail("choice").contains("those of 4096 bytes do not"), "{}", end.peer.transport());
            }
            exercise(&a, &b, 100_000).await;
        }
    }

    async fn the_workers_of_a_context_take_equal_ports_in_turn() {
        let (context, server) = (worker(anywhere()).context(), worker(anywhere()));
        let mut used = HashSet::new();
        for _ in 0..2 {
            let (a, _b) = join(&context.worker(), &server, "127.0.0.1").await.unwrap();
            assert_eq!(a.detail("choice"), "workers take equal ports in turn");
            used.insert(a.detail("device").to_owned());
        }
        assert_eq!(used, ["rxe0", "rxe1"].map(String::from).into());
    }

    async fn a_device_that_this_user_may_not_open_is_skipped() {
        if role().is_none() {
            let node = sh("cd /sys/class/infiniband_verbs; dirname $(grep -lx rxe0 uverbs*/ibdev)");
            sh(&format!("chmod 600 /dev/infiniband/{node}"));
            let _undo = Undo(format!("chmod 666 /dev/infiniband/{node}"));
            return ChildTest::start("nobody").passes().await;
        }
        // SAFETY: the call has no preconditions.
        assert_eq!(unsafe { libc::setuid(65_534) }, 0);
        let all = devices().unwrap();
        let unusable: Vec<_> = all.iter().filter_map(|device| device.unusable()).collect();
        assert!(all.len() == 4 && matches!(unusable[..], [only] if only.contains("cannot open rxe0")));
        let (a, b) = join(&worker(anywhere()), &worker(on("rxe1")), "192.0.2.1").await.unwrap();
        exercise(&a, &b, 100).await;
    }

    async fn gids_of_another_network_namespace_are_left_out() {
        let gids = || devices().unwrap().iter().find(|it| it.name() == "rxe0").unwrap().ports()[0].gids().len();
        assert!(gids() >= 3);
        let elsewhere = std::thread::spawn(move || {
            // SAFETY: it moves only this thread, which ends here.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
            gids()
        });
        assert_eq!(elsewhere.join().unwrap(), 0);
    }
}
