//! The listening side: for one client, or as `tagwire serve`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tagwire::{Endpoint, ErrorKind, Filter, Listener, Request, Worker};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::cli::flags::{ServeArgs, ServerArgs};
use crate::fabric::{self, SETTINGS};
use crate::failure::{Failure, Result};
use crate::interrupt::Interrupt;
use crate::report::{self, Report};
use crate::session::control::{Control, OPEN, PING};
use crate::session::host::Host;
use crate::session::plan::Plan;
use crate::settings::{MoreTransports, Settings};

/// How a server's first line starts. The address follows.
pub(crate) const BANNER: &str = "Waiting for a client on ";
const MOST_CLIENTS: usize = 256;
/// How long a client may stay without asking for anything.
const PATIENCE: Duration = Duration::from_secs(60);

/// Serves one client, then returns.
pub(crate) async fn serve_one(
    settings: Settings,
    port: u16,
    flags: &ServerArgs,
    report: &mut Report,
) -> Result<()> {
    let system = rustix::system::sysinfo();
    let half: usize = (system.totalram as usize).saturating_mul(system.mem_unit as usize) / 2;
    let host: Host = Host::new(settings, flags.data_port, flags.max_memory.unwrap_or(half));
    let worker: Worker = host.settings.control_worker()?;
    let listener: Listener = listen(&worker, flags.listen, port).await?;
    let interrupt: Interrupt = Interrupt::on_ctrl_c()?;
    report.status(format_args!("{BANNER}{}", listener.local_addr()))?;
    let client: Endpoint = tokio::select! {
        client = accept(&listener) => client?,
        () = interrupt.raised() => return Ok(()),
    };
    drop(listener);
    attend(&host, client, Some(report), &interrupt).await.map(drop)
}

/// Serves clients, several at a time, until it is stopped.
pub(crate) async fn serve(args: ServeArgs, more: MoreTransports) -> Result<()> {
    let settings: Settings = Settings::new(&args.link, more)?;
    settings.check_devices()?;
    let memory: usize = args.server.max_memory.unwrap_or(1 << 30);
    let host: Arc<Host> = Arc::new(Host::new(settings, args.server.data_port, memory));
    let worker: Worker = host.settings.control_worker()?;
    let listener: Listener = listen(&worker, args.server.listen, args.link.port).await?;
    let interrupt: Interrupt = Interrupt::on_ctrl_c()?;
    if args.until_stdin_ends {
        std::thread::spawn(|| {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            std::process::exit(0);
        });
    }
    report::print(format_args!("{BANNER}{}", listener.local_addr()))?;
    let mut clients: JoinSet<()> = JoinSet::new();
    loop {
        tokio::select! {
            client = accept(&listener), if clients.len() < MOST_CLIENTS => {
                clients.spawn(attend_and_log(Arc::clone(&host), client?, interrupt.clone()));
            }
            Some(_) = clients.join_next() => {}
            // The parent stops its own server, once it has wound up the test in progress.
            () = interrupt.raised(), if !args.until_stdin_ends => break,
        }
    }
    drop(listener);
    while clients.join_next().await.is_some() {}
    Ok(())
}

async fn attend_and_log(host: Arc<Host>, client: Endpoint, interrupt: Interrupt) {
    let address: SocketAddr = client.peer_addr();
    match attend(&host, client, None, &interrupt).await {
        Ok(Some(plan)) => report::note(format_args!("{address}: {} done", plan.test.name())),
        Ok(None) => {}
        Err(failure) => report::note(format_args!("{address}: {failure}")),
    }
}

/// Answers one client's calls, each by its tag, until it leaves or has run a test.
async fn attend(
    host: &Host,
    client: Endpoint,
    report: Option<&mut Report>,
    interrupt: &Interrupt,
) -> Result<Option<Plan>> {
    let control: Control = Control { endpoint: client, peer: "client" };
    loop {
        let next = tokio::select! {
            next = timeout(PATIENCE, control.endpoint.recv_request(Filter::ANY)) => next,
            () = interrupt.raised() => return Ok(None),
        };
        let request: Request = match next {
            Ok(Ok(request)) => request,
            Ok(Err(error)) if error.kind() == ErrorKind::Closed => return Ok(None),
            Ok(Err(error)) => return Err(Failure::run(format!("lost the client: {error}"))),
            Err(_) => return Err(Failure::run("the client connected and asked for nothing")),
        };
        match request.tag() {
            PING => request.reply(&[][..]).await?,
            OPEN => return host.run_test(&control, request, report, interrupt).await.map(Some),
            SETTINGS => fabric::send_settings(request, host.settings.config().devices()).await?,
            // It may come from a later version. Dropping the request tells its caller.
            _ => drop(request),
        }
    }
}

/// The next client. Those that fail the hello are reported and do not count.
async fn accept(listener: &Listener) -> Result<Endpoint> {
    loop {
        tokio::select! {
            client = listener.accept() => return Ok(client?),
            error = listener.failed_connect() => report::note(format_args!("turned away: {error}")),
        }
    }
}

async fn listen(worker: &Worker, address: Option<IpAddr>, port: u16) -> Result<Listener> {
    let on = |address: IpAddr| worker.listen(SocketAddr::new(address, port));
    let listening = match on(address.unwrap_or(Ipv6Addr::UNSPECIFIED.into())).await {
        // The host may have no IPv6.
        Err(error) if address.is_none() && error.kind() != ErrorKind::AddressInUse => {
            on(Ipv4Addr::UNSPECIFIED.into()).await
        }
        other => other,
    };
    listening.map_err(|error| match error.kind() {
        ErrorKind::AddressInUse => Failure::run(format!(
            "port {port} is in use; stop what holds it, or give both sides another with -p"
        )),
        _ => error.into(),
    })
}
