//! The `tagwire` command, with `--transport async-rdma` added.

use std::process::ExitCode;
use std::sync::Arc;

use tagwire_async_rdma::AsyncRdma;

fn main() -> ExitCode {
    tagwire_bench::main_with(|config| vec![Arc::new(AsyncRdma::new(config))])
}
