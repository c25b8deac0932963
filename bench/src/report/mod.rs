//! Prints a test's rows as they come, as a table or as JSON, and saves them.

pub(crate) mod json;
pub(crate) mod measurement;
mod table;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use tagwire::{Config, TransportInfo};

use self::json::{Document, Row};
use self::measurement::Measurement;
use self::table::Table;
use crate::cli::flags::OutputArgs;
use crate::failure::{Failure, Result};
use crate::session::crew::Crew;
use crate::session::plan::Plan;

/// Writes a line to stdout. Unlike `println!`, it does not panic when the reader has gone.
pub(crate) fn print(line: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}")
        .map_err(|cause| Failure::run(format!("cannot write to stdout: {cause}")))
}

/// Writes a line to stderr, if anyone listens.
pub(crate) fn note(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub(crate) fn unwritable(path: &Path, cause: impl Display) -> Failure {
    Failure::run(format!("cannot write {}: {cause}", path.display()))
}

/// What is being measured.
#[derive(Clone)]
pub(crate) struct Subject {
    pub(crate) plan: Plan,
    pub(crate) config: Config,
    pub(crate) transport: String,
    pub(crate) details: BTreeMap<String, String>,
    /// The better transports that were passed over, each with the reason.
    passed_over: Vec<(String, String)>,
    longest_datagram: Option<usize>,
}

impl Subject {
    pub(crate) fn new(plan: &Plan, config: &Config, crew: &Crew) -> Self {
        let link: &TransportInfo = crew.link();
        let passed_over = link.fallbacks().iter().map(|it| (it.transport(), it.reason()));
        let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
        Self {
            plan: plan.clone(),
            config: config.clone(),
            transport: link.name().to_owned(),
            details: link.details().map(owned).collect(),
            passed_over: passed_over.map(owned).collect(),
            longest_datagram: crew.longest_datagram(),
        }
    }
}

pub(crate) struct Report {
    /// `None` with `--json`.
    table: Option<Table>,
    subject: Option<Subject>,
    file: Option<(PathBuf, Vec<Row>)>,
}

impl Report {
    pub(crate) fn new(flags: &OutputArgs) -> Result<Self> {
        let default = || flags.out_json.then(|| PathBuf::from("perftest_out.json"));
        let path: Option<PathBuf> = flags.out_json_file.clone().or_else(default);
        if let Some(path) = &path {
            check_writable(path)?;
        }
        let table: Table = Table { gbits: flags.report_gbits, cpu: flags.cpu_util };
        let file: Option<(PathBuf, Vec<Row>)> = path.map(|path| (path, Vec::new()));
        Ok(Self { table: (!flags.json).then_some(table), subject: None, file })
    }

    /// Prints a line that is not a result, where it does not disturb JSON.
    pub(crate) fn status(&self, line: impl Display) -> Result<()> {
        match self.table {
            Some(_) => print(line)?,
            None => note(line),
        }
        Ok(())
    }

    pub(crate) fn begin(&mut self, subject: Subject) -> Result<()> {
        let subject: &Subject = self.subject.insert(subject);
        self.table.as_ref().map_or(Ok(()), |table| print(table.header(subject)))
    }

    pub(crate) fn row(&mut self, measurement: &Measurement) -> Result<()> {
        let subject: &Subject = self.subject.as_ref().expect("the report has begun");
        let row: Row = Row::new(subject, measurement);
        if let Some((_, rows)) = &mut self.file {
            rows.push(row.clone());
        }
        match &self.table {
            Some(table) => print(table.row(subject, measurement)),
            None => print(json::line(&row)),
        }
    }

    /// Saves the file, if a test began, and rules off a complete table.
    pub(crate) fn end(self, failure: Option<&Failure>) -> Result<()> {
        if self.subject.is_none() {
            return Ok(());
        }
        if let Some((path, rows)) = &self.file {
            Document::new(rows, failure).save(path)?;
        }
        if self.table.is_some() && failure.is_none() { print(table::RULE) } else { Ok(()) }
    }
}

/// Finds out before a long run that its results could not be saved. An old file is left as it is.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    let existed: bool = path.symlink_metadata().is_ok();
    let opened = std::fs::OpenOptions::new().append(true).create(true).open(path);
    opened.map_err(|cause| unwritable(path, cause))?;
    if !existed {
        // Both sides may be probing one name in one folder.
        let _ = std::fs::remove_file(path);
    }
    Ok(())
}
