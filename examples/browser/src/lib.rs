//! Trains an LSTM to count open brackets, in a web page or natively. `docs/webassembly.md` says how to build it.
//!
//! Each sequence is a random string of `(`, `)` and `x` with a length of its own. The label of each symbol is the
//! number of brackets that are open after it.

#[cfg(target_family = "wasm")]
mod page;

use fastrand::Rng;
use rillgraph::nn::{Embedding, Recurrent, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Executor, Program, Result, Tensor};

const OPEN: i64 = 0;
const CLOSE: i64 = 1;
const SYMBOLS: u32 = 3;
const MAX_DEPTH: i64 = 7;
const BATCH_SIZE: usize = 32;

/// The model, its weights and its source of data.
pub struct Trainer {
    program: Program,
    executor: Executor,
    rng: Rng,
}

impl Trainer {
    /// An untrained model that runs on one thread.
    pub fn new() -> Result<Self> {
        let mut program = Program::new();
        program.guard(|g| {
            let symbols = g.input("symbols", "i64[seqs/steps]");
            let depths = g.input("depths", "i64[seqs/steps]");
            let embedded = Embedding::new(SYMBOLS as usize, 32).apply(symbols);
            let states = Recurrent::lstm(64).apply(embedded).steps;
            softmax_cross_entropy(fc(states, MAX_DEPTH as usize + 1), depths).named("loss");
        })?;
        Adam::new(5e-3).minimize(&mut program, "loss")?;
        Ok(Self { program, executor: Executor::new().with_threads(1), rng: Rng::with_seed(0) })
    }

    /// Trains on one new batch, and returns the loss on it.
    pub fn step(&mut self) -> Result<f32> {
        let [symbols, depths] = self.batch()?;
        let [loss] = self.executor.run(&self.program, [("symbols", &symbols), ("depths", &depths)], ["loss"])?;
        loss.item()
    }

    /// The symbols of a batch, and their labels.
    fn batch(&mut self) -> Result<[Tensor; 2]> {
        // Drawing a `usize` would give other numbers on a 32-bit target.
        let lengths = Vec::from_iter((0..BATCH_SIZE).map(|_| self.rng.u32(4..=60) as usize));
        let mut symbols = Vec::new();
        let mut depths = Vec::new();
        for &length in &lengths {
            let mut depth = 0;
            for _ in 0..length {
                let symbol = i64::from(self.rng.u32(..SYMBOLS));
                match symbol {
                    OPEN => depth = MAX_DEPTH.min(depth + 1),
                    CLOSE => depth = 0.max(depth - 1),
                    _ => {}
                }
                symbols.push(symbol);
                depths.push(depth);
            }
        }
        let ragged = |values: Vec<i64>| Tensor::new([values.len()], values)?.with_lengths(&lengths);
        Ok([ragged(symbols)?, ragged(depths)?])
    }
}
