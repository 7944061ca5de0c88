//! Fine-tunes a sentence encoder from ONNX with a new head, and writes the classifier as ONNX.
//!
//! `cargo run --release --example finetune MODEL.onnx VOCAB.txt OUT.onnx`
//!
//! The first two are `onnx/model.onnx` and `vocab.txt` of Xenova/all-MiniLM-L6-v2 on Hugging Face, or those of
//! another BERT. The sentences are made up.

#[path = "common/wordpiece.rs"]
mod wordpiece;

use rillgraph::formats::{Model, onnx};
use rillgraph::nn::{accuracy, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{DType, Executor, Scope, Tensor};

use self::wordpiece::Vocabulary;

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
    let vocabulary = Vocabulary::load(&vocabulary)?;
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
        let [loss] = executor.run(&training, train.iter(), ["loss"])?;
        println!("step {step}: loss {:.4}", loss.item::<f32>()?);
    }
    onnx::save(to, &Model::new(&program.pruned(["logits"])?, executor.scope()).strict()?)?;
    let [accuracy] = executor.run(&program, test.iter(), ["accuracy"])?;
    println!("test accuracy: {:.1}%", 100.0 * accuracy.item::<f32>()?);
    Ok(())
}

fn batch(sentences: &[&str], vocabulary: &Vocabulary) -> Result<Scope> {
    let mut feeds = Scope::from_iter(vocabulary.encode(sentences)?);
    feeds.set("topics", Tensor::new([sentences.len()], Vec::from_iter((0..3i64).cycle().take(sentences.len())))?);
    Ok(feeds)
}
