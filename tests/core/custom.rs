//! Custom gradients and custom ops.
