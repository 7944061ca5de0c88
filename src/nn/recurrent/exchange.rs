//! The weights of recurrent layers in the layouts of PyTorch and Thinc.

use super::{Cell, Recurrent};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::exec::Scope;
use crate::tensor::{DType, Tensor};

/// Swaps the gates of an LSTM between PyTorch's order and Thinc's: forget, input, output, candidate.
const THINC_GATES: [usize; 4] = [1, 0, 3, 2];
const PYTORCH_NAMES: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

/// A row-major matrix. A bias is one with a single column.
struct Matrix {
    rows: usize,
    cols: usize,
    elements: Vec<f64>,
}

impl Matrix {
    fn zero_bias(rows: usize) -> Self {
        Self { rows, cols: 1, elements: vec![0.0; rows] }
    }

    fn transposed(&self) -> Self {
        let element = |index: usize| self.elements[index % self.rows * self.cols + index / self.rows];
        Self { rows: self.cols, cols: self.rows, elements: (0..self.elements.len()).map(element).collect_dyn() }
    }

    /// Exchanges the four blocks of rows of an LSTM between PyTorch's order of gates and Thinc's.
    fn with_gates_swapped(&self) -> Self {
        let block = self.elements.len() / THINC_GATES.len();
        Self { elements: THINC_GATES.map(|gate| &self.elements[gate * block..][..block]).concat(), ..*self }
    }

    fn to_tensor(&self, dtype: DType) -> Result<Tensor> {
        Tensor::new([self.rows, self.cols], &self.elements)?.cast(dtype)
    }
}

/// One direction of one layer as PyTorch holds it, with a row for each gate of each unit.
struct Direction {
    input_weights: Matrix,
    hidden_weights: Matrix,
    input_bias: Matrix,
    hidden_bias: Matrix,
}

impl Direction {
    fn with_gates_swapped(&self) -> Self {
        Self {
            input_weights: self.input_weights.with_gates_swapped(),
            hidden_weights: self.hidden_weights.with_gates_swapped(),
            input_bias: self.input_bias.with_gates_swapped(),
            hidden_bias: self.hidden_bias.with_gates_swapped(),
        }
    }
}

fn vector(elements: &[f64], dtype: DType) -> Result<Tensor> {
    Tensor::new([elements.len()], elements)?.cast(dtype)
}

/// The elements of a tensor, which must be floats of this `shape`. A size of `None` matches any.
fn floats(name: &str, tensor: &Tensor, shape: &[Option<usize>]) -> Result<Vec<f64>> {
    let fits = tensor.shape().len() == shape.len()
        && tensor.shape().iter().zip(shape).all(|(size, wanted)| wanted.is_none_or(|wanted| wanted == *size));
    let sizes = shape.iter().map(|size| size.map_or("inputs".to_owned(), |size| size.to_string()));
    let wanted = crate::ir::print::list(sizes);
    ensure!(
        fits && tensor.dtype().is_float(),
        State,
        "`{name}` is {}, but the layer needs floats of [{wanted}]",
        tensor.describe()
    );
    Ok(tensor.cast(DType::F64)?.as_slice()?.to_vec())
}

/// The weights or bias that `scope` has under `name`. `shape` has two sizes or one, as for [`floats`].
fn stored(scope: &Scope, name: &str, shape: &[Option<usize>]) -> Result<Matrix> {
    let tensor = scope.get(name)?;
    let elements = floats(name, tensor, shape)?;
    Ok(Matrix { rows: tensor.shape()[0], cols: tensor.shape().get(1).copied().unwrap_or(1), elements })
}

/// The parameters of a [`Recurrent`] go by its [`name`](Self::name) here, which must include any outer
/// scopes, or else by that of the first of its kind, such as `lstm_0`.
///
/// The other libraries have two biases where one does. Importing adds them, and exporting leaves zeros in
/// the second.
impl Recurrent {
    /// For each direction of each layer, the layer's number, whether it is reversed, and its scope.
    pub(super) fn places(&self) -> impl Iterator<Item = (usize, bool, String)> {
        let name = self.name.clone().unwrap_or_else(|| format!("{}_0", self.cell.name()));
        let places =
            (0..self.layers).flat_map(|layer| self.directions.iter().map(move |&direction| (layer, direction)));
        places
            .map(move |(layer, direction)| (layer, direction == "bwd", dotted(&name, &format!("l{layer}.{direction}"))))
    }

    /// The number of rows of a direction's weights, and of its inputs unless it is of the first layer.
    fn sizes(&self, layer: usize) -> [Option<usize>; 2] {
        let inputs = self.hidden.saturating_mul(self.directions.len());
        [Some(self.hidden.saturating_mul(self.cell.gates())), (layer > 0).then_some(inputs)]
    }

    fn read(&self, scope: &Scope, layer: usize, place: &str) -> Result<(Direction, DType)> {
        let [gates, inputs] = self.sizes(layer);
        let input_weights = stored(scope, &dotted(place, "wx"), &[inputs, gates])?.transposed();
        let hidden_weights = stored(scope, &dotted(place, "wh"), &[Some(self.hidden), gates])?.transposed();
        let input_bias = stored(scope, &dotted(place, "b"), &[gates])?;
        let mut hidden_bias = Matrix::zero_bias(input_bias.rows);
        if self.cell == Cell::Gru {
            let candidate = stored(scope, &dotted(place, "bn"), &[Some(self.hidden)])?;
            hidden_bias.elements[2 * self.hidden..].copy_from_slice(&candidate.elements);
        }
        let dtype = scope.get(&dotted(place, "wx"))?.dtype();
        Ok((Direction { input_weights, hidden_weights, input_bias, hidden_bias }, dtype))
    }

    fn write(&self, scope: &mut Scope, place: &str, direction: Direction, dtype: DType) -> Result<()> {
        let Direction { input_weights, hidden_weights, input_bias, mut hidden_bias } = direction;
        if self.cell == Cell::Gru {
            // The reset gate scales this part of the second bias, so it cannot be added to the first.
            let candidate = &mut hidden_bias.elements[2 * self.hidden..];
            scope.set(&dotted(place, "bn"), vector(candidate, dtype)?);
            candidate.fill(0.0);
        }
        let bias: Vec<f64> = input_bias.elements.iter().zip(&hidden_bias.elements).map(|(a, b)| a + b).collect_dyn();
        scope.set(&dotted(place, "wx"), input_weights.transposed().to_tensor(dtype)?);
        scope.set(&dotted(place, "wh"), hidden_weights.transposed().to_tensor(dtype)?);
        scope.set(&dotted(place, "b"), vector(&bias, dtype)?);
        Ok(())
    }

    /// Its parameters, from a PyTorch `state_dict` in which the module has this `prefix`, such as
    /// `encoder.rnn` or none. Biases that the module lacks are zero.
    pub fn import_pytorch(&self, state_dict: &Scope, prefix: &str) -> Result<Scope> {
        let mut scope = Scope::new();
        for (layer, reverse, place) in self.places() {
            let [wx, wh, bx, bh] = pytorch_names(prefix, layer, reverse);
            let [gates, inputs] = self.sizes(layer);
            let input_weights = stored(state_dict, &wx, &[gates, inputs])?;
            let hidden_weights = stored(state_dict, &wh, &[gates, Some(self.hidden)])?;
            let has_biases = state_dict.find(&bx).is_some() || state_dict.find(&bh).is_some();
            let rows = input_weights.rows;
            let bias = |name| if has_biases { stored(state_dict, name, &[gates]) } else { Ok(Matrix::zero_bias(rows)) };
            let direction =
                Direction { input_weights, hidden_weights, input_bias: bias(&bx)?, hidden_bias: bias(&bh)? };
            self.write(&mut scope, &place, direction, state_dict.get(&wx)?.dtype())?;
        }
        let beyond = [(self.layers, false), (0, true)].into_iter().take(3 - self.directions.len());
        for [name, ..] in beyond.map(|(layer, reverse)| pytorch_names(prefix, layer, reverse)) {
            ensure!(state_dict.find(&name).is_none(), State, "`{name}` is of a layer or direction that this one lacks");
        }
        Ok(scope)
    }

    /// Its parameters in `scope`, as a PyTorch `state_dict` with this `prefix`. That has no learned start.
    pub fn export_pytorch(&self, scope: &Scope, prefix: &str) -> Result<Scope> {
        ensure!(!self.learns_start, Config, "PyTorch's layers have no learned start");
        let mut state_dict = Scope::new();
        for (layer, reverse, place) in self.places() {
            let (direction, dtype) = self.read(scope, layer, &place)?;
            let [wx, wh, bx, bh] = pytorch_names(prefix, layer, reverse);
            state_dict.set(&wx, direction.input_weights.to_tensor(dtype)?);
            state_dict.set(&wh, direction.hidden_weights.to_tensor(dtype)?);
            state_dict.set(&bx, vector(&direction.input_bias.elements, dtype)?);
            state_dict.set(&bh, vector(&direction.hidden_bias.elements, dtype)?);
        }
        Ok(state_dict)
    }

    /// The parameters of an LSTM, from Thinc's flat `LSTM` and its `HC0`. Thinc's `nO` is the width of all
    /// directions together. An `HC0` that is not zero needs a [learned start](Self::learned_start).
    ///
    /// As Thinc's kernel does, this takes `HC0[0]` for the cell and `HC0[1]` for `h`.
    pub fn import_thinc(&self, lstm: &Tensor, hc0: &Tensor) -> Result<Scope> {
        let hidden = self.hidden;
        let directions = self.directions.len();
        let starts = floats("HC0", hc0, &self.thinc_start_shape()?.map(Some))?;
        let fits = self.learns_start || starts.iter().all(|&start| start == 0.0);
        ensure!(fits, State, "`HC0` is not zero, so the layer needs `learned_start`");
        let flat = floats("LSTM", lstm, &[None])?;
        // Each row has its inputs, `h` and two biases, so the length gives the inputs of the first layer.
        let rows = 4 * hidden;
        let upper = self.layers.saturating_sub(1) * directions * hidden;
        let columns =
            flat.len().checked_div(directions * rows).filter(|columns| columns * directions * rows == flat.len());
        let first = columns.and_then(|columns| columns.checked_sub(self.layers * (hidden + 2) + upper));
        let first =
            first.filter(|_| self.layers > 0).or(flat.is_empty().then_some(0).filter(|_| self.layers * hidden == 0));
        let first =
            first.ok_or_else(|| error!(State, "`LSTM` has {} elements, which fits no size of input", flat.len()))?;

        let mut scope = Scope::new();
        let mut rest = flat.into_iter();
        for (layer, reverse, place) in self.places() {
            let mut next = |cols: usize| Matrix { rows, cols, elements: rest.by_ref().take(rows * cols).collect_dyn() };
            let direction = Direction {
                input_weights: next(self.sizes(layer)[1].unwrap_or(first)),
                input_bias: next(1),
                hidden_weights: next(hidden),
                hidden_bias: next(1),
            };
            self.write(&mut scope, &place, direction.with_gates_swapped(), lstm.dtype())?;
            for (index, name) in ["c0", "h0"].into_iter().enumerate().filter(|_| self.learns_start) {
                let row = (index * self.layers + layer) * directions + usize::from(reverse);
                scope.set(&dotted(&place, name), vector(&starts[row * hidden..][..hidden], lstm.dtype())?);
            }
        }
        Ok(scope)
    }

    /// The parameters of an LSTM in `scope`, as Thinc's `LSTM` and `HC0`, in f32.
    pub fn export_thinc(&self, scope: &Scope) -> Result<[Tensor; 2]> {
        let shape = self.thinc_start_shape()?;
        let mut flat = Vec::new();
        let mut starts = [Vec::new(), Vec::new()];
        for (layer, _, place) in self.places() {
            let direction = self.read(scope, layer, &place)?.0.with_gates_swapped();
            for matrix in
                [direction.input_weights, direction.input_bias, direction.hidden_weights, direction.hidden_bias]
            {
                flat.extend(matrix.elements);
            }
            for (starts, name) in starts.iter_mut().zip(["c0", "h0"]) {
                let start = match self.learns_start {
                    true => stored(scope, &dotted(&place, name), &[Some(self.hidden)])?,
                    false => Matrix::zero_bias(self.hidden),
                };
                starts.extend(start.elements);
            }
        }
        Ok([vector(&flat, DType::F32)?, Tensor::new(shape, starts.concat())?.cast(DType::F32)?])
    }

    fn thinc_start_shape(&self) -> Result<[usize; 4]> {
        ensure!(self.cell == Cell::Lstm, Config, "Thinc's layout is only for LSTMs");
        Ok([2, self.layers, self.directions.len(), self.hidden])
    }
}

fn dotted(scope: &str, name: &str) -> String {
    if scope.is_empty() { name.to_owned() } else { format!("{}.{name}", scope.trim_end_matches('.')) }
}

fn pytorch_names(prefix: &str, layer: usize, reverse: bool) -> [String; 4] {
    PYTORCH_NAMES.map(|name| dotted(prefix, &format!("{name}_l{layer}{}", if reverse { "_reverse" } else { "" })))
}
