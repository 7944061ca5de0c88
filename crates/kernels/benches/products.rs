//! The rate of the matrix product on one thread, with its operands as warm as they fit.
//!
//! `cargo bench -p rillgraph-kernels`, with `RILLGRAPH_ISA` set for a lower instruction set.

use std::time::{Duration, Instant};

use rillgraph_kernels::matmul::{Operand, Right, Scratch, Sink, matmul, pack, packed_width};
use rillgraph_kernels::{AlignedBytes, Isa, View};

/// Rows, depth and columns, with the layout: `T` for a transposed operand, `P` for a packed one.
const CASES: [([usize; 3], &str); 16] = [
    ([4, 128, 512], "NP"),
    ([15, 128, 512], "NP"),
    ([30, 128, 512], "NP"),
    ([30, 512, 128], "NP"),
    ([29, 117, 468], "NP"),
    ([900, 128, 512], "NN"),
    ([900, 512, 128], "NT"),
    ([550, 512, 256], "NT"),
    ([128, 900, 512], "TN"),
    ([117, 900, 468], "TN"),
    ([256, 550, 512], "TN"),
    ([128, 784, 512], "NN"),
    ([784, 128, 512], "TN"),
    ([128, 256, 512], "NT"),
    ([512, 384, 1536], "NP"),
    ([1024, 1024, 1024], "NN"),
];

fn floats(count: usize) -> AlignedBytes {
    let mut bytes = AlignedBytes::zeroed(count * size_of::<f32>());
    bytemuck::cast_slice_mut(&mut bytes).fill(0.5f32);
    bytes
}

fn operand(data: &[u8], [rows, cols]: [usize; 2], transposed: bool) -> Operand<'_> {
    let stored = if transposed { [cols, rows] } else { [rows, cols] };
    Operand::new(View::new(bytemuck::cast_slice(data), stored), transposed)
}

fn main() -> Result<(), rillgraph_kernels::UnknownIsa> {
    let (isa, mut scratch) = (Isa::at_most(std::env::var("RILLGRAPH_ISA").ok().as_deref())?, Scratch::default());
    println!("{:>18} {:>7} GFLOP/s with {}, in the fastest call", "shape", "layout", isa.name());
    for ([m, k, n], layout) in CASES {
        let [a, b, mut c, mut packed] = [m * k, k * n, m * n, k * packed_width(n)].map(floats);
        let (a, b) = (operand(&a, [m, k], layout.starts_with('T')), operand(&b, [k, n], layout.ends_with('T')));
        pack(isa, b, bytemuck::cast_slice_mut(&mut packed));
        let b =
            if layout.ends_with('P') { Right::Packed(bytemuck::cast_slice(&packed), [k, n]) } else { Right::Plain(b) };
        let (started, mut times) = (Instant::now(), Vec::new());
        while started.elapsed() < Duration::from_millis(150) {
            let started = Instant::now();
            matmul(isa, a, b, Sink::Matrix(View::new_mut(bytemuck::cast_slice_mut(&mut c), [m, n])), &mut scratch);
            times.push(started.elapsed());
        }
        times.sort();
        let rate = (2 * m * k * n) as f64 / times[0].as_nanos() as f64;
        println!("{:>18} {layout:>7} {rate:>7.1}", format!("{m} x {k} x {n}"));
    }
    Ok(())
}
