//! The tokens and the text that follow one prompt.

use anyhow::Result;
use rillgraph::generate::FinishReason;
use rillgraph_text::DecodeStream;

pub(super) struct Completion<'t> {
    /// None once the completion is finished.
    decoder: Option<DecodeStream<'t>>,
    pub(super) prompt_length: usize,
    /// All that were generated, with the end token or those of a stop text.
    pub(super) tokens: Vec<u32>,
    pub(super) text: String,
    /// Whether it has ended only because the model has no more positions.
    pub(super) is_cut: bool,
}

impl<'t> Completion<'t> {
    pub(super) fn new(decoder: DecodeStream<'t>, prompt_length: usize) -> Self {
        Self { decoder: Some(decoder), prompt_length, tokens: Vec::new(), text: String::new(), is_cut: false }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.decoder.is_none()
    }

    /// Adds a token, unless the completion is finished. `end` is the reason if the token is the last.
    pub(super) fn push(&mut self, id: u32, finish_reason: Option<FinishReason>) -> Result<()> {
        let Some(mut decoder) = self.decoder.take() else { return Ok(()) };
        self.tokens.push(id);
        if finish_reason != Some(FinishReason::StopToken) {
            self.text += &decoder.push(id)?;
        }
        self.is_cut = finish_reason == Some(FinishReason::MaxLength) && !decoder.is_stopped();
        if finish_reason.is_some() || decoder.is_stopped() {
            self.text += &decoder.finish()?;
        } else {
            self.decoder = Some(decoder);
        }
        Ok(())
    }
}
