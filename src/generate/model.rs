//! Running a streamer on tokens.

use std::borrow::BorrowMut;

use crate::error::{Result, ensure, error};
use crate::{CancelToken, DType, Steps, Stream, Streamer, Tensor};

/// How many tokens of prompts a run takes by default. That is enough for matmuls to run at full speed.
pub(super) const PROMPT_BUDGET: usize = 256;

/// A streamer that is known to take tokens and to give logits.
#[derive(Debug)]
pub(super) struct LanguageModel<'s> {
    pub(super) streamer: &'s Streamer,
    input: &'s str,
    input_dtype: DType,
    /// How many logits each step has.
    pub(super) vocabulary: usize,
}

impl<'s> LanguageModel<'s> {
    pub(super) fn new(streamer: &'s Streamer) -> Result<Self> {
        let inputs = Vec::from_iter(streamer.step_inputs());
        let [(input, ids)] = inputs[..] else {
            return Err(error!(Type, "generating needs one input for each step, but the model has {}", inputs.len()));
        };
        let are_ids = ids.dtype().is_integer() && ids.rank() == 1;
        ensure!(are_ids, Type, "`{input}` is {ids}, but generating needs one integer for each step");
        let logits = streamer.output_types().next().ok_or_else(|| error!(Type, "the model has no output"))?;
        let vocabulary = match logits.shape() {
            [_, width] if logits.dtype().is_float() => width.fixed().filter(|&width| width > 0),
            _ => None,
        };
        let Some(vocabulary) = vocabulary else {
            return Err(error!(
                Type,
                "the first output is {logits}, but generating needs a row of logits for each step"
            ));
        };
        let model = Self { streamer, input, input_dtype: ids.dtype(), vocabulary };
        model.require_fit(vocabulary as u64 - 1)?;
        Ok(model)
    }

    /// Fails if a token is too large for the dtype of the input, or for a `u32`.
    fn require_fit(&self, token: u64) -> Result<()> {
        let Self { input, input_dtype, .. } = self;
        let fed = Tensor::scalar(token as u32).cast(*input_dtype)?.cast(DType::U64)?.item::<u64>()?;
        ensure!(fed == token, Type, "the token {token} does not fit `{input}`, which is of {input_dtype}");
        Ok(())
    }

    /// Fails if `stream` cannot be fed the prompt. If the caller has given the stream, it may be closed or of another streamer.
    pub(super) fn check_prompt(&self, stream: &Stream, prompt: &[u32], is_given: bool) -> Result<()> {
        let token = prompt.iter().copied().max().unwrap_or_default();
        self.require_fit(token.into())?;
        // A model may read tokens that it never predicts, so only a trial shows whether it knows such a one.
        let is_unusual = token as usize >= self.vocabulary;
        if is_unusual || is_given {
            let context = format!("cannot feed the prompt's token {token}");
            self.run(&mut [stream.fork()?], &[&[token]], None).map_err(|error| error.context(context))?;
        }
        Ok(())
    }

    /// Feeds each stream its piece, and gives the logits of the token after that, as `f32[streams, vocabulary]`.
    pub(super) fn run(
        &self,
        streams: &mut [impl BorrowMut<Stream>],
        pieces: &[&[u32]],
        cancel: Option<&CancelToken>,
    ) -> Result<Tensor> {
        let tokens = pieces.concat();
        let lengths = Vec::from_iter(pieces.iter().map(|piece| piece.len()));
        let ids = Tensor::new([tokens.len()], tokens)?.cast(self.input_dtype)?.with_lengths(lengths)?;
        let feeds = [(self.input, &ids)];
        let mut outputs = match cancel {
            Some(token) => self.streamer.run_cancellable(streams, feeds, Steps::Last, token)?,
            None => self.streamer.run(streams, feeds, Steps::Last)?,
        };
        let logits = outputs.swap_remove(0);
        if logits.dtype() == DType::F32 { Ok(logits) } else { logits.cast(DType::F32) }
    }
}
