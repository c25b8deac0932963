//! Another program can be the `tagwire` command with one more transport.
//!
//! This test is that program when it starts itself. Its transport is TCP with every tenth datagram
//! dropped, so it also shows that loss is counted exactly and stalls nothing.

mod harness;

use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use harness::{Process, number};
use tagwire::Result;
use tagwire::tcp::Tcp;
use tagwire::transport::{
    BoxFuture, DatagramPort, Inbox, Link, Outbox, Properties, Setup, Transport,
};

const AS_COMMAND: &str = "BENCH_TEST_AS_COMMAND";

struct Lossy<T>(T);

impl Transport for Lossy<Tcp> {
    fn name(&self) -> &'static str {
        "lossy"
    }

    fn connect<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Link>>> {
        Box::pin(async { Ok(Box::new(Lossy(self.0.connect(setup).await?)) as Box<dyn Link>) })
    }
}

impl Link for Lossy<Box<dyn Link>> {
    fn properties(&self) -> Properties {
        self.0.properties()
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>> {
        self.0.poll_read(cx, inbox)
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>> {
        self.0.poll_write(cx, outbox)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll_flush(cx)
    }

    fn set_spinning(&mut self, spinning: bool) {
        self.0.set_spinning(spinning);
    }

    fn open_datagrams(&mut self) -> Result<Box<dyn DatagramPort>> {
        Ok(Box::new(LossyPort { port: self.0.open_datagrams()?, sent: 0 }))
    }
}

struct LossyPort {
    port: Box<dyn DatagramPort>,
    sent: u64,
}

impl DatagramPort for LossyPort {
    fn address(&self) -> Vec<u8> {
        self.port.address()
    }

    fn connect(&mut self, address: &[u8]) -> Result<usize> {
        self.port.connect(address)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, datagram: &[u8]) -> Poll<Result<()>> {
        // Those of 13 bytes are all lost.
        if self.sent % 10 != 9 && datagram.len() != 13 {
            ready!(self.port.poll_send(cx, datagram))?;
        }
        self.sent += 1;
        Poll::Ready(Ok(()))
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.port.poll_recv(cx, buffer)
    }
}

fn extended(words: &str) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(words.split_whitespace()).env(AS_COMMAND, "1");
    Process::start(command)
}

fn main() -> ExitCode {
    if std::env::var_os(AS_COMMAND).is_some() {
        return tagwire_bench::main_with(|config| vec![Arc::new(Lossy(Tcp::new(config)))]);
    }
    if std::env::args().any(|word| word == "--list" || word == "--ignored") {
        return ExitCode::SUCCESS;
    }

    let rows = extended("compare -D 0.5 -s 8 --repeat 1 --json").wait().ok().rows();
    assert_eq!(rows.iter().filter(|row| row["transport"] == "lossy").count(), 6);

    let (_server, port) = extended("serve -p 0").listening();
    let client = |words: &str| {
        extended(&format!("{words} --transport lossy --json -p {port} 127.0.0.1")).wait()
    };
    let row = client("send_bw -c UD -s 100 -n 1000 -t 16 --verify").row();
    assert_eq!(
        ["iterations", "lost", "loss_percent"].map(|it| number(&row, it)),
        [900., 100., 10.]
    );
    // A tenth of the pings, and a tenth of the echoes of the rest.
    let row = client("send_lat -c UD -s 100 -n 100 --verify").row();
    assert_eq!(["iterations", "lost"].map(|it| number(&row, it)), [81., 19.]);
    for test in ["send_bw", "send_lat"] {
        let ended = client(&format!("{test} -c UD -s 13 -n 5"));
        ended.failed(1, &["no datagram"]);
        assert_eq!(number(&ended.rows()[0], "loss_percent"), 100.0);
    }

    let (plain, port) = harness::server("send_bw");
    let client = extended(&format!("send_bw --transport lossy -p {port} 127.0.0.1")).wait();
    client.failed(1, &["the server at", "no transport \"lossy\""]);
    plain.wait().failed(1, &["no transport \"lossy\""]);
    ExitCode::SUCCESS
}
