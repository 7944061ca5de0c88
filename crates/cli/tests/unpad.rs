//! `--unpad` on `run`, `show`, `convert` and `train`.

#[allow(dead_code, reason = "these tests write no text file")]
mod folder;

use rillgraph::formats::{Model, load_tensors, save_tensors};
use rillgraph::nn::fc;
use rillgraph::{DType, Tensor};

use self::folder::Folder;

const REPORT: &str = "1 of 1 matmuls with weights and 0 of 0 attentions run on real tokens alone\n";

/// A model with a result for each token and one for each sequence, and two sequences with their labels.
fn tagger() -> Folder {
    let folder = Folder::new(|g| {
        let (x, mask) = (g.input("x", "f32[batch, time, 2]"), g.input("mask", "i64[batch, time]"));
        let hidden = fc(x, 2);
        hidden.exp().named("tags");
        (hidden * mask.cast(DType::F32).unsqueeze(2)).sum_axis(1).named("logits");
    });
    let x = ("x", Tensor::new([2, 2, 2], [1f32, 2., -3., 0.5, 0., 4., 1., 1.]).unwrap());
    let mask = ("mask", Tensor::new([2, 2], [0i64, 1, 1, 1]).unwrap());
    let label = ("label", Tensor::new([2], [0i64, 1]).unwrap());
    save_tensors(folder.path("feeds.npz"), &[x.clone(), mask.clone()].into_iter().collect()).unwrap();
    save_tensors(folder.path("data.npz"), &[x, mask, label].into_iter().collect()).unwrap();
    folder
}

/// The tags that a model gives, and what the command writes to standard error.
#[track_caller]
fn tags(folder: &Folder, model_and_options: &str) -> (Vec<f32>, String) {
    let line = format!("run {model_and_options} --feed feeds.npz --fetch tags --out out.npz");
    let [_, said] = folder.printed(folder.command(&line), 0);
    (load_tensors(folder.path("out.npz")).unwrap().get("tags").unwrap().as_slice().unwrap().to_vec(), said)
}

#[test]
fn run_show_and_convert_remove_the_padding_and_report_it() {
    let folder = tagger();
    let (mut expected, _) = tags(&folder, "model.rill");
    expected[..2].fill(0.0);
    let (actual, said) = tags(&folder, "model.rill --unpad mask");
    assert!(actual == expected && said.contains(REPORT), "{actual:?} {said}");

    let [text, said] = folder.printed(folder.command("show model.rill --unpad mask"), 0);
    assert!(text.contains("f32[batch/tokens#0, 2] = matmul") && said.contains(REPORT), "{text}{said}");

    folder.printed(folder.command("convert model.rill unpadded.rill --unpad mask"), 0);
    assert_eq!(tags(&folder, "unpadded.rill").0, expected);
}

#[test]
fn training_gives_the_same_weights() {
    let folder = tagger();
    folder.printed(folder.command("convert model.rill pooled.rill --keep logits"), 0);
    let [expected, actual] = ["", " --unpad mask"].map(|option| {
        let out = format!("trained{}.rill", option.len());
        let line = format!("train pooled.rill --data data.npz --loss cross-entropy --epochs 3 --out {out}");
        let [_, said] = folder.printed(folder.command(&(line + option)), 0);
        assert_eq!(said.contains(REPORT), !option.is_empty(), "{said}");
        Model::load(folder.path(&out)).unwrap().scope.get("fc_0.w").unwrap().as_slice::<f32>().unwrap().to_vec()
    });
    assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-6), "{actual:?} {expected:?}");
}

#[test]
fn an_input_that_is_no_mask_is_refused() {
    let folder = tagger();
    let [_, said] = folder.printed(folder.command("show model.rill --unpad x"), 1);
    assert!(said.contains("the mask `x` must be `[batch, time]`"), "{said}");
}
