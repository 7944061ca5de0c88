//! The options of `rillgraph generate`. The work is in `text/generate`.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, ValueEnum, value_parser};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("prompts").required(true).args(["prompt", "data"]))]
#[cfg_attr(not(feature = "text"), allow(dead_code, reason = "the options are still parsed, but not read"))]
pub(crate) struct Arguments {
    /// A language model: a folder, hf:ORG/NAME or a .rill file; give it before --data
    pub(crate) model: PathBuf,
    /// The text to continue; what follows it is printed as it comes
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) prompt: Option<String>,
    /// Files with a row for each prompt: CSV, TSV, JSON Lines or Parquet
    #[arg(long, value_name = "FILE", num_args = 1.., requires_all = ["text", "out"])]
    pub(crate) data: Vec<PathBuf>,
    /// The column of the prompts
    #[arg(long, value_name = "COLUMN", conflicts_with = "prompt")]
    pub(crate) text: Option<String>,
    /// Whether CSV files have a header, in case that cannot be detected
    #[arg(long, value_name = "BOOL", conflicts_with = "prompt")]
    pub(crate) header: Option<bool>,
    /// The .jsonl file to write, with each row's completion and tokens
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub(crate) out: Option<PathBuf>,
    /// How many rows are generated at once; this does not change their text
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    pub(crate) batch_size: u32,
    /// Put each prompt into the model's chat template, as the user's message
    #[arg(long)]
    pub(crate) chat: bool,
    /// A system message before the user's
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    pub(crate) system: Option<String>,
    /// The maximum number of tokens to generate for a prompt
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    pub(crate) max_tokens: u32,
    /// The sampling temperature; 0 always takes the most likely token
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    pub(crate) temperature: f64,
    /// Sample only from the K most likely tokens
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..))]
    pub(crate) top_k: Option<u32>,
    /// Sample only from the most likely tokens whose probabilities sum to P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub(crate) top_p: Option<f64>,
    /// A factor above 1 makes tokens less likely if the prompt or the text already has them
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, allow_negative_numbers = true)]
    pub(crate) repetition_penalty: f64,
    /// Use beam search with this many beams, if it is above 1
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
    pub(crate) beams: u16,
    /// The seed for sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) seed: u64,
    /// Stop before this text; can be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub(crate) stop: Vec<String>,
    /// Continue past the model's end-of-sequence tokens
    #[arg(long)]
    pub(crate) ignore_eos: bool,
    /// Use these LoRA adapters: a folder of PEFT or of train, hf:ORG/NAME, or a .rill file that train has written
    #[arg(long, value_name = "PATH")]
    pub(crate) adapter: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) precision: crate::precision::Options,
    /// The dtype of the cached keys and values; f16 halves their memory, and may change the text
    #[arg(long, value_name = "DTYPE", default_value = "f32")]
    pub(crate) kv_cache: Cache,
    /// Use at most this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub(crate) threads: Option<u16>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Cache {
    F32,
    F16,
}
