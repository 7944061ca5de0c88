//! Reading the nodes of a program, and users' own passes.
