#![no_main]

rillgraph_fuzz::fuzz!(config, json);
