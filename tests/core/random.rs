//! Random programs: the optimised plan against the f64 interpreter, and against itself on more threads.
//!
//! A program is made from a tape of choices, which `proptest` shrinks if it fails. Set
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` for a longer search.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rillgraph::nn::{Attention, Conv, Window, average_pool};
use rillgraph::optim::{Optimizer, Sgd};
use rillgraph::{Backward, DType, Guard, Init, Interpreter, Pool, Program, Rnn, Tensor, Var};

use crate::support::{build, floats, numbers, random, tensor_mismatch, threaded};

/// The greatest error of an element, relative to one more than the largest element of its tensor.
const TOLERANCE: f64 = 1e-4;
const WIDTHS: [usize; 8] = [3, 1, 2, 5, 8, 9, 17, 33];

/// Gives zeros once it has run out, and choice zero is always the simplest.
struct Tape<'a>(std::slice::Iter<'a, u8>);

impl Tape<'_> {
    fn below(&mut self, count: usize) -> usize {
        self.0.next().map_or(0, |&choice| usize::from(choice) % count)
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}

/// Grows lists of matrices, whose rows are sequences, steps, or the running sequences of a loop.
struct Grower<'a, 'g> {
    g: &'g Guard,
    tape: Tape<'a>,
    parameters: Vec<Var<'g>>,
}

fn width(x: Var<'_>) -> usize {
    x.dim(1).fixed().unwrap()
}

fn levels(x: Var<'_>) -> usize {
    x.dim(0).to_string().matches('/').count()
}

impl<'g> Grower<'_, 'g> {
    fn parameter(&mut self, shape: &[usize]) -> Var<'g> {
        let known = self.parameters.iter().find(|known| known.ty().fixed_shape().unwrap() == shape).copied();
        known.filter(|_| self.tape.below(2) == 1).unwrap_or_else(|| {
            self.parameters.push(self.g.parameter(&format!("p{}", self.parameters.len()), shape, Init::Xavier));
            self.parameters[self.parameters.len() - 1]
        })
    }

    fn project(&mut self, x: Var<'g>, to: usize) -> Var<'g> {
        match self.tape.below(3) {
            1 => x.matmul(self.parameter(&[to, width(x)]).t()),
            _ => x.matmul(self.parameter(&[width(x), to])),
        }
    }

    fn fit(&mut self, x: Var<'g>, to: usize) -> Var<'g> {
        match width(x).checked_sub(to) {
            Some(0) => x,
            Some(spare) if self.tape.below(2) == 0 => {
                let start = self.tape.below(spare + 1);
                x.slice(1, start..start + to)
            }
            _ => self.project(x, to),
        }
    }

    /// One of the values that pass `test`, more often a recent one.
    fn choose(&mut self, values: &[Var<'g>], test: impl Fn(Var<'g>) -> bool) -> Option<Var<'g>> {
        let fitting: Vec<_> = values.iter().rev().copied().filter(|&value| test(value)).collect();
        let reach = self.tape.pick(&[2, 100]).min(fitting.len());
        (reach > 0).then(|| self.tape.pick(&fitting[..reach]))
    }

    fn grow(&mut self, values: &mut Vec<Var<'g>>, count: usize, depth: usize) {
        for _ in 0..count {
            let x = self.choose(values, |_| true).unwrap();
            let other = self.choose(values, |other| other.dim(0) == x.dim(0)).unwrap();
            match self.tape.below(12) {
                0..=5 => values.push(self.rowwise(x, other)),
                6 if depth == 0 => values.push(self.across_rows(x, other)),
                6 | 7 => values.extend(self.segments(x, values)),
                8 | 9 if depth < 2 => self.scan(values, depth),
                10 if levels(x) > 0 => values.push(self.within_sequences(x, other, depth)),
                11 if depth == 0 => values.push(self.control(x, values)),
                _ => {}
            }
        }
    }

    fn rowwise(&mut self, x: Var<'g>, other: Var<'g>) -> Var<'g> {
        let (w, to) = (width(x), self.tape.pick(&WIDTHS));
        match self.tape.below(27) {
            0 => x.tanh(),
            1 => x.sigmoid() - 0.5,
            2 => (x + 0.1).relu(),
            3 => (x * x + 1.0).sqrt().log(),
            4 => x + self.fit(other, w),
            5 => x * self.fit(other, w).tanh(),
            6 => x - self.fit(other, 1),
            7 => x / (self.fit(other, w).pow(2.0) + 1.0),
            8 => x * self.parameter(&[w]) + self.parameter(&[]),
            9 | 10 => self.project(x, to),
            11 => self.project(x, to) + self.parameter(&[to]),
            12 if w < 40 => self.g.concat(1, [x, other]),
            13 => self.project(self.g.concat(1, [x, other]), to),
            14 => x.softmax(1),
            15 => x.log_softmax(1) / 4.0,
            16 => x.normalize(1, 0.1),
            17 => other - x.mean_keepdims(1),
            18 => x.less(0.123).select(x * 1.0, 0.123) - x.max_keepdims(1),
            19 => (x.unsqueeze(2) * self.fit(other, 2).tanh().unsqueeze(1)).t().mean_axis(1),
            20 => -x.cast(DType::F64).tanh().cast(DType::F32),
            21 => x.gelu().softplus(),
            22 => x * self.g.uniform(x.ty()),
            23 => x.logsumexp(1).unsqueeze(1),
            24 | 25 => {
                let (groups, window) =
                    (self.tape.pick(&[1, 2]), Window::new([2]).stride(self.tape.pick(&[1, 2])).padding(1));
                let image = x.unsqueeze(1) * self.parameter(&[2, 1]);
                let y = Conv::new(2, window).groups(groups).convolve(image, self.parameter(&[2, 2 / groups, 2]));
                let y = (y + self.parameter(&[2, 1])).tanh();
                self.fit(average_pool(y, Window::new([2]).same()).flatten(1), to)
            }
            _ => self.fit(x, to),
        }
    }

    /// What a loop body may not do.
    fn across_rows(&mut self, x: Var<'g>, other: Var<'g>) -> Var<'g> {
        match self.tape.below(3) {
            0 => other + x.tanh().sum() * 0.01,
            1 => x - x.sum_keepdims(0) * 0.1,
            _ => x.matmul(x.tanh().t().matmul(other).tanh()) * 0.2,
        }
    }

    fn within_sequences(&mut self, x: Var<'g>, other: Var<'g>, depth: usize) -> Var<'g> {
        match self.tape.below(6) {
            0 => x.sequence_reverse(),
            1 => x.sequence_softmax(),
            2 => x.sequence_windows([-1, 1]).sum_axis(1),
            3 if depth == 0 => x.sequence_pad(0.5).tanh().sequence_unpad_as(x),
            4 if depth == 0 => self.g.sequence_concat([x.sequence_slice(1.0, 2.0), x]).sequence_pool(Pool::First),
            // What a NaN or an infinity does to the pairs that are not seen is left open.
            _ => {
                let [x, other] = [x, other].map(|x| x.abs().less(1e9).select(x, 0.0).unsqueeze(1));
                let attention = if self.tape.below(2) == 0 { Attention::new() } else { Attention::new().causal() };
                attention.apply(x, x.tanh(), other).squeeze(1)
            }
        }
    }

    /// A branch or a loop, which gives a value like `x`.
    fn control(&mut self, x: Var<'g>, outer: &[Var<'g>]) -> Var<'g> {
        let (g, is_loop) = (self.g, self.tape.below(2) == 0);
        let rounds = g.var("dense").slice(1, 0..1).fill_like(1.0).sum() % 3.0;
        let mut body = |x: Var<'g>| {
            let (mut values, count) = ([outer, &[x]].concat(), self.tape.below(4));
            self.grow(&mut values, count, 0);
            let result = self.choose(&values, |value| value.dim(0) == x.dim(0)).unwrap();
            (self.fit(result, width(x)) + x * 0.5).tanh()
        };
        if !is_loop {
            return g.cond(rounds.equal(1.0), || x.sin(), || body(x));
        }
        let ([_, last], all) =
            g.while_loop([rounds, x], |[left, _]| left.greater(0.0), |[left, x]| ([left - 1.0, body(x)], x));
        last + all.sum_axis(0)
    }

    fn segments(&mut self, x: Var<'g>, values: &[Var<'g>]) -> Option<Var<'g>> {
        let prefix = format!("{}/", x.dim(0));
        let inner = self
            .choose(values, |inner| levels(inner) == levels(x) + 1 && inner.dim(0).to_string().starts_with(&prefix));
        match inner {
            Some(inner) if levels(x) == 0 || self.tape.below(2) == 0 => Some(x.sequence_expand_as(inner)),
            _ => (levels(x) > 0)
                .then(|| x.sequence_pool(self.tape.pick(&[Pool::Last, Pool::Sqrt, Pool::Average, Pool::First]))),
        }
    }

    fn scan(&mut self, values: &mut Vec<Var<'g>>, depth: usize) {
        let Some(x) = self.choose(values, |x| levels(x) > 0) else { return };
        let (g, reverse) = (self.g, self.tape.below(2) == 1);
        let step = |rnn: &Rnn<'g>| self.step(rnn, x, values, depth);
        let results = if reverse { g.dynamic_rnn_reverse(step) } else { g.dynamic_rnn(step) };
        values.extend(results);
    }

    fn step(&mut self, rnn: &Rnn<'g>, x: Var<'g>, outer: &[Var<'g>], depth: usize) -> Vec<Var<'g>> {
        let level_of = |x: Var<'g>| x.dim(0).to_string().split('/').nth(1).map(str::to_owned);
        let steps = [x, self.choose(outer, |other| level_of(other) == level_of(x)).unwrap()];
        let mut values = steps.map(|x| rnn.step_input(x)).to_vec();
        values.extend(self.choose(outer, |other| level_of(other) != level_of(x)).map(|other| rnn.static_input(other)));
        let mut memories = Vec::new();
        for _ in 0..self.tape.below(3) {
            let initial = self.choose(outer, |other| levels(other) == 0).filter(|_| self.tape.below(2) == 1);
            memories.push(
                initial.map_or_else(|| rnn.memory([self.tape.pick(&WIDTHS)]), |initial| rnn.memory_from(initial)),
            );
        }
        values.extend(memories.iter().map(|memory| memory.previous()));
        let count = self.tape.below(8);
        self.grow(&mut values, count, depth + 1);

        let mut results = Vec::new();
        for memory in memories {
            let source = self.choose(&values, |value| levels(value) == 0).unwrap();
            let next = (self.fit(source, width(memory.previous())) + memory.previous() * 0.5).tanh();
            memory.update(next);
            values.push(next);
            results.push(memory.last());
        }
        let stackable = |value: Var<'g>| {
            levels(value) == 0
                || steps.iter().any(|step| step.dim(0).to_string().split('/').nth(2) == level_of(value).as_deref())
        };
        for _ in 0..=self.tape.below(2) {
            results.extend(self.choose(&values, stackable).map(|value| rnn.output(value)));
        }
        results
    }
}

const INPUTS: [(&str, &str); 4] = [("deep", "/steps/parts"), ("aside", "/others"), ("dense", ""), ("x", "/steps")];

/// A program that trains, and the names of its outputs and gradients.
fn make_program(choices: &[u8]) -> (Program, Vec<String>) {
    let mut program = build(|g| {
        let mut grower = Grower { g, tape: Tape(choices.iter()), parameters: Vec::new() };
        let input = |(name, levels)| g.input(name, format!("f32[seqs{levels}, {}]", grower.tape.pick(&WIDTHS)));
        let mut values = INPUTS.map(input).to_vec();
        let count = 1 + grower.tape.below(10);
        grower.grow(&mut values, count, 0);
        let outputs = ["a", "b"].map(|name| grower.choose(&values, |_| true).unwrap().named(name));
        let [a, b] = outputs.map(|output| (output * grower.parameter(&[width(output)])).tanh().sum());
        (a + b).named("loss");
    });
    let backward = INPUTS.iter().fold(Backward::new("loss"), |backward, (name, _)| backward.also(name));
    let gradients = Sgd::new(0.01).minimize(&mut program, backward).unwrap();
    let names = ["loss", "a", "b"].into_iter().chain(gradients.iter().map(|(_, gradient)| gradient));
    (program, names.map(str::to_owned).collect())
}

/// Some batches are empty or have empty sequences, and some have a NaN or an infinity.
fn make_feeds(program: &Program, seed: u64) -> Vec<(&str, Tensor)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let seqs = [0, 1, 2, 3, 4, 5, 7, 9][rng.usize(..8)];
    let mut lengths = |count: usize, most: usize| (0..count).map(|_| rng.usize(..=most)).collect::<Vec<_>>();
    let (steps, others) = (lengths(seqs, 5), lengths(seqs, 3));
    let parts = lengths(steps.iter().sum(), 2);
    let levels = [vec![parts, steps.clone()], vec![others], vec![], vec![steps]];
    let feed = |((name, ty), levels): ((_, &rillgraph::Type), Vec<Vec<usize>>)| {
        let shape = [levels.first().map_or(seqs, |inner| inner.iter().sum()), ty.shape()[1].fixed().unwrap()];
        let mut data = random(rng.u64(..), shape).as_slice::<f32>().unwrap().to_vec();
        if seed.is_multiple_of(4) && !data.is_empty() && rng.bool() {
            let at = rng.usize(..data.len());
            data[at] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][rng.usize(..3)];
        }
        (name, levels.iter().fold(floats(shape, data), |tensor, lengths| tensor.with_lengths(lengths).unwrap()))
    };
    program.inputs().zip(levels).map(feed).collect()
}

/// The sign and payload of a NaN depend on the order of an instruction's operands, which Rust leaves open.
fn bits(tensor: &Tensor) -> Vec<Option<u64>> {
    numbers(tensor).into_iter().map(|x| (!x.is_nan()).then_some(x.to_bits())).collect()
}

fn check(choices: &[u8], seed: u64) {
    let (program, mut names) = make_program(choices);
    let feeds = make_feeds(&program, seed);
    let feeds = || feeds.iter().map(|(name, tensor)| (*name, tensor));
    let fetches: Vec<&str> = names.iter().map(String::as_str).collect();
    let run = |mut executor: rillgraph::Executor| {
        let mut results = executor.run(&program, feeds(), &fetches).unwrap();
        results.extend(executor.scope().iter().map(|(_, state)| state.clone()));
        results
    };
    let mut interpreter = Interpreter::in_f64();
    let mut expected = interpreter.run(&program, feeds(), &fetches).unwrap();
    let (optimised, plain) = (run(threaded(1)), run(threaded(3).with_optimization(false)));
    for threads in [2, 3, 8] {
        for (index, (own, expected)) in run(threaded(threads)).iter().zip(&optimised).enumerate() {
            assert_eq!(bits(own), bits(expected), "result {index} has other bits on {threads} threads\n{program}");
        }
    }
    crate::parsing::check_text(&program);
    crate::rewriting::check_copies(&program, &feeds().collect::<Vec<_>>(), &fetches);
    // Other runtimes may lose a NaN in a maximum.
    if !seed.is_multiple_of(4) {
        crate::exports::keep(&program, &feeds().collect::<Vec<_>>(), &fetches[..3]);
    }
    let alone = seed as usize / 4 % fetches.len();
    let [result] = threaded(1).run(&program.for_evaluation(), feeds(), [fetches[alone]]).unwrap();
    assert_eq!(tensor_mismatch(&result, &optimised[alone], 0.0), None, "{} alone\n{program}", fetches[alone]);

    let mut parallel = crate::parallel::replicas(2 + seed as usize % 3);
    let mut sharded = parallel.run(&program, feeds(), &fetches).unwrap();
    sharded.extend(parallel.scope().iter().map(|(_, state)| state.clone()));

    for (name, state) in interpreter.scope().iter() {
        names.push(name.to_owned());
        expected.push(state.clone());
    }
    for (way, results) in [("optimised", optimised), ("as written", plain), ("sharded", sharded)] {
        for ((name, actual), expected) in names.iter().zip(&results).zip(&expected) {
            assert_eq!(tensor_mismatch(actual, expected, TOLERANCE), None, "{name}, {way}\n{program}");
        }
    }
}

fn config() -> ProptestConfig {
    // The macro applies the variables of the environment over these.
    ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn optimised_plans_are_right_on_any_number_of_threads(
        choices in prop::collection::vec(any::<u8>(), 0..400),
        seed in any::<u64>(),
    ) {
        check(&choices, seed);
    }
}
