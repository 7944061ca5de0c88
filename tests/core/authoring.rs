//! Ops on `Var` and layers that are built from other ops, against results that are worked out directly.
