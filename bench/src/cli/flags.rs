//! The flags of the benchmarks. Where perftest has a flag, its spelling is kept.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use tagwire::{parse_duration, parse_size};

use crate::session::plan::{LONGEST, MOST_CONNECTIONS, MOST_IN_FLIGHT, MOST_THREADS};

/// perftest's.
pub(crate) const PORT: u16 = 18515;

#[derive(Args, Debug)]
pub(crate) struct TestArgs {
    /// The server to test against. Without it, serve one client and exit
    pub(crate) host: Option<String>,
    /// Bytes per message, such as 4096, 64K or 1MiB [default: 64K; 2 for latency; 8 for atomics]
    #[arg(short, long, value_parser = parse_size)]
    pub(crate) size: Option<usize>,
    /// Run every size from 2 B to 8 MiB
    #[arg(short, long)]
    pub(crate) all: bool,
    /// Operations per connection [default: as many as fit in 1 s; 0.25 s a size with -a]
    #[arg(short = 'n', long, value_parser = value_parser!(u64).range(1..=1 << 48))]
    pub(crate) iters: Option<u64>,
    /// Run each size this long, whatever -n says
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = seconds)]
    pub(crate) duration: Option<Duration>,
    /// Run until Ctrl-C, with a row every -D seconds [default: 5]
    #[arg(long = "run_infinitely", conflicts_with = "all")]
    pub(crate) run_infinitely: bool,
    /// The most operations in flight on a connection [default: by size]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u64).range(1..=MOST_IN_FLIGHT))]
    pub(crate) tx_depth: Option<u64>,
    /// Connections, each with its own queue pairs
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=i64::from(MOST_CONNECTIONS)))]
    pub(crate) qp: u16,
    /// Spread the connections over this many workers, a thread each
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=i64::from(MOST_THREADS)))]
    pub(crate) threads: u16,
    /// Load both directions at once, and report their sum
    #[arg(short, long)]
    pub(crate) bidirectional: bool,
    /// RC is reliable; UD is unreliable datagrams, for the send tests
    #[arg(short, long, value_name = "RC|UD", default_value = "RC", value_parser = connection)]
    pub(crate) connection: Connection,
    /// Check every byte and the order. This slows the test
    #[arg(long)]
    pub(crate) verify: bool,
    /// Accepted for perftest's sake; changes nothing
    #[arg(short = 'F', long = "CPU-freq")]
    cpu_freq: bool,
    /// Accepted for perftest's sake; sleeping on events is the default
    #[arg(short, long)]
    events: bool,
    #[command(flatten)]
    pub(crate) link: LinkArgs,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    #[command(flatten)]
    pub(crate) output: OutputArgs,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Connection {
    Reliable,
    Datagram,
}

#[derive(Args, Debug, Default)]
#[command(next_help_heading = "Link")]
pub(crate) struct LinkArgs {
    /// The server's TCP port; 0 lets a server pick one
    #[arg(short, long, default_value_t = PORT)]
    pub(crate) port: u16,
    /// verbs, tcp or shm, with no fallback to one that is not listed
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(crate) transport: Vec<String>,
    /// This host's RDMA device
    #[arg(short = 'd', long = "ib-dev")]
    pub(crate) device: Option<String>,
    /// The port of the device, from 1 [default: any active one]
    #[arg(short = 'i', long = "ib-port", value_name = "PORT")]
    pub(crate) device_port: Option<u8>,
    /// This host's GID index [default: the RoCE v2 entry that routes to the peer]
    #[arg(short = 'x', long, value_name = "INDEX")]
    pub(crate) gid_index: Option<u32>,
    /// The RDMA MTU: 256, 512, 1024, 2048 or 4096 [default: the port's]
    #[arg(short, long)]
    pub(crate) mtu: Option<u32>,
    /// The most receives posted for small messages
    #[arg(short, long, value_name = "N")]
    pub(crate) rx_depth: Option<u32>,
    /// The most bytes sent inline in a work request
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES")]
    pub(crate) inline_size: Option<u32>,
    /// The service level, 0 to 15
    #[arg(short = 'S', long = "sl", value_name = "LEVEL")]
    pub(crate) service_level: Option<u8>,
    /// The traffic class, which is the IP ToS byte: 160 is DSCP 40
    #[arg(long, value_name = "BYTE", value_parser = byte)]
    pub(crate) tclass: Option<u8>,
    /// The same as --tclass, with or without -R
    #[arg(short = 'T', long, value_name = "BYTE", value_parser = byte)]
    pub(crate) tos: Option<u8>,
    /// Connect the queue pairs through rdma_cm
    #[arg(short = 'R', long = "rdma_cm")]
    pub(crate) rdma_cm: bool,
    /// Give each small message a work request or write of its own
    #[arg(long)]
    pub(crate) no_coalesce: bool,
    /// Poll this long after the last activity before sleeping
    #[arg(long, value_name = "MICROSECONDS", value_parser = microseconds)]
    pub(crate) spin: Option<Duration>,
    /// Authenticate and encrypt, with a file from `tagwire keygen` or PEM files as CA,CERT,KEY
    #[arg(long, value_name = "FILE")]
    pub(crate) tls: Option<String>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Server")]
pub(crate) struct ServerArgs {
    /// Listen on this address alone [default: all, IPv4 and IPv6]
    #[arg(long, value_name = "ADDRESS")]
    pub(crate) listen: Option<IpAddr>,
    /// The first TCP port for test connections, one per thread [default: -p if free, else any]
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    pub(crate) data_port: Option<u16>,
    /// The most memory that clients may ask for [default: 1G for serve, else half the host's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) max_memory: Option<usize>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Output")]
pub(crate) struct OutputArgs {
    /// Report bandwidth in Gb/s (10^9 bits) rather than MB/s (2^20 bytes)
    #[arg(long = "report_gbits")]
    pub(crate) report_gbits: bool,
    /// Add a column for this process's user and system time; 100 is one core
    #[arg(long = "cpu_util")]
    pub(crate) cpu_util: bool,
    /// Print a JSON object for each row, and nothing else, on stdout
    #[arg(long)]
    pub(crate) json: bool,
    /// Also save the report as JSON, in perftest_out.json
    #[arg(long = "out_json")]
    pub(crate) out_json: bool,
    /// Also save the report as JSON, in this file
    #[arg(long = "out_json_file", value_name = "FILE")]
    pub(crate) out_json_file: Option<PathBuf>,
}

#[derive(Args, Debug)]
pub(crate) struct ServeArgs {
    /// Exit when stdin ends, so that the server of a local `compare` cannot outlive it.
    #[arg(long, hide = true)]
    pub(crate) until_stdin_ends: bool,
    #[command(flatten)]
    pub(crate) link: LinkArgs,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
}

#[derive(Args, Debug)]
pub(crate) struct CompareArgs {
    /// A host that runs `tagwire serve`. Without it, both ends run here, as two processes
    pub(crate) host: Option<String>,
    /// The message sizes to sweep
    #[arg(short, long = "size", value_name = "SIZE", value_delimiter = ',')]
    #[arg(value_parser = parse_size, default_value = "8,64,512,4K,64K,1M")]
    pub(crate) sizes: Vec<usize>,
    /// About how long the whole run takes
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = seconds, default_value = "60")]
    pub(crate) duration: Duration,
    /// How many times each point is measured
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = value_parser!(u32).range(1..=1000))]
    pub(crate) repeat: u32,
    /// Check every byte and the order. This slows the tests
    #[arg(long)]
    pub(crate) verify: bool,
    /// Write compare.json and SVG charts into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,
    /// Print a JSON object for each point, and nothing else, on stdout
    #[arg(long)]
    pub(crate) json: bool,
    /// Accepted for perftest's sake; this report is always in Gb/s
    #[arg(long = "report_gbits")]
    report_gbits: bool,
    #[command(flatten)]
    pub(crate) link: LinkArgs,
}

/// A duration in `unit`, unless it names its own.
fn duration_in(unit: &str, text: &str) -> Result<Duration, String> {
    let bare: bool = text.trim().ends_with(|last: char| last.is_ascii_digit());
    let full: String = format!("{text}{}", if bare { unit } else { "" });
    parse_duration(&full).map_err(|error| error.to_string())
}

fn seconds(text: &str) -> Result<Duration, String> {
    let duration: Duration = duration_in("s", text)?;
    match (Duration::from_millis(1)..=LONGEST).contains(&duration) {
        true => Ok(duration),
        false => Err("it must be from 1 ms to a year".to_owned()),
    }
}

fn microseconds(text: &str) -> Result<Duration, String> {
    duration_in("us", text)
}

fn byte(text: &str) -> Result<u8, &'static str> {
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.map_err(|_| "it must be a number from 0 to 255")
}

fn connection(text: &str) -> Result<Connection, &'static str> {
    match text.to_uppercase().as_str() {
        "RC" => Ok(Connection::Reliable),
        "UD" => Ok(Connection::Datagram),
        _ => Err("only RC and UD are supported"),
    }
}
