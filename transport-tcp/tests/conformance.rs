//! The conformance suite, over loopback sockets.

use std::sync::Arc;

use tagwire_runtime::conformance::Fixture;
use tagwire_runtime::transport::Transport;
use tagwire_runtime::{Worker, conformance_suite};
use tagwire_transport_tcp::Tcp;

fn fixture() -> Fixture {
    Fixture::new("tcp", |settings| {
        let config = settings.build()?;
        let tcp: Arc<dyn Transport> = Arc::new(Tcp::new(&config));
        Worker::new(config, [tcp])
    })
}

conformance_suite!(mod tcp = fixture());
