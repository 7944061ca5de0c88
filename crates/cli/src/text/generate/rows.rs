//! Completing the prompt of each row of data files.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use rillgraph::data::{Table, TableRow};
use rillgraph::generate::Generator;
use rillgraph_recipe::extension;

use super::completion::Completion;
use super::job::Job;
use super::summary::Summary;
use crate::generate::Arguments;
use crate::paths::data_files;
use crate::predict::{Output, RowWriter, bar_of_rows};

/// A row of the data, with the tokens of its prompt.
struct Prompt {
    /// It counts from 0, through all files.
    index: u64,
    row: TableRow,
    tokens: Vec<u32>,
}

pub(super) fn complete_rows(arguments: &Arguments) -> Result<()> {
    let (Some(column), Some(out)) = (&arguments.text, &arguments.out) else { bail!("--data needs --text and --out") };
    let is_json_lines = ["jsonl", "ndjson"].contains(&extension(out).as_str());
    ensure!(is_json_lines, "{}: completions are written as .jsonl", out.display());
    let inputs = Vec::from_iter(arguments.data.iter().chain([&arguments.model]).chain(&arguments.adapter));
    let mut writer = RowWriter::new(Output::apart_from(out, &inputs)?, &["completion", "tokens"]);
    let job = Job::new(arguments)?;

    let table = Table::new(data_files(&arguments.data, arguments.header), std::slice::from_ref(column));
    let prompts = || {
        table.rows().zip(0..).map(|(row, index)| {
            let row = row?;
            let tokens = job.encode(row.wanted(0).text()).with_context(|| row.place_of(0))?;
            Ok(Prompt { index, row, tokens })
        })
    };
    // Generating is far slower than reading, so a bad row is looked for before any work is spent on the others.
    let count = prompts().try_fold(0, |count, prompt: Result<_>| prompt.map(|_| count + 1))?;
    let bar = bar_of_rows(Some(count))?;
    let mut summary = Summary::start();
    let mut write = |row: &TableRow, completion: Completion<'_>| {
        summary.add(&completion);
        bar.inc(1);
        writer.write(Some(row), &[completion.text.into(), completion.tokens.into()])
    };
    if job.has_beams() {
        for prompt in prompts() {
            let Prompt { row, tokens, .. } = prompt?;
            let mut completion = job.completion(&tokens)?;
            job.search(&tokens, &mut completion).with_context(|| row.place())?;
            write(&row, completion)?;
        }
    } else {
        in_running_batch(&job, prompts(), arguments.batch_size as usize, write)?;
    }
    bar.finish_and_clear();
    ensure!(bar.position() == count, "the data had {count} rows, but {} when it was read again", bar.position());
    summary.print();
    writer.finish()
}

/// Keeps `batch_size` prompts running, and gives `write` their completions in the order of the rows.
fn in_running_batch(
    job: &Job<'_>,
    mut prompts: impl Iterator<Item = Result<Prompt>>,
    batch_size: usize,
    mut write: impl FnMut(&TableRow, Completion<'_>) -> Result<()>,
) -> Result<()> {
    let mut generator = Generator::new(&job.streamer)?;
    // The rows that are running, and those that wait for an earlier one. Ids rise, so this has the order of the rows.
    let mut unwritten = BTreeMap::new();
    loop {
        for prompt in prompts.by_ref().take(batch_size - generator.len()) {
            let Prompt { index, row, tokens } = prompt?;
            let request = generator.add(job.request(&tokens, index)).with_context(|| row.place())?;
            unwritten.insert(request, (row, job.completion(&tokens)?));
        }
        if generator.is_empty() {
            return Ok(());
        }
        for (request, token) in generator.step()? {
            let (row, completion) = unwritten.get_mut(&request).expect("a row is kept until it is finished");
            let token = token.with_context(|| row.place())?;
            completion.push(token.id, token.finish_reason)?;
            if completion.is_finished() {
                generator.remove(request);
            }
        }
        while let Some(first) = unwritten.first_entry().filter(|first| first.get().1.is_finished()) {
            let (row, completion) = first.remove();
            write(&row, completion)?;
        }
    }
}
