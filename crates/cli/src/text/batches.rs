//! Streaming the rows of files through a text model.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rillgraph::data::{Table, TableRow};
use rillgraph::{Predictor, Tensor};
use rillgraph_text::{Task, TaskConfig, TextModel, Tokenizer, Tokens, feeds};

use super::{tokenizer, warn_if_cut, words};
use crate::console;
use crate::predict::{Common, progress_bar};
use crate::training_record::TrainingRecord;

/// The rows of a batch, each with its tokens.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) rows: Vec<TableRow>,
    tokens: Vec<Tokens>,
    /// For a model that tags, the position of the first token of each word of each row.
    pub(super) word_starts: Vec<Vec<Option<usize>>>,
}

/// A model that is ready for the files of the command line.
pub(super) struct Job<'a> {
    arguments: &'a Common,
    pub(super) predictor: Predictor,
    tokenizer: Tokenizer,
    task: Task,
    columns: Vec<String>,
}

impl<'a> Job<'a> {
    pub(super) fn new(arguments: &'a Common, mut text: TextModel, task: Task) -> Result<Self> {
        let TrainingRecord { texts: mut trained_on, max_length, .. } = TrainingRecord::of(text.model())?;
        // Both sides of the pairs that an embedding was trained on are texts of their own.
        trained_on.truncate(if matches!(task, Task::Classify(_)) { 2 } else { 1 });
        if trained_on.len() > arguments.text.len() && !arguments.text.is_empty() {
            console::warn("the model was trained on pairs of texts, but --text has one column");
        }
        let columns = if arguments.text.is_empty() { trained_on } else { arguments.text.clone() };
        match (columns.len(), &task) {
            (0, _) => bail!("say with --text which column has the texts"),
            (2, Task::Classify(_)) => text = text.for_task(&TaskConfig::new(task.clone()).pairs())?,
            (2, _) => bail!("only a model that classifies takes pairs of texts; give --text one column"),
            _ if *text.task() != task => text = text.for_task(&TaskConfig::new(task.clone()))?,
            _ => {}
        }
        let tokenizer = tokenizer(&text, arguments.max_length.or(max_length))?;
        let predictor = arguments.predictor(text.into_model(), task.output())?;
        Ok(Self { arguments, predictor, tokenizer, task, columns })
    }

    /// Gives `write` each batch with its results, in the order of the files.
    pub(super) fn run(mut self, mut write: impl FnMut(&Batch, &Tensor) -> Result<()>) -> Result<()> {
        let table = Table::new(self.arguments.files(), &self.columns);
        let bar = progress_bar(Some(&table))?;
        let started = Instant::now();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = self.arguments.threads.map_or(cores, usize::from).min(cores);
        // Threads that have a batch each never wait for one another. With too few batches, they share each one instead.
        let enough = BATCHES_PER_THREAD * threads;
        let workers = if self.batches(&table).take(enough).count() < enough { 1 } else { threads };
        self.predictor = self.predictor.with_threads(threads / workers);

        let [mut token_count, mut cut_count] = [0, 0];
        in_order(
            self.batches(&table),
            workers,
            |batch| self.compute(batch?),
            |(batch, results)| {
                token_count += batch.tokens.iter().map(|tokens| tokens.ids.len() as u64).sum::<u64>();
                cut_count += batch.tokens.iter().filter(|tokens| tokens.is_truncated).count() as u64;
                bar.inc(batch.rows.len() as u64);
                write(&batch, &results)
            },
        )?;
        bar.finish_and_clear();
        let seconds = started.elapsed().as_secs_f64();
        console::note(format_args!("{} texts of {token_count} tokens in {seconds:.3} s", bar.position()));
        warn_if_cut(cut_count, bar.position(), &self.tokenizer);
        Ok(())
    }

    fn compute(&self, batch: Batch) -> Result<(Batch, Tensor)> {
        let results = self.predictor.run(feeds(self.predictor.program(), &batch.tokens)?.iter());
        let results = results.with_context(|| format!("in the batch that starts at {}", batch.rows[0].place()))?;
        Ok((batch, results.into_iter().next().context("the model has no output")?))
    }

    fn encode(&self, row: &TableRow) -> Result<(Tokens, Vec<Option<usize>>)> {
        let text = |index| row.wanted(index).text();
        match (&self.task, self.columns.len()) {
            (Task::Tag(_), _) => words::encode(&self.tokenizer, &words::items(row.wanted(0))),
            (_, 2) => Ok((self.tokenizer.encode_pair(text(0), text(1))?, Vec::new())),
            _ => Ok((self.tokenizer.encode(text(0))?, Vec::new())),
        }
    }

    /// The rows in batches within the budget of tokens, up to the first error.
    fn batches(&self, table: &Table) -> impl Iterator<Item = Result<Batch>> + Send {
        let encoded = |row: rillgraph::Result<TableRow>| {
            let row = row?;
            anyhow::Ok((self.encode(&row).with_context(|| row.place())?, row))
        };
        let mut rows = table.rows().map(encoded).peekable();
        // An empty text counts as a token, so that a batch cannot grow without end.
        let cost = |tokens: &Tokens| tokens.ids.len().max(1);
        let mut has_failed = false;
        std::iter::from_fn(move || {
            let mut batch = Batch::default();
            let mut room = self.arguments.batch_tokens as usize;
            while !has_failed
                && let Some(next) = rows
                    .next_if(|next| batch.rows.is_empty() || next.as_ref().is_ok_and(|((it, _), _)| cost(it) <= room))
            {
                has_failed = next.is_err();
                let ((tokens, word_starts), row) = match next {
                    Ok(encoded) => encoded,
                    Err(error) => return Some(Err(error)),
                };
                room = room.saturating_sub(cost(&tokens));
                batch.rows.push(row);
                batch.tokens.push(tokens);
                batch.word_starts.push(word_starts);
            }
            (!batch.rows.is_empty()).then_some(Ok(batch))
        })
    }
}

/// With fewer batches than this for each thread, those that finish early would idle for too long.
const BATCHES_PER_THREAD: usize = 4;

/// Computes a result for each item on so many threads, and gives them to `take` in their order. It stops at the first error.
fn in_order<T, R: Send>(
    items: impl Iterator<Item = T> + Send,
    threads: usize,
    compute: impl Fn(T) -> Result<R> + Sync,
    mut take: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    let items = Mutex::new(items.enumerate());
    let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
    std::thread::scope(|scope| {
        let (sender, results) = mpsc::sync_channel(threads);
        for sender in std::iter::repeat_n(sender, threads) {
            let (next, compute) = (&next, &compute);
            // Sending fails once the receiver has returned with an error.
            scope.spawn(move || {
                std::iter::from_fn(next).try_for_each(|(index, item)| sender.send((index, compute(item))).ok())
            });
        }
        let mut early = BTreeMap::new();
        let mut taken = 0;
        for (index, result) in results {
            early.insert(index, result);
            while let Some(result) = early.remove(&taken) {
                take(result?)?;
                taken += 1;
            }
        }
        Ok(())
    })
}
