//! Fine-tunes a sentence encoder from ONNX with a new head, and writes the classifier as ONNX.
//!
//! `cargo run --release --example finetune MODEL.onnx VOCAB.txt OUT.onnx`
//!
//! The first two are `onnx/model.onnx` and `vocab.txt` of Xenova/all-MiniLM-L6-v2 on Hugging Face, or those of
//! another BERT. The sentences are made up.

use std::collections::HashMap;

use rillgraph::formats::{Model, onnx};
use rillgraph::nn::{accuracy, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{DType, Executor, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// In turn about food, weather and travel.
const SENTENCES: [&str; 18] = [
    "simmer the onions in butter",
    "heavy rain is expected tonight",
    "our train leaves from platform four",
    "this soup needs more salt",
    "a cold wind blows from the north",
    "i booked a window seat on the flight",
    "knead the dough and let it rise",
    "the fog will lift by noon",
    "show your passport at the gate",
    "she grilled fish with lemon",
    "it was a hot and humid day",
    "the ferry to the island takes an hour",
    "add two eggs to the batter",
    "snow fell all through the morning",
    "we missed the last bus to the airport",
    "the cake is still in the oven",
    "thunderstorms are moving in",
    "he packed a suitcase for the trip",
];
const TRAINED: usize = 12;

fn main() -> Result<()> {
    let [_, from, vocabulary, to] = <[String; 4]>::try_from(Vec::from_iter(std::env::args()))
        .map_err(|_| "usage: finetune MODEL.onnx VOCAB.txt OUT.onnx")?;
    let vocabulary = std::fs::read_to_string(&vocabulary).map_err(|why| format!("{vocabulary}: {why}"))?;
    let vocabulary = vocabulary.lines().zip(0..).collect();
    let train = batch(&SENTENCES[..TRAINED], &vocabulary)?;
    let test = batch(&SENTENCES[TRAINED..], &vocabulary)?;

    let Model { mut program, scope, .. } = onnx::load(from)?;
    program.set_trainable("embeddings", false)?;
    program.guard(|g| {
        let states = g.var("last_hidden_state");
        let mask = g.var("attention_mask").cast(DType::F32).unsqueeze(2);
        let logits = fc((states * mask).sum_axis(1) / mask.sum_axis(1), 3).named("logits");
        let topics = g.input("topics", "i64[sentences]");
        softmax_cross_entropy(logits, topics).named("loss");
        accuracy(logits, topics).named("accuracy");
    })?;
    let mut training = program.clone();
    Adam::new(1e-4).minimize(&mut training, "loss")?;

    let mut executor = Executor::new().with_scope(scope);
    for step in 1..=15 {
        let [loss] = executor.run(&training, train.iter().map(|(name, tensor)| (*name, tensor)), ["loss"])?;
        println!("step {step}: loss {:.4}", loss.item::<f32>()?);
    }
    onnx::save(to, &Model::new(&program.pruned(["logits"])?, executor.scope()).strict()?)?;
    let [accuracy] = executor.run(&program, test.iter().map(|(name, tensor)| (*name, tensor)), ["accuracy"])?;
    println!("test accuracy: {:.1}%", 100.0 * accuracy.item::<f32>()?);
    Ok(())
}

fn batch(sentences: &[&str], vocabulary: &HashMap<&str, i64>) -> Result<[(&'static str, Tensor); 4]> {
    let encode = |sentence: &&str| {
        let words = ["[CLS]"].into_iter().chain(sentence.split(' ')).chain(["[SEP]"]);
        Some(words.map(|word| pieces(word, vocabulary)).collect::<Option<Vec<_>>>()?.concat())
    };
    let rows = sentences.iter().map(encode).collect::<Option<Vec<_>>>().ok_or("the vocabulary cannot spell a word")?;
    let shape = [rows.len(), rows.iter().map(Vec::len).max().unwrap_or(0)];
    let padded = || rows.iter().flat_map(|row| (0..shape[1]).map(|place| row.get(place).copied()));
    Ok([
        ("input_ids", Tensor::new(shape, Vec::from_iter(padded().map(Option::unwrap_or_default)))?),
        ("attention_mask", Tensor::new(shape, Vec::from_iter(padded().map(|id| i64::from(id.is_some()))))?),
        ("token_type_ids", Tensor::zeros(DType::I64, shape)?),
        ("topics", Tensor::new([rows.len()], Vec::from_iter((0..3i64).cycle().take(rows.len())))?),
    ])
}

/// Spells an ASCII word with the longest pieces first, as WordPiece does.
fn pieces(word: &str, vocabulary: &HashMap<&str, i64>) -> Option<Vec<i64>> {
    let mut ids = Vec::new();
    let mut rest = word;
    while !rest.is_empty() {
        let mark = if ids.is_empty() { "" } else { "##" };
        let (len, &id) =
            (1..=rest.len()).rev().find_map(|len| Some((len, vocabulary.get(&*format!("{mark}{}", &rest[..len]))?)))?;
        ids.push(id);
        rest = &rest[len..];
    }
    Some(ids)
}
