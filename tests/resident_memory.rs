//! The memory that a process keeps from the operating system. All threads add to that, so this binary has one test.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use rillgraph::precision::{Conversion, Precision};
use rillgraph::{Init, Program, Result, Scope, Tensor};

const LAYERS: usize = 32;
const WIDTH: usize = 512;

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB")).unwrap();
    1024 * kibibytes.trim().parse::<usize>().unwrap()
}

#[test]
fn a_conversion_gives_back_the_memory_of_the_f32_weights() -> Result<()> {
    // Once glibc has freed a buffer this large, it puts smaller ones on its heap.
    drop(std::hint::black_box(vec![0u8; 16 << 20]));

    let names = Vec::from_iter((0..LAYERS).map(|layer| format!("w{layer}")));
    let mut program = Program::new();
    program.guard(|g| {
        let x = g.input("x", format!("f32[n, {WIDTH}]"));
        names.iter().fold(x, |x, name| x.matmul(g.parameter(name, [WIDTH, WIDTH], Init::Xavier))).named("y");
    })?;
    let weight = || Tensor::new([WIDTH, WIDTH], vec![0.5f32; WIDTH * WIDTH]).unwrap();
    let mut scope: Scope = names.iter().map(|name| (name, weight())).collect();
    // A buffer that outlives the weights keeps the top of the heap in place.
    let later = weight();

    let before = resident_bytes();
    Conversion::new(Precision::Int8).apply(&mut program, &mut scope)?;
    let after = resident_bytes();
    let f32_bytes = LAYERS * WIDTH * WIDTH * size_of::<f32>();
    assert!(after + f32_bytes / 2 < before, "{before} bytes were resident before the conversion, and {after} after it");
    drop(later);
    Ok(())
}
