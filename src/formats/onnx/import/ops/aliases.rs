//! ONNX Runtime's own versions of standard ops, which it had before they were standard or has for more dtypes.

use super::{Item, Node};
use crate::error::Result;
use crate::formats::build::{item, layout, shape_from};

table! { n in "com.microsoft.";
    QuantizeLinear "axis" => n.as_op("QuantizeLinear", n.inputs.clone())?;
    DequantizeLinear "axis" => n.as_op("DequantizeLinear", n.inputs.clone())?;
    GatherND "" => n.as_op("GatherND", n.inputs.clone())?;
    GridSample "align_corners mode=bilinear|nearest|bicubic padding_mode=zeros|border|reflection" => n.as_op("GridSample", n.inputs.clone())?;
    Trilu "upper" => n.as_op("Trilu", n.inputs.clone())?;
    ExpandDims "" => layout::unsqueeze(n.x(0)?, &n.known().integers(item(n.x(1)?))?)?;
    CausalConvWithState "activation=none|silu|swish ndim=1 dilation=1 channels_last=0 state_window=0" => n.as_op("CausalConvWithState", n.inputs.clone())?;
    LinearAttention "q_num_heads kv_num_heads scale chunk_size state_window=0 update_rule=linear|gated|delta|gated_delta" => n.as_op("LinearAttention", n.inputs.clone())?;
    QLinearConv "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides group channels_last" => in_layout(n, "QLinearConv", n.flag("channels_last", false))?;
    NhwcMaxPool "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides ceil_mode" => in_layout(n, "MaxPool", true)?;
}

/// A standard op on images, whose first input and result may have their channels on the last axis.
fn in_layout<'g>(n: &Node<'_, '_, 'g>, op: &str, has_channels_last: bool) -> Result<Item<'g>> {
    let x = n.x(0)?;
    let channels = if has_channels_last { shape_from(x, 3)?.len() - 1 } else { 1 };
    let mut inputs = n.inputs.clone();
    inputs[0] = x.moved(channels, 1).into();
    Ok(n.as_op(op, inputs)?[0].tensor()?.moved(1, channels).into())
}
