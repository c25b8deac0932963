//! Tests over TCP through a relay that damages or slows the traffic.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::harness::{Ended, Process, number, run, tagwire};

/// Gets each piece of one direction, and its offset in the stream.
type Tap = Box<dyn FnMut(usize, &mut [u8]) + Send>;

fn untouched() -> Tap {
    Box::new(|_, _| {})
}

/// Passes one connection on to the server, which listens on 127.0.0.2.
fn relay(listener: TcpListener, port: u16, forth: Tap, back: Tap) {
    fn pump(mut from: TcpStream, mut to: TcpStream, mut tap: Tap) {
        let (mut buffer, mut offset) = ([0; 16 << 10], 0);
        to.set_nodelay(true).unwrap();
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            tap(offset, &mut buffer[..len]);
            offset += len;
            if to.write_all(&buffer[..len]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    }
    std::thread::spawn(move || {
        let client = listener.accept().unwrap().0;
        let server = TcpStream::connect(("127.0.0.2", port)).unwrap();
        let (client_too, server_too) = (client.try_clone().unwrap(), server.try_clone().unwrap());
        std::thread::spawn(move || pump(server_too, client_too, back));
        pump(client, server, forth);
    });
}

fn relayed(words: &str, forth: Tap, back: Tap) -> (Ended, Ended) {
    let [control, data] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [front, data_port] = [&control, &data].map(|it| it.local_addr().unwrap().port());
    // Holding both ports on one address keeps the system from handing them out on the other.
    let serve = format!("send_bw --listen 127.0.0.2 -p {front} --data-port {data_port}");
    let (server, port) = Process::start(tagwire(&serve)).listening();
    relay(control, port, untouched(), untouched());
    relay(data, data_port, forth, back);
    (run(&format!("{words} --transport tcp -p {front} 127.0.0.1")), server.wait())
}

/// Flips a bit well inside the first payload.
fn damage() -> Tap {
    Box::new(|offset, piece| {
        if let Some(byte) = 20_000usize.checked_sub(offset).and_then(|at| piece.get_mut(at)) {
            *byte ^= 1;
        }
    })
}

#[test]
fn verify_finds_one_flipped_bit() {
    for test in ["send_bw", "send_lat", "write_bw", "write_lat", "read_bw", "read_lat"] {
        let (forth, back) = match test {
            "read_bw" | "read_lat" | "send_lat" => (untouched(), damage()),
            _ => (damage(), untouched()),
        };
        let (client, server) = relayed(&format!("{test} --verify -s 1M -n 5"), forth, back);
        client.failed(1, &["verification failed", "byte"]);
        server.failed(1, &["verification failed", "byte"]);
    }
    relayed("send_bw -s 1M -n 5", damage(), untouched()).0.ok();
}

#[test]
fn a_slow_receiver_is_credited_only_with_what_it_got() {
    for words in ["send_bw -s 64", "send_bw -s 64K -t 2000", "write_bw -s 64K"] {
        let passed = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&passed);
        // At most 4 MB/s, where the send budget alone would swallow 128 MiB at once.
        let slow: Tap = Box::new(move |_, piece| {
            std::thread::sleep(Duration::from_nanos(250 * piece.len() as u64));
            count.fetch_add(piece.len(), Ordering::Relaxed);
        });
        let row = relayed(&format!("{words} -D 0.5 --json"), slow, untouched()).0.row();
        let passed = passed.load(Ordering::Relaxed) as f64;
        assert!(number(&row, "gbit_per_s") <= 0.032, "{row}");
        assert!(number(&row, "iterations") * number(&row, "bytes") <= passed, "{row}");
        // Little was queued at the deadline, so the run ended soon after it.
        assert!(passed < 6e6, "{passed} bytes: {row}");
    }
}
