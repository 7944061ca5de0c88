#![no_main]

// libFuzzer's hook would abort at a panic of the thread that renders, which we report as an error.
rillgraph_fuzz::fuzz!(template, text, init: drop(std::panic::take_hook()));
