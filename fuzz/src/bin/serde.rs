#![no_main]

rillgraph_fuzz::fuzz!(serde, json);
