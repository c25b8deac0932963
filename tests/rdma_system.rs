//! Faults and costs with real processes, over verbs: rxe0 connects to rxe1.

#![cfg(all(feature = "tcp", feature = "shm", feature = "verbs"))]

mod system;

use std::net::{IpAddr, Ipv4Addr};

use system::stage::Stage;

const RXE: Stage = Stage {
    transport: "verbs",
    address: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
    server_settings: "devices=rxe1",
    client_settings: "devices=rxe0",
    emulated: true,
    test: "",
};

mod rxe {
    use super::RXE;
    use super::system::{cases, common_cases, cost, mixed};

    common_cases!([#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]] RXE);
    cases! { [#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]] RXE:
        Any cost::a_thousand_endpoints_cost_ten_times_a_hundred,
        Any mixed::atomics_and_locks_hold_across_transports,
    }
}
