#![no_main]

// libFuzzer's hook would abort at a panic of `tokenizers`, which we catch. One that escapes is still a crash.
rillgraph_fuzz::fuzz!(tokenizer, json, init: drop(std::panic::take_hook()));
