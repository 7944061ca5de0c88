//! Every op against the reference interpreter, in every dtype that it takes.

use rillgraph::nn::{Attention, ContrastiveLoss, Conv, Rotary, Window, average_pool, max_pool};
use rillgraph::{Complex32, DType, ErrorKind, Executor, NO_FEEDS, Pool, Program, Tensor, Var};

use crate::parallel::replicas;
use crate::support::{assert_close, build, floats, ids, numbers, ragged, random, run_all, tensor_mismatch};

pub(crate) type Op = for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>;

/// Ops on two values of type `[seqs/steps, 6]`.
pub(crate) const OPS: &[(&str, Op)] = &[
    ("neg", |a, _| -a),
    ("abs", |a, _| a.abs()),
    ("relu", |a, _| a.relu()),
    ("exp", |a, _| a.exp()),
    ("log", |a, _| (a * a + 1.0).log()),
    ("sqrt", |a, _| (a * a + 1.0).sqrt()),
    ("tanh", |a, _| a.tanh()),
    ("sigmoid", |a, _| a.sigmoid()),
    ("expm1", |a, _| a.expm1()),
    ("log1p", |a, _| (a * a).log1p()),
    ("erf", |a, _| a.erf()),
    ("sin", |a, _| a.sin()),
    ("cos", |a, _| a.cos()),
    ("floor", |a, b| a.floor() * b),
    ("ceil and round", |a, b| (a.ceil() + (a * 3.0).round()) * b),
    ("tan", |a, _| a.tanh().tan()),
    ("asin and acos", |a, b| (a.tanh() * 0.9).asin() + (b.tanh() * 0.9).acos()),
    ("atan", |a, _| a.atan()),
    ("atan2", |a, b| a.atan2(b)),
    ("sinh and cosh", |a, b| a.sinh() + b.cosh()),
    ("inverse hyperbolic", |a, b| a.asinh() + (b.abs() + 2.0).acosh() + (a.tanh() * 0.9).atanh()),
    ("angle", |a, b| a.angle() * b),
    ("add_scaled", |a, b| a.add_scaled(b, 2.0)),
    ("addcmul", |a, b| a.addcmul(a, b, 2.0)),
    ("addcdiv", |a, b| a.addcdiv(a, b * b + 1.0, 0.5)),
    ("addmm", |a, b| a.addmm(b, a.t().matmul(b), 2.0, 3.0)),
    ("addmv", |a, b| a.sum_axis(1).addmv(a, b.sum_axis(0), 1.0, 2.0)),
    ("addr", |a, b| a.addr(a.sum_axis(1), b.sum_axis(0), 2.0, 1.0)),
    ("baddbmm", |a, b| a.unsqueeze(1).baddbmm(a.unsqueeze(2), b.unsqueeze(1), 1.0, 2.0)),
    ("addbmm", |a, b| a.new_full([6], 1.0).addbmm(a.unsqueeze(2), b.unsqueeze(1), 2.0, 1.0)),
    ("bernoulli", |a, b| a.sigmoid().bernoulli() * b),
    ("bincount", |a, b| a.argmin(1).bincount(Some(b.sum_axis(1)), 2)),
    ("cumsum", |a, b| a.cumsum(0) + b.cumsum(1)),
    ("cumprod", |a, _| a.cumprod(1)),
    ("min", |a, _| a.min_axis(1)),
    ("sort downward", |a, _| a.pick(a.argsort_descending(1))),
    ("gelu", |a, _| a.gelu()),
    ("gelu_tanh", |a, _| a.gelu_tanh()),
    ("silu", |a, _| a.silu()),
    ("softplus", |a, _| a.softplus()),
    ("mish", |a, _| a.mish()),
    ("leaky_relu", |a, _| a.leaky_relu(0.1)),
    ("elu", |a, _| a.elu(1.0)),
    ("hard_swish", |a, _| a.hard_swish()),
    ("dropout", |a, _| a.dropout(0.5)),
    ("rem", |a, b| a % b),
    ("modulo", |a, b| a.modulo(b)),
    ("logic", |a, b| (a.less(b) & !a.equal(0.0) | (a.less(0.0) ^ b.less(0.0))).select(a, b)),
    ("any and all", |a, b| (a.less(b).any() ^ a.less(b).all()).select(a, b)),
    ("add", |a, b| a + b),
    ("sub", |a, b| a - b),
    ("mul", |a, b| a * b),
    ("div", |a, b| a / (b * b + 1.0)),
    ("maximum", |a, b| a.maximum(b)),
    ("minimum", |a, b| a.minimum(b)),
    ("pow", |a, b| (a.abs() + 1.0).pow(b)),
    ("clamp", |a, _| a.clamp(0.0, 1.0)),
    ("equal", |a, b| a.equal(b).select(a, b)),
    ("not_equal", |a, b| a.not_equal(b).select(a, b)),
    ("less", |a, b| a.less(b).select(a, b)),
    ("less_equal", |a, b| a.less_equal(b).cast(a.dtype())),
    ("greater", |a, b| a.greater(b).cast(a.dtype())),
    ("greater_equal", |a, b| a.greater_equal(b).select(1.0, a)),
    ("fill_like", |a, _| a.fill_like(1.0)),
    ("cast", |a, _| a.cast(DType::F64).cast(a.dtype())),
    ("reshape", |a, _| a.reshape([a.dim(0) * 2, 3.into()])),
    ("broadcast", |a, _| a.unsqueeze(1).broadcast_to([a.dim(0), 5.into(), 6.into()])),
    ("broadcast a column", |a, b| a.slice(1, 2..3) * b),
    ("transpose", |a, _| a.t()),
    ("transpose three axes", |a, _| a.reshape([a.dim(0), 2.into(), 3.into()]).transpose([2, 0, 1])),
    ("slice columns", |a, _| a.slice(1, 1..4)),
    ("slice a middle axis", |a, _| a.reshape([a.dim(0), 3.into(), 2.into()]).slice(1, 1..)),
    ("slice nothing", |a, _| a.slice(1, 6..)),
    ("split", |a, _| a.split::<3>(1)[1]),
    ("concat columns", |a, b| a.guard().concat(1, [a, b.slice(1, 0..1), b])),
    ("concat rows", |a, b| a.guard().concat(0, [a, b, a])),
    ("gather", |a, _| a.t().gather(a.guard().constant(&Tensor::new([2, 2], [5u8, 0, 5, 2]).unwrap()))),
    ("one_hot", |a, _| a.argmax(1).one_hot(7).cast(a.dtype())),
    ("sum", |a, _| a.sum()),
    ("sum rows", |a, _| a.sum_axis(0)),
    ("sum columns", |a, _| a.sum_keepdims(1)),
    ("sum a middle axis", |a, _| a.reshape([a.dim(0), 3.into(), 2.into()]).sum_axis(1)),
    ("mean", |a, _| a.mean_axis(-1)),
    ("max", |a, _| a.max_axis(1)),
    ("max of rows", |a, _| a.max_keepdims(0)),
    ("softmax", |a, _| a.softmax(1)),
    ("softmax of rows", |a, _| a.softmax(0)),
    ("log_softmax", |a, _| a.log_softmax(1)),
    ("normalize", |a, _| a.normalize(1, 0.01)),
    ("normalize rows", |a, _| a.normalize(0, 0.01)),
    ("l2_normalize", |a, b| a.l2_normalize(1, 1e-12) + b.l2_normalize(0, 0.5)),
    ("contrastive loss", |a, b| ContrastiveLoss::new(0.5).symmetric().apply(a, b)),
    ("matmul, right transposed", |a, b| a.matmul(b.t())),
    ("matmul, left transposed", |a, b| a.t().matmul(b)),
    ("matmul, both transposed", |a, b| a.t().matmul(b.t().matmul(a).matmul(b.t()).t())),
    ("matmul of vectors", |a, b| a.matmul(b.sum_axis(0))),
    ("matmul of stacks", |a, b| {
        a.reshape([a.dim(0), 2.into(), 3.into()]).matmul(b.reshape([a.dim(0), 3.into(), 2.into()]))
    }),
    ("matmul, broadcast", |a, b| b.t().matmul(a).matmul(a.unsqueeze(2))),
    ("pool sum", |a, _| a.sequence_pool(Pool::Sum)),
    ("pool average", |a, _| a.sequence_pool(Pool::Average)),
    ("pool sqrt", |a, _| a.sequence_pool(Pool::Sqrt)),
    ("pool max", |a, _| a.sequence_pool(Pool::Max)),
    ("pool first", |a, _| a.sequence_pool(Pool::First)),
    ("pool last", |a, _| a.sequence_pool(Pool::Last)),
    ("lengths", |a, _| a.sequence_lengths().cast(a.dtype())),
    ("expand", |a, b| a.sequence_pool(Pool::Last).sequence_expand_as(b)),
    ("logsumexp", |a, _| a.logsumexp(1)),
    ("pick", |a, b| a.pick(b.argmax(1))),
    ("sort", |a, _| a.pick(a.argsort(-1))),
    ("scatter", |a, b| a.t().scatter(a.guard().constant(&ids([4, 0, 4])), b.t().slice(0, 0..3))),
    ("sort with values", |a, _| heads(a).sort(1).0),
    ("top_k", |a, _| a.top_k(-1, 2).0),
    ("scatter_add", |a, b| a.scatter_add(1, b.argsort(1) / 2.0, b)),
    ("scatter_add of rows", |a, b| a.t().scatter_add(0, a.guard().constant(&ids([4, 0, 4])), b.t().slice(0, 0..3))),
    ("flip and roll", |a, _| a.flip(1).roll(1, 2.0)),
    ("pad an axis", |a, _| a.pad(1, 2, 1, 1.0)),
    ("stack", |a, b| a.guard().stack(1, [a, b])),
    ("narrow", |a, b| a.narrow(1, 1, 5).narrow_at(1, b.argmax(1) / 2.0, 3)),
    ("sequence cumsum", |a, _| a.sequence_cumsum()),
    ("sequence filter", |a, b| a.sequence_filter(b.argmax(1).less(3.0))),
    ("merge levels", |a, _| a.sequence_expand(a.sequence_lengths() % 4.0).merge_levels(1)),
    ("positions", |a, _| a.sequence_positions().cast(a.dtype())),
    ("sequence softmax", |a, _| a.sequence_softmax()),
    ("sequence reverse", |a, _| a.sequence_reverse()),
    ("sequence windows", |a, _| a.sequence_windows([-2, 0, 1])),
    ("sequence gather", |a, _| a.sequence_gather(a.sequence_positions() / 2.0)),
    ("sequence slice", |a, _| a.sequence_slice(1.0, 2.0)),
    ("sequence concat", |a, b| a.guard().sequence_concat([a, b.sequence_slice(-1.0, 1.0), b])),
    ("sequence expand", |a, _| a.sequence_expand(a.sequence_lengths() % 4.0)),
    ("with_lengths", |a, _| a.t().with_lengths(a.guard().constant(&ids([2, 0, 4])))),
    ("pad", |a, _| a.sequence_pad(1.0)),
    ("unpad", |a, _| a.sequence_pad(0.0).sequence_unpad(a.sequence_lengths() / 2.0)),
    ("with_padded", |a, _| a.with_padded(|padded| padded.data.maximum(padded.data.max_keepdims(0).slice(2, 0..1)))),
    ("attention", |a, b| Attention::new().apply(heads(a), heads(b), heads(a))),
    ("causal attention", |a, b| Attention::new().causal().key_mask(b.sum_axis(1)).apply(heads(a), heads(b), heads(b))),
    ("rotary", |a, _| Rotary::new().interleaved().apply(a.unsqueeze(1))),
    ("grouped attention in a window", |a, b| {
        let shared = heads(b).slice(1, 1..);
        Attention::new().sliding_window(2).apply(heads(a), shared, shared)
    }),
    ("attention dropout", |a, b| Attention::new().dropout(0.25).apply(heads(a), heads(b), heads(a))),
    ("conv", |a, b| Conv::new(2, Window::new([2]).same()).convolve(heads(a), weight(b, [2, 2, 2]))),
    ("conv, transposed", |a, b| {
        Conv::new(4, Window::new([2]).stride(2)).groups(2).transposed().convolve(heads(a), weight(b, [2, 2, 2]))
    }),
    ("max_pool", |a, _| max_pool(heads(a), Window::new([2]).stride(1).padding(1))),
    ("average_pool", |a, _| average_pool(heads(a), Window::new([2]).stride(1).padding(1))),
    ("cond", |a, b| a.guard().cond(a.sequence_lengths().any(), || a * b, || a)),
    ("while", |a, b| {
        let start = [a.guard().fill("i64[]", 0.0), a];
        a.guard().while_loop(start, |[round, _]| round.less(3.0), |[round, x]| ([round + 1.0, (x * b).maximum(b)], x)).1
    }),
];

fn heads(x: Var<'_>) -> Var<'_> {
    x.reshape([x.dim(0), 2.into(), 3.into()])
}

/// A weight of eight elements that depends on `x`.
fn weight(x: Var<'_>, shape: [usize; 3]) -> Var<'_> {
    let row = x.sequence_pool(Pool::First).sum_axis(0);
    x.guard().concat(0, [row, row.slice(0, 0..2)]).reshape(shape)
}

/// The program that names the op's result `out`, unless the op refuses the dtype.
pub(crate) fn program_of(op: Op, dtype: DType) -> Option<Program> {
    let (mut program, ty) = (Program::new(), format!("{dtype}[seqs/steps, 6]"));
    let built = program.guard(|g| _ = op(g.input("a", &*ty), g.input("b", &*ty)).named("out"));
    built.map_err(|error| assert_eq!(error.kind(), ErrorKind::Type)).ok().map(|()| program)
}

fn check_all(dtype: DType, lengths: &[usize], convert: impl Fn(f32) -> f32) -> usize {
    let [a, b] = [1, 2].map(|seed| {
        let x = ragged(seed, lengths, 6);
        let data: Vec<f32> = x.as_slice().unwrap().iter().map(|&x| convert(x)).collect();
        floats(x.shape(), data).with_lengths(lengths).unwrap().cast(dtype).unwrap()
    });
    let programs = OPS.iter().filter_map(|&(_, op)| program_of(op, dtype));
    programs.inspect(|program| drop(run_all(program, &[("a", &a), ("b", &b)], ["out"]))).count()
}

#[test]
fn floats_of_every_width() {
    for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
        assert_eq!(check_all(dtype, &[3, 0, 37, 1], |x| x), OPS.len());
    }
}

#[test]
fn empty_batches() {
    for lengths in [&[][..], &[0, 0]] {
        assert_eq!(check_all(DType::F32, lengths, |x| x), OPS.len());
    }
}

#[test]
fn infinities_and_nan() {
    let special = |x: f32| match x {
        0.97.. => f32::INFINITY,
        0.0..0.03 => f32::NAN,
        ..-0.97 => f32::NEG_INFINITY,
        _ => x,
    };
    assert_eq!(check_all(DType::F32, &[3, 0, 37, 1], special), OPS.len());
}

/// An op whose description claims that it keeps rows apart, and does not, gives other results on parts of a batch.
#[test]
fn replicas_agree_or_refuse() {
    let [a, b] = [1, 2].map(|seed| ragged(seed, &[3, 0, 5, 1, 4], 6));
    let feeds = [("a", &a), ("b", &b)];
    let mut agreeing = 0;
    for &(name, op) in OPS {
        let program = program_of(op, DType::F32).unwrap();
        let [expected] = Executor::new().run(&program, feeds, ["out"]).unwrap();
        match replicas(3).run(&program, feeds, ["out"]) {
            Ok([actual]) => {
                assert_eq!(tensor_mismatch(&actual, &expected, 1e-5), None, "{name}");
                agreeing += 1;
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Shard, "{name}: {error}"),
        }
    }
    assert!(agreeing > OPS.len() * 3 / 4, "{agreeing}");
}

#[test]
fn other_dtypes() {
    use DType::{Bool, Complex64, I8, I16, I32, I64, U8, U16, U32, U64};
    for dtype in [I8, I16, I32, I64, U8, U16, U32, U64, Complex64] {
        assert!(check_all(dtype, &[3, 0, 17, 1], |x| (x * 20.0).round()) >= 35, "{dtype}");
    }
    assert!(check_all(Bool, &[3, 0, 17, 1], |x| x.max(0.0)) >= 30);
}

/// The interpreter is the oracle above, so its own results are pinned here.
#[test]
fn known_values() {
    let x = floats([2, 3], [1.0, -2.0, 3.0, 0.0, 5.0, 5.0]);
    let cases: [(Op, &[f64]); 12] = [
        (|x, _| x.t(), &[1.0, 0.0, -2.0, 5.0, 3.0, 5.0]),
        (|x, _| x.matmul(x.t()), &[14.0, 5.0, 5.0, 50.0]),
        (|x, _| x.sum_axis(0), &[1.0, 3.0, 8.0]),
        (|x, _| x.mean_axis(1), &[0.666667, 3.333333]),
        (|x, _| x.argmax(1), &[2.0, 1.0]),
        (|x, _| x.slice(1, 1..).max_axis(0), &[5.0, 5.0]),
        (|x, _| x.slice(1, 0..1).softmax(0), &[0.731059, 0.268941]),
        (|x, _| x.slice(1, 0..1).log_softmax(0), &[-0.313262, -1.313262]),
        (|x, _| x.slice(1, 2..).normalize(0, 3.0), &[-0.5, 0.5]),
        (|x, _| x.slice(0, 0..1).sigmoid(), &[0.731059, 0.119203, 0.952574]),
        (|x, ids| x.gather(ids), &[0.0, 5.0, 5.0]),
        (|_, ids| ids.one_hot(3), &[0.0, 1.0, 0.0]),
    ];
    for (op, expected) in cases {
        let program = build(|g| _ = op(g.input("x", [2, 3]), g.constant(&ids([1]))).named("out"));
        run_all(&program, &[("x", &x)], ["out"]).iter().for_each(|[out]| assert_close(out, expected));
    }
}

#[test]
fn complex_arithmetic() {
    let z = Tensor::new([2], [Complex32::new(1.0, 2.0), Complex32::new(0.0, -1.0)]).unwrap();
    let program = build(|g| {
        let z = g.input("z", "complex64[2]");
        (z * z - z.sum()).named("out");
    });
    for [out] in run_all(&program, &[("z", &z)], ["out"]) {
        assert_eq!(out.as_slice::<Complex32>().unwrap(), [Complex32::new(-4.0, 3.0), Complex32::new(-2.0, -1.0)]);
    }
}

#[test]
fn products_at_odd_and_large_sizes() {
    let program = build(|g| _ = (g.input("a", "f32[m, k]").matmul(g.input("b", "f32[k, n]")) + 1.0).named("out"));
    for [m, k, n] in [[1, 1, 1], [7, 0, 5], [13, 600, 3], [5, 3, 150], [70, 9, 17]] {
        run_all(&program, &[("a", &random(1, [m, k])), ("b", &random(2, [k, n]))], ["out"]);
    }
}

#[test]
fn long_sums_stay_accurate() {
    let program = build(|g| {
        g.fill([1 << 21], 0.1).exp().log().sum().named("flat");
        g.input("x", "f32[n, 2]").sum_axis(0).named("columns");
    });
    let mut executor = rillgraph::Executor::new();
    let x = floats([1 << 20, 2], vec![0.1; 1 << 21]);
    let ([flat], [columns]) = (
        executor.run(&program, NO_FEEDS, ["flat"]).unwrap(),
        executor.run(&program, [("x", &x)], ["columns"]).unwrap(),
    );
    assert!((numbers(&flat)[0] / f64::from(1 << 21) - 0.1).abs() < 1e-6, "{flat:?}");
    assert!((numbers(&columns)[0] / f64::from(1 << 20) - 0.1).abs() < 1e-6, "{columns:?}");
}

#[test]
fn a_huge_axis_without_elements_costs_nothing() {
    let program = build(|g| {
        let x = g.input("x", "f32[n, m]");
        (x.exp().t() + 1.0).named("out");
        x.sum().named("sum");
    });
    let x = Tensor::zeros(DType::F32, [1 << 50, 0]).unwrap();
    assert_close(&rillgraph::Interpreter::new().run(&program, [("x", &x)], ["sum"]).unwrap()[0], [0.0]);
    for mut executor in crate::support::executors() {
        assert_eq!(executor.run(&program, [("x", &x)], ["out"]).unwrap()[0].shape(), [0, 1 << 50]);
    }
}
