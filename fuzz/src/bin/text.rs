#![no_main]

rillgraph_fuzz::fuzz!(text, text);
