//! Random causal programs give the same bits however their steps are cut, batched, forked and rewound.

use fastrand::Rng;
use rillgraph::nn::{
    Attention, BatchNorm, Embedding, LayerNorm, MultiHeadAttention, Recurrent, Rotary, SequenceConv, TransformerLayer,
    fc,
};
use rillgraph::precision::{Conversion, Precision};
use rillgraph::{
    DType, Executor, Guard, Init, NO_FEEDS, NO_FETCHES, Pool, Program, Scope, Steps, Stream, Streamer, Tensor, Var,
};

use crate::support::{ids, random};

const WIDTH: usize = 36;
const TOKENS: usize = 11;
const LONGEST: usize = 150;
const LAYER_KINDS: usize = 17;

/// A mask of the head and the positions: ALiBi, a table of relative positions, or a slice of a full table.
fn positional_mask<'g>(x: Var<'g>, heads: usize, rng: &mut Rng) -> Var<'g> {
    let g = x.guard();
    let longest = x.sequence_pad(0.0).dim(1);
    let distance = g.arange(longest.clone()).unsqueeze(1) - g.arange(longest);
    let mut table = |shape: &[usize]| g.constant(&random(rng.u64(..), shape));
    match heads {
        2 => (distance.cast(DType::F32) * table(&[heads, 1, 1])).unsqueeze(0),
        3 => table(&[9, heads]).gather(distance.clamp(0.0, 8.0)).transpose([2, 0, 1]).unsqueeze(0),
        _ => table(&[LONGEST, LONGEST]),
    }
}

fn self_attention<'g>(x: Var<'g>, has_mask: bool, rng: &mut Rng) -> Var<'g> {
    let (heads, kv_heads) = [(2, 1), (3, 3), (6, 2), (9, 3), (1, 1)][rng.usize(..5)];
    let mut attention = Attention::new().causal().dropout(if rng.bool() { 0.1 } else { 0.0 });
    if rng.bool() {
        attention = attention.rotary(Rotary::new());
    }
    if rng.bool() {
        attention = attention.sliding_window([1, 5, 64, 70][rng.usize(..4)]);
    }
    if has_mask {
        attention = attention.mask(positional_mask(x, heads, rng));
    }
    TransformerLayer::new(heads, 40).kv_heads(kv_heads).attention(attention).apply(x)
}

/// A cell that attends to the source at each step, and starts from its mean.
fn attending_cell<'g>(x: Var<'g>, source: Var<'g>) -> Var<'g> {
    let g = x.guard();
    g.dynamic_rnn(|rnn| {
        let (step, states) = (rnn.step_input(x), rnn.static_input(source));
        let memory = rnn.memory_from(source.sequence_pool(Pool::Average));
        let scores = (states * memory.previous().sequence_expand_as(states)).sum_keepdims(1);
        let context = (states * scores.sequence_softmax()).sequence_pool(Pool::Sum);
        let next = fc(g.concat(1, [step, context, memory.previous()]), WIDTH).tanh();
        memory.update(next);
        rnn.output(next)
    })
}

fn layer<'g>(kind: usize, x: Var<'g>, source: Var<'g>, rng: &mut Rng) -> Var<'g> {
    match kind {
        0 => self_attention(x, false, rng),
        1 => self_attention(x, true, rng),
        2 => Recurrent::lstm(WIDTH).layers(rng.usize(1..3)).learned_start().apply(x).steps,
        3 => Recurrent::gru(WIDTH).apply(x).steps,
        4 => SequenceConv::new(WIDTH, rng.usize(1..5)).dilation(rng.usize(1..4)).causal().apply(x).relu(),
        5 => (x.sequence_cumsum() / (x.sequence_positions().cast(DType::F32).unsqueeze(1) + 1.0)).tanh(),
        6 => x + Embedding::new(LONGEST, WIDTH).apply(x.sequence_positions()),
        7 => x + MultiHeadAttention::new(6).kv_heads(rng.usize(1..4)).apply_to(x, source),
        8 => {
            let attention = Attention::new().key_mask(source.sum_axis(1).greater(-0.5));
            x + MultiHeadAttention::new(2).attention(attention).apply_to(x, source)
        }
        9 => attending_cell(x, source),
        10 => x * fc(source.sequence_pool(Pool::Max), WIDTH).sequence_expand_as(x).sigmoid(),
        11 => x - x.sequence_gather((x.sequence_positions() - 2.0).maximum(0.0)),
        12 => BatchNorm::new().apply(LayerNorm::new().apply(fc(x, WIDTH).dropout(0.2))),
        13 => {
            let heads = x.reshape([x.dim(0), 4.into(), 9.into()]).cast(DType::F16);
            fc(Attention::new().causal().apply(heads, heads, heads.slice(2, ..5)).cast(DType::F32).flatten(1), WIDTH)
        }
        14 => {
            let g = x.guard();
            let is_dropped = g.training() & g.uniform("f32[]").less(0.5);
            g.cond(is_dropped, || x, || layer(rng.usize(..12), x, source, rng))
        }
        15 => {
            let g = x.guard();
            let is_open = g.constant(&random(rng.u64(..), [])).greater(0.0);
            let x = g.cond(is_open, || fc(x, WIDTH) + source.sequence_pool(Pool::Sum).sequence_expand_as(x), || x);
            let round = |[count, x]: [Var<'g>; 2]| ([count + 1.0, x.tanh()], []);
            g.while_loop([g.fill("i64[]", 0.0), x], |[count, _]| count.less(2.0), round).0[1]
        }
        _ => x.reshape([x.dim(0) * 4, 9.into()]).softmax(1).reshape(x.ty().shape()) + x,
    }
}

/// Its first layer is of the kind `seed` picks in turn, so that a few seeds cover them all.
fn causal_program(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let mut program = Program::with_seed(seed);
    let build = |g: &Guard| {
        let source =
            Embedding::new(TOKENS, WIDTH).init(Init::Uniform(-1.0, 1.0)).apply(g.input("source", "i64[seqs/words]"));
        let source = TransformerLayer::new(2, 20).apply(source);
        let mut x = Embedding::new(TOKENS, WIDTH).init(Init::Uniform(-1.0, 1.0)).apply(g.input("x", "i64[seqs/steps]"));
        x = layer(seed as usize % LAYER_KINDS, x, source, &mut rng);
        for _ in 0..rng.usize(0..3) {
            x = layer(rng.usize(..LAYER_KINDS), x, source, &mut rng);
        }
        fc(x.named("states"), TOKENS).named("logits");
    };
    program.guard(build).unwrap();
    program
}

/// A stream, with all that it has been fed.
struct Tracked {
    stream: Stream,
    source: Vec<i64>,
    steps: Vec<i64>,
}

fn batch<'a>(sequences: impl IntoIterator<Item = &'a [i64]>) -> Tensor {
    Tensor::from_sequences(sequences.into_iter().map(ids)).unwrap()
}

fn tokens(count: usize, rng: &mut Rng) -> Vec<i64> {
    (0..count).map(|_| rng.i64(0..TOKENS as i64)).collect()
}

fn open(streamer: &Streamer, rng: &mut Rng) -> Tracked {
    let source = tokens([0, 1, 4, 70][rng.usize(..4)], rng);
    let feed = batch([&source[..]]);
    let stream = streamer.open(streamer.static_inputs().map(|(name, _)| (name, &feed))).unwrap();
    Tracked { stream, source, steps: Vec::new() }
}

/// Gives the streams some new steps, and compares their results with those of one run over the whole sequences.
fn advance(
    streamer: &Streamer,
    whole: &mut dyn FnMut(&Tensor, &Tensor) -> [Tensor; 2],
    all: &mut [Tracked],
    rng: &mut Rng,
) {
    let wanted = if rng.bool() { Steps::All } else { Steps::Last };
    let mut chosen: Vec<_> = all.iter_mut().filter(|it| it.steps.len() < LONGEST && rng.usize(..4) > 0).collect();
    let mut count = |own: &Tracked| {
        let count = [usize::from(wanted == Steps::Last), 1, 1, 3, 30, 64][rng.usize(..6)];
        tokens(count.min(LONGEST - own.steps.len()), rng)
    };
    let new: Vec<_> = chosen.iter().map(|own| count(own)).collect();
    if chosen.is_empty() {
        return;
    }
    let mut streams: Vec<_> = chosen.iter_mut().map(|own| &mut own.stream).collect();
    let results = streamer.run(&mut streams, [("x", &batch(new.iter().map(Vec::as_slice)))], wanted).unwrap();

    chosen.iter_mut().zip(&new).for_each(|(own, new)| own.steps.extend(new));
    let expected =
        whole(&batch(chosen.iter().map(|own| &own.source[..])), &batch(chosen.iter().map(|own| &own.steps[..])));
    for (result, expected) in results.iter().zip(expected) {
        let row_bytes = expected.shape()[1] * size_of::<f32>();
        let counts: Vec<_> = new.iter().map(|new| if wanted == Steps::All { new.len() } else { 1 }).collect();
        let sequences = expected.sequences();
        let ends = sequences
            .iter()
            .zip(&counts)
            .map(|(rows, count)| &rows.as_bytes()[(rows.shape()[0] - count) * row_bytes..]);
        let rows = Tensor::from_bytes(DType::F32, result.shape(), &ends.collect::<Vec<_>>().concat()).unwrap();
        assert!(rows.as_slice::<f32>().unwrap().iter().all(|value| value.is_finite()));
        assert_eq!(*result, if wanted == Steps::All { rows.with_lengths(counts).unwrap() } else { rows });
    }
    assert!(chosen.iter().all(|own| own.stream.len() == own.steps.len()));
}

fn check(seed: u64) {
    let mut rng = Rng::with_seed(!seed);
    let mut program = causal_program(seed).for_evaluation();
    let mut scope = Scope::new();
    let precisions = [None, Some(Precision::Bf16), Some(Precision::Int8), Some(Precision::Int4)];
    if let Some(precision) = precisions[seed as usize % 4] {
        Conversion::new(precision).apply(&mut program, &mut scope).unwrap();
    }
    let mut executor = Executor::new().with_threads(1);
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    executor.scope_mut().set_all(&scope);

    let outputs = ["logits", "states"];
    let streamer = Streamer::new(&program, executor.scope(), outputs).unwrap().with_threads(rng.usize(1..4)).stressed();
    let whole =
        &mut |source: &Tensor, x: &Tensor| executor.run(&program, [("source", source), ("x", x)], outputs).unwrap();
    let mut all = vec![open(&streamer, &mut rng), open(&streamer, &mut rng)];
    for _ in 0..12 {
        advance(&streamer, whole, &mut all, &mut rng);
        let at = rng.usize(..all.len());
        match rng.usize(..5) {
            0 => all.push(open(&streamer, &mut rng)),
            1 => {
                let Tracked { stream, source, steps } = &all[at];
                all.push(Tracked { stream: stream.fork().unwrap(), source: source.clone(), steps: steps.clone() });
            }
            2 => {
                let len = rng.usize(..=all[at].steps.len());
                if all[at].stream.rewind(len).is_ok() {
                    all[at].steps.truncate(len);
                }
            }
            3 if all.len() > 1 => drop(all.remove(at)),
            _ => rng.shuffle(&mut all),
        }
    }
    drop(all);
    assert_eq!(streamer.cache_bytes(), 0);
}

/// Set `STREAM_SEEDS` to try more programs.
#[test]
fn streams_have_the_bits_of_one_run_over_the_whole_sequence() {
    let count = std::env::var("STREAM_SEEDS").map_or(4 * LAYER_KINDS as u64, |count| count.parse().unwrap());
    for seed in 0..count {
        eprintln!("seed {seed}");
        check(seed);
    }
}
