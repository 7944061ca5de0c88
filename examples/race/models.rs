//! The workloads, as a user would write them. Each gives its loss, or its output.

use rillgraph::nn::{Embedding, Fc, LayerNorm, Lstm, mean_squared_error, softmax_cross_entropy};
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
        _ => return None,
    })
}

/// The case's name for one of our parameters.
pub(crate) fn name_in_case(name: &str) -> String {
    name.replace("lstm.l0.fwd.", "lstm.").replace("stack.", "").replace("embedding.w", "embedding")
}

/// The case's parameters, whose shapes give all sizes.
pub(crate) struct Sizes<'a>(pub(crate) &'a Tensors);

impl Sizes<'_> {
    /// Zeros for a matrix that the case lacks, which is reported when the weights are set.
    fn of(&self, matrix: &str) -> [usize; 2] {
        self.0.get(matrix).and_then(|tensor| tensor.shape().try_into().ok()).unwrap_or_default()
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
    let (x, w, u) = (sizes.tokens(g, "w"), sizes.matrix(g, "w"), sizes.matrix(g, "u"));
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
    Lstm::new(sizes.of("lstm.wh")[0]).name("lstm").apply(sizes.tokens(g, "lstm.wx")).steps
}

fn tagger<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    let [vocabulary, width] = sizes.of("embedding");
    let words = Embedding::new(vocabulary, width).name("embedding").apply(g.input("ids", "i64[seqs/steps]"));
    let states = Lstm::new(sizes.of("l0.fwd.wh")[0]).layers(2).bidirectional().name("stack").apply(words).steps;
    softmax_cross_entropy(sizes.fc("out").apply(states), g.input("labels", "i64[seqs/steps]"))
}

fn custom_cell<'g>(g: &'g Guard, sizes: &Sizes<'_>) -> Var<'g> {
    let (x, wx, wh) = (sizes.tokens(g, "wx"), sizes.matrix(g, "wx"), sizes.matrix(g, "wh"));
    g.dynamic_rnn(|rnn| {
        let h = rnn.memory([sizes.of("wh")[0]]);
        let [ar, az, an] = LayerNorm::new().name("lnx").apply(rnn.step_input(x).matmul(wx)).split(1);
        let [ur, uz, un] = LayerNorm::new().name("lnh").apply(h.previous().matmul(wh)).split(1);
        let (r, z) = ((ar + ur).sigmoid(), (az + uz).sigmoid());
        let next = (1.0 - z) * (an + r * un).tanh() + z * h.previous();
        h.update(next);
        rnn.output(next)
    })
}
