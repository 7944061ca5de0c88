//! Just enough of BERT's tokenizer for lower-case ASCII words with spaces between them.

use std::collections::HashMap;
use std::error::Error;

use rillgraph::{DType, Tensor};

pub(crate) struct Vocabulary(HashMap<String, i64>);

impl Vocabulary {
    /// Reads a `vocab.txt`, which has a piece on each line.
    pub(crate) fn load(path: &str) -> Result<Self, Box<dyn Error>> {
        let text = std::fs::read_to_string(path).map_err(|why| format!("{path}: {why}"))?;
        Ok(Self(text.lines().map(str::to_owned).zip(0..).collect()))
    }

    /// The three inputs of a BERT for a batch, each `[sentences, longest]`.
    pub(crate) fn encode(&self, sentences: &[&str]) -> Result<[(&'static str, Tensor); 3], Box<dyn Error>> {
        let encode = |sentence: &&str| {
            let words = ["[CLS]"].into_iter().chain(sentence.split(' ')).chain(["[SEP]"]);
            Some(words.map(|word| self.pieces(word)).collect::<Option<Vec<_>>>()?.concat())
        };
        let rows =
            sentences.iter().map(encode).collect::<Option<Vec<_>>>().ok_or("the vocabulary cannot spell a word")?;
        let shape = [rows.len(), rows.iter().map(Vec::len).max().unwrap_or(0)];
        let padded = || rows.iter().flat_map(|row| (0..shape[1]).map(|place| row.get(place).copied()));
        Ok([
            ("input_ids", Tensor::new(shape, Vec::from_iter(padded().map(Option::unwrap_or_default)))?),
            ("attention_mask", Tensor::new(shape, Vec::from_iter(padded().map(|id| i64::from(id.is_some()))))?),
            ("token_type_ids", Tensor::zeros(DType::I64, shape)?),
        ])
    }

    /// Spells an ASCII word with the longest pieces first, as WordPiece does.
    fn pieces(&self, word: &str) -> Option<Vec<i64>> {
        let mut ids = Vec::new();
        let mut rest = word;
        while !rest.is_empty() {
            let mark = if ids.is_empty() { "" } else { "##" };
            let (len, &id) =
                (1..=rest.len()).rev().find_map(|len| Some((len, self.0.get(&format!("{mark}{}", &rest[..len]))?)))?;
            ids.push(id);
            rest = &rest[len..];
        }
        Some(ids)
    }
}
