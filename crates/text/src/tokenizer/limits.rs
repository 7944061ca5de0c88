//! Keeping a bad `tokenizer.json` from exhausting the memory or causing a panic in the crate `tokenizers`.

use std::collections::HashMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow, ensure};
use serde_json::Value as Json;
use serde_json::value::RawValue;

/// The tables have an entry for each id up to the greatest. Published vocabularies have up to about a million tokens.
const MAX_TOKEN_ID: u64 = (1 << 22) - 1;

/// The fields of an object, which are not parsed yet. Any other JSON has none.
fn fields(json: &str) -> HashMap<String, &RawValue> {
    serde_json::from_str(json).unwrap_or_default()
}

/// Fails if a token of the vocabulary, or an added one, has too great an id. Any other fault is left to `tokenizers`.
pub(super) fn check_token_ids(json: &str) -> Result<()> {
    let root = fields(json);
    let model = root.get("model").map(|model| fields(model.get())).unwrap_or_default();
    let vocabulary = model.get("vocab").map(|vocabulary| fields(vocabulary.get())).unwrap_or_default();
    let added: Vec<Json> =
        root.get("added_tokens").and_then(|list| serde_json::from_str(list.get()).ok()).unwrap_or_default();

    let own_ids = vocabulary.values().filter_map(|id| id.get().parse::<f64>().ok());
    let greatest = own_ids.chain(added.iter().filter_map(|token| token["id"].as_f64())).fold(0.0, f64::max);
    ensure!(
        greatest <= MAX_TOKEN_ID as f64,
        "tokenizer.json has the token id {greatest}, but the limit is {MAX_TOKEN_ID}"
    );
    Ok(())
}

/// Makes a call of `tokenizers`, and turns a panic into an error.
///
/// That crate trusts the parts of a definition to fit each other. It can panic if a merge is listed twice,
/// for instance, or if a `Strip` decoder is to remove more than a token has.
pub(super) fn contained<T, E: Display>(call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|why| anyhow!("{why}")),
        Err(_) => Err(anyhow!("the tokenizer's vocabulary and settings do not fit each other")),
    }
}
