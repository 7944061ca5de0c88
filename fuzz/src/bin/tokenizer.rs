#![no_main]

rillgraph_fuzz::fuzz!(tokenizer, json);
