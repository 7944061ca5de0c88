//! The one error type.

use std::fmt;
use std::panic::Location;

use crate::erased::{DynIter, IteratorExt, SliceExt};
use crate::origin::Origin;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in broad terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A tensor's data, shape and offsets disagree, or it has another dtype than was asked for.
    Tensor,
    /// An op cannot take operands of these shapes or dtypes, or a type is malformed.
    Type,
    /// The builder was misused: a value left its loop, say, or a memory was never updated.
    Build,
    /// A name is unknown, or already taken.
    Name,
    /// A gradient cannot be built, or failed its check.
    Gradient,
    /// A feed is missing or unknown, or does not have the type of its input.
    Feed,
    /// Stored state does not have the type that the program declares.
    State,
    /// An op met data that it cannot handle, such as an index out of range.
    Run,
    /// A run needs more memory than its limit allows, or than the system gives.
    Memory,
    /// An op gave NaN while [`Executor::with_nan_check`](crate::Executor::with_nan_check) was on.
    Nan,
    /// A reader has reached the end of its pass. The run did nothing.
    EndOfData,
    /// A record does not fit its inputs, or its source has failed.
    Data,
    /// An op mixes the rows of a batch in a way that replicas cannot share.
    Shard,
    /// Another rank of the job has failed or left, or the ranks do not all do the same.
    Rank,
    /// A file cannot be read or written.
    Io,
    /// A file is damaged, of another format, or of a newer version.
    Format,
    /// A model has an op, an attribute or a type that cannot be imported or exported.
    Unsupported,
    /// An option or environment variable has an unusable value.
    Config,
    /// A run's [`CancelToken`](crate::CancelToken) was cancelled, or its deadline has passed. The run did nothing.
    Cancelled,
}

/// Any failure. Its text names the cause and, where there is one, the user's line.
#[derive(Clone)]
pub struct Error(Box<Report>);

#[derive(Clone)]
struct Report {
    kind: ErrorKind,
    message: String,
    origin: Option<Origin>,
    notes: Vec<String>,
    /// A name that is unknown, and those that are known. The nearest are found only if the error is shown, since that is
    /// slow, and callers also look up names just to see whether they exist.
    misspelling: Option<(String, Vec<String>)>,
    /// Which outermost sequence or row of a value is at fault, so that a loop can tell its step.
    item: Option<usize>,
}

impl Error {
    /// An error of your own, for a function that rillgraph calls, such as one that builds an imported op.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Report {
            kind,
            message: message.into(),
            origin: None,
            notes: Vec::new(),
            misspelling: None,
            item: None,
        }))
    }

    /// What [`error!`] calls. It is kept out of line so that each of the many checks compiles to one cold call.
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, fmt::format(message))
    }

    /// The error for a name that is not among `known`, with the nearest ones as a hint.
    pub(crate) fn unknown_name<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        Self::unknown_among(what, name, known.into_iter().as_dyn())
    }

    #[cold]
    fn unknown_among(what: &str, name: &str, known: DynIter<'_, &str>) -> Self {
        let mut error = Self::new(ErrorKind::Name, format!("there is no {what} named `{name}`"));
        error.0.misspelling = Some((name.to_owned(), known.map(str::to_owned).collect()));
        error
    }

    /// Locates the error, unless it already is.
    pub(crate) fn at(mut self, origin: &Origin) -> Self {
        self.0.origin.get_or_insert_with(|| origin.clone());
        self
    }

    pub(crate) fn unlocated(mut self) -> Self {
        self.0.origin = None;
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn with_item(mut self, item: Option<usize>) -> Self {
        self.0.item = item;
        self
    }

    pub(crate) fn item(&self) -> Option<usize> {
        self.0.item
    }

    /// Locates the failure of an op in a run, and names the op.
    pub(crate) fn in_op(self, op: &str, origin: &Origin) -> Self {
        self.context(origin.title(op)).at(origin)
    }

    /// Puts `context` and a colon before the message.
    pub(crate) fn context(self, context: impl fmt::Display) -> Self {
        self.with_prefix(&context)
    }

    #[cold]
    fn with_prefix(mut self, prefix: &dyn fmt::Display) -> Self {
        self.0.message = format!("{prefix}: {}", self.0.message);
        self
    }

    /// Adds a line of detail, above any hints.
    #[cold]
    pub(crate) fn note(mut self, note: impl Into<String>) -> Self {
        let at = self.first_hint();
        self.0.notes.insert(at, note.into());
        self
    }

    fn first_hint(&self) -> usize {
        self.0.notes.partition_point(|note| !note.starts_with("hint: "))
    }

    /// Adds a line that suggests a remedy.
    #[cold]
    pub(crate) fn hint(mut self, hint: impl fmt::Display) -> Self {
        self.0.notes.push(format!("hint: {hint}"));
        self
    }

    /// What went wrong, in broad terms.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The line that built the offending op or declaration, if there is one.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.origin.as_ref().map(|origin| origin.location)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        if let Some(location) = self.location() {
            write!(f, "\n  at {location}")?;
        }
        let (notes, hints) = self.0.notes.split_at(self.first_hint());
        let suggestion = self.0.misspelling.as_ref().and_then(|(name, known)| suggestion(name, known));
        notes.iter().chain(&suggestion).chain(hints).try_for_each(|note| write!(f, "\n  {note}"))
    }
}

/// The hint with the known names that are nearest to `name`, if any are near.
fn suggestion(name: &str, known: &[String]) -> Option<String> {
    let wanted = name.to_lowercase();
    let distance = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let unscoped = candidate.strip_suffix(&wanted).is_some_and(|rest| rest.ends_with('.'));
        if unscoped { 0 } else { strsim::damerau_levenshtein(&wanted, &candidate) }
    };
    let limit = name.chars().count().div_ceil(3).min(name.chars().count().saturating_sub(1));
    let mut near: Vec<_> = known.iter().map(|known| (distance(known), known)).collect();
    near.retain(|&(distance, _)| distance <= limit);
    near.sort_dyn_by_key(|&(distance, _)| distance);
    let near: Vec<_> = near.iter().take(3).map(|(_, name)| format!("`{name}`")).collect_dyn();
    (!near.is_empty()).then(|| format!("hint: did you mean {}?", near.join(" or ")))
}

/// The same as `Display`, since `unwrap` and a failing `main` print this.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::formatted($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] of the named kind unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};
