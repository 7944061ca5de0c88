//! `--precision` on `run`, `convert` and `train`.

mod folder;

use rillgraph::formats::{Model, load_tensors, save_tensors};
use rillgraph::nn::Fc;
use rillgraph::{DType, Tensor};

use self::folder::Folder;

impl Folder {
    /// What a command writes to standard error.
    #[track_caller]
    fn said(&self, line: &str, status: i32) -> String {
        let [_, errors] = self.printed(self.command(line), status);
        errors
    }
}

const TRAIN: &str = "train model.rill --data rows.csv --columns x=a,b --loss cross-entropy --lr 0.02 --epochs 4";

/// A model whose first weight is too small to be narrow, with feeds and data.
fn classifier() -> Folder {
    let folder = Folder::new(|g| {
        let first = Fc::new(96).name("first").apply(g.input("x", "f32[n, 2]")).tanh();
        let body = Fc::new(160).name("body").apply(first).tanh();
        Fc::new(2).name("head").apply(body).named("logits");
    });
    let x = Tensor::new([3, 2], [1f32, 2., -3., 0.5, 0., 4.]).unwrap();
    save_tensors(folder.path("feeds.npz"), &[("x", x)].into_iter().collect()).unwrap();
    let row = |n: usize| format!("{}.5,{}.25,{}\n", n % 7, n % 5, usize::from(n % 7 >= n % 5));
    folder.write("rows.csv", &("a,b,label\n".to_owned() + &String::from_iter((0..70).map(row))));
    folder
}

#[track_caller]
fn logits(folder: &Folder, model_and_options: &str) -> Vec<f32> {
    folder.said(&format!("run {model_and_options} --feed feeds.npz --out out.npz"), 0);
    load_tensors(folder.path("out.npz")).unwrap().get("logits").unwrap().as_slice().unwrap().to_vec()
}

fn weight(folder: &Folder, model: &str, name: &str) -> Tensor {
    Model::load(folder.path(model)).unwrap().scope.get(name).unwrap().clone()
}

#[test]
fn a_converted_model_is_smaller_and_runs_as_the_option_does() {
    let folder = classifier();
    folder.said(&format!("{TRAIN} --out wide.rill"), 0);
    let size = |name| std::fs::metadata(folder.path(name)).unwrap().len() as f64;
    let exact = logits(&folder, "wide.rill");
    for (precision, share, tolerance) in [("bf16", 0.56, 0.02), ("int8", 0.35, 0.05), ("int4", 0.25, 0.5)] {
        let text = folder.said(&format!("convert wide.rill narrow.rill --precision {precision}"), 0);
        assert!(text.contains(&format!("{precision}: 2 of 3 weights\n  unchanged (too small): first.w")), "{text}");
        assert!(size("narrow.rill") < share * size("wide.rill"));
        let narrow = logits(&folder, "narrow.rill");
        assert_eq!(narrow, logits(&folder, &format!("wide.rill --precision {precision} --threads 2")));
        assert!(narrow != exact && narrow.iter().zip(&exact).all(|(a, b)| (a - b).abs() < tolerance), "{narrow:?}");
    }
    assert_eq!(logits(&folder, "wide.rill --precision int4 --keep-f32 body --keep-f32 h*.w"), exact);
}

#[test]
fn the_report_names_outputs_and_weights() {
    let text = classifier().said("run model.rill --feed feeds.npz --precision int8 --precision-report", 0);
    let ends = ["  output", "  logits", "  body.w", "  head.w"];
    assert!(ends.iter().all(|end| text.lines().any(|line| line.ends_with(end))), "{text}");
}

#[test]
fn training_quantises_only_frozen_weights() {
    let folder = classifier();
    folder.said("convert model.rill base.rill --precision int8", 0);
    let options = "--precision int8 --freeze body --checkpoint state.rill --resume --out tuned.rill";
    let text = folder.said(&format!("{TRAIN} {options}"), 0);
    assert!(text.contains("int8: 1 of 3 weights\n  unchanged (trained): first.w, head.w"), "{text}");
    assert_eq!(weight(&folder, "tuned.rill", "body.w"), weight(&folder, "base.rill", "body.w"));
    assert_eq!(weight(&folder, "tuned.rill", "head.w").dtype(), DType::F32);
    let tuned = logits(&folder, "tuned.rill");
    assert!(tuned[0] > tuned[1] && tuned[4] > tuned[5], "{tuned:?}");

    folder.said(&format!("{TRAIN} {options}"), 0);
    assert_eq!(logits(&folder, "tuned.rill"), tuned);
    let text = folder.said(&format!("{TRAIN} {}", options.replace("int8", "int4")), 1);
    assert!(text.contains("was made with --precision"), "{text}");

    folder.said(&format!("{TRAIN} --precision bf16 --out tuned.onnx"), 0);
    folder.said("convert tuned.onnx tuned.rill", 0);
    assert_eq!(weight(&folder, "tuned.rill", "body.w").dtype(), DType::F32);
}

#[test]
fn mistakes_have_their_status_and_cause() {
    let folder = classifier();
    for (line, status, cause) in [
        ("run model.rill --precision fp8", 2, "unknown precision `fp8`"),
        ("run model.rill --feed feeds.npz --keep-f32 head", 1, "--keep-f32 needs a --precision"),
        ("run model.rill --feed feeds.npz --precision-report", 1, "--precision-report needs a --precision"),
        ("run model.rill --feed feeds.npz --precision int8 --keep-f32 haed", 1, "did you mean `head`"),
        ("convert model.rill ./model.rill --precision bf16", 1, "would lose its f32 weights"),
        ("convert model.rill model.onnx --precision int8", 1, "only a .rill file"),
        (&format!("{TRAIN} --precision int8 --freeze body --out model.rill"), 1, "would overwrite"),
        (&format!("{TRAIN} --precision int8 --freeze body --out model.onnx"), 1, "no ONNX form"),
    ] {
        let text = folder.said(line, status);
        assert!(text.contains(cause), "{line}: {text}");
    }
}
