//! Tests that succeed, and what they print.

use rustix::process::Signal;

use crate::harness::{Folder, Process, number, pair, run, server, tagwire};

const TESTS: [&str; 8] = [
    "send_bw",
    "send_lat",
    "write_bw",
    "write_lat",
    "read_bw",
    "read_lat",
    "atomic_bw",
    "atomic_lat",
];

#[test]
fn every_test_gives_a_consistent_row_on_both_sides() {
    for test in TESTS {
        let (size, bytes) = if test.starts_with("atomic") { ("", 8) } else { ("-s 3K", 3072) };
        let flags = format!("--json --transport tcp -n 300 {size}");
        let (client, server) = pair(test, "--json -n 7", &flags);
        let (row, theirs) = (client.row(), server.row());
        assert_eq!((&row["version"], &row["test"]), (&1.into(), &test.into()));
        assert_eq!((&row["transport"], &row["bytes"]), (&"tcp".into(), &bytes.into()));
        assert_eq!((&row["iterations"], &theirs["iterations"]), (&300.into(), &300.into()));
        let rate = 300.0 / number(&row, "seconds");
        assert!((number(&row, "msgs_per_s") / rate - 1.0).abs() < 1e-6, "{row}");
        let gbits = rate * f64::from(bytes) * 8.0 / 1e9;
        assert!((number(&row, "gbit_per_s") / gbits - 1.0).abs() < 1e-6, "{row}");
        assert!(number(&row, "cpu_percent") > 0.0 && number(&theirs, "cpu_percent") > 0.0);
        assert_eq!(row.get("mean_us").is_some(), test.ends_with("lat"));
        if test.ends_with("lat") {
            let times = ["min_us", "median_us", "p99_us", "max_us"].map(|it| number(&row, it));
            assert!(times[0] > 0.0 && times.is_sorted(), "{row}");
            let legs = if test == "send_lat" { 2.0 } else { 1.0 };
            assert!(number(&row, "mean_us") * legs <= 1e6 / rate, "{row}");
        }
    }
}

#[test]
fn verify_passes_on_each_transport() {
    let (_server, port) = server("serve");
    for transport in ["tcp", "shm"] {
        for test in TESTS {
            let sizes: &[&str] =
                if test.starts_with("atomic") { &["8"] } else { &["0", "1", "4099", "1500001"] };
            for size in sizes {
                let flags = format!("--verify --json --transport {transport} -s {size} -n 40");
                let row = run(&format!("{test} {flags} -p {port} localhost")).row();
                assert_eq!((&row["verified"], &row["iterations"]), (&true.into(), &40.into()));
                assert_eq!(row["transport"], transport);
            }
        }
    }
}

#[test]
fn the_table_has_perftests_columns_and_every_size() {
    let (client, server) = pair("write_bw", "-a", "-a -F -e -n 5 --report_gbits --cpu_util");
    let titles =
        ["#bytes", "#iterations", "BW peak[Gb/sec]", "BW average[Gb/sec]", "MsgRate[Mpps]"];
    client.ok().says(&titles).says(&["Transport       : shm", "CPU_Util[%]", "--no-coalesce"]);
    server.ok().says(&["BW average[MB/sec]"]);
    let (ours, theirs) = (client.table(), server.table());
    let sizes: Vec<f64> = (1..=23).map(|power| f64::from(1 << power)).collect();
    assert_eq!(ours.iter().map(|row| row[0]).collect::<Vec<_>>(), sizes);
    assert!(ours.iter().all(|row| row.len() == 6 && row[1] == 5.0 && row[2] >= row[3]));
    // perftest's MB is 2^20 bytes.
    let (gbit, rounding) = (ours[22][3], 0.006);
    assert!(
        (theirs[22][3] / 119.21 - gbit).abs() < gbit / 1000.0 + rounding,
        "{ours:?} {theirs:?}"
    );
}

#[test]
fn connections_threads_and_directions_add_up() {
    for test in ["send_bw", "write_bw", "read_bw", "atomic_bw"] {
        for verify in ["", "--verify"] {
            let flags = format!("--json --qp=5 --threads 2 --bidirectional --iters 100 {verify}");
            let (client, server) = pair(test, "", &flags);
            assert_eq!(client.row()["iterations"], 1000);
            server.ok().says(&["Bidirectional", "Connections     : 5", "Threads         : 2"]);
        }
    }
}

#[test]
fn the_clients_settings_rule_and_flags_beat_variables() {
    let (server, port) = server("read_lat --json --transport shm --spin 5");
    let mut client = tagwire(&format!("send_bw -D0.1 --no-coalesce --spin 20 -p {port} 127.0.0.1"));
    client.env("TAGWIRE_TRANSPORTS", "tcp").env("TAGWIRE_SPIN", "7us");
    Process::start(client).wait().ok().says(&["Coalescing      : OFF"]);
    let row = server.wait().row();
    assert_eq!((&row["test"], &row["transport"]), (&"send_bw".into(), &"tcp".into()));
    assert_eq!((&row["coalesce"], number(&row, "spin_us")), (&false.into(), 20.0));
    assert!(number(&row, "seconds") >= 0.1);
}

#[test]
fn ctrl_c_on_either_side_ends_an_endless_run_with_a_total() {
    for (test, on_server) in [("send_bw -b", false), ("write_bw", true), ("send_lat", false)] {
        let (server, port) = server(test);
        let flags = format!("--run_infinitely -FD0.1 --json -p {port} 127.0.0.1");
        let mut client = Process::start(tagwire(&format!("{test} {flags}")));
        client.line_with("interval");
        client.line_with("interval");
        (if on_server { &server } else { &client }).signal(Signal::INT);
        let mut rows = client.wait().ok().rows();
        let total = rows.pop().unwrap();
        assert_eq!(total["span"], "total");
        let sum: f64 = rows.iter().map(|row| number(row, "iterations")).sum();
        assert!(number(&total, "iterations") >= sum.max(1.0), "{total}");
        assert_eq!(server.wait().ok().says(&["Total over"]).table().len(), rows.len() + 1);
    }
}

#[test]
fn datagrams_stop_at_the_longest_and_show_their_loss() {
    for test in ["send_bw", "send_lat"] {
        let (client, server) = pair(test, "-a -c UD", "-a -c UD -n 200 --verify --json");
        server.ok().says(&["Loss[%]", "Connection type : UD"]);
        let rows = client.ok().rows();
        assert!((10..16).contains(&rows.len()), "{rows:?}");
        for row in rows {
            assert_eq!(number(&row, "iterations") + number(&row, "lost"), 200.0, "{row}");
        }
    }
    pair("send_bw", "", "-c UD -s 64K --transport tcp").0.failed(1, &["at most", "lower -s"]);
}

#[test]
fn the_report_is_saved_with_its_version() {
    let folder = Folder::new("out-json");
    let (_server, port) = server("read_bw");
    let mut client = tagwire(&format!("read_bw -n 9 --out_json -p {port} 127.0.0.1"));
    client.current_dir(&folder.0);
    Process::start(client).wait().ok().says(&["#bytes"]);
    let saved = folder.json("perftest_out.json");
    assert_eq!((&saved["version"], &saved["results"][0]["iterations"]), (&1.into(), &9.into()));
}

#[test]
fn the_server_listens_on_ipv6_where_the_host_has_it() {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let (_server, port) = server("serve");
    for host in if has_ipv6 { &["::1", "[::1]", "127.0.0.1"][..] } else { &["127.0.0.1"] } {
        run(&format!("send_lat -n 5 --transport tcp -p {port} {host}")).ok();
    }
}
