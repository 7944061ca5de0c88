//! Tells nine speakers apart by how they say "ae", with a bidirectional LSTM.
//!
//! `cargo run --release --example vowels [SEED]`
//!
//! A recording is 7 to 29 frames of 12 numbers. Batches hold them end to end, with no padding.

use indicatif::{ProgressBar, ProgressStyle};
use rillgraph::formats::tensors_from_bytes;
use rillgraph::nn::{Recurrent, accuracy, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Executor, Program, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const EPOCHS: u64 = 50;
const BATCH: usize = 27;

fn main() -> Result<()> {
    let seed = std::env::args().nth(1).map_or(Ok(0), |seed| seed.parse()).map_err(|_| "usage: vowels [SEED]")?;
    let (mut train, test) = (load("train")?, load("test")?);

    let mut model = Program::with_seed(seed);
    model.guard(|g| {
        let frames = g.input("frames", "f32[recordings/frames, 12]");
        let speakers = g.input("speakers", "u8[recordings]");
        let logits = fc(Recurrent::lstm(100).bidirectional().apply(frames).last, 9);
        softmax_cross_entropy(logits, speakers).named("loss");
        accuracy(logits, speakers).named("accuracy");
    })?;

    // Each run of this copy also updates the parameters, which the executor holds by name.
    let mut training = model.clone();
    Adam::new(1e-3).clip_by_global_norm(1.0).minimize(&mut training, "loss")?;

    let mut executor = Executor::new();
    let mut random = fastrand::Rng::with_seed(seed);
    let style = ProgressStyle::with_template("{bar:40} epoch {pos}/{len}  {msg}")?;
    let progress = ProgressBar::new(EPOCHS).with_style(style);
    for _ in 0..EPOCHS {
        random.shuffle(&mut train);
        for recordings in train.chunks(BATCH) {
            let (frames, speakers) = batch(recordings)?;
            let [loss] = executor.run(&training, [("frames", &frames), ("speakers", &speakers)], ["loss"])?;
            progress.set_message(format!("loss {:.4}", loss.item::<f32>()?));
        }
        progress.inc(1);
    }
    progress.finish();
    println!("trained for {EPOCHS} epochs in {:.1?} with {}", progress.elapsed(), executor.instruction_set()?);

    let (frames, speakers) = batch(&test)?;
    let [accuracy] = executor.run(&model, [("frames", &frames), ("speakers", &speakers)], ["accuracy"])?;
    println!("test accuracy: {:.1}%", 100.0 * accuracy.item::<f32>()?);
    Ok(())
}

/// The frames of one recording, and who spoke it.
type Recording = (Tensor, u8);

fn batch(recordings: &[Recording]) -> Result<(Tensor, Tensor)> {
    let (frames, speakers): (Vec<&Tensor>, Vec<u8>) = recordings.iter().map(|(frames, who)| (frames, who)).unzip();
    Ok((Tensor::from_sequences(frames)?, Tensor::new([speakers.len()], speakers)?))
}

fn load(split: &str) -> Result<Vec<Recording>> {
    let file = tensors_from_bytes(include_bytes!("../fixtures/vowels/vowels.safetensors"))?;
    let get = |name| file.get(&format!("{split}.{name}"));
    let lengths: Vec<usize> = get("lengths")?.as_slice::<u8>()?.iter().map(|&length| length.into()).collect();
    let recordings = get("frames")?.clone().with_lengths(lengths)?.sequences();
    Ok(recordings.into_iter().zip(get("speakers")?.as_slice()?.iter().copied()).collect())
}
