//! Long runs, in which answers must stay right and memory flat. It needs Linux.
//!
//! `cargo bench --bench soak` fails if they do not, or if idle threads use the processor.

use std::time::Duration;

use fastrand::Rng;
use rillgraph::nn::{Attention, Embedding, Recurrent, TransformerLayer, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{
    Executor, Interpreter, NO_FEEDS, NO_FETCHES, Predictor, Program, Result, Steps, Stream, Streamer, Tensor,
};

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

/// A causal model with each kind of cached state: attention over all steps and in a window, and a recurrent cell.
fn decoder() -> Result<Program> {
    let mut program = Program::new();
    program.guard(|g| {
        let mut x = Embedding::new(WORDS as usize, 32).apply(g.input("words", "i64[seqs/words]"));
        for attention in [Attention::new().causal(), Attention::new().causal().sliding_window(40)] {
            let [query, key, value] = [(); 3].map(|()| fc(x, 32).reshape([x.dim(0), 2.into(), 16.into()]));
            x = x + attention.apply(query, key, value).reshape(x.ty().shape());
        }
        fc(Recurrent::gru(32).apply(x).steps, WORDS as usize).named("logits");
    })?;
    Ok(program)
}

/// Feeds streams while they are opened, forked and closed at random. The last result of each is checked as it closes.
fn soak_streams(rng: &mut Rng) -> Result<()> {
    const MOST_OPEN: usize = 12;
    const MOST_STEPS: usize = 400;

    let program = decoder()?;
    let mut executor = Executor::new();
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES)?;
    let streamer = Streamer::new(&program, executor.scope(), ["logits"])?;
    let ragged = |all: &[Vec<i64>]| {
        let words = all.concat();
        Tensor::new([words.len()], words)?.with_lengths(Vec::from_iter(all.iter().map(Vec::len)))
    };
    let mut streams: Vec<Stream> = Vec::new();
    let mut histories: Vec<Vec<i64>> = Vec::new();
    let [mut opened, mut forked, mut closed] = [0; 3];
    soak("1,000,000 streamed tokens", || {
        let mut tokens = 0;
        while tokens < 100_000 {
            if streams.is_empty() || streams.len() < MOST_OPEN && rng.u8(..8) == 0 {
                streams.push(streamer.open(NO_FEEDS)?);
                histories.push(Vec::new());
                opened += 1;
            } else if streams.len() < MOST_OPEN && rng.u8(..8) == 0 {
                let parent = rng.usize(..streams.len());
                streams.push(streams[parent].fork()?);
                histories.push(histories[parent].clone());
                forked += 1;
            }
            // A stream begins with a prompt, and then takes one token at a time.
            let new_words = Vec::from_iter(streams.iter().map(|stream| {
                let count = if stream.is_empty() { rng.usize(1..100) } else { 1 };
                Vec::from_iter((0..count).map(|_| rng.i64(0..WORDS)))
            }));
            let logits = streamer.run(&mut streams, [("words", &ragged(&new_words)?)], Steps::Last)?.remove(0);
            tokens += new_words.iter().map(Vec::len).sum::<usize>();
            histories.iter_mut().zip(new_words).for_each(|(history, words)| history.extend(words));

            let too_long = streams.iter().position(|stream| stream.len() >= MOST_STEPS);
            if let Some(index) = too_long.or_else(|| (rng.u8(..8) == 0).then(|| rng.usize(..streams.len()))) {
                drop(streams.remove(index));
                closed += 1;
                let [whole] = executor.run(&program, [("words", &ragged(&[histories.remove(index)])?)], ["logits"])?;
                let last = logits.as_slice::<f32>()?.chunks(WORDS as usize).nth(index).expect("each has a row");
                assert!(whole.as_slice::<f32>()?.ends_with(last), "a stream differs from a run of its whole sequence");
            }
        }
        Ok(())
    })?;
    println!("{opened} streams were opened, {forked} forked and {closed} closed");
    drop(streams);
    assert_eq!(streamer.cache_bytes(), 0, "closed streams still hold memory");
    Ok(())
}

fn main() -> Result<()> {
    soak_streams(&mut Rng::with_seed(1))?;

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
