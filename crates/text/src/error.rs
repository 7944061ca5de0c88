//! From the errors inside this crate, which gather context, to the one error type that users see.

use rillgraph::{Error, ErrorKind};

/// Returns an error that keeps the named [`ErrorKind`] on its way through [`reported`].
macro_rules! bail_as {
    ($kind:ident, $($message:tt)+) => {
        anyhow::bail!(rillgraph::Error::new(rillgraph::ErrorKind::$kind, format!($($message)+)))
    };
}

pub(crate) use bail_as;

/// Runs `action`, and gives any failure as an [`Error`] with all its context in the message.
///
/// A failure of the system or the network is [`ErrorKind::Io`], and a cause that has a kind keeps it. The kinds that blame the
/// code that builds a program are the exception, since that code is ours. Those and all other causes get the kind `otherwise`.
pub(crate) fn reported<T>(otherwise: ErrorKind, action: impl FnOnce() -> anyhow::Result<T>) -> rillgraph::Result<T> {
    action().map_err(|error| {
        let kind = error.chain().find_map(|cause| {
            let is_io = cause.is::<std::io::Error>() || cause.is::<ureq::Error>();
            let own = cause.downcast_ref::<Error>().map(Error::kind);
            own.filter(|kind| !matches!(kind, ErrorKind::Name | ErrorKind::Type | ErrorKind::Build))
                .or(is_io.then_some(ErrorKind::Io))
        });
        Error::new(kind.unwrap_or(otherwise), format!("{error:#}"))
    })
}
