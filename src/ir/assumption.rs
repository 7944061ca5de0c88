//! What an imported program takes for granted about the sizes of its inputs.
//!
//! An exporter may have chosen a branch by a size, and an importer a rank. Neither leaves a trace in the nodes, so the
//! program lists these assumptions, and a run that breaks one is refused.

use super::{Atom, Dim};

/// A condition that a run checks before it computes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assumption {
    pub(crate) condition: Formula,
    /// The message of the error if it does not hold.
    pub(crate) message: String,
    pub(crate) applies: Applies,
}

/// The runs that an assumption matters to.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Applies {
    Always,
    /// Those that compute the value with this name.
    IfComputed(String),
    /// Those that fetch the value with this name.
    IfFetched(String),
}

/// Arithmetic on sizes, in postfix order. It computes in floats, as Python may have, and takes zero for false.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Formula(Vec<Token>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Token {
    Number(f64),
    Size(Dim),
    /// The value that is fed to the scalar input with this name.
    Input(String),
    Apply(Operator),
}

/// A function of one or two numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Operator(usize);

enum Function {
    Unary(fn(f64) -> f64),
    Binary(fn(f64, f64) -> f64),
}

/// Saved files have these names.
const OPERATORS: [(&str, Function); 23] = [
    ("add", Function::Binary(|a, b| a + b)),
    ("sub", Function::Binary(|a, b| a - b)),
    ("mul", Function::Binary(|a, b| a * b)),
    ("div", Function::Binary(|a, b| if b == 0.0 { f64::NAN } else { a / b })),
    ("mod", Function::Binary(|a, b| (a % b + b) % b)),
    ("pow", Function::Binary(f64::powf)),
    ("min", Function::Binary(f64::min)),
    ("max", Function::Binary(f64::max)),
    ("equal", Function::Binary(|a, b| (a == b).into())),
    ("less", Function::Binary(|a, b| (a < b).into())),
    ("greater", Function::Binary(|a, b| (a > b).into())),
    ("and", Function::Binary(|a, b| (a != 0.0 && b != 0.0).into())),
    ("or", Function::Binary(|a, b| (a != 0.0 || b != 0.0).into())),
    ("bit_and", Function::Binary(|a, b| (a as i64 & b as i64) as f64)),
    ("bit_or", Function::Binary(|a, b| (a as i64 | b as i64) as f64)),
    ("not", Function::Unary(|x| (x == 0.0).into())),
    ("abs", Function::Unary(f64::abs)),
    ("floor", Function::Unary(f64::floor)),
    ("ceil", Function::Unary(f64::ceil)),
    ("trunc", Function::Unary(f64::trunc)),
    ("round", Function::Unary(f64::round_ties_even)),
    ("sqrt", Function::Unary(f64::sqrt)),
    ("log2", Function::Unary(f64::log2)),
];

impl Operator {
    pub(crate) fn named(name: &str) -> Option<Self> {
        OPERATORS.iter().position(|(own, _)| *own == name).map(Self)
    }

    pub(crate) fn name(self) -> &'static str {
        OPERATORS[self.0].0
    }

    pub(crate) fn operand_count(self) -> usize {
        if matches!(OPERATORS[self.0].1, Function::Unary(_)) { 1 } else { 2 }
    }
}

impl Formula {
    /// There is none unless the tokens leave exactly one value, and feeds alone give their sizes.
    pub(crate) fn new(tokens: Vec<Token>) -> Option<Self> {
        let mut depth = 0usize;
        for token in &tokens {
            match token {
                Token::Apply(operator) => depth = depth.checked_sub(operator.operand_count())?,
                Token::Size(size) if size.is_computed() || size.mentions_active() => return None,
                _ => {}
            }
            depth += 1;
        }
        (depth == 1).then_some(Self(tokens))
    }

    pub(crate) fn tokens(&self) -> &[Token] {
        &self.0
    }

    /// The names of the symbols that it mentions, each once.
    pub(crate) fn symbols(&self) -> Vec<&str> {
        let mut symbols = Vec::new();
        for token in &self.0 {
            if let Token::Size(size) = token {
                size.list_symbols(&mut symbols);
            }
        }
        symbols
    }

    /// Its value, given those of the atoms and inputs. It is NaN if any part is undefined, as a division by zero is.
    pub(crate) fn evaluate(&self, atom: &dyn Fn(&Atom) -> usize, input: &dyn Fn(&str) -> f64) -> f64 {
        let mut stack = smallvec::SmallVec::<[f64; 16]>::new();
        for token in &self.0 {
            let mut pop = || stack.pop().expect("`new` has counted the operands");
            let value = match token {
                Token::Number(number) => *number,
                Token::Size(size) => size.evaluate_signed(&mut |it| atom(it)) as f64,
                Token::Input(name) => input(name),
                Token::Apply(operator) => match (&OPERATORS[operator.0].1, pop()) {
                    (Function::Unary(apply), x) => apply(x),
                    (Function::Binary(apply), right) => apply(pop(), right),
                },
            };
            if value.is_nan() {
                return value;
            }
            stack.push(value);
        }
        stack[0]
    }
}
