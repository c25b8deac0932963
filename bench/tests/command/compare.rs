//! `tagwire compare`.

use crate::harness::{Folder, number, run, server};

#[test]
fn a_local_run_prints_tables_and_writes_results_and_charts() {
    let folder = Folder::new("compare");
    let ended = run(&format!("compare -D 1 -s 8,64K --repeat 2 --out {}", folder.0.display()));
    ended.ok().says(&["send bandwidth", "put latency", "get bandwidth", "64 KiB", "±", "CPU%"]);

    let saved = folder.json("compare.json");
    assert_eq!(saved["version"], 1);
    let transports = saved["transports"].as_array().unwrap();
    assert_eq!(transports.len(), tagwire::transports(&tagwire::Config::default()).len());
    for transport in transports {
        let name = transport["name"].as_str().unwrap();
        let rows = saved["results"].as_array().unwrap().iter();
        let count = rows.filter(|row| row["transport"] == name).count();
        if let Some(reason) = transport["skipped"].as_str() {
            assert_eq!((name, count), ("verbs", 0), "{reason}");
            ended.says(&[&format!("skipped: {reason}")]);
            continue;
        }
        assert_eq!(count, 6 * 2);
        for chart in ["bandwidth.svg", "latency.svg", "cpu.svg"] {
            let svg = std::fs::read_to_string(folder.0.join(chart)).unwrap();
            assert!(svg.contains(name) && svg.contains("64 KiB") && svg.contains("<circle"));
        }
    }
}

#[test]
fn a_run_against_serve_gives_each_points_repeats() {
    let (_server, port) = server("serve");
    let flags = format!("-D 0.5 -s 1K --transport tcp --verify --json -p {port} 127.0.0.1");
    let rows = run(&format!("compare {flags}")).ok().rows();
    assert_eq!(rows.len(), 6);
    for row in rows {
        let figure = if row.get("mean_us").is_some() { "mean_us" } else { "gbit_per_s" };
        assert_eq!(row["samples"].as_array().unwrap().len(), 3);
        assert_eq!(row["samples"][1], row[figure]);
        assert!(number(&row, "spread_percent") >= 0.0 && number(&row, "peer_cpu_percent") > 0.0);
    }
}
