//! Long runs, in which answers must stay right and memory flat. It needs Linux.
//!
//! `cargo bench --bench soak` fails if they do not, or if idle threads use the processor.

use std::time::Duration;

use fastrand::Rng;
use rillgraph::nn::{Embedding, Recurrent, TransformerLayer, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Executor, Interpreter, Predictor, Program, Result, Tensor};

const WORDS: i64 = 20;
/// How much memory may grow after the first of ten stages, in KiB.
const MOST_GROWTH: usize = 2048;

/// A field of a file about this process, which is a number.
fn about(file: &str, field: usize) -> usize {
    let text = std::fs::read_to_string(format!("/proc/self/{file}")).expect("this is Linux");
    text.split_whitespace().nth(field).and_then(|word| word.parse().ok()).expect("the field is a number")
}

/// Runs ten stages, and checks the resident memory after each.
fn soak(name: &str, mut stage: impl FnMut() -> Result<()>) -> Result<()> {
    let resident = (0..10).map(|_| stage().map(|()| 4 * about("statm", 1))).collect::<Result<Vec<_>>>()?;
    println!("{name}, KiB resident: {resident:?}");
    assert!(resident.iter().all(|&later| later <= resident[0] + MOST_GROWTH), "memory grows");
    Ok(())
}

/// Words, and as their labels whether the one before is odd.
fn batch(rng: &mut Rng) -> Result<[Tensor; 2]> {
    let sentence = |rng: &mut Rng| Vec::from_iter((0..rng.usize(..24)).map(|_| rng.i64(0..WORDS)));
    let sentences = Vec::from_iter((0..rng.usize(1..16)).map(|_| sentence(rng)));
    let labels = sentences.iter().flat_map(|words| [0].iter().chain(words).take(words.len()).map(|word| word % 2));
    let tensor =
        |data: Vec<i64>| Tensor::new([data.len()], data)?.with_lengths(Vec::from_iter(sentences.iter().map(Vec::len)));
    Ok([tensor(sentences.concat())?, tensor(labels.collect())?])
}

fn main() -> Result<()> {
    let mut program = Program::new();
    program.guard(|g| {
        let [words, labels] = ["words", "labels"].map(|name| g.input(name, "i64[seqs/words]"));
        let states = Recurrent::lstm(32).bidirectional().apply(Embedding::new(WORDS as usize, 32).apply(words)).steps;
        softmax_cross_entropy(fc(TransformerLayer::new(2, 64).apply(states), 2).named("logits"), labels).named("loss");
    })?;
    Adam::new(1e-3).minimize(&mut program, "loss")?;
    let mut executor = Executor::new();
    let mut rng = Rng::with_seed(0);
    let mut loss = f32::NAN;
    soak("100,000 training steps", || {
        (0..10_000).try_for_each(|_| {
            let [words, labels] = batch(&mut rng)?;
            loss = executor.run(&program, [("words", &words), ("labels", &labels)], ["loss"])?[0].item()?;
            Ok(())
        })
    })?;
    assert!(loss < 0.01, "the last loss is {loss}");

    let predictor = Predictor::new(&program, executor.scope(), ["logits"])?;
    let answered = |words: Tensor| Ok((predictor.run([("words", &words)])?, words));
    let requests =
        (0..64).map(|_| batch(&mut rng).and_then(|[words, _]| answered(words))).collect::<Result<Vec<_>>>()?;
    for (answer, words) in requests.iter().take(4) {
        let mut interpreter = Interpreter::new().with_scope(executor.scope().clone());
        let [expected] = interpreter.run(predictor.program(), [("words", words)], ["logits"])?;
        let mut pairs = answer[0].as_slice::<f32>()?.iter().zip(expected.as_slice::<f32>()?);
        assert!(pairs.all(|(own, expected)| (own - expected).abs() < 1e-3), "the interpreter disagrees");
    }
    let bad = [Tensor::new([1], [WORDS])?.with_lengths([1])?, Tensor::new([1], [0i64])?, Tensor::scalar(1f32)];
    let serve = |mut rng: Rng| {
        for _ in 0..500 {
            let (answer, words) = &requests[rng.usize(..requests.len())];
            assert!(predictor.run([("words", words)]).is_ok_and(|own| own == *answer), "an answer has changed");
            assert!(predictor.run([("words", &bad[rng.usize(..bad.len())])]).is_err(), "a bad request was served");
        }
    };
    soak("160,000 requests from 16 threads", || {
        let rngs = [(); 16].map(|()| rng.fork());
        std::thread::scope(|threads| rngs.into_iter().for_each(|rng| _ = threads.spawn(|| serve(rng))));
        Ok(())
    })?;

    let ticks = || about("stat", 13) + about("stat", 14);
    let before = ticks();
    std::thread::sleep(Duration::from_secs(2));
    assert!(ticks() <= before + 1, "idle threads use the processor");
    Ok(())
}
