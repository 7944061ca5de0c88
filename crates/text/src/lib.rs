//! Published text models as ragged [`rillgraph`] programs.
//!
//! A [`TextModel`] is read from a folder in Hugging Face's layout, or downloaded from the Hub. Its program has the ragged
//! input `input_ids` and the output `embedding` or `logits`, and computes nothing for padding.
//!
//! ```no_run
//! use rillgraph::Predictor;
//! use rillgraph_text::TextModel;
//!
//! let text = TextModel::load("hf:sentence-transformers/all-MiniLM-L6-v2")?;
//! let tokenizer = text.tokenizer()?;
//! let batch = [tokenizer.encode("A short text.")?, tokenizer.encode("And another, which is longer.")?];
//!
//! let model = text.into_model();
//! let predictor = Predictor::new(&model.program, &model.scope, ["embedding"])?;
//! let feeds = rillgraph_text::feeds(&model.program, &batch)?;
//! assert_eq!(predictor.run(feeds.iter())?[0].shape(), [2, 384]);
//! # Ok::<(), rillgraph::Error>(())
//! ```
//!
//! This crate uses only what is public in `rillgraph`.

mod adapters;
mod architecture;
mod chat;
mod description;
mod error;
mod files;
mod generation;
mod load;
mod model;
mod save;
mod task;
mod tokenizer;

pub use self::chat::{ChatTemplate, Message};
pub use self::generation::{Completion, GenerateOptions, TextGenerator};
pub use self::model::{TaskConfig, TextModel};
pub use self::task::Task;
pub use self::tokenizer::{DecodeStream, Tokenizer, Tokens, feeds};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/text-models.md")]
struct Manual;

/// The ids of the tokens, `i64[texts/tokens]`.
pub const INPUT_IDS: &str = "input_ids";
/// Which text of a pair each token is from. It is an input only of a model that was adapted to pairs.
pub const TOKEN_TYPE_IDS: &str = "token_type_ids";
/// The states of the last layer, `f32[texts/tokens, width]`.
const HIDDEN_STATES: &str = "last_hidden_state";
