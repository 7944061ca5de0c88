//! The forward and backward recurrences of connectionist temporal classification.
//!
//! The *states* of a sequence are its labels with a blank before, between and after them. The probability of a long
//! alignment is far too small for a float, so the recurrences are usually run on logarithms, at two exponentials and a
//! logarithm for each state. Here each probability has an exponent of its own instead, which has the same range and
//! needs only additions, multiplications and shifts.

use std::f64::consts::{LN_2, LOG2_E};
use std::ops::Range;

use super::kernel::{GenericKernel, Input, Operands, Output};
use crate::error::{Result, error};
use crate::ir::ops::Ctc;
use crate::tensor::{DType, Scalar, elements, elements_mut};

/// A probability `mantissa · 2^exponent`.
#[derive(Clone, Copy)]
struct Probability {
    mantissa: f64,
    /// A whole number, or far below all others if the probability is zero. A float cannot overflow however many are
    /// added.
    exponent: f64,
}

impl Probability {
    const ZERO: Self = Self { mantissa: 0.0, exponent: -1e300 };
    const ONE: Self = Self { mantissa: 1.0, exponent: 0.0 };

    fn from_log(log: f64) -> Self {
        let power = log * LOG2_E;
        if power <= Self::ZERO.exponent {
            return Self::ZERO;
        }
        // A float that is too large for the conversion is a whole number already.
        let exponent = if power.abs() < 1e18 { power as i64 as f64 } else { power };
        Self { mantissa: (power - exponent).exp2(), exponent }
    }

    fn log(self) -> f64 {
        self.mantissa.ln() + self.exponent * LN_2
    }

    /// Its value in units of `2^exponent`, which must not be much smaller than its own.
    #[inline]
    fn in_units_of(self, exponent: f64) -> f64 {
        // Adding 2^52 leaves a small whole number in the low bits, from where it is shifted into the exponent's field.
        const BIAS: f64 = (1u64 << 52) as f64 + 1023.0;

        let gap = self.exponent - exponent;
        let gap = if gap > -1023.0 { gap } else { -1023.0 };
        self.mantissa * f64::from_bits((gap + BIAS).to_bits() << 52)
    }

    /// The sum of three, with a mantissa from 1 to 2 unless it is zero or NaN.
    #[inline]
    fn sum([a, b, c]: [Self; 3]) -> Self {
        let larger = |a: f64, b: f64| if a > b { a } else { b };
        let exponent = larger(a.exponent, larger(b.exponent, c.exponent));
        let sum = a.in_units_of(exponent) + b.in_units_of(exponent) + c.in_units_of(exponent);
        let field = (sum.to_bits() >> 52) & 0x7ff;
        let mantissa = sum * f64::from_bits(2046u64.wrapping_sub(field) << 52);
        if sum == 0.0 { Self::ZERO } else { Self { mantissa, exponent: exponent + f64::from(field as i32 - 1023) } }
    }

    #[inline]
    fn times(self, other: Self) -> Self {
        Self { mantissa: self.mantissa * other.mantissa, exponent: self.exponent + other.exponent }
    }
}

/// The states of one sequence.
#[derive(Default)]
struct States {
    /// The distinct classes of the states. A step's probabilities are computed only for those.
    classes: Vec<usize>,
    /// For each state, the index of its class in `classes`.
    slots: Vec<usize>,
}

impl States {
    fn set(&mut self, ctc: Ctc, labels: &[i64], class_count: usize) -> Result<()> {
        self.classes.clear();
        self.classes.push(ctc.blank);
        for &label in labels {
            self.classes.push(ctc.checked_label(Scalar::Int(label.into()), class_count)?);
        }
        self.classes.sort_unstable();
        self.classes.dedup();
        let slot = |class: usize| self.classes.partition_point(|&known| known < class);
        let blank = slot(ctc.blank);
        self.slots.clear();
        self.slots.push(blank);
        self.slots.extend(labels.iter().flat_map(|&label| [slot(label as usize), blank]));
        Ok(())
    }
}

/// The probabilities of getting to each state, over the steps so far. It runs in either direction.
#[derive(Default)]
struct Recurrence {
    arrivals: Vec<Probability>,
    /// The same after the present step's class, behind two zeros that stand for the states before the first.
    departures: Vec<Probability>,
}

impl Recurrence {
    fn start(&mut self, states: usize) {
        self.arrivals.clear();
        self.arrivals.extend((0..states).map(|state| if state < 2 { Probability::ONE } else { Probability::ZERO }));
        self.departures.clear();
        self.departures.resize(states + 2, Probability::ZERO);
    }

    /// Takes one step, whose probabilities are `emissions`, by slot.
    fn advance(&mut self, slots: &[usize], emissions: &[Probability]) {
        for ((departure, arrival), &slot) in self.departures[2..].iter_mut().zip(&self.arrivals).zip(slots) {
            *departure = arrival.times(emissions[slot]);
        }
        for (state, (arrival, from)) in self.arrivals.iter_mut().zip(self.departures.windows(3)).enumerate() {
            // The blank between two labels can be skipped unless they are equal. A label cannot.
            let may_skip = slots[state] != slots[state.saturating_sub(2)];
            *arrival = Probability::sum([if may_skip { from[0] } else { Probability::ZERO }, from[1], from[2]]);
        }
    }

    /// The probability of having ended in the last label or the last blank.
    fn likelihood(&self) -> Probability {
        self.arrivals[self.arrivals.len() - 1]
    }
}

/// One sequence at a time, with working memory that the sequences share.
struct Sequence<'a> {
    scores: Input<'a>,
    steps: Range<usize>,
    states: States,
    recurrence: Recurrence,
    emissions: Vec<Probability>,
    /// The arrivals before each step, for the gradient.
    history: Vec<Probability>,
}

impl Sequence<'_> {
    fn set_emissions(&mut self, step: usize) {
        let first = step * self.scores.shape[1];
        let positions = self.states.classes.iter().map(|class| first + class);
        self.emissions.clear();
        // Halves have been widened.
        if self.scores.dtype == DType::F32 {
            let scores = elements::<f32>(self.scores.bytes);
            self.emissions.extend(positions.map(|at| Probability::from_log(scores[at].into())));
        } else {
            let scores = elements::<f64>(self.scores.bytes);
            self.emissions.extend(positions.map(|at| Probability::from_log(scores[at])));
        }
    }

    /// Runs forward over all steps, keeps the arrivals before the `kept` ones, and returns the likelihood.
    fn forward(&mut self, kept: Range<usize>) -> Result<Probability> {
        let len = kept.len().saturating_mul(self.states.slots.len());
        self.history.clear();
        self.history.try_reserve(len).map_err(|_| error!(Memory, "cannot allocate {len} probabilities"))?;
        self.recurrence.start(self.states.slots.len());
        for step in self.steps.clone() {
            if kept.contains(&step) {
                self.history.extend_from_slice(&self.recurrence.arrivals);
            }
            self.set_emissions(step);
            self.recurrence.advance(&self.states.slots, &self.emissions);
        }
        Ok(self.recurrence.likelihood())
    }

    /// Writes the gradient of those of its steps that are rows of `out`, which holds zeros.
    fn gradient(&mut self, out: &mut Output<'_>) -> Result<()> {
        let own = self.steps.start.max(out.rows.start)..self.steps.end.min(out.rows.end);
        if own.is_empty() {
            return Ok(());
        }
        let likelihood = self.forward(own.clone())?;
        if likelihood.mantissa == 0.0 {
            return Ok(());
        }
        let count = self.states.slots.len();
        let mut shares = vec![0.0; self.states.classes.len()];
        self.states.slots.reverse();
        self.recurrence.start(count);
        for step in (own.start..self.steps.end).rev() {
            self.set_emissions(step);
            self.recurrence.advance(&self.states.slots, &self.emissions);
            if step >= own.end {
                continue;
            }
            let before = self.history[(step - own.start) * count..][..count].iter().rev();
            shares.fill(0.0);
            for ((before, &after), &slot) in before.zip(&self.recurrence.departures[2..]).zip(&self.states.slots) {
                shares[slot] += before.times(after).in_units_of(likelihood.exponent);
            }
            for (class, share) in self.states.classes.iter().zip(&shares) {
                write(out, (step - out.rows.start) * out.width + class, -share / likelihood.mantissa);
            }
        }
        Ok(())
    }
}

fn write(out: &mut Output<'_>, position: usize, value: f64) {
    if out.dtype == DType::F32 {
        elements_mut::<f32>(out.bytes)[position] = value as f32;
    } else {
        elements_mut::<f64>(out.bytes)[position] = value;
    }
}

impl GenericKernel for Ctc {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let [steps, labels] = [0, 1].map(|side| operands.levels(side).expect("both operands are ragged")[0]);
        let all_labels = elements::<i64>(operands.input(1).bytes);
        let mut sequence = Sequence {
            scores: operands.input(0),
            steps: 0..0,
            states: States::default(),
            recurrence: Recurrence::default(),
            emissions: Vec::new(),
            history: Vec::new(),
        };
        out.bytes.fill(0);
        for index in if self.is_gradient { 0..steps.len() - 1 } else { out.rows.clone() } {
            sequence.steps = steps[index]..steps[index + 1];
            sequence.states.set(*self, &all_labels[labels[index]..labels[index + 1]], sequence.scores.shape[1])?;
            if self.is_gradient {
                sequence.gradient(&mut out)?;
            } else {
                let position = index - out.rows.start;
                write(&mut out, position, 0.0 - sequence.forward(0..0)?.log());
            }
        }
        Ok(())
    }
}
