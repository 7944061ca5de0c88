//! ONNX Runtime's `DynamicQuantizeLSTM`, which has weights of bytes and quantises what they multiply as it runs.

use super::Node;
use super::quantized::{centred, quantize_to_fit, quantize_to_range};
use super::recurrent::lstm;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::formats::build::exact_shape;
use crate::formats::build::recurrent::Cell;
use crate::ir::Var;
use crate::tensor::DType;

table! { n in "com.microsoft.";
    DynamicQuantizeLSTM "activations activation_alpha activation_beta clip direction=forward|reverse|bidirectional hidden_size input_forget" => quantized_lstm(n)?;
}

/// The floats that some bytes, their scale and their zero point stand for.
fn dequantized<'g>(n: &Node<'_, '_, 'g>, [bytes, scale, zero]: [Var<'g>; 3]) -> Var<'g> {
    centred(n, bytes, Some(zero), DType::F32) * scale
}

/// It is the standard op on values that are rounded to their bytes.
fn quantized_lstm<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [x, wx, wh] = n.first()?;
    // These have a column for each gate, and a scale and a zero point for each direction or for each of its columns.
    let weight = |bytes: Var<'g>, place: usize| {
        exact_shape::<3>(bytes)?;
        let [scale, zero] = [n.x(place)?, n.x(place + 1)?].map(|it| it.aligned_first(3));
        Ok::<_, crate::Error>(dequantized(n, [bytes.t(), scale, zero]))
    };
    let mut inputs = n.inputs.clone();
    inputs[0] = dequantized(n, quantize_to_fit(n, x)).into();
    inputs[1] = weight(wx, 8)?.into();
    inputs[2] = weight(wh, 10)?.into();
    let standard = Node { inputs, attributes: n.attributes.clone(), ..*n };
    lstm(&standard, &|cell, rows, starts, reverse| Ok(sweep(n, cell, rows, starts, reverse)))
}

/// Like [`Cell::sweep`], and quantises `h` before its matmul. Each sequence has its own scale. ONNX Runtime shares one
/// among the sequences that a thread works on, so its results for a batch depend on the number of threads.
fn sweep<'g>(
    n: &Node<'_, '_, 'g>,
    cell: &Cell<'g>,
    rows: Var<'g>,
    starts: &[Var<'g>],
    reverse: bool,
) -> (Var<'g>, Vec<Var<'g>>) {
    n.g().rnn(reverse, |rnn| {
        let x = rnn.step_rows(rows);
        let memories: Vec<_> = starts.iter().map(|&start| rnn.memory_from(start)).collect_dyn();
        let [h, c] = [0, 1].map(|index| memories[index].previous());
        let range = [h.stop_gradient().min_axes(vec![1], true), h.stop_gradient().max_axes(vec![1], true)];
        let next = cell.step(x, &[dequantized(n, quantize_to_range(n, h, range)), c]);
        for (memory, &next) in memories.iter().zip(&next) {
            memory.update(next);
        }
        (rnn.output(next[0]), memories.iter().map(|memory| memory.last()).collect_dyn())
    })
}
