//! Fine-tunes a sentence encoder from ONNX with low-rank adapters, as both towers of a contrastive model.
//!
//! `cargo run --release --example contrastive MODEL.onnx VOCAB.txt FOLDER`
//!
//! The first two are `onnx/model.onnx` and `vocab.txt` of Xenova/all-MiniLM-L6-v2 on Hugging Face, or those of another
//! BERT. The folder gets the batch, the adapters before and after training, and the merged model. The pairs are made
//! up.

#[path = "common/wordpiece.rs"]
mod wordpiece;

use std::path::Path;

use rillgraph::formats::{Model, onnx, save_tensors};
use rillgraph::lora::Lora;
use rillgraph::nn::ContrastiveLoss;
use rillgraph::optim::{Optimizer, Sgd};
use rillgraph::{DType, Executor, Guard, NO_FEEDS, NO_FETCHES, Program, Scope, Var};

use self::wordpiece::Vocabulary;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each complaint goes with its remedy. They have few words in common, so the encoder has something to learn.
const PAIRS: [(&str, &str); 8] = [
    ("the door squeaks", "put a drop of oil on the hinge"),
    ("my soup tastes of nothing", "add salt and a squeeze of lemon"),
    ("i cannot read the small print", "it is time to see an optician"),
    ("the leaves are turning yellow", "water it less often"),
    ("we are always late", "set the alarm ten minutes earlier"),
    ("it is freezing in here", "close the window and light the stove"),
    ("the pedals will not turn", "the chain has come off"),
    ("nobody answers my letters", "try the telephone"),
];

/// Declares the inputs of one tower, and returns the mean of the encoder's states over each sentence's tokens.
fn tower<'g>(g: &'g Guard, encoder: &Program, side: &str) -> Var<'g> {
    let ty = format!("i64[pairs, {side}_length]");
    let inputs =
        ["input_ids", "attention_mask", "token_type_ids"].map(|name| (name, g.input(&format!("{side}.{name}"), &*ty)));
    let states = g.call(encoder, inputs, ["last_hidden_state"])[0];
    let mask = inputs[1].1.cast(DType::F32).unsqueeze(2);
    (states * mask).sum_axis(1) / mask.sum_axis(1)
}

fn main() -> Result<()> {
    let [_, from, vocabulary, folder] = <[String; 4]>::try_from(Vec::from_iter(std::env::args()))
        .map_err(|_| "usage: contrastive MODEL.onnx VOCAB.txt FOLDER")?;
    let folder = Path::new(&folder);
    std::fs::create_dir_all(folder)?;
    let vocabulary = Vocabulary::load(&vocabulary)?;
    let mut batch = Scope::new();
    for (side, sentences) in [("query", PAIRS.map(|pair| pair.0)), ("answer", PAIRS.map(|pair| pair.1))] {
        for (name, tensor) in vocabulary.encode(&sentences)? {
            batch.set(&format!("{side}.{name}"), tensor);
        }
    }
    save_tensors(folder.join("batch.safetensors"), &batch)?;

    let base = onnx::load(from)?;
    let mut encoder = base.program.clone();
    let adapters = Lora::new(8).alpha(16.0).apply(&mut encoder, ["*.query", "*.value", "*.intermediate.dense"])?;
    // Both calls are in one scope, so the towers share the weights and the adapters.
    let mut program = Program::new();
    program.guard(|g| {
        let [queries, answers] = ["query", "answer"].map(|side| tower(g, &encoder, side));
        ContrastiveLoss::new(0.05).apply(queries, answers).named("loss");
    })?;
    Sgd::new(0.03).minimize(&mut program, "loss")?;

    let mut executor = Executor::new();
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES)?;
    save_tensors(folder.join("initial.safetensors"), &adapters.extract(executor.scope())?)?;
    for step in 1..=10 {
        let [loss] = executor.run(&program, batch.iter(), ["loss"])?;
        println!("step {step}: loss {:.6}", loss.item::<f32>()?);
    }
    save_tensors(folder.join("adapters.safetensors"), &adapters.extract(executor.scope())?)?;
    onnx::save(folder.join("merged.onnx"), &Model::new(&base.program, &adapters.merge(executor.scope())?))?;
    Ok(())
}
