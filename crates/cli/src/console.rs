//! What the command prints. `println!` and `eprintln!` are not used, since they panic if their pipe is closed.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

/// Advice of the library that is meant for Rust programs, with what a user of the command can do instead.
const ADVICE: [(&str, &str); 8] = [
    ("`Feeder::columns`", "--columns"),
    ("`Files::header`", "--header true or --header false"),
    ("open a file for each, and join the readers with `beside`", "put an array for each input into one .npz file"),
    ("read it with `load_weights` or `load_tensors`", "it has only weights, so give the model that they belong to"),
    ("give an example with `bind_as_needed`", "declare its shape in the model, or give its value with --bind"),
    ("add one with `Tensor::with_lengths`", "give the lengths of a ragged X as X.lengths"),
    ("call `append_backward` first", "gradients need --backward"),
    (
        "use `stop_gradient` if none should flow",
        "leave the weights before it alone with --freeze, or export the model without it",
    ),
];

/// Writes to standard output. A closed pipe, as after `| head`, is no error.
pub(crate) fn print(text: impl Display) -> Result<()> {
    print_now(text).map(drop)
}

/// Like [`print`], and says whether anyone still reads. It does not wait for the end of a line.
pub(crate) fn print_now(text: impl Display) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}

/// Writes a line to standard error. If that fails, there is nowhere left to say so.
pub(crate) fn note(text: impl Display) {
    _ = writeln!(io::stderr().lock(), "{text}");
}

pub(crate) fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// Prints the error of a subcommand, if it has one, and gives its exit status.
pub(crate) fn report(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let message = ADVICE.iter().fold(rillgraph_recipe::message(&error), |text, (rust, own)| text.replace(rust, own));
    // A gradient that is fetched with --backward is asked for already, so this hint is only ever seen without it.
    let lines = message
        .lines()
        .map(|line| if line.contains("`Backward::also(") { "  hint: gradients need --backward" } else { line });
    note(format_args!("error: {}", Vec::from_iter(lines).join("\n")));
    ExitCode::FAILURE
}
