//! Matmul throughput on one thread with warm caches, compared with the core's peak FMA throughput.
//!
//! `cargo bench -p rillgraph-kernels`, with `RILLGRAPH_ISA` set for a lower instruction set.

use std::hint::black_box;
use std::time::{Duration, Instant};

use pulp::{Simd, WithSimd};
use rillgraph_kernels::matmul::{Operand, RightOperand, Scratch, Sink, matmul, pack, packed_width};
use rillgraph_kernels::{AlignedBytes, Isa, View};

/// Rows, depth and columns, and the layout of each operand: `N` for row-major, `T` for transposed, `P` for prepacked.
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

/// Runs multiply-adds in registers, in enough independent chains to hide their latency. It returns
/// the number of floating-point operations.
struct Peak;

impl WithSimd for Peak {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) -> usize {
        const CHAINS: usize = 12;
        const ITERATIONS: usize = 100_000;
        let (mut sums, factor) = black_box(([s.splat_f32s(0.0); CHAINS], s.splat_f32s(0.5)));
        for _ in 0..ITERATIONS {
            for sum in &mut sums {
                *sum = s.mul_add_e_f32s(*sum, factor, factor);
            }
        }
        black_box(sums);
        2 * S::F32_LANES * CHAINS * ITERATIONS
    }
}

/// The GFLOP/s of the fastest call of `work`, which returns its number of operations.
fn best_rate(mut work: impl FnMut() -> usize) -> f64 {
    let started = Instant::now();
    let mut best = 0f64;
    while started.elapsed() < Duration::from_millis(150) {
        let started = Instant::now();
        best = best.max(work() as f64 / started.elapsed().as_nanos() as f64);
    }
    best
}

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
    let isa = Isa::at_most(std::env::var("RILLGRAPH_ISA").ok().as_deref())?;
    let mut scratch = Scratch::default();
    println!("GFLOP/s with {}, in the fastest call", isa.name());
    println!("{:>18} {:>7} {:>8} {:>8} {:>6}", "shape", "layout", "matmul", "FMA peak", "share");
    for ([m, k, n], layout) in CASES {
        let [a, b, mut c, mut packed] = [m * k, k * n, m * n, k * packed_width(n)].map(floats);
        let (a, b) = (operand(&a, [m, k], layout.starts_with('T')), operand(&b, [k, n], layout.ends_with('T')));
        pack(isa, b, bytemuck::cast_slice_mut(&mut packed));
        let b = if layout.ends_with('P') {
            RightOperand::Packed(bytemuck::cast_slice(&packed), [k, n])
        } else {
            RightOperand::Unpacked(b)
        };
        let rate = best_rate(|| {
            matmul(isa, a, b, Sink::Overwrite(View::new_mut(bytemuck::cast_slice_mut(&mut c), [m, n])), &mut scratch);
            2 * m * k * n
        });
        // The clock frequency drifts, so the peak is measured again for each case.
        let peak = best_rate(|| isa.dispatch(Peak));
        let shape = format!("{m} x {k} x {n}");
        println!("{shape:>18} {layout:>7} {rate:>8.1} {peak:>8.1} {:>5.0}%", 100.0 * rate / peak);
    }
    Ok(())
}
