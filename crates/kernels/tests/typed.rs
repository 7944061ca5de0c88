//! Regions on every kind of element against Rust's own scalar operations, on every instruction set of this machine.

mod guard_page;

use bytemuck::Pod;
use half::{bf16, f16};
use rillgraph_kernels::region::{Builder, Map, Scratch, ValueId, Width};
use rillgraph_kernels::{ElementKind, Isa, ReduceOp, View};

trait Element: Pod {
    const KIND: ElementKind;
}

macro_rules! elements {
    ($($type:ty: $kind:ident),+) => {$(
        impl Element for $type {
            const KIND: ElementKind = ElementKind::$kind;
        }
    )+};
}

elements!(i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64);
elements!(f16: F16, bf16: BF16, f32: F32, f64: F64);

/// Runs a region on matrices with `cols` columns, once with each instruction set. The result has `out_cols`.
fn run<A: Element, B: Element>(
    inputs: &[&[A]],
    [cols, out_cols]: [usize; 2],
    body: impl Fn(&mut Builder, &[ValueId]) -> ValueId,
) -> Vec<Vec<B>> {
    let mut builder = Builder::default();
    let values = Vec::from_iter(inputs.iter().map(|_| builder.input(A::KIND, Width::Fixed(cols))));
    let y = body(&mut builder, &values);
    builder.output(y, B::KIND, Width::Fixed(out_cols));
    let region = builder.finish_for(&[]);
    let rows = inputs[0].len() / cols;
    let run_with = |isa| {
        let mut out = vec![B::zeroed(); rows * out_cols];
        let input = |x: &&[A]| (std::ptr::from_ref(bytemuck::cast_slice::<A, u8>(x)).cast_mut(), A::KIND, cols, false);
        let output = (std::ptr::from_mut(bytemuck::cast_slice_mut::<B, u8>(&mut out)), B::KIND, out_cols, true);
        let operands = Vec::from_iter(inputs.iter().map(input).chain([output]));
        let view = |index: usize| {
            let (bytes, kind, cols, is_writable) = operands[index];
            // SAFETY: the slices outlive the call, and only the output, which nothing else borrows, is written.
            unsafe { View::from_raw(bytes, kind, [rows, cols], is_writable) }
        };
        region.run(isa, rows, &[], view, &mut Scratch::default());
        out
    };
    Isa::available().map(run_with).collect()
}

/// Applies an operation, or only a conversion, to one row.
fn map<A: Element, B: Element>(op: Option<Map>, inputs: &[&[A]]) -> Vec<Vec<B>> {
    run(inputs, [inputs[0].len(); 2], |builder, x| op.map_or(x[0], |op| builder.map(op, x)))
}

/// Numbers of every magnitude, more of them near one, and the special ones.
fn samples() -> Vec<f64> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut x = vec![f64::NAN, f64::INFINITY, 0.0, 0.5, 1.0, 1.5, 2.5, 88.72, 709.7, 710.0, 1e300, 3e38];
    for range in [2.0, 12.0, 120.0, 1000.0] {
        x.extend((0..2000).map(|_| ((rng.f64() * 2.0 - 1.0) * range).exp2()));
    }
    x.extend((1..200).map(|quarter| f64::from(quarter) * std::f64::consts::FRAC_PI_2));
    x.into_iter().flat_map(|x| [x, -x]).collect()
}

/// Results below `tiny` may be flushed to zero.
fn is_close(got: f64, want: f64, relative: f64, tiny: f64) -> bool {
    got == want || (got - want).abs() <= relative * want.abs() + tiny || (got.is_nan() && want.is_nan())
}

fn check_function(op: Map, inputs: &[Vec<f64>], exact: &dyn Fn(&[f64]) -> f64) {
    let arguments = |columns: &[Vec<f64>], at: usize| [columns[0][at], columns[columns.len() - 1][at]];
    for results in map::<f64, f64>(Some(op), &Vec::from_iter(inputs.iter().map(Vec::as_slice))) {
        for (at, got) in results.into_iter().enumerate() {
            let x = arguments(inputs, at);
            assert!(
                is_close(got, exact(&x), 1e-15, f64::MIN_POSITIVE),
                "f64 {op:?}{x:?} = {got:e}, not {:e}",
                exact(&x)
            );
        }
    }
    let flushed = |&x: &f64| if (x as f32).is_subnormal() { 0.0 } else { x as f32 };
    let narrow = Vec::from_iter(inputs.iter().map(|column| Vec::from_iter(column.iter().map(flushed))));
    let widened = Vec::from_iter(narrow.iter().map(|column| Vec::from_iter(column.iter().map(|&x| f64::from(x)))));
    for results in map::<f32, f32>(Some(op), &Vec::from_iter(narrow.iter().map(Vec::as_slice))) {
        for (at, got) in results.into_iter().enumerate() {
            let x = arguments(&widened, at);
            let want = f64::from(exact(&x) as f32);
            assert!(is_close(got.into(), want, 5e-7, 1.2e-38), "f32 {op:?}{x:?} = {got:e}, not {want:e}");
        }
    }
}

#[test]
fn functions_of_one_float_are_within_a_few_units_of_the_last_place() {
    let functions = [
        (Map::Exp, f64::exp as fn(f64) -> f64),
        (Map::ExpM1, f64::exp_m1),
        (Map::Log, f64::ln),
        (Map::Ln1p, f64::ln_1p),
        (Map::Erf, libm::erf),
        (Map::Sqrt, f64::sqrt),
        (Map::Tanh, f64::tanh),
        (Map::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        (Map::Sin, f64::sin),
        (Map::Cos, f64::cos),
        (Map::Tan, f64::tan),
        (Map::Asin, f64::asin),
        (Map::Acos, f64::acos),
        (Map::Atan, f64::atan),
        (Map::Sinh, f64::sinh),
        (Map::Cosh, f64::cosh),
        (Map::Asinh, libm::asinh),
        (Map::Acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
        (Map::Atanh, libm::atanh),
        (Map::Floor, f64::floor),
        (Map::Ceil, f64::ceil),
        (Map::Round, f64::round_ties_even),
    ];
    for (op, exact) in functions {
        check_function(op, &[samples()], &|x| exact(x[0]));
    }
}

#[test]
fn so_are_functions_of_two() {
    let x = samples();
    let (specials, mut rng) = (&x[..24], fastrand::Rng::with_seed(1));
    let mut pairs = Vec::from_iter(specials.iter().flat_map(|&a| specials.iter().map(move |&b| (a, b))));
    pairs.extend(x.iter().map(|&a| (a, if rng.bool() { x[rng.usize(..8000)] } else { rng.i32(-5..6).into() })));
    let (a, b) = pairs.into_iter().unzip();
    let inputs = [a, b];
    check_function(Map::Pow, &inputs, &|x| x[0].powf(x[1]));
    check_function(Map::Atan2, &inputs, &|x| x[0].atan2(x[1]));
}

#[test]
fn halves_convert_exactly() {
    macro_rules! check {
        ($half:ty) => {
            let all = Vec::from_iter((0..=u16::MAX).map(<$half>::from_bits));
            for wide in map::<$half, f32>(None, &[&all]) {
                assert!(
                    all.iter().zip(wide).all(|(x, y)| x.to_f32().to_bits() == y.to_bits() || x.is_nan() && y.is_nan())
                );
            }
            // Each half, the tie between it and the next, and the floats on both sides of that.
            let ties = all.windows(2).map(|pair| (pair[0].to_f32() / 2.0 + pair[1].to_f32() / 2.0));
            let x = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]).chain(all.iter().map(|x| x.to_f32()));
            let x = Vec::from_iter(x.chain([65519.0, 65520.0, f32::MAX]));
            let is_same = |a: $half, b: $half| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            for narrow in map::<f32, $half>(None, &[&x]) {
                assert!(x.iter().zip(narrow).all(|(&x, y)| is_same(<$half>::from_f32(x), y)));
            }
            // A half that stays in registers is rounded all the same.
            let through = run::<f32, f32>(&[&x], [x.len(); 2], |builder, x| builder.convert(x[0], <$half>::KIND));
            for rounded in through {
                assert!(
                    x.iter().zip(rounded).all(|(&x, y)| <$half>::from_f32(x).to_f32() == y || x.is_nan() && y.is_nan())
                );
            }
        };
    }
    check!(f16);
    check!(bf16);
}

#[test]
fn numbers_convert_as_in_rust() {
    macro_rules! check {
        ($($from:ty),+) => {$(
            let edges = (0..64).flat_map(|bit| [-1, 0, 1].map(|step| (1i128 << bit) + step)).flat_map(|x| [x, -x]);
            let x = Vec::from_iter(edges.map(|x| x as $from).chain(samples().into_iter().take(300).map(|x| x as $from)));
            check!(@to x, $from: i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);
        )+};
        (@to $x:ident, $from:ty: $($to:ty),+) => {$(
            let convert = |&x: &$from| if <$to>::KIND == ElementKind::F32 { x as f64 as $to } else { x as $to };
            let want = format!("{:?}", Vec::from_iter($x.iter().map(convert)));
            for got in map::<$from, $to>(None, &[&$x]) {
                assert!(format!("{got:?}") == want, "{} to {}", stringify!($from), stringify!($to));
            }
        )+};
    }
    check!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);
}

#[test]
fn integers_wrap_and_never_trap() {
    macro_rules! check {
        ($($T:ty),+) => {$(
            let edges = [<$T>::MIN, <$T>::MAX, <$T>::MAX / 3, 0, 1, 7, (0 as $T).wrapping_sub(1), (0 as $T).wrapping_sub(7)];
            let (a, b): (Vec<$T>, Vec<$T>) = edges.iter().flat_map(|&a| edges.map(|b| (a, b))).skip(1).unzip();
            let operations = [
                (Map::Add, <$T>::wrapping_add as fn($T, $T) -> $T),
                (Map::Sub, <$T>::wrapping_sub),
                (Map::Mul, <$T>::wrapping_mul),
                (Map::Div, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
                (Map::Rem, |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
                (Map::Max, Ord::max),
                (Map::Min, Ord::min),
                (Map::Xor, |a, b| a ^ b),
                (Map::Less, |a, b| (a < b).into()),
                (Map::Equal, |a, b| (a == b).into()),
            ];
            for (op, exact) in operations {
                let want = Vec::from_iter(a.iter().zip(&b).map(|(&a, &b)| exact(a, b)));
                map::<$T, $T>(Some(op), &[&a, &b]).iter().for_each(|got| assert_eq!(*got, want, "{op:?}"));
            }
        )+};
    }
    check!(i8, i16, i32, i64, u8, u16, u32, u64);
}

#[test]
fn a_chain_on_the_totals_of_rows_reaches_every_column() {
    let x = Vec::from_iter((0..3 * 131).map(|at| at % 7 - 3));
    let want = x.chunks(131).flat_map(|row| {
        let total: i32 = row.iter().sum();
        row.iter().map(move |&x| x as f32 * (-(total * total)) as f32 * 2.0)
    });
    let want = Vec::from_iter(want);
    let results = run::<i32, f32>(&[&x], [131; 2], |builder, x| {
        let total = builder.reduce(ReduceOp::Sum, x[0], Width::Fixed(131));
        let square = builder.map(Map::Mul, &[total, total]);
        let negated = builder.map(Map::Neg, &[square]);
        let [factor, x] = [negated, x[0]].map(|value| builder.convert(value, ElementKind::F32));
        let doubled = builder.map(Map::Add, &[factor, factor]);
        builder.map(Map::Mul, &[x, doubled])
    });
    results.iter().for_each(|got| assert_eq!(*got, want));
}

#[test]
fn narrow_rows_have_the_same_bits_however_many_there_are() {
    let mut rng = fastrand::Rng::with_seed(2);
    for cols in 2..=9 {
        let x = Vec::from_iter((0..301 * cols).map(|_| rng.f32() * 8.0 - 4.0));
        let rotated_softmax = |builder: &mut Builder, x: &[ValueId]| {
            let max = builder.reduce(ReduceOp::Max, x[0], Width::Fixed(cols));
            let shifted = builder.map(Map::Sub, &[x[0], max]);
            let exp = builder.map(Map::Exp, &[shifted]);
            let total = builder.reduce(ReduceOp::Sum, exp, Width::Fixed(cols));
            let y = builder.map(Map::Div, &[exp, total]);
            let parts = [(builder.slice(y, 1, cols - 1), cols - 1), (builder.slice(y, 0, 1), 1), (total, 1)];
            builder.concat(&parts)
        };
        let together = run::<f32, f32>(&[&x], [cols, cols + 1], rotated_softmax);
        for (index, row) in x.chunks(cols).enumerate().step_by(20) {
            for (all, alone) in together.iter().zip(run::<f32, f32>(&[row], [cols, cols + 1], rotated_softmax)) {
                assert_eq!(all[index * (cols + 1)..][..=cols], alone);
                assert!((alone[..cols].iter().sum::<f32>() - 1.0).abs() < 1e-6);
            }
        }
    }
}
