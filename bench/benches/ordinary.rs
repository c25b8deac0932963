//! What ordinary programs do, beside the best case, between two processes.
//!
//! The `TAGWIRE_*` variables choose the transport, and both processes run this file. An argument picks the
//! rows that contain it. In brackets is a row's ratio to the first, whose own ratio shows the noise.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tagwire::{Bytes, Context, Endpoint, Filter, Message, Tag};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const DATA: Tag = Tag(1);
/// Answered once all data before it has been taken.
const MARK: Tag = Tag(2);
/// Answered at once.
const PING: Tag = Tag(4);
const RUN: Duration = Duration::from_millis(300);
const ROUNDS: usize = 7;

#[derive(Clone, Copy)]
enum Payload {
    /// One buffer from `alloc`, sent again and again.
    Pooled,
    /// A new `Vec<u8>` for each message.
    Fresh,
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    payload: Payload,
    threads: bool,
    /// Whether the sender and the receiver are spawned tasks.
    spawned: bool,
    receiver_spawned: bool,
    peers: usize,
}

fn runtime(threads: bool) -> Result<Runtime> {
    let mut builder =
        if threads { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    Ok(builder.enable_all().build()?)
}

async fn answer(peer: Endpoint, filter: Filter) {
    while let Ok(message) = peer.recv(filter).await {
        if message.tag() != DATA && peer.send(message.tag(), "").await.is_err() {
            break;
        }
    }
}

async fn serve(spawned: bool) -> Result<()> {
    let listener = tagwire::worker()?.listen("127.0.0.1:0").await?;
    println!("{}", listener.local_addr());
    loop {
        let peer = listener.accept().await?;
        tokio::spawn(answer(peer.clone(), PING.into()));
        let receiver = answer(peer, Tag(0).masked(!3));
        match spawned {
            true => drop(tokio::spawn(receiver)),
            false => receiver.await,
        }
    }
}

struct Server(Child, SocketAddr);

impl Server {
    fn start(case: Case) -> Result<Self> {
        let flags =
            [("--serve", true), ("--threads", case.threads), ("--spawned", case.receiver_spawned)];
        let mut child = Command::new(std::env::current_exe()?)
            .args(flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag)))
            .stdout(Stdio::piped())
            .spawn()?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().ok_or("no output")?).read_line(&mut line)?;
        Ok(Self(child, line.trim().parse()?))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

async fn ask(peer: &Endpoint, tag: Tag) -> Result<Message> {
    peer.send(tag, "").await?;
    Ok(peer.recv(tag).await?)
}

/// One `send().await` after another for `time`. Returns how many messages the peer took.
async fn stream(peer: Endpoint, pooled: Bytes, payload: Payload, time: Duration) -> Result<u64> {
    let batch = if pooled.len() > 4096 { 1 } else { 256 };
    let (start, mut sent) = (Instant::now(), 0u64);
    while start.elapsed() < time {
        for _ in 0..batch {
            match payload {
                Payload::Pooled => peer.send(DATA, pooled.clone()).await?,
                Payload::Fresh => peer.send(DATA, vec![7; pooled.len()]).await?,
            }
        }
        sent += batch;
    }
    ask(&peer, MARK).await.map(|_| sent)
}

/// The messages a second, after a warm-up.
async fn rate(server: SocketAddr, case: Case, size: usize) -> Result<f64> {
    let worker = tagwire::worker()?;
    let mut buffer = worker.alloc(size).await?;
    buffer.fill(7);
    let pooled: Bytes = buffer.into();
    let mut peers = Vec::new();
    for _ in 0..case.peers {
        peers.push(worker.connect(server).await?);
    }
    let run = async |time: Duration| -> Result<f64> {
        let start = Instant::now();
        let streams =
            peers.iter().map(|peer| stream(peer.clone(), pooled.clone(), case.payload, time));
        let counts: Vec<Result<u64>> = match case.spawned {
            true => streams.collect::<JoinSet<_>>().join_all().await,
            false => futures::future::join_all(streams).await,
        };
        Ok(counts.into_iter().sum::<Result<u64>>()? as f64 / start.elapsed().as_secs_f64())
    };
    run(RUN / 4).await?;
    run(RUN).await
}

/// The medians of the messages a second, and of their ratio to those of `best`. The two take turns.
fn compare(case: Case, best: Case, size: usize) -> Result<(f64, f64)> {
    let measure = |case: Case| {
        let server = Server::start(case)?;
        runtime(case.threads)?.block_on(rate(server.1, case, size))
    };
    let rounds = (0..ROUNDS).map(|_| {
        let (rate, best_rate) = (measure(case)?, measure(best)?);
        Ok((rate, rate / best_rate))
    });
    let (rates, ratios) = rounds.collect::<Result<_>>()?;
    Ok((median(rates), median(ratios)))
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Round trips of an empty message while one of 1 GiB is under way.
async fn behind_a_large_message(server: SocketAddr) -> Result<()> {
    let worker = tagwire::worker()?;
    let peer = worker.connect(server).await?;
    let mut large = worker.alloc(1 << 30).await?;
    large.fill(7);
    let (large, mut start, mut trips) = (Bytes::from(large), Instant::now(), Vec::new());
    // The first time, a virtual machine's host may have to find the receiver's pages.
    for _ in 0..2 {
        (start, trips) = (Instant::now(), Vec::new());
        peer.send(DATA, large.clone()).await?;
        peer.send(MARK, "").await?;
        while trips.is_empty() || peer.try_recv(MARK)?.is_none() {
            let sent = Instant::now();
            ask(&peer, PING).await?;
            trips.push(sent.elapsed());
        }
    }
    trips.sort();
    let [median, p99, longest] = [50, 99, 100].map(|rank| trips[(trips.len() - 1) * rank / 100]);
    println!(
        "behind 1 GiB on {}, which took {:.0?}: round trip {median:.2?}, p99 {p99:.2?}, at most {longest:.2?}",
        peer.transport().name(),
        start.elapsed()
    );
    Ok(())
}

/// The messages a second of a worker that talks to itself.
async fn to_itself(context: Context, size: usize) -> Result<f64> {
    let worker = context.worker();
    let listener = worker.listen("127.0.0.1:0").await?;
    let (near, far) = (worker.connect(listener.local_addr()).await?, listener.accept().await?);
    tokio::spawn(answer(far, Tag(0).masked(!3)));
    let (pooled, start) = (worker.alloc(size).await?.into(), Instant::now());
    Ok(stream(near, pooled, Payload::Pooled, RUN).await? as f64 / start.elapsed().as_secs_f64())
}

/// What two such workers of one context move on two threads, against one alone.
fn two_workers(size: usize) -> Result<f64> {
    let context = tagwire::context()?;
    let together = |count: usize| -> Result<f64> {
        let run = || runtime(false)?.block_on(to_itself(context.clone(), size));
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..count).map(|_| scope.spawn(run)).collect();
            threads.into_iter().map(|thread| thread.join().expect("a worker panicked")).sum()
        })
    };
    (0..ROUNDS).map(|_| Ok(together(2)? / together(1)?)).collect::<Result<_>>().map(median)
}

fn main() -> Result<()> {
    let has = |flag: &str| std::env::args().any(|word| word == flag);
    if has("--serve") {
        return runtime(has("--threads"))?.block_on(serve(has("--spawned")));
    }
    let pick = std::env::args().skip(1).find(|word| word != "--bench").unwrap_or_default();
    let best = Case {
        name: "pooled buffer, spawned task",
        payload: Payload::Pooled,
        threads: false,
        spawned: true,
        receiver_spawned: true,
        peers: 1,
    };
    println!("{:<30}{:>15}{:>15}{:>15}", "", "8 B, M/s", "4 KiB, Gb/s", "1 MiB, Gb/s");
    for case in [
        best,
        Case { name: "in the main future", spawned: false, ..best },
        Case { name: "a new Vec for each message", payload: Payload::Fresh, ..best },
        Case { name: "multi-thread scheduler", threads: true, ..best },
        Case { name: "multi-thread, main sends", threads: true, spawned: false, ..best },
        Case {
            name: "multi-thread, main receives",
            threads: true,
            receiver_spawned: false,
            ..best
        },
        Case { name: "100 busy peers", peers: 100, ..best },
    ] {
        if !case.name.contains(&pick) {
            continue;
        }
        print!("{:<30}", case.name);
        for (size, unit) in [(8, 1e-6), (4096, 4096.0 * 8e-9), (1 << 20, 1048576.0 * 8e-9)] {
            let (rate, ratio) = compare(case, best, size)?;
            print!("{:>8.1} ({ratio:.2})", rate * unit);
        }
        println!();
    }
    let name = "two workers against one";
    if name.contains(&pick) {
        let ratios = [two_workers(8)?, two_workers(4096)?, two_workers(1 << 20)?];
        println!("{name:<30}{:>14.2}x{:>14.2}x{:>14.2}x", ratios[0], ratios[1], ratios[2]);
    }
    if "behind 1 GiB".contains(&pick) {
        let server = Server::start(best)?;
        runtime(false)?.block_on(behind_a_large_message(server.1))?;
    }
    Ok(())
}
