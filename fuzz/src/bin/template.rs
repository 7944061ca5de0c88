#![no_main]

rillgraph_fuzz::fuzz!(template, text);
