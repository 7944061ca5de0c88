//! The memory and time of a training step of a transformer, with and without a recompute scope around each layer.
//!
//! `cargo bench --bench recompute [-- WIDTH LENGTH SEQUENCES THREADS]` prints a Markdown table. It needs Linux.

use std::time::Instant;

use rillgraph::nn::{Embedding, TransformerLayer, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Executor, Program, Result, Tensor};

const LAYERS: usize = 12;
const HEAD_WIDTH: usize = 64;
const VOCABULARY: usize = 256;
const ROUNDS: usize = 5;

fn trainer(width: usize, recomputes: bool) -> Result<Program> {
    let mut program = Program::new();
    program.guard(|g| {
        let tokens = g.input("tokens", "i64[seqs/words]");
        let mut x = Embedding::new(VOCABULARY, width).apply(tokens);
        for _ in 0..LAYERS {
            let layer = || TransformerLayer::new(width / HEAD_WIDTH, 4 * width).apply(x);
            x = if recomputes { g.recompute(layer) } else { layer() };
        }
        softmax_cross_entropy(fc(x, VOCABULARY), tokens).named("loss");
    })?;
    Adam::new(1e-4).minimize(&mut program, "loss")?;
    Ok(program)
}

fn batch(sequences: usize, length: usize) -> Result<Tensor> {
    let mut rng = fastrand::Rng::with_seed(0);
    let tokens: Vec<_> = (0..sequences * length).map(|_| rng.i64(0..VOCABULARY as i64)).collect();
    Tensor::new([tokens.len()], tokens)?.with_lengths(vec![length; sequences])
}

fn resident_megabytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("Linux tells the resident memory");
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).expect("the status has that line");
    line.trim_end_matches("kB").trim().parse::<f64>().expect("it is a number") / 1024.0
}

struct Contestant {
    program: Program,
    executor: Executor,
    /// How much more memory it holds after a step on the batch than after one on a single token. An executor keeps
    /// its working memory, so that is the peak of the activations.
    megabytes: f64,
    seconds: Vec<f64>,
}

impl Contestant {
    fn new(program: Program, threads: usize, tokens: &Tensor) -> Result<Self> {
        let executor = Executor::new().with_threads(threads);
        let mut contestant = Self { program, executor, megabytes: 0.0, seconds: Vec::new() };
        contestant.step(&batch(1, 1)?)?;
        let before = resident_megabytes();
        contestant.step(tokens)?;
        Ok(Self { megabytes: resident_megabytes() - before, seconds: Vec::new(), ..contestant })
    }

    fn step(&mut self, tokens: &Tensor) -> Result<Tensor> {
        let started = Instant::now();
        let [loss] = self.executor.run(&self.program, [("tokens", tokens)], ["loss"])?;
        self.seconds.push(started.elapsed().as_secs_f64());
        Ok(loss)
    }

    fn median_seconds(&mut self) -> f64 {
        self.seconds.sort_by(f64::total_cmp);
        self.seconds[self.seconds.len() / 2]
    }
}

fn main() -> Result<()> {
    let mut numbers = std::env::args().skip(1).filter_map(|argument| argument.parse().ok());
    let [width, length, sequences, threads] = [256, 2048, 2, 2].map(|default| numbers.next().unwrap_or(default));
    let tokens = batch(sequences, length)?;
    let mut plain = Contestant::new(trainer(width, false)?, threads, &tokens)?;
    let mut recomputing = Contestant::new(trainer(width, true)?, threads, &tokens)?;
    for _ in 0..ROUNDS {
        assert_eq!(plain.step(&tokens)?, recomputing.step(&tokens)?, "the losses must have the same bits");
    }
    let seconds = [plain.median_seconds(), recomputing.median_seconds()];
    let megabytes = [plain.megabytes, recomputing.megabytes];
    println!("{LAYERS} layers of width {width}, {sequences} sequences of {length} tokens, {threads} threads\n");
    println!("| | kept | recomputed | ratio |\n| --- | --: | --: | --: |");
    println!("| activations, MB | {:.0} | {:.0} | {:.2} |", megabytes[0], megabytes[1], megabytes[1] / megabytes[0]);
    println!("| step, s | {:.2} | {:.2} | {:.2} |", seconds[0], seconds[1], seconds[1] / seconds[0]);
    Ok(())
}
