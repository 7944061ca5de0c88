//! Cancelling a run, and deadlines.
