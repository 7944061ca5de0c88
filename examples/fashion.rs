//! Tells ten kinds of clothing apart with a small CNN.
//!
//! `cargo run --release --example fashion DIR [--precision NAME]`
//!
//! `DIR` has the four IDX files of Fashion-MNIST, gzipped or not. Debian's `dataset-fashion-mnist` puts
//! them in `/usr/share/datasets/fashion-mnist`.

mod arguments;
mod common;

use std::path::Path;

use rillgraph::data::{Feeder, Reader, open_files};
use rillgraph::nn::{BatchNorm, Conv, Window, accuracy, fc, max_pool, softmax_cross_entropy};
use rillgraph::optim::{AdamW, Optimizer, Schedule};
use rillgraph::precision::Conversion;
use rillgraph::{DType, ErrorKind, Executor, NO_FEEDS, Predictor, Program};

use self::common::Result;

const EPOCHS: usize = 2;
const BATCH: usize = 64;
const CLASSES: usize = 10;

fn main() -> std::process::ExitCode {
    common::report(arguments::paths_and_precision().and_then(|(paths, conversion)| match &paths[..] {
        [folder] => run(folder, &conversion),
        _ => Err("usage: fashion DIR [--precision NAME]".into()),
    }))
}

fn run(folder: &Path, conversion: &Conversion) -> Result<()> {
    let ((train, count), (test, test_count)) = (open(folder, "train")?, open(folder, "t10k")?);
    let train = train.shuffle(count, 0).batch(BATCH).double_buffer();

    let mut program = Program::new();
    program.guard(|g| {
        let [images, labels] = g.read_file(&train);
        let features = [16, 32].into_iter().fold(images.cast(DType::F32) / 255.0, |x, channels| {
            let edges = Conv::new(channels, Window::new([3, 3]).same()).without_bias().apply(x);
            max_pool(BatchNorm::new().apply(edges), [2, 2]).relu()
        });
        let logits = fc(fc(features.flatten(1), 128).relu().dropout(0.2), CLASSES);
        softmax_cross_entropy(logits, labels).named("loss");
        accuracy(logits, labels).named("accuracy");
    })?;
    let steps = EPOCHS * count.div_ceil(BATCH);
    AdamW::new(Schedule::cosine(3e-3, 0.0, steps as u64).warmup(50)).minimize(&mut program, "loss")?;

    let mut executor = Executor::new();
    // The optimizer updates all weights, so they stay in f32 for now. Only `bf16` changes the arithmetic of training.
    conversion.apply(&mut program, executor.scope_mut())?;
    let progress = common::progress(steps)?;
    while train.tell().pass < EPOCHS as u64 {
        match executor.run(&program, NO_FEEDS, ["loss"]) {
            Ok([loss]) => {
                progress.set_message(format!("loss {:.4}", loss.item::<f32>()?));
                progress.inc(1);
            }
            Err(error) if error.kind() == ErrorKind::EndOfData => train.reset(),
            Err(error) => return Err(error.into()),
        }
    }
    progress.finish();
    println!("trained for {EPOCHS} epochs in {:.1?}", progress.elapsed());

    let mut program = program.pruned(["accuracy"])?;
    conversion.apply(&mut program, executor.scope_mut())?;
    let predictor = Predictor::new(&program, executor.scope(), ["accuracy"])?;
    let mut right = 0.0;
    for batch in test.batch(BATCH) {
        let batch = batch?;
        right += predictor.run(&batch)?[0].item::<f32>()? * batch.get("labels")?.shape()[0] as f32;
    }
    println!("test accuracy: {:.1}%", 100.0 * right / test_count as f32);
    Ok(())
}

/// The images of a split beside their labels, and their number.
fn open(folder: &Path, split: &str) -> Result<(Reader, usize)> {
    let [images, labels] = [format!("{split}-images-idx3-ubyte"), format!("{split}-labels-idx1-ubyte")].map(|name| {
        Some(folder.join(&name)).filter(|path| path.is_file()).unwrap_or_else(|| folder.join(name + ".gz"))
    });
    let images = open_files([images], &Feeder::new([("images", "u8[batch, 1, 28, 28]")])?)?;
    let reader = open_files([&labels], &Feeder::new([("labels", "u8[batch]")])?)?;
    let classes = reader.clone().map(|record| record?.get("labels")?.item()).collect::<rillgraph::Result<Vec<u8>>>()?;
    if classes.iter().max().is_none_or(|&class| usize::from(class) >= CLASSES) {
        return Err(format!("{} must have labels, all below {CLASSES}", labels.display()).into());
    }
    Ok((images.beside(reader)?, classes.len()))
}
