//! Bytes that are read or changed on the way.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tagwire::{ErrorKind, Tag, TlsMode};

use crate::proxy::{self, Editor, untouched};
use crate::rig::{contains, identity, listen, run, says, with, worker};
use crate::spy::{Spy, send_through_damage};

/// Changes the third long record.
async fn damage(change: impl Fn(&mut Vec<u8>) + Send + 'static) {
    let listener = listen(with(identity())).await;
    let mut long = 0;
    let edit = move |_, record: &mut Vec<u8>| {
        long += usize::from(record.len() > 10_000);
        if long == 3 && record.len() > 10_000 {
            change(record);
        }
    };
    let address = proxy::start(listener.local_addr(), edit, untouched).await;
    send_through_damage(&worker(with(identity())), address, &listener).await;
}

#[test]
fn a_flipped_byte_anywhere_in_a_record_ends_the_endpoint() {
    run(async {
        for bit in [0x01, 0x80] {
            for at in [0, 1, 2, 3, 4, 5, 9000] {
                damage(move |record| record[at] ^= bit).await;
            }
            damage(move |record| *record.last_mut().unwrap() ^= bit).await;
        }
    });
}

#[test]
fn a_dropped_or_repeated_record_ends_the_endpoint() {
    run(async {
        damage(Vec::clear).await;
        damage(|record| record.extend_from_within(..)).await;
    });
}

#[test]
fn a_flipped_byte_in_shared_memory_ends_the_endpoint() {
    run(async {
        let settings = with(identity()).transports(["shm"]);
        let listener = listen(settings.clone()).await;
        let (worker, _) = Spy::worker(settings, Some(100_000));
        send_through_damage(&worker, listener.local_addr(), &listener).await;
    });
}

#[test]
fn preambles_that_hide_a_difference_in_mode_are_found_out() {
    run(async {
        let listener = listen(with(identity()).tls_mode(TlsMode::Authenticate)).await;
        let claim = |mode: u8| {
            move |number, piece: &mut Vec<u8>| {
                if number == 0 {
                    piece[10] = mode;
                }
            }
        };
        let address = proxy::start(listener.local_addr(), claim(2), claim(1)).await;
        let error = worker(with(identity())).connect(address).await.unwrap_err();
        for error in [error, listener.failed_connect().await] {
            says(&error, ErrorKind::Authentication, "the hello was changed");
        }
    });
}

/// The connecting side's pieces are the preamble, ClientHello, ChangeCipherSpec, its certificate
/// with Finished, the verdict, and the hello, which names its transports.
#[test]
fn a_changed_hello_reaches_no_transport() {
    for mode in [TlsMode::Encrypt, TlsMode::Authenticate] {
        run(async {
            let (far, spy) = Spy::worker(with(identity()).tls_mode(mode), None);
            let listener = far.listen("127.0.0.1:0").await.unwrap();
            for changed in [1, 3, 4, 5] {
                let edit = move |number, piece: &mut Vec<u8>| {
                    if number == changed {
                        piece[20] ^= 1;
                    }
                };
                let address = proxy::start(listener.local_addr(), edit, untouched).await;
                worker(with(identity()).tls_mode(mode)).connect(address).await.unwrap_err();
                says(&listener.failed_connect().await, ErrorKind::Protocol, "integrity check");
            }
            assert_eq!(spy.connects.load(Relaxed), 0);
        });
    }
}

#[test]
fn neither_the_hello_nor_a_message_can_be_read_on_the_way() {
    fn recorder(seen: &Arc<Mutex<Vec<u8>>>) -> impl Editor {
        let seen = seen.clone();
        move |_, piece: &mut Vec<u8>| seen.lock().unwrap().extend_from_slice(piece)
    }
    run(async {
        const SECRET: &str = "the launch is on Tuesday";
        let seen = Arc::default();
        let listener = listen(with(identity())).await;
        let address = proxy::start(listener.local_addr(), recorder(&seen), recorder(&seen)).await;
        let near = worker(with(identity())).connect(address).await.unwrap();
        let far = listener.accept().await.unwrap();
        near.send(Tag(1), SECRET.repeat(1000)).await.unwrap();
        assert!(contains(&far.recv(Tag(1)).await.unwrap(), SECRET.as_bytes()));
        let seen = seen.lock().unwrap();
        assert!(seen.len() > 1000 * SECRET.len());
        assert!(!contains(&seen, SECRET.as_bytes()) && !contains(&seen, b"\x01\x03tcp"));
    });
}
