//! Reading the nodes of a program, and users' own passes.

use rillgraph::extend::Site;
use rillgraph::nn::{Recurrent, fc};
use rillgraph::optim::{Optimizer, Sgd};
use rillgraph::{Backward, DType, ErrorKind, Executor, Init, Interpreter, Program, Tensor, Var};

use crate::ops::{OPS, program_of};
use crate::parsing::with_every_statement;
use crate::support::{Feeds, build, check_gradients, differentiated, ragged, random, run_all, tensor_mismatch, vector};

/// Checks that the program gives the same results once it has been parsed from its text, rewritten by a pass that
/// rebuilds each node, or called by another program.
#[track_caller]
pub(crate) fn check_copies(program: &Program, feeds: Feeds<'_>, fetches: &[&str]) {
    let parsed = Program::parse(&format!("{program:#}")).unwrap();
    let mut rewritten = program.clone();
    rewritten.rewrite(|site| Some(site.apply(site.operands()))).unwrap();
    let run = |program: &Program| Interpreter::new().run(program, feeds.iter().copied(), fetches).unwrap();
    let expected = run(program);
    for copy in [parsed, rewritten] {
        assert_eq!(run(&copy), expected, "{program}\n{copy}");
    }

    // A call draws other numbers, and declares only the state that its outputs need.
    let is_input = |name: &str| program.inputs().any(|input| input.0 == name);
    if program.type_of("@random").is_err() && feeds.iter().all(|feed| is_input(feed.0)) {
        let seed = format!("{program:#}").lines().find_map(|line| line.strip_prefix("  seed ")?.parse().ok());
        let mut caller = Program::with_seed(seed.unwrap());
        let built = caller.guard(|g| {
            let arguments = Vec::from_iter(program.inputs().map(|(name, ty)| (name, g.input(name, ty))));
            let results = g.call(program, arguments, fetches.iter().copied());
            Vec::from_iter(results.into_iter().map(Var::handle))
        });
        let handles = built.unwrap_or_else(|error| panic!("{error}\n{program}"));
        caller.verify().unwrap();
        let results = Interpreter::new().run(&caller, feeds.iter().copied(), handles).unwrap();
        assert_eq!(results, expected, "{program}\n{caller}");
    }
}

fn tagger() -> Program {
    build(|g| {
        let hidden = Recurrent::gru(3).name("gru").apply(g.input("x", "f32[seqs/steps, 2]")).steps;
        fc(hidden, 2).relu().named("out");
    })
}

#[test]
fn nodes_show_their_ops_operands_and_origins() {
    let line = line!() + 4;
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 2]");
        let u = g.parameter("u", [2, 2], Init::Xavier);
        let y = g.name_scope("cell", || g.dynamic_rnn(|rnn| rnn.output(rnn.step_input(x).matmul(u))));
        (y.softmax(1).named("y") * g.constant(&vector([1.0, 2.0]))).named("z");
    });
    let nodes = Vec::from_iter(program.nodes());
    let ops = Vec::from_iter(nodes.iter().map(|node| node.op()));
    assert_eq!(ops, ["scan", "matmul", "softmax", "constant", "broadcast", "mul"]);

    let [scan, matmul, softmax, constant, ..] = &nodes[..] else { unreachable!() };
    assert_eq!((scan.attributes(), softmax.attributes()), ("seqs/steps".into(), "axis=1".into()));
    assert_eq!((matmul.location().file(), matmul.location().line(), matmul.scope()), (file!(), line, Some("cell")));
    assert_eq!((matmul.parent().unwrap().op(), softmax.parent().is_none()), ("scan".into(), true));
    let [step, weight] = &matmul.operands()[..] else { unreachable!() };
    assert_eq!((step.name(), step.ty().to_string(), step.producer().is_none()), (None, "f32[active, 2]".into(), true));
    assert_eq!((weight.name(), weight), (Some("u"), &scan.operands()[1]));
    assert_eq!(softmax.operands(), scan.results());
    assert_eq!(softmax.results()[0].name(), Some("y"));
    assert_eq!(constant.results()[0].constant(), Some(&vector([1.0, 2.0])));
}

#[test]
fn every_op_and_its_gradient_can_be_parsed_rewritten_and_called() {
    let (a, b) = (ragged(1, &[2, 0, 3], 6), ragged(2, &[2, 0, 3], 6));
    for &(_, op) in OPS {
        let mut program = program_of(op, DType::F32).unwrap();
        program.guard(|g| _ = g.var("out").sum().named("loss")).unwrap();
        check_copies(
            &differentiated(program, Backward::new("loss").also("a")),
            &[("a", &a), ("b", &b)],
            &["out", "a@GRAD"],
        );
    }
}

#[test]
fn the_gradient_of_nested_loops_can_be_called() {
    let program = build(|g| {
        let inner = |y| g.while_loop(y, |y| Var::sum(y).less(4.0), |y| (y.exp(), y)).0;
        let (y, _) = g.while_loop(g.input("x", [2]), |y| y.sum().less(9.0), |y| (inner(y) * 1.5, y));
        y.sum().named("loss");
    });
    check_copies(&differentiated(program, Backward::new("loss").also("x")), &[("x", &vector([0.1, 0.2]))], &["x@GRAD"]);
}

#[test]
fn a_pass_that_does_nothing_keeps_names_handles_and_updates() {
    let mut program = with_every_statement();
    let handle = program.guard(|g| (g.var("loss") + 1.0).handle()).unwrap();
    let mut rewritten = program.clone();
    rewritten.rewrite(|_| None).unwrap();
    assert!(rewritten.trainable().eq(program.trainable()));
    assert_eq!(rewritten.outputs(), program.outputs());
    assert_eq!(rewritten.without_optimizer().unwrap().outputs(), program.without_optimizer().unwrap().outputs());
    let x = ragged(1, &[4, 0, 3], 2);
    let [own, other] = [program, rewritten].map(|program| {
        let mut executor = Executor::new();
        Vec::from_iter((0..3).map(|_| executor.run(&program, [("x", &x)], [handle]).unwrap()))
    });
    assert_eq!(own, other);
}

#[test]
fn a_pass_reaches_into_loops_and_can_add_parameters_and_draws() {
    let mut program = tagger();
    let mut count = 0;
    let rewritten = program.rewrite(|site| {
        (site.node().op() == "matmul" && site.node().parent().is_some()).then(|| {
            count += 1;
            let gain = site.guard().parameter(&format!("gain{count}"), [], Init::Constant(0.5));
            vec![site.apply(site.operands())[0].dropout(0.25) * gain]
        })
    });
    rewritten.unwrap();
    assert!(count > 0 && program.trainable().any(|name| name == "gain1"));
    check_gradients(&program, &[("x", &ragged(1, &[3, 0, 2], 2))]);
}

#[test]
fn a_pass_reaches_into_branches_and_keeps_state() {
    let mut program = build(|g| {
        let x = g.input("x", [2]);
        let (y, _) =
            g.while_loop(x, |y| y.sum().less(10.0), |y| (g.cond(y.sum().less(4.0), || y.exp(), || y + 9.0), y));
        y.abs().named("y");
    });
    let rewritten = program.rewrite(|site| match site.node().op().as_str() {
        "exp" => Some(vec![site.operands()[0] * 2.0]),
        "abs" => {
            let (g, y) = (site.guard(), site.operands()[0]);
            let runs = g.state("runs", [], Init::Zeros);
            g.assign(runs, runs + 1.0);
            Some(vec![y + runs])
        }
        _ => None,
    });
    rewritten.unwrap();
    let mut executor = Executor::new();
    for expected in [11.0, 12.0] {
        assert_eq!(executor.run(&program, [("x", &vector([1.0, 1.0]))], ["y"]).unwrap(), [vector([expected; 2])]);
    }
}

#[test]
fn named_values_are_replaced_for_all_their_readers() {
    let mut program = Program::new();
    let built = program.guard(|g| {
        let (x, total) = (g.input("x", [1]), g.state("total", [1], Init::Constant(1.0)));
        g.assign(total, total + x);
        (g.cond(g.training(), || total, || x).named("chosen") + x).named("y");
        x.handle()
    });
    let before = program.to_string();
    let error = program.replace_values(|name, value| (name == "chosen").then(|| value.sum())).unwrap_err();
    assert!(
        error.to_string().starts_with("cannot replace `chosen`: it is f32[1], but the pass gives f32[]"),
        "{error}"
    );
    assert_eq!((error.location().unwrap().file(), program.to_string()), (file!(), before));

    program.replace_values(|name, value| (name != "y").then(|| value * 2.0)).unwrap();
    let results = Executor::new().run(&program, [(built.unwrap(), &vector([3.0]))], ["x", "total", "chosen", "y"]);
    assert_eq!(results.unwrap(), [3.0, 8.0, 4.0, 10.0].map(|x| vector([x])));
}

#[test]
fn a_rewritten_program_can_be_trained() {
    let mut program = build(|g| _ = fc(g.input("x", "f32[n, 2]"), 1).relu().sum().named("loss"));
    program.rewrite(|site| (site.node().op() == "relu").then(|| vec![site.operands()[0].tanh()])).unwrap();
    let mut expected = build(|g| _ = fc(g.input("x", "f32[n, 2]"), 1).tanh().sum().named("loss"));
    for program in [&mut program, &mut expected] {
        Sgd::new(0.1).minimize(program, "loss").unwrap();
    }
    assert_eq!(program.to_string(), expected.to_string());
    let feeds = [("x", &random(1, [3, 2]))];
    assert_eq!(
        tensor_mismatch(&run_all(&program, &feeds, ["loss"])[0][0], &run_all(&expected, &feeds, ["loss"])[0][0], 0.0),
        None
    );
}

#[test]
fn a_wrong_replacement_names_the_node_and_changes_nothing() {
    type Pass = for<'g> fn(&Site<'_, 'g>) -> Vec<Var<'g>>;
    let cases: [(&str, Pass, ErrorKind, &str); 6] = [
        (
            "relu",
            |site| vec![site.operands()[0].sum()],
            ErrorKind::Type,
            "cannot replace relu: its result `out` is f32[seqs/steps, 2], but the pass gives f32[]",
        ),
        (
            "relu",
            |site| vec![site.operands()[0].cast(DType::F64)],
            ErrorKind::Type,
            "but the pass gives f64[seqs/steps, 2]",
        ),
        ("relu", |_| Vec::new(), ErrorKind::Type, "cannot replace relu: it has 1 results, but the pass gives 0"),
        (
            "relu",
            |site| vec![site.operands()[0].matmul(site.operands()[0].sum())],
            ErrorKind::Type,
            "while rewriting relu at tests/core/rewriting.rs",
        ),
        ("relu", |site| vec![site.operands()[0].named("out")], ErrorKind::Name, "`out` is already taken"),
        ("tanh", |site| vec![site.operands()[0].softmax(0)], ErrorKind::Build, "must treat each sequence apart"),
    ];
    for (op, pass, kind, cause) in cases {
        let mut program = tagger();
        let error = program.rewrite(|site| (site.node().op() == op).then(|| pass(site))).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
        assert_eq!(error.location().unwrap().file(), file!());
        assert_eq!(program.to_string(), tagger().to_string());
    }
}

#[test]
fn a_pass_cannot_leave_a_size_undefined() {
    let mut program = build(|g| _ = g.input("x", "f32[seqs/steps]").sequence_slice(1.0, 2.0).named("y"));
    let error = program.rewrite(|site| {
        (site.node().op() == "sequences").then(|| vec![site.guard().fill(site.node().results()[0].ty(), 0.0)])
    });
    assert!(error.unwrap_err().to_string().contains("no input gives the size seqs/slice#0"));
    let x = Tensor::new([3], [1f32, 2.0, 3.0]).unwrap().with_lengths([3]).unwrap();
    assert_eq!(run_all(&program, &[("x", &x)], ["y"])[0][0].shape(), [2]);
}

#[test]
fn a_value_cannot_be_replaced_once_gradients_pass_through_it() {
    let mut program = build(|g| {
        let scaled = (g.parameter("w", [1], Init::Constant(1.0)) * g.input("x", [1])).named("scaled");
        (scaled * 2.0).sum().named("loss");
    });
    Sgd::new(1.0).minimize(&mut program, "loss").unwrap();
    let before = program.to_string();
    for refused in ["w", "scaled", "loss"] {
        let error = program.replace_values(|name, value| (name == refused).then(|| value * 3.0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Gradient);
        assert!(error.to_string().starts_with(&format!("cannot replace `{refused}`, since the gradients")), "{error}");
        assert_eq!(program.to_string(), before);
    }

    // No gradient passes through the input, and the update reads the gradient's replacement.
    program
        .replace_values(|name, value| Some(if matches!(name, "x" | "w@GRAD") { value * 3.0 } else { value }))
        .unwrap();
    let mut executor = Executor::new();
    assert_eq!(executor.run(&program, [("x", &vector([1.0]))], ["w@GRAD"]).unwrap(), [vector([18.0])]);
    assert_eq!(executor.scope().get("w").unwrap(), &vector([-17.0]));
}

#[test]
fn replacements_have_their_own_line_and_the_scope_of_the_old_node() {
    let mut program = build(|g| _ = g.name_scope("block", || g.input("x", [2]).relu()).named("y"));
    program.rewrite(|site| (site.node().op() == "relu").then(|| vec![site.operands()[0].tanh()])).unwrap();
    let line = line!() - 1;
    let origins: Vec<_> = program.nodes().map(|node| (node.scope(), node.location().line())).collect();
    assert_eq!(origins, [(Some("block"), line)]);
}
