//! The one error type of the API and of transports.

use std::panic::AssertUnwindSafe;
use std::{error, fmt, io, iter, sync::Arc};

/// A result whose error is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for programs to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// One side closed the endpoint in good order.
    Closed,
    /// The peer died, the link to it broke, or one side aborted the endpoint.
    PeerLost,
    /// The peer stayed silent past the liveness or connect deadline.
    TimedOut,
    /// The host name is unknown, or nothing listens at the address.
    Unreachable,
    /// Another socket holds the address.
    AddressInUse,
    /// A transport, device or feature is missing here or at the peer.
    Unavailable,
    /// A setting has a wrong name or value.
    Config,
    /// An argument is wrong: a malformed key, say, or a misaligned offset.
    InvalidInput,
    /// A message exceeds the peer's limit, the buffer offered, or a datagram.
    TooLarge,
    /// The key does not allow this access: wrong rights, out of bounds, or revoked.
    Refused,
    /// The operation was in flight beside one that was refused. It may be tried again.
    Aborted,
    /// The peer dropped a request without replying.
    Unanswered,
    /// The peer sent something that the wire protocol does not allow.
    Protocol,
    /// One side did not accept the other's identity.
    Authentication,
    /// Memory, pinned memory, descriptors or device resources ran out.
    Exhausted,
    /// Any other failure of the operating system or a device.
    Io,
}

/// What failed, with which peer or device, and what to do about it.
///
/// The text is complete by itself. [`source`](error::Error::source) and
/// [`raw_os_error`](Self::raw_os_error) give the underlying cause to programs.
#[derive(Clone)]
pub struct Error(Arc<Details>);

type Source = Arc<dyn error::Error + Send + Sync>;

struct Details {
    kind: ErrorKind,
    text: String,
    message_len: Option<usize>,
    /// It is never changed, so a panic cannot leave it half updated.
    source: AssertUnwindSafe<Option<Source>>,
}

impl Clone for Details {
    fn clone(&self) -> Self {
        Self { text: self.text.clone(), source: AssertUnwindSafe(self.source.clone()), ..*self }
    }
}

impl Error {
    /// Makes an error. Transports use this; the runtime adds the peer's address.
    #[cold]
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        let source = AssertUnwindSafe(None);
        Self(Arc::new(Details { kind, text: text.into(), message_len: None, source }))
    }

    /// Records `source` as the cause of this error. The text stays as it is.
    #[cold]
    #[must_use]
    pub fn caused_by(mut self, source: impl Into<Box<dyn error::Error + Send + Sync>>) -> Self {
        Arc::make_mut(&mut self.0).source.0 = Some(source.into().into());
        self
    }

    /// Wraps an error of the operating system, saying what was being done.
    #[cold]
    pub fn io(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Io;
        let cause: io::Error = cause.into();
        let (kind, remedy) = match (cause.raw_os_error(), cause.kind()) {
            (Some(libc::EMFILE | libc::ENFILE), _) => {
                (ErrorKind::Exhausted, "; raise the descriptor limit (ulimit -n)")
            }
            (Some(libc::ENOMEM | libc::ENOBUFS), _) => (ErrorKind::Exhausted, ""),
            (_, Io::AddrInUse) => (ErrorKind::AddressInUse, ""),
            (_, Io::ConnectionRefused | Io::HostUnreachable | Io::NetworkUnreachable) => {
                (ErrorKind::Unreachable, "")
            }
            (_, Io::ConnectionReset | Io::ConnectionAborted | Io::BrokenPipe)
            | (_, Io::UnexpectedEof | Io::NotConnected) => (ErrorKind::PeerLost, ""),
            (_, Io::TimedOut) => (ErrorKind::TimedOut, ""),
            (_, Io::InvalidInput) => (ErrorKind::InvalidInput, ""),
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format!("{doing}: {cause}{remedy}")).caused_by(cause)
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The `errno` of the system call that failed, if one is among the causes.
    pub fn raw_os_error(&self) -> Option<i32> {
        iter::successors(error::Error::source(self), |cause| cause.source())
            .find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error())
    }

    /// The length of the message that did not fit: for [`ErrorKind::TooLarge`], and for
    /// [`ErrorKind::Exhausted`] when there was no memory to receive it.
    pub fn message_len(&self) -> Option<usize> {
        self.0.message_len
    }

    #[cold]
    pub(crate) fn too_large(len: usize, limit: impl fmt::Display) -> Self {
        Self::new(ErrorKind::TooLarge, format!("a message of {len} bytes exceeds {limit}"))
            .with_message_len(len)
    }

    #[cold]
    pub(crate) fn with_message_len(mut self, len: usize) -> Self {
        Arc::make_mut(&mut self.0).message_len = Some(len);
        self
    }

    #[cold]
    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format!("protocol violation: {what}"))
    }

    /// A link broke its contract by completing work that is unknown or still holds its memory.
    #[cold]
    pub(crate) fn link_fault() -> Self {
        Self::new(ErrorKind::Io, "the transport reported work as finished that is not")
    }

    /// The end of a socket's stream.
    pub(crate) fn hung_up() -> Self {
        Self::new(ErrorKind::PeerLost, "the peer hung up without closing the endpoint")
    }

    /// The failure of a connected socket.
    pub(crate) fn broken(cause: io::Error) -> Self {
        Self::new(ErrorKind::PeerLost, format!("the connection broke: {cause}")).caused_by(cause)
    }

    #[cold]
    pub(crate) fn context(&self, context: impl fmt::Display) -> Self {
        Self(Arc::new(Details { text: format!("{context}: {self}"), ..Details::clone(&self.0) }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.text)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Unreachable => io::ErrorKind::ConnectionRefused,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::Config | ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Refused | ErrorKind::Authentication => io::ErrorKind::PermissionDenied,
            ErrorKind::Protocol => io::ErrorKind::InvalidData,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Makes text from a peer safe to log or print: short, on one line, with no control characters.
pub fn printable(text: &[u8]) -> String {
    const MOST: usize = 1024;
    let mut shown = String::new();
    for letter in String::from_utf8_lossy(&text[..text.len().min(MOST)]).chars() {
        match letter {
            '\'' | '"' | '\\' => shown.push(letter),
            _ => shown.extend(letter.escape_debug()),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn the_cause_survives_context_and_wrapping() {
        let error =
            Error::io("cannot read", io::Error::from_raw_os_error(libc::EIO)).context("peer");
        assert!(error.source().unwrap().is::<io::Error>());
        assert_eq!(error.raw_os_error(), Some(libc::EIO));
        let outer = Error::new(ErrorKind::Unavailable, "no device").caused_by(error);
        assert_eq!((outer.raw_os_error(), &*outer.to_string()), (Some(libc::EIO), "no device"));
        assert_eq!(Error::protocol("nonsense").raw_os_error(), None);
    }

    #[test]
    fn a_peers_text_cannot_drive_the_terminal() {
        let shown = super::printable("it's\x1b[2J\nnew \u{202e}é".as_bytes());
        assert_eq!(shown, r"it's\u{1b}[2J\nnew \u{202e}é");
        assert_eq!(super::printable(&[b'a'; 5000]).len(), 1024);
    }
}
