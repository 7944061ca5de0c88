//! The workloads, as a user would write them. Each gives its loss, or its output.

use rillgraph::nn::{
    Conv, Embedding, Fc, LayerNorm, Recurrent, TransformerLayer, Window, max_pool, mean_squared_error,
    softmax_cross_entropy,
};
use rillgraph::{Guard, Init, Pool, Var};

use crate::case::Tensors;

pub(crate) type Model = for<'g> fn(&'g Guard, &Sizes<'_>) -> Var<'g>;

pub(crate) fn by_name(workload: &str) -> Option<Model> {
    Some(match workload {
        "tiny-rnn" => tiny_rnn,
        "mlp" => mlp,
        "lstm-forward" => lstm,
        "lstm-train" => |g, sizes| regress(lstm(g, sizes)),
        "tagger" => tagger,
        "custom-cell" => |g, sizes| regress(custom_cell(g, sizes)),
        "cnn" => cnn,
        "transformer" => transformer,
        _ => return None,
    })
}

/// The case's name for one of our parameters.
pub(crate) fn name_in_case(name: &str) -> String {
    name.replace("lstm.l0.fwd.", "lstm.").replace("stack.", "").replace("embedding.w", "embedding")
}

/// The case's parameters and first batch, whose shapes give all sizes.
pub(crate) struct Sizes<'a>(pub(crate) [&'a Tensors; 2]);

impl Sizes<'_> {
    /// Zeros for a tensor that the case lacks, which is reported when the weights are set.
    fn shape<const RANK: usize>(&self, name: &str) -> [usize; RANK] {
        self.0
            .iter()
            .find_map(|tensors| tensors.get(name))
            .and_then(|tensor| tensor.shape().try_into().ok())
            .unwrap_or([0; RANK])
    }

    fn of(&self, matrix: &str) -> [usize; 2] {
        self.shape(matrix)
    }

    fn fc(&self, name: &str) -> Fc {
        Fc::new(self.of(&format!("{name}.w"))[1]).name(name)
    }

    fn matrix<'g>(&self, g: &'g Guard, name: &str) -> Var<'g> {
        g.parameter(name, self.of(name), Init::Xavier)
    }

    /// The input `x`, which is multiplied by `matrix`.
    fn tokens<'g>(&self, g: &'g Guard, matrix: &str) -> Var<'g> {
        g.input("x", format!("f32[seqs/steps, {}]", self.of(matrix)[0]))
    }
}

fn regress(h: Var<'_>) -> Var<'_> {
    mean_squared_error(h, h.guard().input("y", h.ty()))
}

fn tiny_rnn<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    let x = sizes.tokens(g, "w");
    let w = sizes.matrix(g, "w");
    let u = sizes.matrix(g, "u");
    let states = g.dynamic_rnn(|rnn| {
        let h = rnn.memory([sizes.of("u")[0]]);
        let next = (rnn.step_input(x).matmul(w) + h.previous().matmul(u)).tanh();
        h.update(next);
        rnn.output(next)
    });
    states.sequence_pool(Pool::Last).mean()
}

fn mlp<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    let x = g.input("x", format!("f32[batch, {}]", sizes.of("fc1.w")[0]));
    let hidden = sizes.fc("fc2").apply(sizes.fc("fc1").apply(x).relu()).relu();
    softmax_cross_entropy(sizes.fc("fc3").apply(hidden), g.input("labels", "i64[batch]"))
}

fn lstm<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    Recurrent::lstm(sizes.of("lstm.wh")[0]).name("lstm").apply(sizes.tokens(g, "lstm.wx")).steps
}

fn tagger<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    let [vocabulary, width] = sizes.of("embedding");
    let words = Embedding::new(vocabulary, width).name("embedding").apply(g.input("ids", "i64[seqs/steps]"));
    let states = Recurrent::lstm(sizes.of("l0.fwd.wh")[0]).layers(2).bidirectional().name("stack").apply(words).steps;
    softmax_cross_entropy(sizes.fc("out").apply(states), g.input("labels", "i64[seqs/steps]"))
}

fn custom_cell<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    let x = sizes.tokens(g, "wx");
    let wx = sizes.matrix(g, "wx");
    let wh = sizes.matrix(g, "wh");
    g.dynamic_rnn(|rnn| {
        let h = rnn.memory([sizes.of("wh")[0]]);
        let [ar, az, an] = LayerNorm::new().name("lnx").apply(rnn.step_input(x).matmul(wx)).split(1);
        let [ur, uz, un] = LayerNorm::new().name("lnh").apply(h.previous().matmul(wh)).split(1);
        let r = (ar + ur).sigmoid();
        let z = (az + uz).sigmoid();
        let next = (1.0 - z) * (an + r * un).tanh() + z * h.previous();
        h.update(next);
        rnn.output(next)
    })
}

fn cnn<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    let [_, channels, height, width] = sizes.shape("x");
    let images = g.input("x", format!("f32[batch, {channels}, {height}, {width}]"));
    let features = ["conv1", "conv2"].into_iter().fold(images, |x, name| {
        let [outputs, _, rows, cols] = sizes.shape(&format!("{name}.w"));
        max_pool(Conv::new(outputs, Window::new([rows, cols]).padding(1)).name(name).apply(x).relu(), [2, 2])
    });
    let hidden = sizes.fc("fc1").apply(features.flatten(1)).relu();
    softmax_cross_entropy(sizes.fc("fc2").apply(hidden), g.input("labels", "i64[batch]"))
}

fn transformer<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    let [_, _, heads, _] = sizes.shape("l0.qkv.w");
    let layer = TransformerLayer::new(heads, sizes.of("l0.ff1.w")[1]).norm_first().activation(Var::gelu);
    let h = ["l0", "l1"].into_iter().fold(sizes.tokens(g, "l0.ff1.w"), |h, name| layer.clone().name(name).apply(h));
    let pooled = LayerNorm::new().name("ln").apply(h).sequence_pool(Pool::Average);
    softmax_cross_entropy(sizes.fc("out").apply(pooled), g.input("labels", "i64[seqs]"))
}
