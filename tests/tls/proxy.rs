//! A TCP proxy that sees the preamble and each TLS record, and may change them.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

const PREAMBLE: usize = 11;

/// Gets each piece with its number: 0 for the preamble, then the records.
pub trait Editor: FnMut(usize, &mut Vec<u8>) + Send + 'static {}
impl<T: FnMut(usize, &mut Vec<u8>) + Send + 'static> Editor for T {}

pub fn untouched(_: usize, _: &mut Vec<u8>) {}

/// Serves one connection, editing what goes to `listener` and what comes back.
pub async fn start(listener: SocketAddr, there: impl Editor, back: impl Editor) -> SocketAddr {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let (near_in, near_out) = socket.accept().await.unwrap().0.into_split();
        let (far_in, far_out) = TcpStream::connect(listener).await.unwrap().into_split();
        let _ = tokio::join!(relay(near_in, far_out, there), relay(far_in, near_out, back));
    });
    address
}

async fn relay(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut edit: impl Editor,
) -> std::io::Result<()> {
    to.as_ref().set_nodelay(true)?;
    for number in 0.. {
        let mut piece = vec![0; if number == 0 { PREAMBLE } else { 5 }];
        from.read_exact(&mut piece).await?;
        if number > 0 {
            piece.resize(5 + usize::from(u16::from_be_bytes([piece[3], piece[4]])), 0);
            from.read_exact(&mut piece[5..]).await?;
        }
        edit(number, &mut piece);
        to.write_all(&piece).await?;
    }
    Ok(())
}
