//! From texts to the feeds of a program, and from tokens back to text.

mod decoder;
mod definition;
mod limits;

use anyhow::{Context, Result, anyhow, ensure};
use rillgraph::{ErrorKind, Program, Scope, Tensor};
use tokenizers::{DecodeOptions, EncodeOptions, Inputs, Override, TruncationDirection, TruncationParams};

pub use self::decoder::DecodeStream;
pub(crate) use self::definition::{TOKENIZER, read_definition};
use self::limits::{check_token_ids, contained};
use crate::error::reported;
use crate::files::Settings;
use crate::{INPUT_IDS, TOKEN_TYPE_IDS};

/// A model's tokenizer, with its limit on the length. Threads may share one.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The options for a whole text, which neither pad nor cut it.
    options: EncodeOptions,
    truncation: TruncationParams,
    /// How many positions the model has, if that is known.
    positions: Option<usize>,
    eos_token: Option<u32>,
    /// Whether the model is told which text of a pair a token is from.
    has_types: bool,
    preparation: Preparation,
}

/// What sentence-transformers does to a text before it is tokenised.
#[derive(Clone, Debug, Default)]
pub(crate) struct Preparation {
    pub(crate) prompt: String,
    pub(crate) is_lowercased: bool,
    /// Its limit on the tokens, in place of the tokenizer's.
    pub(crate) max_length: Option<usize>,
}

/// The tokens of a text, or of a pair of texts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tokens {
    /// With any special tokens.
    pub ids: Vec<u32>,
    /// For each token, the text of the pair that it is from, if the tokenizer tells them apart. Otherwise it is 0.
    pub type_ids: Vec<u32>,
    /// Whether tokens were left out to keep within [`Tokenizer::max_length`].
    pub is_truncated: bool,
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("max_length", &self.max_length()).finish_non_exhaustive()
    }
}

impl Tokenizer {
    /// `json` is `tokenizer.json`, `settings` are `tokenizer_config.json`, and `config` is the model's.
    pub(crate) fn new(
        json: &str,
        settings: &Settings,
        config: &Settings,
        positions: Option<usize>,
        preparation: Preparation,
    ) -> Result<Self> {
        /// For a model that states no limit.
        const DEFAULT_LENGTH: usize = 512;

        check_token_ids(json)?;
        let inner =
            contained(|| tokenizers::from_str(json)).map_err(|why| anyhow!("tokenizer.json is not valid: {why}"))?;
        // A tokenizer without a limit has 1e30.
        let own_limit = settings.number("model_max_length")?.filter(|&limit| (1.0..1e9).contains(&limit));
        let limits = [preparation.max_length.or(own_limit.map(|limit| limit as usize)), positions];
        let direction = match settings.text("truncation_side")? {
            None | Some("right") => TruncationDirection::Right,
            Some("left") => TruncationDirection::Left,
            Some(_) => return settings.refuse("truncation_side"),
        };
        let truncation = TruncationParams::new(limits.into_iter().flatten().min().unwrap_or(DEFAULT_LENGTH));
        let mut options =
            EncodeOptions::default().with_encode_special_tokens(settings.flag("split_special_tokens", false)?);
        options.padding = Override::Off;
        options.truncation = Override::Off;
        let has_types = settings.texts("model_input_names")?.is_none_or(|names| names.contains(&TOKEN_TYPE_IDS));
        let named = settings.token("eos_token");
        let eos_token = named.and_then(|token| inner.token_to_id(token)).or(config.id("eos_token_id")?);
        Ok(Self {
            inner,
            options,
            truncation: truncation.with_direction(direction),
            positions,
            eos_token,
            has_types,
            preparation,
        })
    }

    /// The most tokens of a text or a pair, special ones included. Longer ones are cut.
    pub fn max_length(&self) -> usize {
        self.truncation.max_length
    }

    /// Sets that limit. It is an error if the model has fewer positions, or if only special tokens would fit.
    pub fn with_max_length(self, max_length: usize) -> rillgraph::Result<Self> {
        reported(ErrorKind::Config, || {
            let positions = self.positions.unwrap_or(usize::MAX);
            ensure!(max_length <= positions, "the model has only {positions} positions");
            let special = self.run(("", "").into(), &self.options)?.ids.len();
            ensure!(max_length > special, "the tokenizer needs more than {special} tokens");
            Ok(Self { truncation: self.truncation.with_max_length(max_length), ..self })
        })
    }

    /// The token that ends a text, if the model has one.
    pub fn eos_token(&self) -> Option<u32> {
        self.eos_token
    }

    /// The tokens of a text, which may be empty.
    pub fn encode(&self, text: &str) -> rillgraph::Result<Tokens> {
        reported(ErrorKind::Data, || self.within_limit(self.prepared(&self.preparation.prompt, text).into()))
    }

    /// The ids of a text that a language model is to continue. They start with any special token that the tokenizer puts
    /// before a text, but lack any that it puts after one, and they are never cut.
    pub fn encode_prompt(&self, text: &str) -> rillgraph::Result<Vec<u32>> {
        reported(ErrorKind::Data, || {
            let (before, _) = self.special_tokens_around()?;
            Ok([before, self.encode_verbatim(text)?].concat())
        })
    }

    /// The ids of a text, with no special tokens but those that it spells out.
    pub(crate) fn encode_verbatim(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.run(text.into(), &self.options.clone().with_add_special_tokens(false))?.ids)
    }

    /// The text of some tokens. Special tokens and unknown ids are left out, and a broken character becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> rillgraph::Result<String> {
        reported(ErrorKind::Data, || {
            contained(|| self.inner.decode(ids, &DecodeOptions::default()))
                .map_err(|why| anyhow!("cannot decode the tokens: {why}"))
        })
    }

    /// The special token that is spelt like this, such as `<|im_start|>`, if there is one.
    pub fn special_token(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text).filter(|&id| self.inner.decode_tokens(&[id], &DecodeOptions::default()).is_empty())
    }

    /// The tokens of two texts together. If they are too many, the longer text is cut first.
    pub fn encode_pair(&self, first: &str, second: &str) -> rillgraph::Result<Tokens> {
        reported(ErrorKind::Data, || {
            self.within_limit((self.prepared(&self.preparation.prompt, first), self.prepared("", second)).into())
        })
    }

    /// The tokens of a text that is given in pieces, such as words with the spaces before them, or a prompt and its
    /// completion. No token spans two pieces.
    ///
    /// It also gives the position at which each piece starts, and then where the last ends. Pieces that are cut off start
    /// there too.
    pub fn encode_pieces(
        &self,
        pieces: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> rillgraph::Result<(Tokens, Vec<usize>)> {
        reported(ErrorKind::Data, || self.join_pieces(pieces))
    }

    fn join_pieces(&self, pieces: impl IntoIterator<Item = impl AsRef<str>>) -> Result<(Tokens, Vec<usize>)> {
        let (before, after) = self.special_tokens_around()?;

        // Some tokenizers put a space before each text, which then serves as that of the piece.
        let [inner, spaced] = [self.encode_verbatim("a")?, self.encode_verbatim(" a")?];
        let adds_space = spaced.len() > inner.len() && spaced.ends_with(&inner);

        let room = self.max_length().saturating_sub(after.len());
        let mut ids = before;
        let mut starts = Vec::new();
        for piece in pieces {
            starts.push(ids.len().min(room));
            if ids.len() <= room {
                let piece = piece.as_ref();
                let piece = piece.strip_prefix(' ').filter(|_| adds_space).unwrap_or(piece);
                ids.extend(self.encode_verbatim(&self.prepared("", piece))?);
            }
        }
        let is_truncated = ids.len() > room;
        ids.truncate(room);
        starts.push(ids.len());
        ids.extend(after);
        Ok((Tokens { type_ids: vec![0; ids.len()], ids, is_truncated }, starts))
    }

    /// The special tokens that the tokenizer puts before any text, and those after it.
    fn special_tokens_around(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let whole = self.run("a".into(), &self.options)?.ids;
        let inner = self.encode_verbatim("a")?;
        let start = (0..=whole.len()).find(|&start| whole[start..].starts_with(&inner));
        let (before, rest) = whole.split_at(start.context("the tokenizer's special tokens are not around the text")?);
        Ok((before.to_vec(), rest[inner.len()..].to_vec()))
    }

    fn prepared(&self, prompt: &str, text: &str) -> String {
        let text = format!("{prompt}{text}");
        if self.preparation.is_lowercased { text.chars().flat_map(char::to_lowercase).collect() } else { text }
    }

    fn within_limit(&self, input: Inputs) -> Result<Tokens> {
        let whole = self.run(input.clone(), &self.options)?;
        if whole.ids.len() <= self.max_length() {
            return Ok(whole);
        }
        let mut options = self.options.clone();
        options.truncation = Override::With(self.truncation.clone());
        Ok(Tokens { is_truncated: true, ..self.run(input, &options)? })
    }

    fn run(&self, input: Inputs, options: &EncodeOptions) -> Result<Tokens> {
        let encodings = contained(|| self.inner.encode(input, options).wait())
            .map_err(|why| anyhow!("cannot tokenise the text: {why}"))?;
        let encoding = encodings.first().context("the tokenizer has given nothing")?;
        let type_ids = encoding
            .type_ids()
            .filter(|_| self.has_types)
            .map_or_else(|| vec![0; encoding.len()], |types| types.iter().map(|&id| id.into()).collect());
        Ok(Tokens { ids: encoding.ids().to_vec(), type_ids, is_truncated: false })
    }
}

/// The feeds of a text model's program for a batch.
pub fn feeds(program: &Program, batch: &[Tokens]) -> rillgraph::Result<Scope> {
    let lengths = Vec::from_iter(batch.iter().map(|tokens| tokens.ids.len()));
    let ragged = |numbers: Vec<i64>| Tensor::new([numbers.len()], numbers)?.with_lengths(&lengths);
    let mut feeds = Scope::new();
    feeds.set(INPUT_IDS, ragged(batch.iter().flat_map(|tokens| &tokens.ids).map(|&id| id.into()).collect())?);
    if program.inputs().any(|(name, _)| name == TOKEN_TYPE_IDS) {
        feeds.set(
            TOKEN_TYPE_IDS,
            ragged(batch.iter().flat_map(|tokens| &tokens.type_ids).map(|&it| it.into()).collect())?,
        );
    }
    Ok(feeds)
}
