//! Readers, from which programs pull their own data.
//!
//! A [`Feeder`] says which inputs a record has. A [`Reader`] makes records of files or of any iterator,
//! and shuffles and batches them. [`Guard::read_file`](crate::Guard::read_file) binds it to a program.
//!
//! ```
//! # use rillgraph::data::{Feeder, Reader};
//! # use rillgraph::{ErrorKind, Executor, NO_FEEDS, Program};
//! let feeder = Feeder::new([("words", "i64[seqs/words]"), ("label", "i64[seqs]")])?;
//! let reader = Reader::new(&feeder, || [(vec![4, 2], 1), (vec![7], 0), (vec![], 1)]).batch(2);
//! let mut program = Program::new();
//! program.guard(|g| {
//!     let [words, _] = g.read_file(&reader);
//!     words.sum().named("sum");
//! })?;
//! let mut executor = Executor::new();
//! assert_eq!(executor.run(&program, NO_FEEDS, ["sum"])?[0].item::<i64>()?, 13);
//! assert_eq!(executor.run(&program, NO_FEEDS, ["sum"])?[0].item::<i64>()?, 0);
//! assert_eq!(executor.run(&program, NO_FEEDS, ["sum"]).unwrap_err().kind(), ErrorKind::EndOfData);
//! reader.reset();
//! # Ok::<(), rillgraph::Error>(())
//! ```

mod batch;
mod feeder;
#[cfg(feature = "formats")]
pub(crate) mod files;
mod map;
mod nested;
mod prefetch;
mod reader;
mod row;
mod stages;

pub use self::batch::Batch;
pub use self::feeder::Feeder;
#[cfg(feature = "formats")]
#[doc(hidden)]
pub use self::files::{Cell, Table, TableRow};
#[cfg(feature = "formats")]
pub use self::files::{Files, RecordIo, open_files};
pub use self::reader::Reader;
pub use self::row::{Datum, Row};
use crate::error::Result;
pub use crate::tensor::Position;
use crate::tensor::Record;

/// The records of one pass. Nothing reads on after an error.
type Stream = Box<dyn Iterator<Item = Result<Record>> + Send>;
