//! The frequencies of rotary position embeddings.

use std::f32::consts::TAU;

use anyhow::{Context, Result};
use rillgraph::Tensor;

use crate::files::Settings;

/// The frequency of each pair of a head's features. They are computed in f32, as in `transformers`.
pub(super) fn frequencies(config: &Settings, head_width: usize) -> Result<Tensor> {
    // Older files have the base by itself, and the rest as `rope_scaling`.
    let rope = config.nested(if config.get("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" })?;
    config.require_off(&["rope_interleaved"])?;
    config.require("partial_rotary_factor", 1.0)?;
    rope.require("partial_rotary_factor", 1.0)?;
    let base = rope.number("rope_theta")?.or(config.number("rope_theta")?).unwrap_or(10_000.0) as f32;
    let plain = (0..head_width / 2).map(|pair| base.powf((2 * pair) as f32 / head_width as f32).recip());

    let setting = |key: &str| {
        let number = rope.number(key)?.filter(|&number| number > 0.0);
        number
            .map(|number| number as f32)
            .with_context(|| format!("config.json: the rotary scaling needs a `{key}` above 0"))
    };
    let type_key = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
    let frequencies = match rope.text(type_key)? {
        None | Some("default") => Vec::from_iter(plain),
        Some("linear") => {
            let factor = setting("factor")?;
            plain.map(|frequency| frequency / factor).collect()
        }
        // Long waves are stretched, short ones are kept, and those between are blended.
        Some("llama3") => {
            let [factor, low, high] = [setting("factor")?, setting("low_freq_factor")?, setting("high_freq_factor")?];
            let context = setting("original_max_position_embeddings")?;
            let blend = |frequency: f32| {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            plain.map(blend).collect()
        }
        Some(_) => return rope.refuse(type_key),
    };
    Ok(Tensor::new([frequencies.len()], frequencies)?)
}
