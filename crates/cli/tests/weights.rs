//! What `train` says about a model's weights, and its warnings about the model.

mod folder;

use rillgraph::formats::Model;
use rillgraph::nn::fc;
use rillgraph::{Guard, Init, Tensor, Var};

use self::folder::Folder;

impl Folder {
    /// What a command writes to standard error.
    #[track_caller]
    fn said(&self, line: &str, status: i32) -> String {
        let [_, errors] = self.printed(self.command(line), status);
        errors
    }
}

/// A folder with data, and a model from `x` to `y` that ends in `head`.
fn with_head(head: impl for<'g> FnOnce(&'g Guard, Var<'g>) -> Var<'g>) -> Folder {
    let folder = Folder::new(|g| _ = head(g, fc(g.input("x", "f32[n, 2]"), 2).named("logits")).named("y"));
    folder.write("rows.csv", "a,b,label\n1,2,0\n2,1,1\n3,5,0\n");
    folder
}

const TRAIN: &str = "--data rows.csv --columns x=a,b --loss cross-entropy --out out.rill";

#[test]
fn the_summary_has_a_reason_for_all_that_is_left_alone() {
    let folder = with_head(|g, logits| {
        g.parameter("spare", [5], Init::Zeros);
        logits + g.state("offset", [2], Init::Zeros)
    });
    let text = folder.said(&format!("train model.rill {TRAIN} --freeze *.b"), 0);
    for line in [
        "training 4 values in 1 tensor\n",
        "leaving alone 2 values in 1 tensor: chosen with --freeze (`fc_0.b`)",
        "leaving alone 5 values in 1 tensor: the loss has no gradient for them (`spare`)",
        "leaving alone 2 values in 1 tensor: buffers and other state, which get no gradient (`offset`)",
    ] {
        assert!(text.contains(line), "{text}");
    }
    assert!(folder.said(&format!("train model.rill {TRAIN} --freeze *"), 1).contains("chosen with --freeze"));
    assert!(folder.said(&format!("train model.rill {TRAIN} --freeze fc_0"), 1).contains("no gradient for them"));
}

#[test]
fn the_summary_of_a_large_model_is_short() {
    let folder = with_head(|_, logits| (0..40).fold(logits, |x, _| fc(x, 2)));
    let text = folder.said(&format!("train model.rill {TRAIN} --freeze * --unfreeze fc_40"), 0);
    assert!(text.contains("training 6 values in 2 tensors") && text.contains("and 77 more"), "{text}");
    assert!(text.len() < 400, "{text}");
}

#[test]
fn unfreeze_trains_what_the_importer_leaves_alone() {
    let folder = with_head(|g, logits| logits * g.parameter("t", [], Init::Constant(2.0)));
    folder.said("convert model.rill model.onnx", 0);
    let trained = |options: &str| {
        let text = folder.said(&format!("train model.onnx {TRAIN}{options}"), 0);
        (text, Model::load(folder.path("out.rill")).unwrap().scope.get("t").unwrap().clone())
    };
    let (text, t) = trained("");
    assert!(text.contains("scalars, such as epsilons and fixed scales (`t`)") && text.contains("--unfreeze"), "{text}");
    assert_eq!(t, Tensor::scalar(2f32));
    let (text, t) = trained(" --unfreeze t");
    assert!(text.contains("training 7 values"), "{text}");
    assert_ne!(t, Tensor::scalar(2f32));
    assert!(folder.said(&format!("train model.onnx {TRAIN} --unfreeze nothing"), 1).contains("--unfreeze"));
}

#[test]
fn probabilities_in_place_of_logits_get_a_warning() {
    let warning = |folder: &Folder, options: &str| folder.said(&format!("train model.rill {TRAIN}{options}"), 0);
    let softmax = with_head(|_, logits| logits.softmax(-1).clamp(1e-7, 1.0));
    assert!(warning(&softmax, "").contains("the result of a softmax; use --prediction logits"));
    assert!(!warning(&softmax, " --prediction logits").contains("warning"));
    assert!(warning(&with_head(|_, logits| logits.sigmoid()), "").contains("the result of a sigmoid"));
    assert!(warning(&with_head(|_, logits| logits.log_softmax(-1).exp()), "").contains("the result of a softmax"));
    assert!(!warning(&with_head(|_, logits| logits.log_softmax(-1)), "").contains("warning"));
}

#[test]
fn dropout_gets_a_warning_only_if_evaluation_keeps_it() {
    let warns = |folder: Folder| folder.said(&format!("train model.rill {TRAIN}"), 0).contains("dropout");
    assert!(warns(with_head(|g, logits| g.uniform(logits.ty()).less(0.5).select(0.0, logits))));
    assert!(!warns(with_head(|_, logits| logits.dropout(0.5))));
    assert!(!warns(with_head(|g, logits| logits + g.normal(logits.ty()))));
}

#[test]
fn an_export_that_drops_an_assignment_gets_a_warning() {
    let folder = with_head(|g, logits| {
        let total = g.state("total", [], Init::Zeros);
        g.assign(total, total + logits.sum());
        logits + total
    });
    for line in ["convert model.rill model.onnx", "convert model.rill kept.rill --keep y"] {
        assert!(folder.said(line, 0).contains("an output reads the state `total`"));
    }
    assert!(!folder.said("convert model.rill copy.rill", 0).contains("`total`"));
}
