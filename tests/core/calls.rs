//! Calling one program inside another.
