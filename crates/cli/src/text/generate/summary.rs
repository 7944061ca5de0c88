//! The line that says how many tokens were generated, and how fast.

use std::time::{Duration, Instant};

use super::completion::Completion;
use crate::console;

pub(super) struct Summary {
    started: Instant,
    /// The time until the first token, if one prompt is continued token by token.
    first_token: Option<Duration>,
    prompts: usize,
    prompt_tokens: usize,
    new_tokens: usize,
    /// How many completions have run out of positions.
    cut: usize,
}

impl Summary {
    pub(super) fn start() -> Self {
        Self { started: Instant::now(), first_token: None, prompts: 0, prompt_tokens: 0, new_tokens: 0, cut: 0 }
    }

    /// Notes the time of a token, if it is the first.
    pub(super) fn note_token(&mut self) {
        self.first_token.get_or_insert_with(|| self.started.elapsed());
    }

    pub(super) fn add(&mut self, completion: &Completion<'_>) {
        self.prompts += 1;
        self.prompt_tokens += completion.prompt_length;
        self.new_tokens += completion.tokens.len();
        self.cut += usize::from(completion.is_cut);
    }

    pub(super) fn print(&self) {
        let Self { prompts, prompt_tokens, new_tokens, cut, .. } = *self;
        let elapsed = self.started.elapsed();
        let timed = |tokens: usize, time: Duration| {
            let seconds = time.as_secs_f64();
            format!("in {seconds:.3} s ({:.1} tokens/s)", tokens as f64 / seconds.max(1e-9))
        };
        console::note(match self.first_token {
            // The run that reads the end of the prompt gives the first new token.
            Some(first) => format!(
                "{prompt_tokens} prompt tokens and the first new token {}, then {} more {}",
                timed(prompt_tokens, first),
                new_tokens - 1,
                timed(new_tokens - 1, elapsed - first)
            ),
            None => format!(
                "{prompts} prompt{} of {prompt_tokens} tokens, and {new_tokens} new tokens {}",
                if prompts == 1 { "" } else { "s" },
                timed(new_tokens, elapsed)
            ),
        });
        if cut > 0 {
            console::warn(format_args!("{cut} of {prompts} texts ended because the model has no more positions"));
        }
    }
}
