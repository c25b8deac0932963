//! The rights that a key grants.

bitflags::bitflags! {
    /// What peers may do to a region. `Access::empty()` makes a region for local use alone.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Peers may get, and take shared locks.
        const READ = 1;
        /// Peers may put, and take exclusive locks. Atomics need `READ` as well.
        const WRITE = 2;
        /// Lets the NIC reorder its writes to the region, which some platforms need for line rate.
        /// A message sent after a put may then arrive before the put's last bytes are visible.
        const RELAXED_ORDERING = 4;
    }
}
