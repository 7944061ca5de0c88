//! The options that choose a precision.

use anyhow::{Result, ensure};
use rillgraph::precision::{Conversion, Precision};
use rillgraph::{Program, Scope};

use crate::console;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The precision of matmuls, convolutions and embedding tables: f32, bf16, int8 or int4
    #[arg(long, value_name = "NAME", default_value = "f32")]
    pub(crate) precision: Precision,
    /// Exclude the weights with this name or name scope from --precision; * matches any text
    #[arg(long, value_name = "PATTERN")]
    pub(crate) keep_f32: Vec<String>,
}

impl Options {
    pub(crate) fn is_narrow(&self) -> bool {
        self.precision != Precision::F32
    }

    pub(crate) fn is_quantized(&self) -> bool {
        matches!(self.precision, Precision::Int8 | Precision::Int4)
    }

    pub(crate) fn conversion(&self) -> Result<Conversion> {
        ensure!(self.is_narrow() || self.keep_f32.is_empty(), "--keep-f32 needs a --precision other than f32");
        Ok(self
            .keep_f32
            .iter()
            .fold(Conversion::new(self.precision), |conversion, pattern| conversion.keep_f32(pattern)))
    }

    /// Narrows a model that is not trained, and says which weights are left as they were.
    pub(crate) fn apply(&self, program: &mut Program, scope: &mut Scope) -> Result<()> {
        let narrowed = self.conversion()?.apply(program, scope)?;
        if self.is_narrow() {
            console::note(narrowed);
        }
        Ok(())
    }
}
