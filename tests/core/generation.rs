//! Choosing tokens, running batches of requests, and beam search.

use std::collections::BTreeMap;

use rillgraph::generate::{BeamSearch, FinishReason, Generator, Request, RequestId, Sampling};
use rillgraph::nn::{Attention, Embedding, TransformerLayer, fc};
use rillgraph::{
    CancelToken, DType, ErrorKind, Executor, Guard, NO_FEEDS, NO_FETCHES, Predictor, Program, Scope, Steps, Streamer,
    Tensor,
};

use crate::support::{build, floats, ids, numbers, parameter, random};

const IDS: &str = "i64[seqs/steps]";
const VOCABULARY: usize = 5;

struct Model {
    program: Program,
    scope: Scope,
}

impl Model {
    fn new(ops: impl FnOnce(&Guard)) -> Self {
        let program = build(ops);
        let mut executor = Executor::new();
        executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
        Self { program, scope: executor.scope().clone() }
    }

    /// Its logits are the row of `table` for the last token.
    fn bigram(table: Tensor) -> Self {
        Self::new(|g| _ = parameter(g, "table", table).gather(g.input("ids", IDS)).named("logits"))
    }

    /// Its logits depend on all earlier tokens, through a recurrent state and through attention.
    fn with_memory() -> Self {
        Self::new(|g| {
            let embedded = Embedding::new(VOCABULARY, 8).apply(g.input("ids", IDS));
            let states = g.dynamic_rnn(|rnn| {
                let memory = rnn.memory([8]);
                let state = (fc(memory.previous(), 8) + rnn.step_input(embedded)).tanh();
                memory.update(state);
                rnn.output(state)
            });
            fc(TransformerLayer::new(2, 16).attention(Attention::new().causal()).apply(states), VOCABULARY)
                .named("logits");
        })
    }

    fn streamer(&self) -> Streamer {
        Streamer::new(&self.program, &self.scope, ["logits"]).unwrap().with_threads(1)
    }

    /// Gives the logits of the token after a sequence, from one run over all of it.
    fn reference(&self) -> impl Fn(&[u32]) -> Vec<f64> + use<> {
        let predictor = Predictor::new(&self.program, &self.scope, ["logits"]).unwrap();
        move |tokens| {
            let all = numbers(&predictor.run([("ids", &sequence(tokens))]).unwrap()[0]);
            all[all.len() / tokens.len() * (tokens.len() - 1)..].to_vec()
        }
    }
}

fn sequence(tokens: &[u32]) -> Tensor {
    ids(Vec::from_iter(tokens.iter().map(|&token| i64::from(token)))).with_lengths([tokens.len()]).unwrap()
}

/// A streamer that gives these logits after any token.
fn constant(logits: &[f32]) -> Streamer {
    Model::new(|g| {
        let zeros = g.input("ids", IDS).cast(DType::F32).unsqueeze(1) * 0.0;
        (zeros + parameter(g, "row", floats([logits.len()], logits))).named("logits");
    })
    .streamer()
}

type Texts = BTreeMap<RequestId, Vec<u32>>;

fn step(generator: &mut Generator<'_>, texts: &mut Texts) {
    for (request, token) in generator.step().unwrap() {
        texts.entry(request).or_default().push(token.unwrap().id);
    }
}

fn finish(generator: &mut Generator<'_>, mut texts: Texts) -> Texts {
    while !generator.is_empty() {
        step(generator, &mut texts);
    }
    texts
}

fn alone(streamer: &Streamer, request: Request) -> Vec<u32> {
    let mut generator = Generator::new(streamer).unwrap();
    generator.add(request).unwrap();
    finish(&mut generator, Texts::new()).pop_first().unwrap().1
}

fn sampled(seed: u64, prompt: &[u32], max_tokens: usize) -> Request {
    Request::new(prompt, max_tokens).sampling(Sampling::with_temperature(1.5).repetition_penalty(1.1).seed(seed))
}

/// Checks that tokens are drawn in proportion to `weights`, within a request and over the seeds of several.
#[track_caller]
fn check_draws(logits: &[f32], sampling: Sampling, weights: &[f64]) {
    const SEEDS: usize = 100;
    const TOKENS: usize = 20;

    let streamer = constant(logits);
    let mut generator = Generator::new(&streamer).unwrap();
    for seed in 0..SEEDS {
        generator.add(Request::new([0], TOKENS).sampling(sampling.clone().seed(seed as u64))).unwrap();
    }
    let mut counts = vec![0.0; logits.len()];
    finish(&mut generator, Texts::new()).values().flatten().for_each(|&token| counts[token as usize] += 1.0);
    let (draws, total) = ((SEEDS * TOKENS) as f64, weights.iter().sum::<f64>());
    for (token, (count, weight)) in counts.iter().zip(weights).enumerate() {
        let expected = draws * weight / total;
        let deviation = (expected * (1.0 - weight / total)).sqrt();
        assert!((count - expected).abs() <= 4.5 * deviation, "{sampling:?} drew {token} {count} times, not {expected}");
    }
}

#[test]
fn draws_follow_the_filtered_distribution() {
    let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
    let plain = || Sampling::with_temperature(1.0);
    check_draws(&logits, plain(), &[1.0, 4.0, 0.0, 2.0, 3.0]);
    check_draws(&logits, plain().top_k(99), &[1.0, 4.0, 0.0, 2.0, 3.0]);
    check_draws(&logits, Sampling::with_temperature(0.5), &[1.0, 16.0, 0.0, 4.0, 9.0]);
    check_draws(&logits, Sampling::with_temperature(1e300), &[1.0, 1.0, 0.0, 1.0, 1.0]);
    check_draws(&logits, Sampling::with_temperature(1e-300), &[0.0, 1.0, 0.0, 0.0, 0.0]);
    check_draws(&logits, plain().top_k(2), &[0.0, 4.0, 0.0, 0.0, 3.0]);
    check_draws(&logits, plain().top_p(0.75), &[0.0, 4.0, 0.0, 2.0, 3.0]);
    check_draws(&logits, plain().top_p(1e-30), &[0.0, 1.0, 0.0, 0.0, 0.0]);
    // Top-p sees the probabilities that the temperature and top-k have left.
    check_draws(&logits, plain().top_k(3).top_p(0.75), &[0.0, 4.0, 0.0, 0.0, 3.0]);
    check_draws(&logits, Sampling::with_temperature(0.5).top_p(0.75), &[0.0, 16.0, 0.0, 0.0, 9.0]);
    // Top-k keeps ties, and top-p does not.
    check_draws(&[1.0, 0.0, 1.0, 1.0], plain().top_k(2), &[1.0, 0.0, 1.0, 1.0]);
    check_draws(&[1.0; 4], plain().top_p(0.5), &[1.0, 1.0, 0.0, 0.0]);
}

#[test]
fn filters_of_a_large_vocabulary_equal_a_sort() {
    let logits = Vec::from_iter(numbers(&random(1, [333])).iter().map(|&number| 6.0 * number as f32));
    let weights = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit).exp()));
    let heavier = |weight: f64| weights.iter().filter(move |&&other| other > weight);
    let only = |keep: &dyn Fn(f64) -> bool| Vec::from_iter(weights.iter().map(|&it| if keep(it) { it } else { 0.0 }));
    let total: f64 = weights.iter().sum();
    let plain = || Sampling::with_temperature(1.0);
    check_draws(&logits, plain().top_k(40), &only(&|weight| heavier(weight).count() < 40));
    for p in [0.3, 0.8] {
        check_draws(&logits, plain().top_p(p), &only(&|weight| heavier(weight).sum::<f64>() < p * total));
    }
    let greatest = weights.iter().position(|&weight| heavier(weight).count() == 0).unwrap();
    assert_eq!(alone(&constant(&logits), Request::new([0], 1)), [greatest as u32]);
}

#[test]
fn the_repetition_penalty_counts_each_token_once() {
    let penalised = |logits: &[f32], prompt: &[u32]| {
        alone(&constant(logits), Request::new(prompt, 4).sampling(Sampling::greedy().repetition_penalty(2.0)))
    };
    assert_eq!(penalised(&[4.0, 3.0, 2.5, 1.0], &[0, 0, 0]), [1, 2, 0, 0]);
    assert_eq!(penalised(&[-1.0, -1.5, -1.8, -9.0], &[3]), [0, 1, 2, 0]);
    // The model reads a token that it has no logit for.
    assert_eq!(penalised(&[4.0, 3.0], &[7]), [0, 1, 0, 0]);
}

#[test]
fn greedy_tokens_are_those_of_whole_runs() {
    let model = Model::with_memory();
    let (streamer, reference) = (model.streamer(), model.reference());
    let mut tokens = vec![3, 1, 4, 1];
    let generated = alone(&streamer, Request::new(tokens.clone(), 12));
    for _ in 0..12 {
        let logits = reference(&tokens);
        tokens.push((0..VOCABULARY).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32);
    }
    assert_eq!(generated, tokens[4..]);
}

#[test]
fn tokens_and_logits_may_have_other_dtypes() {
    let table = floats([3, 3], [0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
    for (input, dtype) in [("u8", DType::F16), ("i32", DType::BF16), ("u64", DType::F64)] {
        let model = Model::new(|g| {
            g.constant(&table)
                .gather(g.input("ids", format!("{input}[seqs/steps]").as_str()))
                .cast(dtype)
                .named("logits");
        });
        assert_eq!(alone(&model.streamer(), Request::new([0], 4)), [1, 2, 0, 1]);
    }
}

#[test]
fn requests_get_the_same_tokens_as_they_join_and_leave() {
    let streamer = Model::with_memory().streamer();
    let request = |index: usize| {
        let prompt = Vec::from_iter((0..1 + index * 7 % 23).map(|position| (position * index % VOCABULARY) as u32));
        sampled(index as u64, &prompt, 4 + index)
    };
    let expected = Vec::from_iter((0..8).map(|index| alone(&streamer, request(index))));
    for budget in [1, 5, 256] {
        let mut generator = Generator::new(&streamer).unwrap().with_prompt_budget(budget);
        let leaver = generator.add(sampled(9, &[2], 100)).unwrap();
        let mut texts = Texts::new();
        for index in 0..8 {
            generator.add(request(index)).unwrap();
            step(&mut generator, &mut texts);
        }
        assert!(generator.remove(leaver) && !generator.remove(leaver));
        let mut texts = finish(&mut generator, texts);
        // No prompt has held it up.
        assert_eq!(texts.remove(&leaver).unwrap(), alone(&streamer, sampled(9, &[2], 8)));
        assert_eq!(Vec::from_iter(texts.into_values()), expected);
        assert!(generator.step().unwrap().is_empty());
    }
    assert_ne!(alone(&streamer, sampled(1, &[0], 20)), alone(&streamer, sampled(2, &[0], 20)));
}

#[test]
fn a_long_prompt_is_read_in_pieces() {
    let streamer = constant(&[0.0, 1.0]);
    let mut generator = Generator::new(&streamer).unwrap().with_prompt_budget(4);
    generator.add(Request::new([0; 9], 2)).unwrap();
    generator.add(Request::new([0; 4], 2)).unwrap();
    assert_eq!([(); 5].map(|()| generator.step().unwrap().len()), [0, 0, 1, 2, 1]);
}

#[test]
fn the_last_token_says_why_it_is_the_last() {
    let streamer = constant(&[0.0, 1.0]).with_max_length(4);
    let ends = |request| {
        let mut generator = Generator::new(&streamer).unwrap();
        generator.add(request).unwrap();
        Vec::from_iter(std::iter::from_fn(|| Some(generator.step().unwrap().pop()?.1.unwrap().finish_reason)))
    };
    assert_eq!(ends(Request::new([0], 1).stop_tokens([0, 1])), [Some(FinishReason::StopToken)]);
    assert_eq!(ends(Request::new([1], 2).stop_tokens([0])), [None, Some(FinishReason::MaxTokens)]);
    assert_eq!(ends(Request::new([0; 3], usize::MAX)), [None, Some(FinishReason::MaxLength)]);
    assert_eq!(ends(Request::new([0; 4], 9)), [Some(FinishReason::MaxLength)]);
    let best = &BeamSearch::new(2).run(&streamer, Request::new([0; 3], 9)).unwrap()[0];
    assert_eq!((&best.tokens[..], best.finish_reason), (&[1, 1][..], FinishReason::MaxLength));
}

#[test]
fn requests_continue_a_shared_prefix() {
    let streamer = Model::with_memory().streamer();
    let prefix = [4, 0, 2];
    let mut shared = streamer.open(NO_FEEDS).unwrap();
    streamer.run(&mut [&mut shared], [("ids", &sequence(&prefix))], Steps::Last).unwrap();
    for last in [1, 3] {
        let forked = sampled(5, &[last], 20).on_stream(shared.fork().unwrap(), prefix);
        assert_eq!(alone(&streamer, forked), alone(&streamer, sampled(5, &[4, 0, 2, last], 20)));
        let search = |request| BeamSearch::new(3).run(&streamer, request).unwrap();
        let forked = Request::new([last], 4).on_stream(shared.fork().unwrap(), prefix);
        assert_eq!(search(forked), search(Request::new([4, 0, 2, last], 4)));
    }

    let mut generator = Generator::new(&streamer).unwrap();
    let error = generator.add(Request::new([1], 1).on_stream(shared.fork().unwrap(), [])).unwrap_err();
    assert!(error.to_string().contains("fed 3 tokens, but 0 are given"), "{error}");
    let foreign = constant(&[0.0]).open(NO_FEEDS).unwrap();
    generator.add(Request::new([1], 1).on_stream(foreign, [])).unwrap_err();
    assert!(generator.is_empty());
}

#[test]
fn requests_continue_streams_that_have_a_source() {
    let model = Model::new(|g| {
        let ids = g.input("ids", IDS);
        let source = g.input("source", "f32[seqs, 3]").sequence_expand_as(ids);
        (source - g.constant(&floats([3, 3], [9.0, 0.0, 0.0, 0.0, 9.0, 0.0, 0.0, 0.0, 9.0])).gather(ids))
            .named("logits");
    });
    let streamer = model.streamer();
    let with_source = |source: [f32; 3]| {
        alone(
            &streamer,
            Request::new([0], 3).on_stream(streamer.open([("source", &floats([1, 3], source))]).unwrap(), []),
        )
    };
    assert_eq!(with_source([3.0, 2.0, 1.0]), [1, 0, 1]);
    assert_eq!(with_source([1.0, 2.0, 3.0]), [2, 1, 2]);
    let error = Generator::new(&streamer).unwrap().add(Request::new([0], 1)).unwrap_err();
    assert!(error.to_string().contains("`Request::on_stream`"), "{error}");
}

#[test]
fn a_failed_step_changes_nothing() {
    let model = Model::with_memory();
    let streamer = model.streamer();
    let expected = alone(&streamer, sampled(3, &[1, 2, 3], 10));
    let cancelled = CancelToken::new();
    cancelled.cancel();
    let mut generator = Generator::new(&streamer).unwrap().with_prompt_budget(2);
    let request = generator.add(sampled(3, &[1, 2, 3], 10)).unwrap();
    let mut texts = Texts::new();
    while !generator.is_empty() {
        assert_eq!(generator.step_cancellable(&cancelled).unwrap_err().kind(), ErrorKind::Cancelled);
        step(&mut generator, &mut texts);
    }
    assert_eq!(texts[&request], expected);
    let search = BeamSearch::new(2).run_cancellable(&streamer, Request::new([0], 3), &cancelled);
    assert_eq!(search.unwrap_err().kind(), ErrorKind::Cancelled);

    // The cache has room for one request, and not for a long one beside it.
    let mut generator = Generator::new(&streamer).unwrap();
    generator.add(Request::new([0; 20], 2)).unwrap();
    generator.step().unwrap();
    let small = model.streamer().with_cache_limit(streamer.cache_bytes() * 3 / 2);
    let mut generator = Generator::new(&small).unwrap();
    let request = generator.add(sampled(3, &[1, 2, 3], 10)).unwrap();
    let mut texts = Texts::new();
    step(&mut generator, &mut texts);
    let long = generator.add(Request::new([0; 200], 1)).unwrap();
    assert_eq!(generator.step().unwrap_err().kind(), ErrorKind::Memory);
    generator.remove(long);
    assert_eq!(finish(&mut generator, texts)[&request], expected);
    assert_eq!(small.cache_bytes(), 0);
}

#[test]
fn logits_without_a_distribution_end_only_their_request() {
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    let rows = [[1.0, 0.0, 0.0, 0.0], [1.0, nan, 0.0, 0.0], [0.0, 0.0, 0.0, infinity], [-infinity; 4]];
    let streamer = Model::bigram(floats([4, 4], rows.as_flattened())).streamer();
    for (token, cause) in [(1, "NaN"), (2, "is infinite"), (3, "no token is possible")] {
        for sampling in [Sampling::greedy(), Sampling::with_temperature(1.0).top_k(2).top_p(0.5)] {
            let mut generator = Generator::new(&streamer).unwrap();
            let bad = generator.add(Request::new([token], 3).sampling(sampling)).unwrap();
            let good = generator.add(Request::new([0], 3)).unwrap();
            let (request, outcome) = generator.step().unwrap().remove(0);
            let error = outcome.unwrap_err();
            assert!(request == bad && error.kind() == ErrorKind::Nan && error.to_string().contains(cause), "{error}");
            assert_eq!(finish(&mut generator, Texts::new()), Texts::from([(good, vec![0, 0])]));
        }
        assert_eq!(BeamSearch::new(2).run(&streamer, Request::new([token], 3)).unwrap_err().kind(), ErrorKind::Nan);
    }
}

#[test]
fn bad_requests_and_models_are_refused() {
    #[track_caller]
    fn refused<T: std::fmt::Debug>(outcome: rillgraph::Result<T>, cause: &str) {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }

    let streamer = Model::bigram(random(0, [3, 3])).streamer().with_max_length(4);
    let mut generator = Generator::new(&streamer).unwrap();
    refused(generator.add(Request::new([], 1)), "the prompt has no tokens");
    refused(generator.add(Request::new([0], 0)), "at least one token");
    refused(generator.add(Request::new([0; 5], 1)), "the prompt has 5 tokens, but the model has 4 positions");
    refused(generator.add(Request::new([0, 3, 1], 1)), "cannot feed the prompt's token 3");
    let with = |sampling| Request::new([0], 1).sampling(sampling);
    for bad in [-1.0, f64::NAN, f64::INFINITY] {
        refused(generator.add(with(Sampling::with_temperature(bad))), "the temperature must");
    }
    for bad in [0.0, -1.0, f64::NAN, 1e99] {
        refused(generator.add(with(Sampling::greedy().top_p(bad))), "top-p must");
        refused(generator.add(with(Sampling::greedy().repetition_penalty(bad))), "the repetition penalty must");
    }
    refused(generator.add(with(Sampling::greedy().top_k(0))), "top-k must");
    assert!(generator.is_empty());

    refused(BeamSearch::new(0).run(&streamer, Request::new([0], 1)), "a width of at least 1");
    refused(BeamSearch::new(2).length_penalty(f64::NAN).run(&streamer, Request::new([0], 1)), "must be finite");
    refused(BeamSearch::new(2).run(&streamer, with(Sampling::with_temperature(1.0))), "cannot have a temperature");

    let of = |ops: fn(&Guard)| Generator::new(&Model::new(ops).streamer()).map(drop);
    refused(of(|g| _ = g.input("x", "f32[seqs/steps, 2]").tanh().named("logits")), "one integer for each step");
    refused(of(|g| _ = g.input("ids", IDS).cast(DType::F32).named("logits")), "a row of logits");
    refused(of(|g| _ = (g.input("a", IDS) + g.input("b", IDS)).named("logits")), "the model has 2");
    let narrow =
        |g: &Guard| _ = g.constant(&random(0, [2, 300])).gather(g.input("ids", "u8[seqs/steps]")).named("logits");
    refused(of(narrow), "the token 299 does not fit `ids`");
}

#[test]
fn a_beam_that_is_wide_enough_equals_an_exhaustive_search() {
    const PROMPT: [u32; 2] = [2, 4];
    const STOP: u32 = 1;
    const MAX_TOKENS: usize = 3;

    let model = Model::with_memory();
    let (streamer, reference) = (model.streamer(), model.reference());
    let (mut open, mut all) = (vec![(Vec::new(), 0.0)], Vec::new());
    while let Some((tokens, log_probability)) = open.pop() {
        let logits = reference(&[&PROMPT[..], &tokens].concat());
        let log_total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        for (token, logit) in (0..).zip(logits) {
            let longer = ([&tokens[..], &[token]].concat(), log_probability + logit - log_total);
            if token == STOP || longer.0.len() == MAX_TOKENS { all.push(longer) } else { open.push(longer) }
        }
    }
    let request = || Request::new(PROMPT, MAX_TOKENS).stop_tokens([STOP]);
    for penalty in [0.0, 1.0, 2.5] {
        let score = |(tokens, log_probability): &(Vec<u32>, f64)| log_probability / (tokens.len() as f64).powf(penalty);
        all.sort_by(|a, b| score(b).total_cmp(&score(a)));
        let found = BeamSearch::new(usize::MAX).length_penalty(penalty).run(&streamer, request()).unwrap();
        assert_eq!(found.len(), all.len());
        for (hypothesis, expected) in found.iter().zip(&all) {
            assert_eq!(hypothesis.tokens, expected.0);
            assert!((hypothesis.score - score(expected)).abs() < 1e-5);
            assert_eq!(hypothesis.finish_reason == FinishReason::StopToken, expected.0.last() == Some(&STOP));
        }
    }
    assert_eq!(BeamSearch::new(1).run(&streamer, request()).unwrap()[0].tokens, alone(&streamer, request()));
    assert_eq!(streamer.cache_bytes(), 0);
}

#[test]
fn a_beam_search_ends_once_no_beam_can_win() {
    let streamer = constant(&[0.6f32, 0.3, 0.1, 0.0].map(f32::ln));
    let request = Request::new([0], usize::MAX).stop_tokens([0]);
    let found = BeamSearch::new(2).length_penalty(0.0).run(&streamer, request).unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|it| &it.tokens[..])), [&[0][..], &[1, 0]]);
    // A token that is impossible is in no hypothesis.
    assert_eq!(BeamSearch::new(9).run(&streamer, Request::new([0], 1)).unwrap().len(), 3);
}
