//! Fuzzes what a peer can send. An input's first byte picks the parser.

#![no_main]

use tagwire_runtime::fuzzing;

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [0, rest @ ..] => fuzzing::hello(rest),
    [1, rest @ ..] => fuzzing::key(rest),
    [_, rest @ ..] => fuzzing::frames(rest),
    [] => {}
});
