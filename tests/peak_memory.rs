//! The most memory that loading and running a model holds. It counts on all threads, so this binary has one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rillgraph::formats::{Model, load_weights, onnx, save_tensors};
use rillgraph::precision::{Conversion, Precision};
use rillgraph::{Executor, Init, Predictor, Program, Result, Tensor};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Tracking;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Tracking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's obligations are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's obligations are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Tracking = Tracking;

const LAYERS: usize = 32;
const WIDTH: usize = 512;

#[test]
fn a_loaded_weight_is_held_once() -> Result<()> {
    let mut program = Program::new();
    program.guard(|g| {
        let mut x = g.input("x", format!("f32[n, {WIDTH}]"));
        for layer in 0..LAYERS {
            let w = g.parameter(&format!("w{layer}"), [WIDTH, WIDTH], Init::Constant(1.0 / WIDTH as f64));
            x = match layer % 3 {
                0 => x.matmul(w),
                1 => x.matmul(w.t()),
                _ => x.matmul(w.reshape([WIDTH, 4, WIDTH / 4]).transpose([2, 1, 0]).reshape([WIDTH, WIDTH])),
            };
        }
        x.named("y");
    })?;
    let (x, mut executor) = (Tensor::new([1, WIDTH], [1f32; WIDTH])?, Executor::new());
    let expected = executor.run(&program, [("x", &x)], ["y"])?;
    let folder = tempfile::tempdir().unwrap();
    let [rill, exported, weights] = ["m.rill", "m.onnx", "m.safetensors"].map(|name| folder.path().join(name));
    let model = Model::new(&program, executor.scope());
    model.save(&rill)?;
    onnx::save(&exported, &model)?;
    save_tensors(&weights, &model.scope)?;

    let loaders: [(&str, &dyn Fn() -> Result<Model>); 3] = [
        (".rill", &|| Model::load(&rill)),
        ("ONNX", &|| onnx::load(&exported)),
        ("safetensors", &|| Ok(Model::new(&program, &load_weights(&weights, &program)?))),
    ];
    for ((format, load), serves) in loaders.into_iter().flat_map(|loader| [(loader, false), (loader, true)]) {
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        let Model { program, scope, .. } = load()?;
        if serves {
            assert_eq!(Predictor::new(&program, &scope, ["y"])?.run([("x", &x)])?, expected);
        } else {
            let mut executor = Executor::new().with_threads(1);
            *executor.scope_mut() = scope;
            assert_eq!(executor.run(&program, [("x", &x)], ["y"])?, expected);
        }
        let ratio = (PEAK.load(Relaxed) - before) as f64 / (LAYERS * WIDTH * WIDTH * size_of::<f32>()) as f64;
        assert!(ratio < 1.2, "{format} takes {ratio} times its weights");
    }

    // On Linux, quantised weights are mapped apart from the allocator. All that it sees is then a copy.
    let (int8, int4) = if cfg!(target_os = "linux") { (0.1, 0.1) } else { (0.35, 0.24) };
    for (precision, most) in [(Precision::Bf16, 0.65), (Precision::Int8, int8), (Precision::Int4, int4)] {
        let mut narrow = model.clone();
        Conversion::new(precision).apply(&mut narrow.program, &mut narrow.scope)?;
        narrow.save(&rill)?;
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        let Model { program, scope, .. } = Model::load(&rill)?;
        Predictor::new(&program, &scope, ["y"])?.with_threads(1).run([("x", &x)])?;
        let ratio = (PEAK.load(Relaxed) - before) as f64 / (LAYERS * WIDTH * WIDTH * size_of::<f32>()) as f64;
        assert!(ratio < most, "{precision} takes {ratio} times the weights in f32");
    }
    Ok(())
}
