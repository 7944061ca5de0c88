//! Texts as words, which is how they are tagged.

use anyhow::Result;
use rillgraph::data::Cell;
use rillgraph_text::{Tokenizer, Tokens};
use serde_json::Value as Json;

/// The words or the tags of a cell: the items of a JSON list, or else what stands between spaces.
pub(super) fn items(cell: &Cell) -> Vec<String> {
    let item = |item: Json| item.as_str().map_or_else(|| item.to_string(), str::to_owned);
    match serde_json::from_str::<Vec<Json>>(cell.text()) {
        // In CSV, `[1]` may well be a word.
        Ok(list) if matches!(cell, Cell::Json(_)) || list.len() != 1 || list[0].is_string() => {
            list.into_iter().map(item).collect()
        }
        _ => cell.text().split_whitespace().map(str::to_owned).collect(),
    }
}

/// The tokens of some words, and the position of each word's first token. A word has none if it is cut off, or if the
/// tokenizer drops all its characters.
pub(super) fn encode(tokenizer: &Tokenizer, words: &[String]) -> Result<(Tokens, Vec<Option<usize>>)> {
    let spaced =
        words.iter().enumerate().map(|(index, word)| if index == 0 { word.clone() } else { format!(" {word}") });
    let (tokens, starts) = tokenizer.encode_pieces(spaced)?;
    Ok((tokens, starts.windows(2).map(|edges| (edges[0] < edges[1]).then_some(edges[0])).collect()))
}
