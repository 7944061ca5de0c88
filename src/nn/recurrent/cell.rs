//! One step of each kind of recurrent layer.

use crate::ir::{Guard, Type, Var};
use crate::nn::uniform_by;
use crate::tensor::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cell {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

impl Cell {
    pub(super) fn name(self) -> &'static str {
        match self {
            Cell::Lstm => "lstm",
            Cell::Gru => "gru",
            Cell::Tanh | Cell::Relu => "rnn",
        }
    }

    pub(super) fn gates(self) -> usize {
        match self {
            Cell::Lstm => 4,
            Cell::Gru => 3,
            Cell::Tanh | Cell::Relu => 1,
        }
    }

    /// The names of the parameters that its memories can start from, the output's first.
    pub(super) fn starts(self) -> &'static [&'static str] {
        if self == Cell::Lstm { &["h0", "c0"] } else { &["h0"] }
    }
}

/// A cell with its parameters.
pub(super) struct Weights<'g> {
    cell: Cell,
    wx: Var<'g>,
    wh: Var<'g>,
    b: Var<'g>,
    /// The bias of a GRU that its reset gate scales.
    bn: Option<Var<'g>>,
}

impl<'g> Weights<'g> {
    /// Makes or finds the parameters in the present scope.
    pub(super) fn new(g: &'g Guard, cell: Cell, dtype: DType, [inputs, hidden]: [usize; 2]) -> Self {
        let gates = hidden.saturating_mul(cell.gates());
        let init = uniform_by(hidden);
        let parameter =
            |name, shape: &[usize]| g.shared_parameter(name, Type::new(dtype, shape.to_vec()), init.clone());
        let wx = parameter("wx", &[inputs, gates]);
        let wh = parameter("wh", &[hidden, gates]);
        let b = parameter("b", &[gates]);
        Self { cell, wx, wh, b, bn: (cell == Cell::Gru).then(|| parameter("bn", &[hidden])) }
    }

    /// The memories after one step.
    pub(super) fn step(&self, x: Var<'g>, memories: &[Var<'g>]) -> Vec<Var<'g>> {
        let h = memories[0];
        let from_x = x.matmul(self.wx) + self.b;
        let from_h = h.matmul(self.wh);
        match self.cell {
            Cell::Lstm => {
                let [i, f, g, o] = (from_x + from_h).split(1);
                let c = f.sigmoid() * memories[1] + i.sigmoid() * g.tanh();
                vec![o.sigmoid() * c.tanh(), c]
            }
            Cell::Gru => {
                let ([xr, xz, xn], [hr, hz, hn]) = (from_x.split(1), from_h.split(1));
                let n = (xn + (xr + hr).sigmoid() * self.bn.map_or(hn, |bn| hn + bn)).tanh();
                vec![n + (xz + hz).sigmoid() * (h - n)]
            }
            Cell::Tanh => vec![(from_x + from_h).tanh()],
            Cell::Relu => vec![(from_x + from_h).relu()],
        }
    }
}
