//! The embedding layer.

use super::features;
use crate::error::{ensure, error};
use crate::ir::{Guard, Init, Type, Var};
use crate::tensor::DType;

/// Looks up a row of a trainable f32 table `w` for each id. The table starts standard normal.
#[derive(Clone, Debug)]
pub struct Embedding {
    shape: [usize; 2],
    name: Option<String>,
    init: Init,
}

impl Embedding {
    /// A table for the ids `0..ids`, with rows of this width.
    pub fn new(ids: usize, width: usize) -> Self {
        Self { shape: [ids, width], name: None, init: Init::Normal(0.0, 1.0) }
    }

    /// Names the scope of its table.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Sets the initializer of the table.
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// Adds the layer: integers `[...]` give `[..., width]`. An id out of range fails the run.
    #[track_caller]
    pub fn apply<'g>(&self, ids: Var<'g>) -> Var<'g> {
        let g = ids.guard();
        g.layer("embedding", self.name.as_deref(), || self.table(g).gather(ids))
    }

    /// Adds an output layer that is tied to the table, `x·wᵀ`: `[..., width]` gives a logit for each id, `[..., ids]`.
    ///
    /// As for any layers that share weights, the embedding must have a [`name`](Self::name), and have been applied in
    /// the same name scope. A standard normal table gives large logits, so it is usual to start with a smaller one.
    ///
    /// ```
    /// # use rillgraph::{Init, Program, nn::Embedding};
    /// let mut program = Program::new();
    /// program.guard(|g| {
    ///     let tokens = Embedding::new(1000, 64).name("tokens").init(Init::Normal(0.0, 0.02));
    ///     tokens.logits(tokens.apply(g.input("ids", "i64[seqs/words]")).tanh()).named("logits");
    /// })?;
    /// assert!(program.trainable().eq(["tokens.w"]));
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[doc(alias("tie_weights", "attend"))]
    #[track_caller]
    pub fn logits<'g>(&self, x: Var<'g>) -> Var<'g> {
        let g = x.guard();
        x.compose("embedding logits", &[], |ty| {
            let Some(name) = &self.name else {
                let error = error!(Build, "an embedding without a name has no table to share");
                return Err(error.hint("give it one with `name`"));
            };
            let (given, width) = (features(ty)?, self.shape[1]);
            ensure!(given == width, Type, "the table has a width of {width}, not {given}");
            let table = g.scoped(&format!("{name}.w"));
            if !g.with_interface(|interface| interface.contains(&table)) {
                let error = error!(Name, "there is no table `{table}` to be tied to");
                return Err(error.hint("apply the embedding first, and in the same name scope"));
            }
            Ok(g.name_scope(name, || x.matmul(self.table(g).t())))
        })
    }

    fn table<'g>(&self, g: &'g Guard) -> Var<'g> {
        g.shared_parameter("w", Type::new(DType::F32, self.shape), self.init.clone())
    }
}
