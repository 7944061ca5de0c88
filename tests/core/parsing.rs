//! Parsing the IR's text, and serde.
