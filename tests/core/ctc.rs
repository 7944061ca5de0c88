//! Connectionist temporal classification.
