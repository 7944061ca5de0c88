//! The reader, and its place in its data.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Batch, Feeder, Position, Row, Stream};
use crate::error::{Error, Result, error};
use crate::ir::{Guard, Program, Var};
use crate::tensor::{Record, Source};

/// Makes the stream of the pass with this number.
pub(super) type Recipe = Arc<dyn Fn(u64) -> Stream + Send + Sync>;

/// A source of batches that can start again, pass after pass. A record is a batch too, usually of one item.
///
/// Bind it to a program with [`Guard::read_file`], or use it as an iterator. Its order depends only on its
/// data, its seeds and the number of the pass, never on threads. Clones share one position; a method such as
/// [`batch`](Self::batch) gives a new reader that starts from the beginning.
///
/// After an error it gives no more batches until it is [reset](Self::reset). Each run gets the error
/// again, and an iterator ends after giving it once.
#[derive(Clone)]
pub struct Reader(Arc<Shared>);

struct Shared {
    feeder: Feeder,
    recipe: Recipe,
    cursor: Mutex<Cursor>,
}

#[derive(Default)]
struct Cursor {
    position: Position,
    /// Records that were put back, with the next one last.
    returned: Vec<Record>,
    flow: Flow,
}

#[derive(Default)]
enum Flow {
    /// The stream is yet to be opened, and wound on to the position.
    #[default]
    Closed,
    Open(Stream),
    Ended,
    Failed {
        error: Error,
        was_iterated: bool,
    },
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.feeder.inputs()).finish()
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reader").field(&self.0).finish()
    }
}

impl Reader {
    /// A record for each row of an iterator, which `rows` makes anew for each pass.
    pub fn new<I>(feeder: &Feeder, rows: impl Fn() -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: Row, IntoIter: Send + 'static>,
    {
        let own = feeder.clone();
        Self::from_recipe(feeder.clone(), move |_| {
            let feeder = own.clone();
            Box::new(rows().into_iter().enumerate().map(move |(index, row)| feeder.record(index, row)))
        })
    }

    pub(super) fn from_recipe(feeder: Feeder, recipe: impl Fn(u64) -> Stream + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared { feeder, recipe: Arc::new(recipe), cursor: Mutex::default() }))
    }

    pub(super) fn recipe(&self) -> Recipe {
        Arc::clone(&self.0.recipe)
    }

    /// The inputs that it has tensors for.
    pub fn feeder(&self) -> &Feeder {
        &self.0.feeder
    }

    /// Starts the next pass, at any time. What was read ahead is dropped, and shuffling takes a new order.
    pub fn reset(&self) {
        let mut cursor = self.0.cursor();
        let position = Position { pass: cursor.position.pass.wrapping_add(1), batches: 0 };
        *cursor = Cursor { position, ..Cursor::default() };
    }

    /// How far it has come. What it has only read ahead does not count.
    pub fn tell(&self) -> Position {
        self.0.cursor().position
    }

    /// Goes on from a position of a reader that was made in the same way. The next read first passes over
    /// the earlier batches of that pass.
    pub fn seek(&self, position: Position) {
        *self.0.cursor() = Cursor { position, ..Cursor::default() };
    }

    #[track_caller]
    fn supply<'g>(&self, g: &'g Guard) -> Vec<Var<'g>> {
        g.supply(self.0.clone(), self.feeder().inputs())
    }
}

impl Shared {
    fn cursor(&self) -> MutexGuard<'_, Cursor> {
        self.cursor.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Cursor {
    fn next(&mut self, recipe: &Recipe) -> Result<Option<Record>> {
        let record = match self.returned.pop() {
            Some(record) => Some(record),
            None => self.pull(recipe)?,
        };
        self.position.batches += u64::from(record.is_some());
        Ok(record)
    }

    fn pull(&mut self, recipe: &Recipe) -> Result<Option<Record>> {
        match &self.flow {
            Flow::Ended => return Ok(None),
            Flow::Failed { error, .. } => return Err(error.clone()),
            Flow::Closed | Flow::Open(_) => {}
        }
        // If the source panics, the flow stays closed.
        let stream =
            if let Flow::Open(stream) = std::mem::take(&mut self.flow) { Ok(stream) } else { self.open(recipe) };
        let outcome = stream.and_then(|mut stream| {
            let record = stream.next().transpose()?;
            self.flow = if record.is_some() { Flow::Open(stream) } else { Flow::Ended };
            Ok(record)
        });
        outcome.inspect_err(|error| self.flow = Flow::Failed { error: error.clone(), was_iterated: false })
    }

    fn open(&self, recipe: &Recipe) -> Result<Stream> {
        let Position { pass, batches } = self.position;
        let mut stream = recipe(self.position.pass);
        for found in 0..batches {
            stream
                .next()
                .ok_or_else(|| error!(Data, "cannot go on after batch {batches}, since pass {pass} has {found}"))??;
        }
        Ok(stream)
    }

    fn put_back(&mut self, records: Vec<Record>) {
        // Another thread may have reset it meanwhile.
        if let Some(batches) = self.position.batches.checked_sub(records.len() as u64) {
            self.position.batches = batches;
            self.returned.extend(records.into_iter().rev());
        }
    }
}

impl Source for Shared {
    fn take(&self, count: usize) -> Result<Vec<Record>> {
        let mut cursor = self.cursor();
        let mut records = Vec::new();
        while records.len() < count {
            match cursor.next(&self.recipe) {
                Ok(Some(record)) => records.push(record),
                Ok(None) => break,
                Err(error) => {
                    cursor.put_back(records);
                    return Err(error);
                }
            }
        }
        Ok(records)
    }

    fn put_back(&self, records: Vec<Record>) {
        self.cursor().put_back(records);
    }

    #[cfg(feature = "formats")]
    fn position(&self) -> Position {
        self.cursor().position
    }
}

/// Gives the rest of the pass.
impl Iterator for Reader {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let mut cursor = self.0.cursor();
        let outcome = cursor.next(&self.0.recipe);
        if let (Err(_), Flow::Failed { was_iterated, .. }) = (&outcome, &mut cursor.flow)
            && std::mem::replace(was_iterated, true)
        {
            return None;
        }
        outcome.transpose().map(|record| record.map(|tensors| Batch { feeder: self.0.feeder.clone(), tensors }))
    }
}

impl Guard {
    /// Has a reader feed its inputs, and gives them in its order. They are declared under their own names,
    /// whatever the scope, unless they exist.
    ///
    /// A run that needs any of them takes the reader's next batch, or fails with
    /// [`EndOfData`](crate::ErrorKind::EndOfData) at the end of the pass. A run that feeds any of them leaves
    /// the reader alone. One that fails puts its batch back.
    #[track_caller]
    pub fn read_file<const N: usize>(&self, reader: &Reader) -> [Var<'_>; N] {
        let inputs = reader.supply(self);
        let count = inputs.len();
        match inputs.try_into() {
            Ok(inputs) => inputs,
            Err(_) => [self.fail(error!(Build, "read_file: the reader has {count} inputs, not {N}")); N],
        }
    }
}

impl Program {
    /// A copy whose inputs `reader` feeds, as after [`Guard::read_file`], in place of any other reader.
    #[track_caller]
    pub fn reading(&self, reader: &Reader) -> Result<Program> {
        let mut program = self.clone();
        let origin = crate::origin::Origin::caller();
        if let Some((name, _)) = reader.feeder().inputs().find(|(name, _)| !self.inputs().any(|(own, _)| own == *name))
        {
            return Err(Error::unknown_name("input", name, self.inputs().map(|(name, _)| name)).at(&origin));
        }
        program.guard(|g| _ = g.at(&origin, || reader.supply(g))).map(|()| program)
    }
}
