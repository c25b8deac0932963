//! Transfers whose lengths pass 30, 31 and 32 bits.

use std::fs::File;
use std::io::Write;
use std::pin::pin;
use std::ptr;

use bytes::Bytes;
use futures::{poll, try_join};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use tagwire::{Error, Filter};

use super::pattern::pattern;
use super::script::serve_echoes;
use super::stage::{Stage, echo};
use super::{BOTH, DATA};

/// A prime number of pages, for any page size up to 64 KiB.
const TILE: usize = 251 << 16;

/// One file mapped again and again: gibibytes to read that take no memory.
struct Tiles {
    start: usize,
    len: usize,
}

impl Tiles {
    fn map(len: usize) -> Bytes {
        let mut file = File::from(memfd_create("tile", MemfdFlags::CLOEXEC).unwrap());
        file.write_all(&pattern(1, TILE)).unwrap();
        let len = len.next_multiple_of(TILE);
        // SAFETY: the first mapping is new, and the others replace parts of it.
        unsafe {
            let (none, private) = (ProtFlags::empty(), MapFlags::PRIVATE);
            let start = mmap_anonymous(ptr::null_mut(), len, none, private).unwrap();
            for offset in (0..len).step_by(TILE) {
                let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
                mmap(start.add(offset), TILE, ProtFlags::READ, flags, &file, 0).unwrap();
            }
            Bytes::from_owner(Self { start: start.expose_provenance(), len })
        }
    }
}

impl AsRef<[u8]> for Tiles {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is mapped until the drop, and nobody has the file open to write it.
        unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(self.start), self.len) }
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and no slice of it is left.
        unsafe { munmap(ptr::with_exposed_provenance_mut(self.start), self.len).unwrap() }
    }
}

/// An emulated device gets mebibytes instead, unless `SUITE_FULL` is set.
pub async fn the_largest_transfers_arrive_whole_and_once(stage: Stage) {
    let unit = stage.amount(1 << 30, 4 << 20);
    let [(client, near), (server, far)] = stage.pair("liveness=off").await;
    tokio::spawn(serve_echoes(far.clone()));
    let source = Tiles::map(4 * unit + 100);
    let readable = client.expose_bytes(source.clone()).await.unwrap();
    let mut buffer = server.alloc(4 * unit + 2).await.unwrap();
    // Each transfer starts at another byte of the source, so what the last one left cannot pass.
    for (start, len) in [(0, unit + 1), (10, 2 * unit + 1), (20, 4 * unit + 1)] {
        let expected = |shift: usize| source.slice(start + shift..start + shift + len);

        let receiving = async { far.recv_into(DATA, buffer).await.map_err(Error::from) };
        let (envelope, filled) = {
            let mut transfer = pin!(async { try_join!(receiving, near.send(DATA, expected(0))) });
            assert!(poll!(&mut transfer).is_pending());
            if stage.is_full() {
                for seed in 0..5 {
                    echo(&near, seed, 8).await;
                }
                assert!(poll!(&mut transfer).is_pending(), "small messages waited for it");
            }
            transfer.await.unwrap().0
        };
        assert!(envelope.len() == len && filled[..len] == expected(0), "a send of {len}");

        let region = server.expose(filled, BOTH).await.unwrap();
        near.put(region.key(), 0, expected(1)).await.unwrap();
        let filled = region.revoke().await;
        assert!(filled[..len] == expected(1), "a put of {len}");

        let region = server.expose(filled, BOTH).await.unwrap();
        far.get_into(readable.key(), start + 2, &region, 0..len).await.unwrap();
        buffer = region.revoke().await;
        assert!(buffer[..len] == expected(2), "a get of {len}");
        assert_eq!(buffer[len], 0, "the byte after {len}");
        println!("sent, put and got {len} bytes");
    }
    drop(buffer);

    let payload = source.slice(..4 * unit + 1);
    near.send(DATA, payload.clone()).await.unwrap();
    assert!(far.recv(DATA).await.unwrap()[..] == payload, "a message in the runtime's own buffer");
    near.flush().await.unwrap();
    assert!(far.probe(Filter::ANY).is_none());
}
