//! The speed of matmuls with narrow weights over those in f32, on one thread. Converting the left operand is included.
//!
//! `cargo bench -p rillgraph-kernels --bench narrow`, with `RILLGRAPH_ISA` set for a lower instruction set.

use std::time::{Duration, Instant};

use rillgraph_kernels::matmul::narrow::{Format, Layout, Matrix};
use rillgraph_kernels::matmul::{Operand, RightOperand, Scratch, Sink, matmul, matmul_bytes, pack, packed_width};
use rillgraph_kernels::quantize::Encoding;
use rillgraph_kernels::{AlignedBytes, ElementKind, Isa, View, elements, elements_mut};

/// Rows, depth and columns.
const SHAPES: [[usize; 3]; 14] = [
    [1, 128, 512],
    [1, 2048, 8192],
    [4, 576, 1536],
    [16, 2048, 8192],
    [15, 128, 512],
    [30, 128, 512],
    [48, 384, 1536],
    [60, 384, 1536],
    [900, 128, 512],
    [480, 384, 384],
    [480, 384, 1536],
    [480, 1536, 384],
    [1024, 1024, 1024],
    [512, 4096, 2048],
];
/// Each column's title and format, and for bytes their value. Pairs of small ones cannot saturate.
const FORMATS: [(&str, Format, u8); 7] = [
    ("bf16", Format::Bf16, 0),
    ("f16", Format::F16, 0),
    ("int8", Format::Encoded(Encoding::Int8), 0),
    ("int4", Format::Encoded(Encoding::Int4), 0),
    ("affine4", Format::Encoded(Encoding::Affine4 { quantizes_left: false }), 0),
    ("7 bits", Format::Bytes, 60),
    ("8 bits", Format::Bytes, 120),
];
/// As in the executor, larger weights are taken to be out of cache.
const COLD_FLOATS: usize = 32 * 1024;

fn floats(count: usize) -> AlignedBytes {
    let mut bytes = AlignedBytes::zeroed(count * size_of::<f32>());
    elements_mut(&mut bytes).fill(0.5f32);
    bytes
}

fn packed(isa: Isa, format: Format, shape @ [depth, cols]: [usize; 2], byte: u8) -> AlignedBytes {
    let layout = Layout { format, shape, is_transposed: true };
    let mut stored = floats(depth * cols);
    if format == Format::Bytes {
        stored.fill(byte);
    }
    let mut packed = floats(layout.packed_words(cols));
    layout.pack(isa, &stored, 0..cols, elements_mut(&mut packed));
    packed
}

fn main() -> Result<(), rillgraph_kernels::UnknownIsa> {
    let isa = Isa::at_most(std::env::var("RILLGRAPH_ISA").ok().as_deref())?;
    let scratch = &mut Scratch::default();
    println!("GFLOP/s in f32 with {}, and the other speeds over that, in the fastest of interleaved calls", isa.name());
    println!("{:>18} {:>7}{}", "shape", "f32", FORMATS.map(|(title, ..)| format!("{title:>8}")).concat());
    for [m, k, n] in SHAPES {
        let [mut a, b, mut c, mut wide] = [m * k, k * n, m * n, k * packed_width(n)].map(floats);
        pack(isa, Operand::new(View::new(elements(&b), [k, n]), false), elements_mut(&mut wide));
        let narrow = FORMATS.map(|(_, format, byte)| packed(isa, format, [k, n], byte));

        let mut run = |contestant: usize| {
            let right = match contestant.checked_sub(1) {
                None if k * n < COLD_FLOATS => RightOperand::Packed(elements(&wide), [k, n]),
                None => RightOperand::PackedCold(elements(&wide), [k, n]),
                Some(index) => {
                    let format = FORMATS[index].1;
                    let weights = Matrix::new(format, [k, n], elements(&narrow[index])).allowing_bf16(true);
                    if format == Format::Bytes {
                        // SAFETY: both buffers are aligned, and nothing else uses them during the call.
                        let [a, c] = unsafe {
                            [
                                View::from_raw(&mut *a, ElementKind::U8, [m, k], false),
                                View::from_raw(&mut *c, ElementKind::I32, [m, n], true),
                            ]
                        };
                        return matmul_bytes(isa, a, weights, Sink::Overwrite(c), scratch);
                    }
                    RightOperand::Narrow(weights)
                }
            };
            let sink = Sink::Overwrite(View::new_mut(elements_mut(&mut c), [m, n]));
            matmul(isa, Operand::new(View::new(elements(&a), [m, k]), false), right, sink, scratch);
        };
        let mut best = [Duration::MAX; FORMATS.len() + 1];
        let started = Instant::now();
        for _ in (0..).take_while(|&round| round < 3 || started.elapsed() < Duration::from_millis(600)) {
            for (contestant, best) in best.iter_mut().enumerate() {
                for _ in 0..2 {
                    let started = Instant::now();
                    run(contestant);
                    *best = started.elapsed().min(*best);
                }
            }
        }
        let ratios =
            String::from_iter(best[1..].iter().map(|&time| format!("{:>8.2}", best[0].div_duration_f64(time))));
        let rate = (2 * m * k * n) as f64 / best[0].as_nanos() as f64;
        println!("{:>18} {rate:>7.1}{ratios}", format!("{m} x {k} x {n}"));
    }
    Ok(())
}
