//! What the machine can do with no library: an atomic, or half a round trip between two threads, each on a core of its own.
//!
//! It prints microseconds, for each floor that is named or else for all. `scripts/peers` shows them beside its rows.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

type Floor = fn() -> Result<f64>;

const FLOORS: [(&str, Floor); 8] = [
    ("ring_8", || ring(8)),
    ("ring_256", || ring(256)),
    ("ring_4k", || ring(4096)),
    ("timed_add", timed_add),
    ("eventfd", eventfds),
    ("tcp_sleep", || tcp(true)),
    ("tcp_spin", || tcp(false)),
    ("tcp_1m", || tcp_long(1 << 20)),
];

/// Runs `side` on two threads, as side 0 and side 1, and returns the microseconds for half a trip.
fn ping_pong(trips: u64, side: impl Fn(usize, u64) -> Result<()> + Sync) -> Result<f64> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    ensure!(cores.len() > 1, "two cores are needed");
    let run = |index: usize| {
        let mut core = CpuSet::new();
        core.set(cores[index]);
        sched_setaffinity(None, &core)?;
        let start = Instant::now();
        side(index, trips).map(|()| start.elapsed().as_secs_f64() * 1e6 / 2.0 / trips as f64)
    };
    std::thread::scope(|scope| {
        let sides = [1, 0].map(|index| scope.spawn(move || run(index)));
        let [echo, first] = sides.map(|side| side.join().expect("a side panicked"));
        echo.and(first)
    })
}

#[repr(align(64))]
#[derive(Default)]
struct Line([AtomicU64; 8]);

/// A message is copied in behind its number, which is stored last, and copied out by the side that waits for that.
fn ring(len: usize) -> Result<f64> {
    const LINES: usize = 2048;
    let rings = [(); 2].map(|()| Vec::from_iter((0..LINES).map(|_| Line::default())));
    let lines = (8 + len).div_ceil(64);
    ping_pong(200_000, |side, trips| {
        let mut message = vec![7u8; len];
        for trip in 1..=trips {
            for (direction, ring) in rings.iter().enumerate() {
                let start = trip as usize % (LINES / lines) * lines;
                let slot = &ring[start..start + lines];
                let payload = slot.as_ptr().cast::<u8>().wrapping_add(8).cast_mut();
                if direction == side {
                    // SAFETY: the slot is atomics and holds the payload. Its reader has answered the last message.
                    unsafe { payload.copy_from_nonoverlapping(message.as_ptr(), len) };
                    slot[0].0[0].store(trip, Release);
                } else {
                    while slot[0].0[0].load(Acquire) != trip {}
                    // SAFETY: as above, and the writer waits for this side's answer.
                    unsafe { payload.copy_to_nonoverlapping(message.as_mut_ptr(), len) };
                }
            }
        }
        Ok(())
    })
}

/// One fetch-add between two readings of the clock, as the command times it.
fn timed_add() -> Result<f64> {
    const COUNT: u32 = 2_000_000;
    let word = AtomicU64::new(0);
    let time = |_| {
        let start = Instant::now();
        std::hint::black_box(&word).fetch_add(1, SeqCst);
        start.elapsed().as_secs_f64()
    };
    Ok((0..COUNT).map(time).sum::<f64>() * 1e6 / f64::from(COUNT))
}

/// A call that sleeps in `epoll_wait` until `source` is readable.
fn sleeper(source: impl AsFd) -> Result<impl Fn() -> Result<()>> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&set, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    Ok(move || {
        let mut events = [std::mem::MaybeUninit::uninit()];
        Ok(epoll::wait(&set, &mut events, None).map(drop)?)
    })
}

fn eventfds() -> Result<f64> {
    let bells = [eventfd(0, EventfdFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?];
    ping_pong(10_000, |side, trips| {
        let sleep = sleeper(&bells[1 - side])?;
        for direction in (0..trips).flat_map(|_| 0..2) {
            if direction == side {
                rustix::io::write(&bells[side], &1u64.to_ne_bytes())?;
            } else {
                sleep()?;
                rustix::io::read(&bells[1 - side], &mut [0; 8])?;
            }
        }
        Ok(())
    })
}

fn socket_pair() -> Result<[TcpStream; 2]> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let sockets = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for socket in &sockets {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
    }
    Ok(sockets)
}

fn tcp(sleeps: bool) -> Result<f64> {
    let sockets = socket_pair()?;
    ping_pong(if sleeps { 10_000 } else { 30_000 }, |side, trips| {
        let mut socket = &sockets[side];
        let sleep = sleeps.then(|| sleeper(socket)).transpose()?;
        for direction in (0..trips).flat_map(|_| 0..2) {
            if direction == side {
                socket.write_all(&[7; 8])?;
                continue;
            }
            sleep.iter().try_for_each(|sleep| sleep())?;
            while let Err(error) = socket.read_exact(&mut [0; 8]) {
                ensure!(error.kind() == ErrorKind::WouldBlock, error);
            }
        }
        Ok(())
    })
}

/// Each side sends from one filled buffer and receives into another, and spins. Both start at a page, as the kernel's do.
fn tcp_long(len: usize) -> Result<f64> {
    const PAGE: usize = 4096;
    let sockets = socket_pair()?;
    ping_pong(1000, |side, trips| {
        let (mut socket, mut memory) = (&sockets[side], vec![7u8; 2 * len + PAGE]);
        let start = memory.as_ptr().align_offset(PAGE);
        let (sent, received) = memory[start..start + 2 * len].split_at_mut(len);
        for direction in (0..trips).flat_map(|_| 0..2) {
            let mut done = 0;
            while done < len {
                let sends = direction == side;
                match if sends {
                    socket.write(&sent[done..])
                } else {
                    socket.read(&mut received[done..])
                } {
                    Ok(0) => bail!("the other side has ended"),
                    Ok(count) => done += count,
                    Err(error) => ensure!(error.kind() == ErrorKind::WouldBlock, error),
                }
            }
        }
        Ok(())
    })
}

fn main() -> Result<()> {
    let mut names: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if names.is_empty() {
        names.extend(FLOORS.map(|(name, _)| name.to_owned()));
    }
    for name in names {
        let floor = FLOORS.iter().find(|(each, _)| *each == name);
        let (_, floor) = floor.with_context(|| format!("no floor is named {name}"))?;
        println!("{name:<10} {:.3}", floor()?);
    }
    Ok(())
}
