//! Recompute scopes, and how long activations live.
