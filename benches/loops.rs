//! What f64 costs beside f32, and what loops cost beside their kernels.
//!
//! `cargo bench --bench loops [-- PART OF A NAME] [--profile]` prints a Markdown table. Each row has two programs, and
//! the best of their interleaved runs on one thread. `--profile` also prints where the first one's time goes.

use std::time::{Duration, Instant};

use rillgraph::nn::{Fc, Recurrent, fc, mean_squared_error};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{DType, Executor, Guard, Init, Pool, Program, Result, Tensor, Var};

const ROUNDS: usize = 30;

/// A program that is run for the scalar `out`, with its feeds.
struct Case {
    program: Program,
    feeds: Vec<(&'static str, Tensor)>,
    executor: Executor,
}

impl Case {
    fn new(feeds: Vec<(&'static str, Tensor)>, build: impl for<'g> FnOnce(&'g Guard) -> Var<'g>) -> Result<Self> {
        let mut program = Program::new();
        program.guard(|g| _ = build(g).named("out"))?;
        Ok(Self { program, feeds, executor: Executor::new().with_threads(1) })
    }

    fn trained(mut self) -> Result<Self> {
        Adam::new(1e-4).minimize(&mut self.program, "out")?;
        Ok(self)
    }

    fn time(&mut self) -> Result<Duration> {
        let started = Instant::now();
        self.executor.run(&self.program, self.feeds.iter().map(|(name, feed)| (*name, feed)), ["out"])?;
        Ok(started.elapsed())
    }

    fn print_profile(&mut self) -> Result<()> {
        let feeds = || self.feeds.iter().map(|(name, feed)| (*name, feed));
        println!("{}", self.executor.explain(&self.program, feeds(), ["out"])?);
        let (_, profile) = self.executor.profile(|executor| executor.run(&self.program, feeds(), ["out"]))?;
        println!("{profile}");
        Ok(())
    }
}

fn random(rows: usize, columns: usize) -> Result<Tensor> {
    let mut rng = fastrand::Rng::with_seed(0);
    Tensor::new([rows, columns], Vec::from_iter((0..rows * columns).map(|_| rng.f32() - 0.5)))
}

fn sequences(count: usize, length: usize, width: usize) -> Result<Tensor> {
    random(count * length, width)?.with_lengths(vec![length; count])
}

fn repeat<'g>(rounds: usize, x: Var<'g>, body: impl FnOnce(Var<'g>, Var<'g>) -> Var<'g>) -> Var<'g> {
    let start = [x.guard().fill("i64[]", 0.0), x];
    let next = |[round, x]: [Var<'g>; 2]| ([round + 1.0, body(round, x)], []);
    x.guard().while_loop(start, |[round, _]| round.less(rounds as f64), next).0[1]
}

fn mlp(dtype: DType) -> Result<Case> {
    let feeds = vec![("x", random(128, 32)?.cast(dtype)?), ("y", random(128, 4)?.cast(dtype)?)];
    let case = Case::new(feeds, |g| {
        let hidden = fc(fc(g.input("x", format!("{dtype}[batch, 32]")), 128).tanh(), 128).tanh();
        mean_squared_error(fc(hidden, 4), g.input("y", format!("{dtype}[batch, 4]")))
    });
    case?.trained()
}

/// A neural ODE, trained through 50 steps of the classic Runge-Kutta method.
fn rk4(dtype: DType) -> Result<Case> {
    let case = Case::new(vec![("x", random(128, 4)?.cast(dtype)?)], |g| {
        let (first, second) = (Fc::new(64).name("first"), Fc::new(4).name("second"));
        let slope = |x| second.apply(first.apply(x).tanh()) + Var::sin(x);
        let step = |_, x| {
            let k1 = slope(x);
            let k2 = slope(x + k1 * 0.005);
            let k3 = slope(x + k2 * 0.005);
            let k4 = slope(x + k3 * 0.01);
            x + (k1 + k2 * 2.0 + k3 * 2.0 + k4) * (0.01 / 6.0)
        };
        repeat(50, g.input("x", format!("{dtype}[batch, 4]")), step).pow(2.0).mean()
    });
    case?.trained()
}

/// A thousand rounds of one small layer, as a `while` or written out.
fn rounds(is_loop: bool) -> Result<Case> {
    Case::new(vec![("x", random(4, 64)?)], |g| {
        let (x, w) = (g.input("x", "f32[batch, 64]"), g.parameter("w", [64, 64], Init::Xavier));
        let layer = |x| Var::matmul(x, w).tanh();
        if is_loop { repeat(1000, x, |_, x| layer(x)) } else { (0..1000).fold(x, |x, _| layer(x)) }.sum()
    })
}

/// Writes a row of state, and reads it from the new value.
fn state_row(rows: usize) -> Result<Case> {
    let feeds = vec![("row", random(1, 256)?), ("at", Tensor::new([1], vec![5i64])?)];
    Case::new(feeds, |g| {
        let (cache, at) = (g.state("cache", [rows, 256], Init::Constant(0.0)), g.input("at", "i64[1]"));
        let next = cache.scatter(at, g.input("row", [1, 256]));
        g.assign(cache, next);
        next.gather(at).sum()
    })
}

/// A thousand rounds that each read one row of a carried tensor and write another.
fn carried_rows(rows: usize) -> Result<Case> {
    Case::new(Vec::new(), |g| {
        let table = repeat(1000, g.fill([rows, 256], 0.0), |round, table| {
            let at = |offset: f64| ((round + offset) % 16.0).unsqueeze(0);
            table.scatter(at(1.0), table.gather(at(0.0)) + 1.0)
        });
        table.slice(0, ..16).sum()
    })
}

/// A selective state space layer of width 256 with 16 states, as in Mamba.
fn mamba() -> Result<Case> {
    Case::new(vec![("x", sequences(8, 100, 256)?)], |g| {
        let (x, a) = (g.input("x", "f32[seqs/steps, 256]"), -g.parameter("log_a", [256, 16], Init::Xavier).exp());
        let y = g.dynamic_rnn(|rnn| {
            let (x, h) = (rnn.step_input(x), rnn.memory([256, 16]));
            let (delta, b, c) = (fc(fc(x, 16), 256).softplus(), fc(x, 16), fc(x, 16));
            let next = (delta.unsqueeze(2) * a).exp() * h.previous() + (delta * x).unsqueeze(2) * b.unsqueeze(1);
            h.update(next);
            rnn.output((next * c.unsqueeze(1)).sum_axis(2))
        });
        y.pow(2.0).mean()
    })
}

/// A decoder with additive attention, whose keys are written inside its step or before it.
fn decoder(has_keys_inside: bool) -> Result<Case> {
    let case = Case::new(vec![("x", sequences(16, 30, 128)?), ("source", sequences(16, 40, 256)?)], |g| {
        let (x, source) = (g.input("x", "f32[seqs/steps, 128]"), g.input("source", "f32[seqs/words, 256]"));
        let keys_outside = (!has_keys_inside).then(|| fc(source, 128));
        let y = g.dynamic_rnn(|rnn| {
            let (h, source) = (rnn.memory([128]), rnn.static_input(source));
            let keys = keys_outside.map_or_else(|| fc(source, 128), |keys| rnn.static_input(keys));
            let scores = fc((keys + fc(h.previous(), 128).sequence_expand_as(keys)).tanh(), 1);
            let context = (scores.sequence_softmax() * source).sequence_pool(Pool::Sum);
            let next = fc(g.concat(1, [rnn.step_input(x), context]), 128).tanh();
            h.update(next);
            rnn.output(next)
        });
        y.pow(2.0).mean()
    });
    case?.trained()
}

/// A loop over sentences, with a loop over each one's words that is written inside its step or before it.
fn hierarchy(has_words_inside: bool) -> Result<Case> {
    let case = Case::new(vec![("x", sequences(80, 12, 64)?.with_lengths([20; 4])?)], |g| {
        let x = g.input("x", "f32[docs/sentences/words, 64]");
        let encode = |words| Recurrent::gru(128).apply(words).last;
        let outside = (!has_words_inside).then(|| encode(x));
        let y = g.dynamic_rnn(|rnn| {
            let sentence = outside.map_or_else(|| encode(rnn.step_input(x)), |all| rnn.step_input(all));
            let h = rnn.memory([128]);
            let next = (sentence + fc(h.previous(), 128)).tanh();
            h.update(next);
            rnn.output(next)
        });
        y.pow(2.0).mean()
    });
    case?.trained()
}

type Pair = fn() -> Result<[Case; 2]>;

const ROWS: [(&str, Pair); 8] = [
    ("training a small MLP: f64, f32", || Ok([mlp(DType::F64)?, mlp(DType::F32)?])),
    ("training through RK4: f64, f32", || Ok([rk4(DType::F64)?, rk4(DType::F32)?])),
    ("1,000 small layers: a `while`, written out", || Ok([rounds(true)?, rounds(false)?])),
    ("writing a row of state: 16,384 rows, 16", || Ok([state_row(16_384)?, state_row(16)?])),
    ("writing 1,000 rows of a carry: 1,024 rows, 16", || Ok([carried_rows(1024)?, carried_rows(16)?])),
    ("a Mamba layer: training, forward", || Ok([mamba()?.trained()?, mamba()?])),
    ("training a decoder: keys inside its step, outside", || Ok([decoder(true)?, decoder(false)?])),
    ("training nested loops: words inside the step, outside", || Ok([hierarchy(true)?, hierarchy(false)?])),
];

fn main() -> Result<()> {
    let part = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).unwrap_or_default();
    println!("| programs | ms, first | ms, second | ratio |\n| --- | --: | --: | --: |");
    for (name, build) in ROWS.into_iter().filter(|(name, _)| name.contains(&part)) {
        let mut cases = build()?;
        let mut best = [Duration::MAX; 2];
        for _ in 0..ROUNDS {
            for (case, best) in cases.iter_mut().zip(&mut best) {
                *best = case.time()?.min(*best);
            }
        }
        let [first, second] = best.map(|time| time.as_secs_f64() * 1e3);
        println!("| {name} | {first:.3} | {second:.3} | {:.2} |", first / second);
        if std::env::args().any(|argument| argument == "--profile") {
            cases[0].print_profile()?;
        }
    }
    Ok(())
}
