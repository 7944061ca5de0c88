//! The time per element of region instructions on one thread, with their operands in L1.
//!
//! `cargo bench -p rillgraph-kernels`, with `RILLGRAPH_ISA` set for a lower instruction set.

use std::time::Instant;

use rillgraph_kernels::region::{Builder, Map, Scratch, ValueId, Width};
use rillgraph_kernels::{AlignedBytes, ElementKind, Isa, ReduceOp, View};

const ROWS: usize = 4;
/// Each case is applied this many times over, to amortise the overhead of the call.
const REPEATS: usize = 32;

type Case = fn(&mut Builder, [ValueId; 2], Width) -> ValueId;

const CASES: [(&str, Case); 8] = [
    ("maximum", |b, [x, y], _| b.map(Map::Max, &[x, y])),
    ("multiply, add", |b, [x, y], _| {
        let product = b.map(Map::Mul, &[x, y]);
        b.map(Map::Add, &[product, y])
    }),
    ("sum, subtract", |b, [x, y], width| {
        let sum = b.reduce(ReduceOp::Sum, x, width);
        b.map(Map::Sub, &[y, sum])
    }),
    ("divide", |b, [x, y], _| b.map(Map::Div, &[y, x])),
    ("exp", |b, [x, _], _| b.map(Map::Exp, &[x])),
    ("log", |b, [x, _], _| b.map(Map::Log, &[x])),
    ("sigmoid", |b, [x, _], _| b.map(Map::Sigmoid, &[x])),
    ("tanh", |b, [x, _], _| b.map(Map::Tanh, &[x])),
];

fn main() -> Result<(), rillgraph_kernels::UnknownIsa> {
    let isa = Isa::at_most(std::env::var("RILLGRAPH_ISA").ok().as_deref())?;
    let mut scratch = Scratch::default();
    println!("ns per element with {}, in the fastest call, at widths 10, 117 and 128", isa.name());
    for (name, case) in CASES {
        let times = [10, 117, 128].map(|cols| {
            let mut builder = Builder::default();
            let width = Width::Fixed(cols);
            let y = builder.input(ElementKind::F32, width);
            let result = (0..REPEATS).fold(y, |x, _| case(&mut builder, [x, y], width));
            builder.output(result, ElementKind::F32, width);
            let region = builder.finish();
            let mut memory = [(); 2].map(|()| AlignedBytes::zeroed(4 * ROWS * cols));
            let views = memory.each_mut().map(|bytes| View::new_mut(bytemuck::cast_slice_mut(bytes), [ROWS, cols]));
            let time = |_| {
                let started = Instant::now();
                region.run(isa, ROWS, &[], |index| views[index], &mut scratch);
                started.elapsed()
            };
            (0..20_000).map(time).min().unwrap_or_default().as_nanos() as f64 / (REPEATS * ROWS * cols) as f64
        });
        println!("{name:>14} {times:6.3?}");
    }
    Ok(())
}
