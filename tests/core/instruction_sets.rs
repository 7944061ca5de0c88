//! The tests of kernels again, for each instruction set that this machine has.

use std::process::{Command, Output};

use rillgraph::{Executor, NO_FEEDS};
use rillgraph_kernels::Isa;

use crate::support::build;

const VARIABLE: &str = "RILLGRAPH_ISA";

fn rerun(isa: &str, tests: &[&str]) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(VARIABLE, isa).env("PROPTEST_CASES", "40").arg("--nocapture").args(tests).output().unwrap()
}

#[test]
fn the_variable_is_obeyed() {
    let program = build(|g| _ = g.fill([], 1.0).named("one"));
    let mut executor = Executor::new();
    executor.run(&program, NO_FEEDS, ["one"]).unwrap();
    let (used, asked) = (executor.narrow_instruction_set().unwrap(), std::env::var(VARIABLE));
    let mut available = Isa::available().map(|isa| isa.name());
    assert_eq!(used, asked.as_deref().unwrap_or(available.next().unwrap()));
    assert!(["avx512", "avx2", "neon", "portable"].contains(&executor.instruction_set().unwrap()));
}

/// Runs the tests that match `filters` on each family of instruction sets but the best, which all other tests use.
fn pass_on_each_lower_one(filters: &[&str]) {
    let best = Isa::available().next().unwrap();
    pass_on(Isa::available().filter(|isa| isa.name() == isa.family() && isa.family() != best.family()), filters);
}

fn pass_on(isas: impl Iterator<Item = Isa>, filters: &[&str]) {
    let filters = [&["the_variable_is_obeyed"], filters].concat();
    for isa in isas {
        let output = rerun(isa.name(), &filters);
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(
            output.status.success() && stdout.contains("the_variable_is_obeyed"),
            "{}\n{stdout}{stderr}",
            isa.name()
        );
    }
}

#[test]
fn each_lower_one_runs_loops_and_special_values() {
    pass_on_each_lower_one(&["fluid::", "ops::inf"]);
}

#[test]
#[ignore = "slow; CI runs it"]
fn each_lower_one_runs_every_kernel() {
    let tests =
        ["founding::with", "convolution::", "attention::", "ops::floats", "ops::prod", "pitfalls::", "random::"];
    pass_on_each_lower_one(&tests);
    pass_on(Isa::available().skip(1), &["precision::"]);
}

#[test]
fn an_unknown_one_is_an_error() {
    let stderr = String::from_utf8(rerun("sse9", &["the_variable_is_obeyed"]).stderr).unwrap();
    let message = "RILLGRAPH_ISA: unknown instruction set \"sse9\"; expected one of avx512bf16, avx512vnni, avx512, ";
    assert!(stderr.contains(message), "{stderr}");
}
