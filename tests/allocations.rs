//! What a training step and a streamed token allocate. It counts on all threads, so this binary has one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rillgraph::nn::{
    Attention, Embedding, LayerNorm, Recurrent, Rotary, SequenceConv, TransformerLayer, fc, softmax_cross_entropy,
};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Executor, NO_FEEDS, NO_FETCHES, Program, Steps, Streamer, Tensor};

/// What a step may allocate beyond the elements and offsets of its results. On more than one thread
/// that includes the pool's queue, which takes 1.5 KB every 63 runs.
const MOST_CALLS: usize = 12;
const MOST_BYTES: usize = 3000;

static CALLS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.fetch_add(1, Relaxed);
        BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's obligations are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's obligations are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn tagger(layers: usize) -> Program {
    let mut program = Program::new();
    let built = program.guard(|g| {
        let words = g.input("words", "i64[seqs/words]");
        let states =
            Recurrent::lstm(24).layers(layers).bidirectional().apply(Embedding::new(50, 16).apply(words)).steps;
        softmax_cross_entropy(fc(LayerNorm::new().apply(states), 50).named("logits"), words).named("loss");
    });
    built.unwrap();
    Adam::new(0.01).clip_by_global_norm(1.0).minimize(&mut program, "loss").unwrap();
    program
}

fn batch(lengths: &[usize]) -> Tensor {
    let words: Vec<i64> = (0..lengths.iter().sum::<usize>() as i64).map(|word| word % 50).collect();
    Tensor::new([words.len()], words).unwrap().with_lengths(lengths).unwrap()
}

#[test]
fn runs_allocate_little_beyond_their_results() {
    a_step_allocates_its_results_and_a_small_constant();
    a_token_allocates_its_results_and_now_and_then_a_page();
}

fn a_step_allocates_its_results_and_a_small_constant() {
    let mut rng = fastrand::Rng::with_seed(0);
    for (layers, threads, longest) in [(1, 1, 5), (1, 1, 200), (4, 1, 40), (1, 2, 200), (4, 3, 40), (1, 8, 100)] {
        let (program, mut executor) = (tagger(layers), Executor::new().with_threads(threads));
        let mut step = |words: &Tensor| executor.run(&program, [("words", words)], ["loss", "logits"]).unwrap();
        step(&batch(&[longest; 24]));
        for _ in 0..10 {
            let words = batch(&(0..rng.usize(..=24)).map(|_| rng.usize(..=longest)).collect::<Vec<_>>());
            let before = [&CALLS, &BYTES].map(|counter| counter.load(Relaxed));
            let [_, logits] = step(&words);
            let (calls, bytes) = (CALLS.load(Relaxed) - before[0], BYTES.load(Relaxed) - before[1]);
            let extra = bytes - logits.as_bytes().len() - size_of_val(&logits.offsets()[0][..]);
            let setting = format!("{layers} layers, {threads} threads, lengths {:?}", words.lengths());
            assert!(calls < MOST_CALLS + threads && extra <= MOST_BYTES, "{calls} calls, {extra} bytes: {setting}");
        }
        assert_eq!(executor.plans_compiled(), 1);
    }
}

fn a_token_allocates_its_results_and_now_and_then_a_page() {
    /// The list of results, and the logits: their elements, the count of references to those, and their two lists of offsets.
    const RESULT_CALLS: usize = 5;

    let mut program = Program::new();
    let built = program.guard(|g| {
        let x = Embedding::new(50, 16).apply(g.input("words", "i64[seqs/words]"));
        let x = Recurrent::lstm(16).layers(5).apply(SequenceConv::new(16, 3).causal().apply(x)).steps;
        let attention = Attention::new().causal().rotary(Rotary::new());
        fc(TransformerLayer::new(2, 32).attention(attention).apply(x), 50).named("logits");
    });
    built.unwrap();
    let mut executor = Executor::new();
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    let streamer = Streamer::new(&program, executor.scope(), ["logits"]).unwrap().with_threads(1);
    let mut streams = Vec::from_iter((0..20).map(|_| streamer.open(NO_FEEDS).unwrap()));
    let words = batch(&[1; 20]);
    for step in 0..200 {
        let before = CALLS.load(Relaxed);
        streamer.run(&mut streams, [("words", &words)], Steps::All).unwrap();
        let calls = CALLS.load(Relaxed) - before;
        assert!(calls <= RESULT_CALLS || step % 64 == 0, "{calls} calls in step {step}");
    }
}
