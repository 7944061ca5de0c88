//! Texts as words, which is how they are tagged.

use std::iter::from_fn;

use anyhow::Result;
use rillgraph::data::Cell;
use rillgraph_text::{Tokenizer, Tokens};
use serde_json::Value as Json;

/// The words or the tags of a cell: the items of a list in JSON or as Python prints it, or else what stands between spaces.
pub(super) fn items(cell: &Cell) -> Vec<String> {
    let item = |item: Json| item.as_str().map_or_else(|| item.to_string(), str::to_owned);
    let text = cell.text().trim();
    let json = serde_json::from_str::<Vec<Json>>(text).ok().map(|list| list.into_iter().map(item).collect());
    json.or_else(|| python_list(text)).unwrap_or_else(|| text.split_whitespace().map(str::to_owned).collect())
}

/// The items of a list of strings or integers, as pandas writes one to CSV. Those of a NumPy array have no commas.
fn python_list(text: &str) -> Option<Vec<String>> {
    let mut characters = text.strip_prefix('[')?.strip_suffix(']')?.chars().peekable();
    let mut items = Vec::new();
    while let Some(first) = characters.find(|&c| c != ',' && !c.is_whitespace()) {
        let mut item = String::new();
        match first {
            '\'' | '"' => loop {
                match characters.next()? {
                    '\\' => item.push(characters.next()?),
                    quote if quote == first => break,
                    other => item.push(other),
                }
            },
            '0'..='9' => item.extend([first].into_iter().chain(from_fn(|| characters.next_if(char::is_ascii_digit)))),
            _ => return None,
        }
        items.push(item);
    }
    Some(items)
}

/// The tokens of some words, and the position of each word's first token. A word has none if it is cut off, or if the
/// tokenizer drops all its characters.
pub(super) fn encode(tokenizer: &Tokenizer, words: &[String]) -> Result<(Tokens, Vec<Option<usize>>)> {
    let (tokens, starts) = tokenizer.encode_pieces(words.iter().map(|word| format!(" {word}")))?;
    Ok((tokens, starts.windows(2).map(|edges| (edges[0] < edges[1]).then_some(edges[0])).collect()))
}
