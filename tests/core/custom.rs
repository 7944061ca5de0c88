//! Custom gradients and custom ops.

use rillgraph::extend::{CustomOp, OpError, TensorMut, TensorRef, register};
use rillgraph::formats::{Model, onnx};
use rillgraph::nn::fc;
use rillgraph::optim::{Optimizer, Sgd};
use rillgraph::{
    Backward, DType, ErrorKind, Executor, GradientCheck, Init, NO_FEEDS, NO_FETCHES, Pool, Program, Scope, Tensor,
    Type, Var, append_backward,
};

use crate::onnx_bytes::{input, int, model, node, stored};
use crate::parallel::replicas;
use crate::support::{
    build, check_gradients, differentiated, executors, expect, failure, parameter, ragged, random, refusal, run_all,
    tensor_mismatch, vector,
};

type Outcome<T> = Result<T, OpError>;

/// `x * w` for each row of `x`, and the sum of each row's squares. Its gradient is scaled by `error`.
#[derive(Clone, Copy)]
pub(crate) struct ScaleRows {
    error: f64,
}

pub(crate) const SCALE_ROWS: ScaleRows = ScaleRows { error: 1.0 };

impl CustomOp for ScaleRows {
    fn name(&self) -> &'static str {
        "scale_rows"
    }

    fn infer(&self, inputs: &[Type]) -> Outcome<Vec<Type>> {
        match inputs {
            [x, w] if x.rank() == 2 && x.shape()[1..] == *w.shape() => {
                Ok(vec![x.clone(), Type::new(x.dtype(), &x.shape()[..1])])
            }
            _ => Err("expected rows and one weight for each column".into()),
        }
    }

    fn run(&self, inputs: &[TensorRef<'_>], results: &mut [TensorMut<'_>]) -> Outcome<()> {
        let (x, w) = (inputs[0].as_slice::<f32>()?, inputs[1].as_slice::<f32>()?);
        let [scaled, squares] = results else { unreachable!() };
        let (scaled, squares) = (scaled.as_mut_slice::<f32>()?, squares.as_mut_slice::<f32>()?);
        for (at, &x) in x.iter().enumerate() {
            scaled[at] = x * w[at % w.len()];
            squares[at / w.len()] += x * x;
        }
        Ok(())
    }

    fn gradient<'g>(&self, inputs: &[Var<'g>], _: &[Var<'g>], grads: &[Var<'g>]) -> Option<Vec<Option<Var<'g>>>> {
        let (x, w) = (inputs[0], inputs[1]);
        let [through_scaled, _] = x.guard().custom(SCALE_ROWS, [grads[0], w]);
        let dx = through_scaled + x * grads[1].unsqueeze(1) * 2.0 + x.new_zeros(x.ty().shape());
        Some(vec![Some(dx * self.error), Some((grads[0] * x).sum_axis(0))])
    }

    fn rowwise_inputs(&self) -> usize {
        1
    }
}

/// The product of each innermost sequence of an `f32` or `f64` vector, times `factor`. It fails on a zero, and panics
/// on a negative number.
struct Products {
    factor: f64,
}

impl CustomOp for Products {
    fn name(&self) -> &'static str {
        "products"
    }

    fn attributes(&self) -> String {
        format!("factor \"{}\"", self.factor)
    }

    /// The second input has an element for each sequence, and gives the type of the result.
    fn infer(&self, inputs: &[Type]) -> Outcome<Vec<Type>> {
        Ok(vec![inputs[1].clone()])
    }

    fn run(&self, inputs: &[TensorRef<'_>], results: &mut [TensorMut<'_>]) -> Outcome<()> {
        let x: Vec<f64> = match inputs[0].dtype() {
            DType::F32 => inputs[0].as_slice::<f32>()?.iter().map(|&x| x.into()).collect(),
            _ => inputs[0].as_slice()?.to_vec(),
        };
        assert!(x.iter().all(|&x| x >= 0.0), "a number is negative");
        if x.contains(&0.0) {
            return Err("a number is zero".into());
        }
        for (sequence, ends) in inputs[0].offsets().last().unwrap().windows(2).enumerate() {
            let product = x[ends[0]..ends[1]].iter().product::<f64>() * self.factor;
            match results[0].dtype() {
                DType::F32 => results[0].as_mut_slice()?[sequence] = product as f32,
                _ => results[0].as_mut_slice()?[sequence] = product,
            }
        }
        Ok(())
    }

    fn gradient<'g>(&self, inputs: &[Var<'g>], results: &[Var<'g>], grads: &[Var<'g>]) -> Option<Vec<Option<Var<'g>>>> {
        Some(vec![Some((grads[0] * results[0]).sequence_expand_as(inputs[0]) / inputs[0]), None])
    }

    fn supports_f64(&self) -> bool {
        true
    }
}

fn products(x: Var<'_>, factor: f64) -> Var<'_> {
    register(Products { factor });
    let [y] = x.guard().custom(Products { factor }, [x, x.sequence_pool(Pool::First)]);
    y
}

/// An op with this name that gives these types, and has nothing else.
struct Claims(&'static str, &'static [&'static str], usize);

impl CustomOp for Claims {
    fn name(&self) -> &'static str {
        self.0
    }

    fn infer(&self, _: &[Type]) -> Outcome<Vec<Type>> {
        Ok(self.1.iter().map(|ty| ty.parse()).collect::<Result<_, _>>()?)
    }

    fn run(&self, _: &[TensorRef<'_>], _: &mut [TensorMut<'_>]) -> Outcome<()> {
        Ok(())
    }

    fn rowwise_inputs(&self) -> usize {
        self.2
    }
}

fn recurrent(op: ScaleRows) -> Program {
    register(SCALE_ROWS);
    build(|g| {
        let (x, w) = (g.input("x", "f32[seqs/steps, 3]"), parameter(g, "w", random(1, [3])));
        let out = g.dynamic_rnn(|rnn| {
            let h = rnn.memory([3]);
            let [input, _] = g.custom(op, [rnn.step_input(x), w]);
            let [scaled, squares] = g.custom(op, [fc(input, 3) + h.previous(), w]);
            h.update((scaled + squares.unsqueeze(1) * 0.1).tanh());
            rnn.output(scaled)
        });
        out.named("out").tanh().sum().named("total");
    })
}

#[test]
fn a_rowwise_op_runs_in_loops_on_threads_and_on_replicas() {
    let program = recurrent(SCALE_ROWS);
    for lengths in [&[][..], &[0], &[1], &[3, 0, 5, 2, 4]] {
        check_gradients(&program, &[("x", &ragged(2, lengths, 3))]);
    }
    let (program, x) = (differentiated(program, "total"), ragged(2, &[3, 0, 5, 2, 4], 3));
    let [sharded] = replicas(3).run(&program, [("x", &x)], ["w@GRAD"]).unwrap();
    assert_eq!(tensor_mismatch(&sharded, &run_all(&program, &[("x", &x)], ["w@GRAD"])[0][0], 1e-6), None);
}

#[test]
fn the_gradient_check_finds_a_wrong_gradient_of_an_op() {
    let x = ragged(2, &[3, 2], 3);
    let check =
        |error| GradientCheck::new(Backward::new("total").also("x")).run(&recurrent(ScaleRows { error }), [("x", &x)]);
    check(1.0).unwrap();
    assert_eq!(check(1.05).unwrap_err().kind(), ErrorKind::Gradient);
}

#[test]
fn a_whole_op_sees_offsets_and_is_checked_in_f64() {
    let program = build(|g| {
        let x = g.input("x", "f32[docs/seqs/steps]");
        (products(x, 1.0) + products(x, 10.0)).named("out").sum().named("total");
    });
    let x = vector([2.0, 3.0, 0.5]).with_lengths([2, 0, 1]).unwrap().with_lengths([1, 2]).unwrap();
    expect(&program, &[("x", &x)], [("out", &[66.0, 11.0, 5.5])]);
    assert!(GradientCheck::new(Backward::new("total").also("x")).run(&program, [("x", &x)]).unwrap() < 1e-8);
    assert_eq!(replicas(2).run(&program, [("x", &x)], ["out"]).unwrap_err().kind(), ErrorKind::Shard);
}

#[test]
fn an_error_or_a_panic_fails_the_run_and_changes_nothing() {
    let mut program = build(|g| {
        let x = g.input("x", "f32[seqs/steps]") * g.parameter("w", [], Init::Constant(1.0));
        products(x, 1.0).sum().named("loss");
    });
    Sgd::new(0.01).minimize(&mut program, "loss").unwrap();
    let x = |last: f32| vector([2.0, last]).with_lengths([2]).unwrap();
    for (bad, cause) in
        [(0.0, "products: a number is zero"), (-1.0, "products: the kernel panicked: a number is negative")]
    {
        assert_eq!(failure(&program, &[("x", &x(bad))], "loss"), cause);
        for mut executor in executors() {
            executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
            let error = executor.run(&program, [("x", &x(bad))], ["loss"]).unwrap_err();
            assert_eq!((error.kind(), error.location().unwrap().file()), (ErrorKind::Run, file!()));
            assert_eq!(executor.run(&program, [("x", &x(3.0))], ["loss"]).unwrap(), [Tensor::scalar(6f32)]);
        }
    }
}

#[test]
fn files_find_ops_by_name_and_attributes() {
    let program = build(|g| _ = g.custom::<1>(Claims("not.yet", &["f32[2]"], 0), [])[0].named("y"));
    let bytes = Model::new(&program, &Scope::new()).to_bytes().unwrap();
    let json = serde_json::to_string(&program).unwrap();
    let errors = [Model::from_bytes(&bytes).unwrap_err(), Program::parse(&program.to_string()).unwrap_err()];
    for error in errors {
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains("`not.yet` is not registered"),
            "{error}"
        );
    }
    assert!(serde_json::from_str::<Program>(&json).unwrap_err().to_string().contains("`not.yet` is not registered"));
    register(Claims("not.yet", &["f32[2]"], 0));
    expect(&Model::from_bytes(&bytes).unwrap().program, &[], [("y", &[0.0, 0.0])]);

    let program = build(|g| _ = products(g.input("x", "f32[a/b]"), 7.0).named("y"));
    let error = Program::parse(&program.to_string().replace('7', "8")).unwrap_err().to_string();
    assert!(error.contains("`products` with the attributes \"factor \\\"8\\\"\" is not registered"), "{error}");
    let error = onnx::to_bytes(&Model::new(&program, &Scope::new())).unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("products"), "{error}");
}

#[test]
fn bad_ops_are_refused() {
    let claims = |op: Claims| refusal(|g| _ = g.custom::<1>(op, [g.input("x", "f32[n, 2]")]));
    let mut without_gradient =
        build(|g| _ = g.custom::<1>(Claims("op", &["f32[]"], 0), [g.parameter("w", [], Init::Zeros)])[0].named("y"));
    let errors = [
        refusal(|g| _ = g.custom::<2>(SCALE_ROWS, [g.input("x", [2])])),
        claims(Claims("an op", &["f32[]"], 0)),
        claims(Claims("op", &[], 0)),
        claims(Claims("op", &["f32[]", "f32[]"], 0)),
        claims(Claims("op", &["f32[m]"], 0)),
        claims(Claims("op", &["f32[2]"], 1)),
        claims(Claims("op", &["f32[n]"], 2)),
        refusal(|g| _ = g.dynamic_rnn(|rnn| rnn.output(products(rnn.step_input(g.input("x", "f32[a/b/c]")), 1.0)))),
        append_backward(&mut without_gradient, "y").unwrap_err().to_string().lines().next().unwrap().to_owned(),
    ];
    insta::assert_snapshot!(errors.join("\n"));
}

#[test]
fn a_custom_gradient_replaces_the_derived_one_and_is_saved() {
    let program = build(|g| {
        let (x, w) = (g.input("x", [3]), parameter(g, "w", vector([1.0, 2.0, 3.0])));
        let rounded = g.custom_gradient(x, (x * w).round(), |dy| x.abs().less(1.0).select(dy, 0.0));
        (rounded * rounded).sum().named("loss");
    });
    let loaded = Model::from_bytes(&Model::new(&program.pruned(["loss"]).unwrap(), &Scope::new()).to_bytes().unwrap());
    for program in [program, loaded.unwrap().program] {
        let program = differentiated(program, Backward::new("loss").also("x"));
        let expected = [("loss", &[41.0][..]), ("x@GRAD", &[2.0, -4.0, 0.0]), ("w@GRAD", &[0.0; 3])];
        expect(&program, &[("x", &vector([0.7, -0.9, 2.0]))], expected);
    }
}

#[test]
fn a_custom_gradient_does_not_split_a_fused_region() {
    let program = build(|g| {
        let x = g.input("x", [2]);
        g.recompute(|| g.custom_gradient(x, x.tanh(), |dy| dy)).exp().named("y");
    });
    assert_eq!(program.optimized_diagram(["y"]).unwrap().to_string().matches("fused").count(), 1);
}

#[test]
fn custom_gradients_work_in_loops_and_to_second_order() {
    fn product<'g>(x: Var<'g>, w: Var<'g>) -> Var<'g> {
        let rule = |[dy, dz]: [Var<'g>; 2]| [dy.matmul(w.t()) + dz * x.cos(), x.t().matmul(dy)];
        let [y, z] = x.guard().custom_gradient([x, w], [x.matmul(w), x.sin()], rule);
        y + z
    }
    let mut program = build(|g| {
        let (x, w) = (g.input("x", "f32[seqs/steps, 2]"), parameter(g, "w", random(1, [2, 2])));
        let last = g.dynamic_rnn(|rnn| {
            let h = rnn.memory([2]);
            h.update(product(rnn.step_input(x) + h.previous(), w).tanh());
            h.last()
        });
        let round = |[h, count]: [_; 2]| ([product(h, w) * 0.5, count + 1.0], h);
        g.while_loop([last, g.fill([], 0.0)], |[_, count]| count.less(2.0), round).0[0].named("out");
    });
    let x = ragged(2, &[2, 0, 3], 2);
    check_gradients(&program, &[("x", &x)]);

    program = build(|g| {
        _ = product(g.input("x", "f32[seqs/steps, 2]"), parameter(g, "w", random(1, [2, 2]))).tanh().sum().named("y")
    });
    append_backward(&mut program, "y").unwrap();
    program.guard(|g| _ = g.var("w@GRAD").tanh().named("out")).unwrap();
    check_gradients(&program, &[("x", &x)]);
}

#[test]
fn a_rule_can_compute_sizes_and_runs_only_in_the_backward_pass() {
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 2]");
        let weights = g.input("weights", "f32[seqs/steps, 2]");
        let first = |x| Var::sequence_slice(x, 0.0, 1.0).sequence_pool(Pool::Sum);
        g.custom_gradient(x, x, |dy| first(dy * weights).sequence_expand_as(x)).sum().named("loss");
    });
    let x = Tensor::new([2, 2], [1f32, 2.0, 3.0, 4.0]).unwrap().with_lengths([2]).unwrap();
    assert_eq!(Executor::new().run(&program, [("x", &x)], ["loss"]).unwrap(), [Tensor::scalar(10f32)]);
    let twice =
        differentiated(differentiated(program, Backward::new("loss").also("x")), Backward::new("loss").also("x"));
    expect(
        &twice,
        &[("x", &x), ("weights", &x)],
        [("x@GRAD", &[1.0, 2.0, 1.0, 2.0]), ("x@GRAD2", &[1.0, 2.0, 1.0, 2.0])],
    );
}

#[test]
fn the_gradient_check_finds_a_wrong_rule() {
    let program = build(|g| {
        let w = parameter(g, "w", vector([0.5]));
        g.custom_gradient(w, w.sin(), |dy| dy * w.sin()).named("y");
    });
    assert_eq!(GradientCheck::new("y").run(&program, NO_FEEDS).unwrap_err().kind(), ErrorKind::Gradient);
}

#[test]
fn bad_rules_are_refused() {
    let with = |rule: fn(Var<'_>) -> Var<'_>| {
        refusal(|g| {
            g.dynamic_rnn(|rnn| {
                let x = rnn.step_input(g.input("x", "f32[seqs/steps, 2]"));
                rnn.output(g.custom_gradient(x, x, rule))
            });
        })
    };
    assert_eq!(with(|dy| dy.sum_axis(1)), "custom_gradient: a gradient must have the type of its input");
    for rule in [(|dy| dy / dy.abs().sum()) as fn(Var<'_>) -> Var<'_>, |dy| dy.softmax(0)] {
        assert!(with(rule).contains("must treat each sequence apart"));
    }
    let counts = refusal(|g| _ = g.custom_gradient(vec![g.input("x", [1])], g.var("x"), |_| Vec::new()));
    assert_eq!(counts, "custom_gradient: there are 1 inputs, but 0 gradients");
    let leak = refusal(|g| {
        let (x, mut leaked) = (g.input("x", [1]), None);
        g.custom_gradient(x, x, |dy| *leaked.insert(dy));
        leaked.unwrap().exp();
    });
    assert!(leak.contains("used outside"), "{leak}");
}

#[test]
fn an_unknown_onnx_op_can_be_bound_to_a_custom_op() {
    let parts = [
        input("x", 1, "n 2"),
        stored("w", vector([2.0, 3.0])),
        node("y squares = own.Scale x w _", &[int("error", 1)]),
        node("total = ReduceSum y", &[int("keepdims", 0)]),
    ];
    let bytes = model(&parts);
    assert!(onnx::from_bytes(&bytes).unwrap_err().to_string().contains("the op Scale of own"));
    let import = onnx::Import::new().bind_op("own.Scale", |node| {
        assert!(node.inputs()[2].is_none() && node.floats("error").is_none());
        let op = ScaleRows { error: node.integers("error").unwrap()[0] as f64 };
        Ok(node.guard().custom::<2>(op, [node.input(0)?, node.input(1)?]).to_vec())
    });
    register(SCALE_ROWS);
    let program = differentiated(import.from_bytes(&bytes).unwrap().program, "total");
    let x = Tensor::new([1, 2], [5f32, 7.0]).unwrap();
    expect(&program, &[("x", &x)], [("y", &[10.0, 21.0]), ("w@GRAD", &[5.0, 7.0])]);
}
