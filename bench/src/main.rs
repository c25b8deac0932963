//! The `tagwire` command.

fn main() -> std::process::ExitCode {
    tagwire_bench::main_with(|_| Vec::new())
}
