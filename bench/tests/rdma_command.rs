//! The `tagwire` binary on Soft-RoCE: clients on rxe0, servers on rxe1 at 192.0.2.2.

mod harness;

use std::process::Command;

use harness::{Ended, Folder, Process, number, run, server, tagwire};
use rustix::process::Signal;

const HOST: &str = "192.0.2.2";

/// Starts two commands from the manual, with this guest's devices and address put in.
fn as_typed(server: &str, client: &str) -> (Process, Process) {
    let (server, _) = Process::start(tagwire(&server.replace("mlx5_0", "rxe1"))).listening();
    (server, Process::start(tagwire(&client.replace("mlx5_0", "rxe0").replace("HOST", HOST))))
}

fn sizes(ended: &Ended) -> Vec<u32> {
    ended.ok().table().iter().map(|row| row[0] as u32).collect()
}

fn powers(last: u32) -> Vec<u32> {
    (1..=last).map(|power| 1 << power).collect()
}

#[test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
fn an_endless_run_on_five_connections_ends_with_a_total() {
    let (server, mut client) = as_typed(
        "send_bw --report_gbits --run_infinitely --cpu_util -d mlx5_0 -F -q 5",
        "send_bw --report_gbits --run_infinitely --cpu_util -d mlx5_0 -FD2 HOST -q 5",
    );
    client.line_with(" 65536 ");
    client.signal(Signal::INT);
    let header = ["verbs", "RoCE v2", "MTU             : 4096", "CPU_Util[%]", "Total over"];
    for (ended, device) in [(client.wait(), "rxe0"), (server.wait(), "rxe1")] {
        let rows = ended.ok().says(&header).says(&[device]).table();
        assert!(rows.len() >= 2 && rows.iter().all(|row| row.len() == 6 && row[3] > 0.0));
    }
}

#[test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
fn writes_sweep_every_size() {
    let (server, client) =
        as_typed("write_bw -a -d mlx5_0", "write_bw -a -F HOST -d mlx5_0 --report_gbits");
    assert_eq!((sizes(&client.wait()), sizes(&server.wait())), (powers(23), powers(23)));
}

#[test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
fn datagrams_sweep_up_to_the_mtu() {
    for test in ["send_bw", "send_lat"] {
        let words = format!("{test} -a -c UD -d mlx5_0 -i 1");
        let (server, client) = as_typed(&words, &format!("{words} HOST"));
        assert_eq!(sizes(client.wait().says(&["Loss[%]"])), powers(12));
        server.wait().ok();
    }
}

#[test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
fn a_verified_comparison_crosses_the_cable() {
    let folder = Folder::new("rdma-compare");
    let flags = "--transport verbs --verify -D 2 --repeat 1 -s 9,300001";
    let ended = run(&format!("compare {flags} --out {}", folder.0.display()));
    ended.ok().says(&["from rxe0 to rxe1", "RoCE v2", "NIC retry"]);
    let saved = folder.json("compare.json");
    let rows = saved["results"].as_array().unwrap();
    assert_eq!(rows.len(), 6 * 2);
    assert!(rows.iter().all(|row| row["verified"] == true && number(row, "iterations") > 0.0));
    for side in ["client_counters", "server_counters"] {
        assert!(saved["transports"][0][side]["retry_exceeded_err"].is_u64(), "{saved}");
    }
}

#[test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
fn the_wire_carries_roce_v2_with_the_traffic_class() {
    let (_server, port) = server("serve -d rxe1");
    for (flags, connection) in [("--tclass 160", "manual"), ("-R -T 160", "rdma_cm")] {
        // RC sends of both sides: their opcodes, after the UDP header, are below 6.
        let mut tcpdump = Command::new("tcpdump");
        tcpdump.args("-Z root -i roce1 -lnvt --immediate-mode -c 40 udp[8] < 6".split(' '));
        let mut capture = Process::start(tcpdump);
        capture.line_with("listening on");
        let row = run(&format!("send_lat -d rxe0 -n 50 --json {flags} -p {port} {HOST}")).row();
        assert_eq!(row["link"]["connection"], connection);
        let packets = capture.wait().ok().stdout.clone();
        // 0xa0 is DSCP 40 with no ECN bits.
        assert_eq!(packets.matches("tos 0xa0,").count(), 40, "{packets}");
        let towards =
            ["> 192.0.2.1.4791:", "> 192.0.2.2.4791:"].map(|it| packets.matches(it).count());
        assert!(towards[0] + towards[1] == 40 && !towards.contains(&0), "{packets}");
    }
}

/// Makes the first cable drop packets until this is dropped.
struct Lossy;

impl Lossy {
    fn tc(words: &str) {
        assert!(Command::new("/sbin/tc").args(words.split(' ')).status().unwrap().success());
    }

    fn new() -> Self {
        Self::tc("qdisc add dev roce0 root netem loss 5%");
        Self
    }
}

impl Drop for Lossy {
    fn drop(&mut self) {
        Self::tc("qdisc del dev roce0 root");
    }
}

#[test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
fn lost_datagrams_are_counted_and_stall_nothing() {
    let (_server, port) = server("serve -d rxe1");
    let _lossy = Lossy::new();
    for test in ["send_bw", "send_lat"] {
        let flags = format!("-c UD -d rxe0 -s 1K -n 400 --verify --json -p {port} {HOST}");
        let row = run(&format!("{test} {flags}")).row();
        assert_eq!(number(&row, "iterations") + number(&row, "lost"), 400.0);
        assert!((1.0..100.0).contains(&number(&row, "lost")), "{row}");
    }
}

#[test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
fn a_server_says_what_its_device_lacks() {
    run("send_bw -d mlx5_0").failed(1, &["mlx5_0", "rxe0, rxe1"]);
    let (server, client) = as_typed("send_bw -d mlx5_0 -i 2", "send_bw -d mlx5_0 HOST");
    client.wait().failed(1, &["rxe1", "port 2"]);
    server.wait().failed(1, &["rxe1", "port 2"]);
}
