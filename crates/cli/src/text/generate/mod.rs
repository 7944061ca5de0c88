//! `rillgraph generate`.

mod completion;
mod job;
mod rows;
mod summary;

use anyhow::{Context, Result};
use rillgraph::generate::Generator;

use self::job::Job;
use self::summary::Summary;
use crate::console;
use crate::generate::Arguments;

pub(crate) fn generate(arguments: &Arguments) -> Result<()> {
    match &arguments.prompt {
        Some(prompt) => print_completion(arguments, prompt),
        None => rows::complete_rows(arguments),
    }
}

/// Prints the text that follows one prompt, and stops as soon as no one reads it.
fn print_completion(arguments: &Arguments, prompt: &str) -> Result<()> {
    let job = Job::new(arguments)?;
    let prompt = job.encode(prompt).context("--prompt")?;
    let mut summary = Summary::start();
    let mut completion = job.completion(&prompt)?;
    if job.has_beams() {
        job.search(&prompt, &mut completion)?;
    } else {
        let mut generator = Generator::new(&job.streamer)?;
        generator.add(job.request(&prompt, 0))?;
        while !completion.is_finished() {
            for (_, token) in generator.step()? {
                let token = token?;
                summary.note_token();
                completion.push(token.id, token.finish_reason)?;
            }
            if !console::print_now(std::mem::take(&mut completion.text))? {
                return Ok(());
            }
        }
    }
    summary.add(&completion);
    if console::print_now(format_args!("{}\n", completion.text))? {
        summary.print();
    }
    Ok(())
}
