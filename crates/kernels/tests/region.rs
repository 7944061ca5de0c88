//! Regions and vector functions against scalar f64, on every instruction set of this machine.

mod guard_page;

use rillgraph_kernels::region::{Builder, Map, Region, Scratch, ValueId, Width};
use rillgraph_kernels::{ElementKind, FlushDenormals, Isa, ReduceOp, View, reduce_rows};

fn region(input: Width, output: Width, body: impl FnOnce(&mut Builder, ValueId) -> ValueId) -> Region {
    let mut builder = Builder::default();
    let x = builder.input(ElementKind::F32, input);
    let y = body(&mut builder, x);
    builder.output(y, ElementKind::F32, output);
    builder.finish()
}

fn run(isa: Isa, region: &Region, x: &[f32], [rows, cols]: [usize; 2], out_cols: usize) -> Vec<f32> {
    let mut y = vec![-7.0; rows * out_cols];
    let views = [View::new(x, [rows, cols]), View::new_mut(&mut y, [rows, out_cols])];
    region.run(isa, rows, &[cols], |at| views[at], &mut Scratch::default());
    y
}

#[test]
fn functions_are_accurate_over_all_floats() {
    let specials = [f32::NAN, f32::INFINITY, 0.0, 1.0, 88.72, 88.73, 87.3, f32::MAX];
    let samples = (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits()).step_by(40_009).map(f32::from_bits);
    let x: Vec<f32> = samples.chain(specials).flat_map(|x| [x, -x]).collect();
    let functions = [
        (Map::Exp, f64::exp as fn(f64) -> f64),
        (Map::ExpM1, f64::exp_m1),
        (Map::Log, f64::ln),
        (Map::Ln1p, f64::ln_1p),
        (Map::Erf, libm::erf),
        (Map::Tanh, f64::tanh),
        (Map::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
    ];
    for isa in Isa::available() {
        for (op, exact) in functions {
            let region = region(Width::Dynamic(0), Width::Dynamic(0), |b, x| b.map(op, &[x]));
            for (&x, y) in x.iter().zip(run(isa, &region, &x, [1, x.len()], x.len())) {
                let want = exact(f64::from(x));
                let close = (f64::from(y) - want).abs() <= 3e-7 * want.abs() + 1.2e-38;
                let is_ok = if (want as f32).is_finite() { close } else { y == want as f32 };
                assert!(is_ok || (y.is_nan() && want.is_nan()), "{} {op:?}({x}) = {y}", isa.name());
            }
        }
    }
}

#[test]
fn reductions_read_every_element() {
    for isa in Isa::available() {
        let [sum, max] = [ReduceOp::Sum, ReduceOp::Max]
            .map(|op| region(Width::Dynamic(0), Width::Fixed(1), |b, x| b.reduce(op, x, Width::Dynamic(0))));
        assert_eq!(run(isa, &sum, &[], [1, 0], 1), [0.0]);
        for len in 1..70 {
            for (at, planted) in (0..len).flat_map(|at| [(at, -1.0), (at, f32::NAN)]) {
                let mut x = vec![-2.0; len];
                x[at] = planted;
                let mut column = [0.0];
                reduce_rows(isa, ReduceOp::Max, View::new(&x, [len, 1]), &mut column);
                let got = [run(isa, &max, &x, [1, len], 1)[0], column[0]];
                assert_eq!(format!("{got:?}"), format!("{:?}", [planted; 2]));
                let total = run(isa, &sum, &x, [1, len], 1)[0];
                assert_eq!(total.to_string(), x.iter().sum::<f32>().to_string());
            }
        }
    }
}

#[test]
fn slices_and_concatenations_at_odd_offsets() {
    let x: Vec<f32> = (0..70 * 22).map(|n| n as f32).collect();
    let region = region(Width::Fixed(22), Width::Fixed(24), |b, x| {
        let first = b.slice(x, 0, 1);
        let rest = b.slice(x, 3, 19);
        let two = b.constant(ElementKind::F32, &2f32.to_ne_bytes());
        let twice = b.map(Map::Mul, &[rest, two]);
        let shifted = b.map(Map::Sub, &[first, twice]);
        let head = b.slice(x, 1, 2);
        b.concat(&[(first, 3), (shifted, 19), (head, 2)])
    });
    let want = x.chunks(22).flat_map(|row| {
        let shifted = row[3..].iter().map(|x| row[0] - 2.0 * x);
        [row[0]; 3].into_iter().chain(shifted).chain([row[1], row[2]])
    });
    let want: Vec<f32> = want.collect();
    for isa in Isa::available() {
        assert_eq!(run(isa, &region, &x, [70, 22], 24), want);
    }
}

#[test]
fn an_input_read_later_may_not_be_overwritten() {
    let four = Width::Fixed(4);
    assert!(region(four, four, |b, x| b.map(Map::Exp, &[x])).may_overwrite(0, 0));
    let swap = region(four, four, |b, x| {
        let halves = [(b.slice(x, 2, 2), 2), (b.slice(x, 0, 2), 2)];
        b.concat(&halves)
    });
    assert!(!swap.may_overwrite(0, 0));
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn the_denormal_mode_is_restored() {
    use std::hint::black_box;
    let halve = || black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits();
    let flush = FlushDenormals::enter();
    assert_eq!(halve(), 0);
    drop(flush);
    assert_ne!(halve(), 0);
}

#[test]
fn a_limit_lowers_the_instruction_set() {
    for isa in Isa::available() {
        assert_eq!(Isa::at_most(Some(isa.name())).unwrap().name(), isa.name());
    }
    assert!(Isa::at_most(Some("sse9")).unwrap_err().to_string().contains("sse9"));
}
