//! What streams refuse, what they hold, and what a failure leaves.

use std::time::Duration;

use rillgraph::nn::{Attention, Embedding, MultiHeadAttention, Recurrent, SequenceConv, TransformerLayer, fc};
use rillgraph::{
    CancelToken, DType, Dim, Error, ErrorKind, Executor, Guard, Interpreter, NO_FEEDS, NO_FETCHES, Pool, Program,
    Steps, Stream, Streamer, Tensor, Var,
};

use crate::support::{build, ids, ragged, tensor_mismatch};

/// The bytes of a page of the [`decoder`]'s two heads, whose values are padded to 16 elements.
const PAGE: usize = 64 * 2 * (8 + 16) * 4;

fn streamer_of(program: &Program) -> Result<Streamer, Error> {
    let mut executor = Executor::new();
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    Streamer::new(program, executor.scope(), ["y"])
}

/// An id of 10 or more fails the run, but only after attention has appended to its cache.
fn decoder(window: Option<usize>) -> Program {
    build(|g| {
        let x = g.input("x", "i64[seqs/steps]");
        let attention = Attention::new().causal();
        let attention = window.map_or(attention, |size| attention.sliding_window(size));
        let states = TransformerLayer::new(2, 8).attention(attention).apply(Embedding::new(20, 16).apply(x));
        let late_ids = x + states.sum_axis(1).greater(1e30).cast(DType::I64);
        (states + Embedding::new(10, 16).apply(late_ids)).named("y");
    })
}

fn steps(lengths: &[usize]) -> Tensor {
    ids((0..lengths.iter().sum::<usize>() as i64).map(|at| at * 7 % 10).collect::<Vec<_>>())
        .with_lengths(lengths)
        .unwrap()
}

fn feed(streamer: &Streamer, stream: &mut Stream, count: usize) -> Result<Tensor, Error> {
    Ok(streamer.run(&mut [stream], [("x", &steps(&[count]))], Steps::All)?.remove(0))
}

fn first_line(error: Error) -> String {
    error.to_string().lines().next().unwrap().to_owned()
}

fn if_flag<'g>(x: Var<'g>, layer: impl FnOnce() -> Var<'g>) -> Var<'g> {
    x.guard().cond(x.guard().input("flag", "bool[]"), layer, || x)
}

fn counting_in_a_step(x: Var<'_>, size: Dim) -> Var<'_> {
    x.guard().dynamic_rnn(|rnn| {
        let step = rnn.step_input(x);
        rnn.output(step + step.new_full([step.dim(0), size], 1.0).sum_keepdims(1))
    })
}

#[test]
fn the_op_that_looks_ahead_is_named_with_its_line() {
    type Model = for<'g> fn(Var<'g>) -> Var<'g>;
    let cases: [(Model, &str); 17] = [
        (|x| Recurrent::gru(4).bidirectional().apply(x).steps, "it runs from the end"),
        (|x| SequenceConv::new(4, 3).apply(x), "it looks ahead by 1"),
        (|x| MultiHeadAttention::new(2).apply(x), "it is not marked as causal"),
        (|x| x.sequence_softmax(), "it needs the whole sequence"),
        (|x| x.sequence_reverse(), "it needs the whole sequence"),
        (|x| x - x.mean(), "it mixes, pads or counts the steps"),
        (|x| x.sequence_pad(0.0).sequence_unpad_as(x), "it mixes, pads or counts the steps"),
        (|x| x + x.guard().input("other", "f32[seqs/more, 4]"), "it takes the rows seqs/more for seqs/steps"),
        (|x| x.sequence_gather(x.sequence_positions() * 0.0), "it looks up steps that may be later ones"),
        (|x| x + x.guard().input("side", "f32[seqs, 4]").mean(), "it mixes or counts the sequences"),
        (|x| x + x.guard().normal(x.ty()), "its draws depend on the batch"),
        (
            |x| MultiHeadAttention::new(2).attention(Attention::new().causal().key_mask(x.sum_axis(1))).apply(x),
            "its mask is not made of the positions",
        ),
        (|x| if_flag(x, || x.sequence_cumsum()), "it would keep state inside a `cond`"),
        (|x| if_flag(x, || x - x.mean()), "it mixes, pads or counts the steps"),
        (|x| x.guard().cond(x.guard().training(), || x, || x.sequence_reverse()), "it needs the whole sequence"),
        (|x| counting_in_a_step(x, x.dim(0)), "it counts the steps or the sequences"),
        (|x| counting_in_a_step(x, x.sequence_lengths().dim(0)), "it counts the steps or the sequences"),
    ];
    for (model, cause) in cases {
        let error = streamer_of(&build(|g| _ = model(g.input("x", "f32[seqs/steps, 4]")).named("y"))).unwrap_err();
        assert_eq!((error.kind(), error.location().map(|it| it.file())), (ErrorKind::Unsupported, Some(file!())));
        assert!(error.to_string().contains(cause), "{error} does not say that {cause}");
    }
    let final_state = |g: &Guard| {
        let x = g.input("x", "f32[seqs/steps, 4]");
        Recurrent::gru(4).apply(x).last.sequence_expand_as(x).named("y");
    };
    assert!(first_line(streamer_of(&build(final_state)).unwrap_err()).contains("depends on the whole sequence"));
    let pooled = build(|g| _ = g.input("x", "f32[seqs/steps, 4]").sequence_pool(Pool::Last).named("y"));
    assert!(first_line(streamer_of(&pooled).unwrap_err()).starts_with("cannot stream `y`, which is f32[seqs, 4]"));
}

#[test]
fn a_failed_or_cancelled_run_changes_nothing() {
    let recurrent = build(|g| {
        let x = g.input("x", "i64[seqs/steps]");
        let states = Recurrent::lstm(4).apply(Embedding::new(20, 4).apply(x)).steps;
        (states + Embedding::new(10, 4).apply(x + states.sum_axis(1).greater(1e30).cast(DType::I64))).named("y");
    });
    for program in [decoder(None), decoder(Some(3)), recurrent] {
        let streamer = streamer_of(&program).unwrap();
        let mut stream = streamer.open(NO_FEEDS).unwrap();
        feed(&streamer, &mut stream, 60).unwrap();
        let expected = feed(&streamer, &mut stream.fork().unwrap(), 9).unwrap();
        let held = streamer.cache_bytes();

        let bad = ids([15; 100]).with_lengths([100]).unwrap();
        assert_eq!(streamer.run(&mut [&mut stream], [("x", &bad)], Steps::All).unwrap_err().kind(), ErrorKind::Run);
        let long = steps(&[20_000]);
        for timeout in [0, 300] {
            let token = CancelToken::new().with_timeout(Duration::from_micros(timeout));
            let outcome = streamer.run_cancellable(&mut [&mut stream], [("x", &long)], Steps::Last, &token);
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
        }
        assert_eq!((stream.len(), streamer.cache_bytes()), (60, held));
        assert_eq!(feed(&streamer, &mut stream, 9).unwrap(), expected);
    }
}

#[test]
fn forks_share_pages_and_a_full_budget_is_an_error() {
    let streamer = streamer_of(&decoder(None)).unwrap().with_cache_limit(4 * PAGE);
    let mut first = streamer.open(NO_FEEDS).unwrap();
    feed(&streamer, &mut first, 130).unwrap();
    let [mut second, mut third] = [(); 2].map(|()| first.fork().unwrap());
    assert_eq!(streamer.cache_bytes(), 3 * PAGE);
    let expected = feed(&streamer, &mut second, 1).unwrap();
    assert_eq!(streamer.cache_bytes(), 4 * PAGE);

    let error = feed(&streamer, &mut third, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Memory);
    assert_eq!(
        first_line(error),
        format!("the streams need {PAGE} more bytes, but hold {0} of the {0} allowed", 4 * PAGE)
    );
    drop(second);
    assert_eq!(feed(&streamer, &mut third, 1).unwrap(), expected);
    drop(third);
    first.rewind(64).unwrap();
    assert_eq!(streamer.cache_bytes(), PAGE);
}

#[test]
fn a_sliding_window_frees_its_pages_and_can_undo_its_latest_run() {
    let streamer = streamer_of(&decoder(Some(10))).unwrap();
    let mut stream = streamer.open(NO_FEEDS).unwrap();
    for _ in 0..60 {
        let len = stream.len();
        let expected = feed(&streamer, &mut stream, 13).unwrap();
        stream.rewind(len).unwrap();
        assert_eq!(feed(&streamer, &mut stream, 13).unwrap(), expected);
        assert!(streamer.cache_bytes() <= 2 * PAGE);
    }
    let expected =
        "cannot rewind from 780 steps to 5, since a sliding window has dropped keys, so that the least is 713";
    assert_eq!(first_line(stream.rewind(5).unwrap_err()), expected);
}

#[test]
fn a_cache_in_halves_is_close_and_does_not_depend_on_the_cuts() {
    let program = decoder(None);
    let streamer = streamer_of(&program).unwrap().with_cache_dtype(DType::F16).unwrap();
    let [mut whole, mut single] = [(); 2].map(|()| streamer.open(NO_FEEDS).unwrap());
    let x = steps(&[100]);
    let found = feed(&streamer, &mut whole, 100).unwrap();
    assert_eq!(streamer.cache_bytes(), PAGE);
    let [exact] = Interpreter::new().run(&program, [("x", &x)], ["y"]).unwrap();
    assert_eq!(tensor_mismatch(&found, &exact, 1e-3), None);
    for (&id, row) in x.as_slice::<i64>().unwrap().iter().zip(found.as_slice::<f32>().unwrap().chunks(16)) {
        let step = ids([id]).with_lengths([1]).unwrap();
        assert_eq!(
            streamer.run(&mut [&mut single], [("x", &step)], Steps::Last).unwrap()[0].as_slice::<f32>().unwrap(),
            row
        );
    }
}

#[test]
fn misuse_is_a_clear_error() {
    let program = build(|g| {
        let x = g.input("x", "i64[seqs/steps]");
        let states = Embedding::new(10, 4).apply(x) + Embedding::new(8, 4).apply(x.sequence_positions() + 2.0);
        Recurrent::gru(4).apply_from(states, g.input("start", "f32[seqs, 4]").unsqueeze(1)).steps.named("y");
    });
    let streamer = streamer_of(&program).unwrap().with_max_length(100);
    assert_eq!(streamer.max_length(), Some(6));
    let [one, two] = [1, 2].map(|count| Tensor::zeros(DType::F32, [count, 4]).unwrap());
    let refusal = |outcome: Result<Stream, Error>| first_line(outcome.unwrap_err());
    assert_eq!(refusal(streamer.open(NO_FEEDS)), "opening a stream needs the input `start`, f32[seqs, 4]");
    assert_eq!(refusal(streamer.open([("start", &two)])), "a stream is opened with one sequence, but the feeds have 2");

    let mut streams = [(); 2].map(|()| streamer.open([("start", &one)]).unwrap());
    let run = |streams: &mut [Stream], feeds: &[(&str, &Tensor)]| {
        first_line(streamer.run(streams, feeds.iter().copied(), Steps::Last).unwrap_err())
    };
    let x = steps(&[1, 1]);
    assert_eq!(run(&mut streams, &[("x", &x), ("start", &two)]), "a run of streams does not take `start`");
    assert_eq!(run(&mut streams[..1], &[("x", &x)]), "there are 1 streams, but the feeds have steps for 2");
    assert_eq!(run(&mut streams, &[("x", &steps(&[1, 0]))]), "stream 1 has no new step, and so no last one");
    assert_eq!(
        run(&mut streams, &[("x", &steps(&[6, 7]))]),
        "stream 1 would have 7 steps, but the model has only 6 positions"
    );
    streamer.run(&mut streams, [("x", &x)], Steps::All).unwrap();
    assert!(first_line(streams[0].rewind(0).unwrap_err()).ends_with("has only its latest state"));
    assert_eq!(first_line(streams[0].rewind(2).unwrap_err()), "cannot rewind to 2 steps, since the stream has only 1");

    streams[1] = streamer_of(&program).unwrap().open([("start", &one)]).unwrap();
    assert_eq!(run(&mut streams, &[("x", &x)]), "stream 1 was opened by another streamer");
}

#[test]
fn steps_may_be_ragged_and_inputs_shared_or_counted_by_another_name() {
    let program = build(|g| {
        let characters = g.input("x", "f32[seqs/words/characters, 4]");
        let words =
            Recurrent::gru(4).apply(characters).last + characters.sequence_slice(1.0, 2.0).sequence_pool(Pool::Sum);
        let source = fc(g.input("source", "f32[sources/frames, 4]"), 4);
        let masked = Attention::new().key_mask(source.sum_axis(1));
        let states = Recurrent::lstm(4).apply(words).steps;
        let attended =
            [Attention::new(), masked].map(|it| MultiHeadAttention::new(2).attention(it).apply_to(states, source));
        ((attended[0] + attended[1]) * g.input("gain", "f32[]")).named("y");
    });
    let streamer = streamer_of(&program).unwrap();
    assert!(streamer.step_inputs().map(|(name, _)| name).eq(["x", "gain"]));
    let (sources, gain) = (ragged(0, &[3, 5], 4), Tensor::scalar(2.0f32));
    let x = ragged(1, &[2, 0, 3, 1, 4, 2], 4).with_lengths([3, 3]).unwrap();
    let [expected] = Executor::new().run(&program, [("x", &x), ("source", &sources), ("gain", &gain)], ["y"]).unwrap();

    let open = |source| streamer.open([("source", &Tensor::from_sequences([source]).unwrap())]).unwrap();
    let mut streams: Vec<_> = sources.sequences().into_iter().map(open).collect();
    for step in 0..3 {
        let word = |sequence: Tensor| Tensor::from_sequences([&sequence.sequences()[step]]).unwrap();
        let new = Tensor::from_sequences(x.sequences().into_iter().map(word)).unwrap();
        let found = streamer.run(&mut streams, [("x", &new), ("gain", &gain)], Steps::Last).unwrap();
        let rows = expected.as_slice::<f32>().unwrap().as_chunks::<4>().0;
        assert_eq!(found[0].as_slice::<f32>().unwrap(), [rows[step], rows[3 + step]].concat());
    }
}

#[test]
fn many_threads_run_forks_of_one_prompt() {
    let streamer = streamer_of(&decoder(None)).unwrap().with_threads(3).stressed();
    let mut prompt = streamer.open(NO_FEEDS).unwrap();
    feed(&streamer, &mut prompt, 70).unwrap();
    let decode = |count: usize| {
        let mut stream = prompt.fork().unwrap();
        Vec::from_iter((0..20).map(|_| feed(&streamer, &mut stream, count).unwrap()))
    };
    let found =
        std::thread::scope(|scope| [1, 2, 3, 4].map(|count| scope.spawn(move || decode(count))).map(|it| it.join()));
    assert_eq!(found.map(Result::unwrap), [1, 2, 3, 4].map(decode));
}
