//! The embedding layer.

use crate::ir::{Init, Type, Var};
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
        let ty = Type::new(DType::F32, self.shape);
        g.layer("embedding", self.name.as_deref(), || g.shared_parameter("w", ty, self.init.clone()).gather(ids))
    }
}
