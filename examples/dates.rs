//! Trains an encoder-decoder to rewrite dates, so that "March 5, 2021" becomes "2021-03-05", and then decodes with a beam search.
//!
//! `cargo run --release --example dates [MODEL.rill]`
//!
//! The model is written once, for whole sequences. `Streamer` derives the step-by-step form from the program that was trained:
//! it runs the encoder once for each source, and caches the decoder's keys and values.

use fastrand::Rng;
use rillgraph::formats::Model;
use rillgraph::generate::{BeamSearch, Request};
use rillgraph::nn::{Attention, Embedding, LayerNorm, MultiHeadAttention, TransformerLayer, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer, Schedule};
use rillgraph::{Executor, Program, Streamer, Tensor, Var};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The tokens are the bytes of ASCII. A line break begins and ends each target.
const TOKENS: usize = 128;
const BREAK: u8 = b'\n';
const POSITIONS: usize = 32;
const WIDTH: usize = 64;
const STEPS: usize = 1000;
const TESTS: usize = 500;

fn embed(bytes: Var<'_>) -> Var<'_> {
    Embedding::new(TOKENS, WIDTH).apply(bytes) + Embedding::new(POSITIONS, WIDTH).apply(bytes.sequence_positions())
}

fn main() -> Result<()> {
    let mut program = Program::new();
    program.guard(|g| {
        let layer = || TransformerLayer::new(4, 2 * WIDTH).norm_first();
        let encoded = LayerNorm::new().apply(layer().apply(embed(g.input("source", "u8[seqs/letters]"))));
        let x = layer().attention(Attention::new().causal()).apply(embed(g.input("previous", "u8[seqs/steps]")));
        let x = x + MultiHeadAttention::new(4).apply_to(LayerNorm::new().apply(x), encoded);
        let logits = fc(fc(LayerNorm::new().apply(x), 2 * WIDTH).relu(), TOKENS).named("logits");
        softmax_cross_entropy(logits, g.input("next", "u8[seqs/steps]")).named("loss");
    })?;
    let rate = Schedule::cosine(3e-3, 0.0, STEPS as u64).warmup(50);
    Adam::new(rate).clip_by_global_norm(1.0).minimize(&mut program, "loss")?;

    let mut rng = Rng::with_seed(0);
    let mut executor = Executor::new();
    for step in 1..=STEPS {
        let (sources, targets): (Vec<_>, Vec<_>) = (0..32).map(|_| example(&mut rng)).unzip();
        let source = batch(sources)?;
        let previous = batch(targets.iter().map(|target| format!("\n{target}")))?;
        let next = batch(targets.iter().map(|target| format!("{target}\n")))?;
        let [loss] =
            executor.run(&program, [("source", &source), ("previous", &previous), ("next", &next)], ["loss"])?;
        if step % 200 == 0 {
            println!("step {step}: loss {:.4}", loss.item::<f32>()?);
        }
    }
    if let Some(path) = std::env::args_os().nth(1) {
        Model::new(&program, executor.scope()).save(path)?;
    }

    let streamer = Streamer::new(&program, executor.scope(), ["logits"])?;
    let mut right = 0;
    for test in 0..TESTS {
        let (source, target) = example(&mut rng);
        let stream = streamer.open([("source", &batch([source.clone()])?)])?;
        let request = Request::new([BREAK.into()], POSITIONS - 1).on_stream(stream, []).stop_tokens([BREAK.into()]);
        let best = BeamSearch::new(4).run(&streamer, request)?.remove(0);
        let text = String::from_iter(best.tokens.iter().filter_map(|&token| char::from_u32(token)));
        right += usize::from(text.trim_end() == target);
        if test < 5 {
            println!("{source:>24}  ->  {}", text.trim_end());
        }
    }
    println!("test accuracy: {:.1}%", 100.0 * right as f64 / TESTS as f64);
    Ok(())
}

/// A date in one of several styles, and in that of ISO 8601.
fn example(rng: &mut Rng) -> (String, String) {
    const MONTHS: &str = "January February March April May June July August September October November December";

    let (year, month, day) = (rng.u32(1900..2100), rng.usize(1..=12), rng.u32(1..=28));
    let name = MONTHS.split(' ').nth(month - 1).unwrap_or_default();
    let source = match rng.usize(..4) {
        0 => format!("{name} {day}, {year}"),
        1 => format!("{day} {} {year}", &name[..3]),
        2 => format!("{month}/{day}/{year}"),
        _ => format!("{day:02}.{month:02}.{year}"),
    };
    (source, format!("{year}-{month:02}-{day:02}"))
}

fn batch(texts: impl IntoIterator<Item = String>) -> rillgraph::Result<Tensor> {
    let sequences = texts.into_iter().map(|text| Tensor::new([text.len()], text));
    Tensor::from_sequences(sequences.collect::<rillgraph::Result<Vec<_>>>()?)
}
