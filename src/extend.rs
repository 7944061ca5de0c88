//! Reading and rewriting programs, and adding ops.
