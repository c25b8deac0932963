//! The tests that are shaped like perftest's: `send_bw`, `read_lat` and the rest.

use std::time::Duration;

use tagwire::Worker;

use crate::cli::flags::{Connection, TestArgs};
use crate::failure::{Failure, Result};
use crate::interrupt::Interrupt;
use crate::report::measurement::Measurement;
use crate::report::{Report, Subject};
use crate::server;
use crate::session::client::{Session, dial};
use crate::session::control::Control;
use crate::session::plan::{Limit, Operation, Plan, Point, Test};
use crate::settings::{MoreTransports, Settings};

const WARM_UP: Duration = Duration::from_millis(100);
/// No transport has longer datagrams.
const LONGEST_DATAGRAM: usize = 64 << 10;

pub(crate) async fn run(test: Test, args: TestArgs, more: MoreTransports) -> Result<()> {
    let settings: Settings = settings(&args, more)?;
    let plan: Plan = plan(test, &args, &settings)?;
    settings.check_devices()?;
    let mut report: Report = Report::new(&args.output)?;
    let outcome: Result<()> = match &args.host {
        Some(host) => client(host, &args, &settings, plan, &mut report).await,
        None => server::serve_one(settings, args.link.port, &args.server, &mut report).await,
    };
    // The rows before a failure are saved too.
    let saved: Result<()> = report.end(outcome.as_ref().err());
    outcome.and(saved)
}

fn settings(args: &TestArgs, more: MoreTransports) -> Result<Settings> {
    let settings: Settings = Settings::new(&args.link, more)?;
    let named: &[String] = settings.config().transports();
    if args.link.device.is_some() || args.link.rdma_cm {
        if args.link.transport.is_empty() {
            return settings.changed(|builder| builder.transports(["verbs"]));
        }
        if named.iter().all(|name| name == "tcp" || name == "shm") {
            let text: String = format!("-d and -R are for RDMA, not --transport {}", named[0]);
            return Err(Failure::usage(text));
        }
    }
    Ok(settings)
}

fn plan(test: Test, args: &TestArgs, settings: &Settings) -> Result<Plan> {
    let datagrams: bool = args.connection == Connection::Datagram;
    let largest: usize = match args.size {
        _ if args.all && datagrams => LONGEST_DATAGRAM,
        _ if args.all => 8 << 20,
        Some(size) => size,
        None if test.operation() == Operation::FetchAdd => 8,
        None if test.is_latency() => 2,
        None => 64 << 10,
    };
    let plan = Plan {
        connections: args.qp,
        threads: args.threads,
        depth: args.tx_depth,
        bidirectional: args.bidirectional,
        datagrams,
        verify: args.verify,
        ..Plan::new(test, largest, settings.tuning())
    };
    plan.check()?;
    Ok(plan)
}

async fn client(
    host: &str,
    args: &TestArgs,
    settings: &Settings,
    plan: Plan,
    report: &mut Report,
) -> Result<()> {
    let worker: Worker = settings.control_worker()?;
    let control: Control = dial(&worker, host, args.link.port).await?;
    let mut session: Session = Session::open(control, settings, plan).await?;
    match sweep(&mut session, args, report).await {
        Ok(()) => session.close().await.map(drop),
        Err(failure) => Err(session.abandon(failure).await),
    }
}

async fn sweep(session: &mut Session, args: &TestArgs, report: &mut Report) -> Result<()> {
    let sizes: Vec<usize> = sizes(args, session.plan().largest, session.crew().longest_datagram())?;
    let limit: Limit = match (args.duration, args.iters) {
        (interval, _) if args.run_infinitely => {
            Limit::Never { interval: interval.unwrap_or(Duration::from_secs(5)) }
        }
        (Some(duration), _) => Limit::Time(duration),
        (None, Some(count)) => Limit::Count(count),
        (None, None) => Limit::Time(Duration::from_millis(if args.all { 250 } else { 1000 })),
    };
    let warm_up: Duration = if args.all { WARM_UP / 4 } else { WARM_UP };
    let interrupt: Interrupt = Interrupt::on_ctrl_c()?;
    report.begin(Subject::new(session.plan(), session.config(), session.crew()))?;
    for size in sizes {
        let point: Point = Point { size, warm_up, limit };
        let row: Measurement = session.measure(point, &interrupt, |row| report.row(row)).await?;
        report.row(&row)?;
        if interrupt.is_raised() && !args.run_infinitely {
            return Err(Failure::run("interrupted; the last row was cut short"));
        }
        if row.tally.delivered == 0 && row.tally.lost > 0 {
            return Err(Failure::run(format!(
                "no datagram of {size} bytes arrived; check the MTU along the path, and firewalls"
            )));
        }
    }
    Ok(())
}

fn sizes(args: &TestArgs, largest: usize, longest_datagram: Option<usize>) -> Result<Vec<usize>> {
    let most: usize = largest.min(longest_datagram.unwrap_or(usize::MAX));
    if args.all {
        return Ok((1..=23).map(|power| 1 << power).filter(|&size| size <= most).collect());
    }
    if args.size.is_some() && largest > most {
        return Err(Failure::run(format!(
            "a datagram on this link carries at most {most} bytes, not {largest}; lower -s"
        )));
    }
    Ok(vec![most])
}
