//! Chat templates: the Jinja text with which a model turns a conversation into its prompt.

mod json;
mod message;

use std::fmt::Write;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, Value, context};
use rillgraph::ErrorKind;
use serde_json::Value as Json;

pub use self::message::Message;
use crate::description::{CHAT_TEMPLATE, Description, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use crate::error::{bail_as, reported};
use crate::{TextModel, Tokenizer};

const NAME: &str = "template";
/// The bytes of a template. Published ones have up to about 20,000.
const MOST_SOURCE: usize = 1 << 20;
/// The work that one rendering may do. An instruction costs one unit, and so do 64 bytes that are read or made.
const FUEL: u64 = 500_000;
/// Fuel is not charged for comparing or printing nested lists, which can take exponential time. So there is a deadline too.
const DEADLINE: Duration = Duration::from_secs(5);
/// The stack of the thread that renders, enough to drop lists that are nested as deeply as the fuel allows. Only the part
/// that is used takes memory.
const STACK: usize = 256 << 20;
/// How deeply macros may call each other, and values may be nested for `tojson`.
const MOST_DEPTH: usize = 100;
const TOKEN_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// A model's chat template, which is rendered as `transformers` renders it.
///
/// A template can read no files, and fails if it takes too much time or memory. That is no sandbox against a hostile one:
/// a rendering that has missed its deadline goes on in the background, and printing a namespace that contains itself
/// overflows the stack.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    environment: Arc<Environment<'static>>,
}

impl TextModel {
    /// Its chat template, from `chat_template.jinja` or else from `tokenizer_config.json`. It is an error if it has none.
    pub fn chat_template(&self) -> rillgraph::Result<ChatTemplate> {
        reported(ErrorKind::Format, || ChatTemplate::new(self.description()))
    }
}

impl ChatTemplate {
    fn new(description: Description<'_>) -> Result<Self> {
        let settings = description.settings(TOKENIZER_CONFIG)?;
        let source = match (description.text(CHAT_TEMPLATE), settings.get("chat_template")) {
            (Some(source), _) => source,
            (None, Some(Json::String(source))) => source,
            (None, Some(Json::Array(named))) => {
                let default = named.iter().find(|entry| entry["name"] == "default");
                let source = default.and_then(|entry| entry["template"].as_str());
                source.context("none of the model's chat templates is named `default`")?
            }
            (None, Some(_)) => bail!("{TOKENIZER_CONFIG}: `chat_template` must be a string, or a list of named ones"),
            (None, None) => bail_as!(Config, "the model has no chat template"),
        };
        ensure!(source.len() <= MOST_SOURCE, "the chat template has more than {} MiB", MOST_SOURCE >> 20);

        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(MOST_DEPTH);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", json::tojson);
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        environment.add_function("strftime_now", strftime_now);
        let older_settings = description.settings(SPECIAL_TOKENS)?;
        for name in TOKEN_NAMES {
            if let Some(token) = settings.token(name).or(older_settings.token(name)) {
                environment.add_global(name, token);
            }
        }
        // Jinja reads any line ending as a line feed.
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, source).map_err(|why| anyhow!("the chat template is not valid: {why}"))?;
        Ok(Self { environment: environment.into() })
    }

    /// The text of a conversation, up to where the assistant's reply starts.
    pub fn render(&self, messages: &[Message]) -> rillgraph::Result<String> {
        reported(ErrorKind::Run, || self.render_within_limits(messages))
    }

    fn render_within_limits(&self, messages: &[Message]) -> Result<String> {
        if messages.is_empty() {
            bail_as!(Feed, "a conversation needs at least one message");
        }
        let messages = Value::from_iter(
            messages
                .iter()
                .map(|Message { role, content }| context! { role => role.as_str(), content => content.as_str() }),
        );
        let variables = context! { messages, add_generation_prompt => true, tools => (), documents => () };
        let environment = Arc::clone(&self.environment);
        let (sender, receiver) = mpsc::channel();
        let render = move || _ = sender.send(environment.get_template(NAME).and_then(|it| it.render(variables)));
        thread::Builder::new()
            .stack_size(STACK)
            .spawn(render)
            .context("cannot start a thread for the chat template")?;
        match receiver.recv_timeout(DEADLINE) {
            Ok(Ok(text)) => Ok(text),
            Ok(Err(why)) if why.kind() != minijinja::ErrorKind::OutOfFuel => {
                bail!("the chat template has failed: {why}")
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => bail!("the chat template has failed"),
            _ => bail!("the chat template takes too much time or memory"),
        }
    }

    /// The ids of that text. The template writes the special tokens that the model needs, so the tokenizer adds none.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> rillgraph::Result<Vec<u32>> {
        reported(ErrorKind::Data, || tokenizer.encode_verbatim(&self.render(messages)?))
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(minijinja::ErrorKind::InvalidOperation, message.into())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    let written = write!(text, "{}", chrono::Local::now().format(format));
    written.map(|()| text).map_err(|_| invalid(format!("{format:?} is no format of a date")))
}

/// Replaces the `{% generation %}` blocks of `transformers`, which only mark the assistant's text for training, with
/// blocks that do nothing.
fn without_generation_tags(source: &str) -> String {
    let replace = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some(name @ "generation") => piece.replacen(name, "with", 1),
            Some(name @ "endgeneration") => piece.replacen(name, "endwith", 1),
            _ => piece.to_owned(),
        }
    };
    Vec::from_iter(source.split("{%").map(replace)).join("{%")
}
