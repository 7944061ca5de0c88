//! The command line of the examples that take a precision.

use std::path::PathBuf;

use rillgraph::precision::Conversion;

use crate::common::Result;

/// The paths on the command line, and the precision of a last `--precision NAME`.
pub(crate) fn paths_and_precision() -> Result<(Vec<PathBuf>, Conversion)> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let (paths, precision) = match &arguments[..] {
        [paths @ .., flag, name] if flag == "--precision" => (paths, name.to_string_lossy().parse()?),
        paths => (paths, Default::default()),
    };
    Ok((paths.iter().map(PathBuf::from).collect(), Conversion::new(precision)))
}
