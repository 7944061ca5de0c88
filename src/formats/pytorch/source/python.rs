//! Python's syntax: expressions, literals and names.

use std::fmt::{self, Display, Write};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::erased::IteratorExt;
use crate::tensor::{DType, Scalar};

/// The precedence of an expression's outermost operator, from lowest to highest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    Comparison,
    Or,
    Xor,
    And,
    Sum,
    Product,
    Sign,
    Power,
    Atom,
}

#[derive(Clone, PartialEq)]
pub(super) struct Expr {
    text: String,
    precedence: Precedence,
}

impl Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Expr {
    /// A name, call or the like.
    pub(super) fn atom(text: impl Display) -> Self {
        Self { text: text.to_string(), precedence: Precedence::Atom }
    }

    pub(super) fn call(function: impl Display, arguments: impl IntoIterator<Item = String>) -> Self {
        Self::atom(format_args!("{function}({})", joined(arguments)))
    }

    /// A number of a dtype, in the fewest digits that give it back.
    pub(super) fn number(value: Scalar, dtype: DType) -> Self {
        let real = |x: f64| match x {
            _ if x.is_nan() => "torch.nan".to_owned(),
            _ if x.is_infinite() => format!("{}torch.inf", if x < 0.0 { "-" } else { "" }),
            // The fewest digits for the greatest f32 exceed it, which PyTorch refuses.
            _ if dtype == DType::F64 || x.abs() == f64::from(f32::MAX) => format!("{x:?}"),
            _ => format!("{:?}", x as f32),
        };
        let text = match value {
            _ if dtype == DType::Bool => if value.is_true() { "True" } else { "False" }.to_owned(),
            Scalar::Int(x) => x.to_string(),
            Scalar::Real(x) => real(x),
            Scalar::Complex(z) => format!("complex({}, {})", real(z.re), real(z.im)),
        };
        Self { precedence: if text.starts_with('-') { Precedence::Sign } else { Precedence::Atom }, text }
    }

    pub(super) fn len(&self) -> usize {
        self.text.len()
    }

    pub(super) fn is_name(&self) -> bool {
        is_identifier(&self.text)
    }

    /// Whether it is a weight of the module.
    pub(super) fn is_member(&self) -> bool {
        self.precedence == Precedence::Atom && self.text.starts_with("self.") && !self.text.contains('(')
    }

    fn parenthesized_if(&self, needs_parentheses: bool) -> String {
        if needs_parentheses { format!("({self})") } else { self.text.clone() }
    }

    /// With an attribute or a subscript after it.
    pub(super) fn then(&self, suffix: impl Display) -> Self {
        Self::atom(format_args!("{}{suffix}", self.parenthesized_if(self.precedence < Precedence::Atom)))
    }

    pub(super) fn method(&self, name: &str, arguments: impl IntoIterator<Item = String>) -> Self {
        Self::call(self.then(format_args!(".{name}")), arguments)
    }

    pub(super) fn negated(&self) -> Self {
        Self {
            text: format!("-{}", self.parenthesized_if(self.precedence <= Precedence::Sign)),
            precedence: Precedence::Sign,
        }
    }

    pub(super) fn infix(&self, operator: &str, right: &Expr) -> Self {
        let precedence = match operator {
            "**" => Precedence::Power,
            "*" | "/" | "//" | "@" => Precedence::Product,
            "+" | "-" => Precedence::Sum,
            "&" => Precedence::And,
            "^" => Precedence::Xor,
            "|" => Precedence::Or,
            _ => Precedence::Comparison,
        };
        let left = self.parenthesized_if(
            self.precedence < precedence
                || (self.precedence == precedence && matches!(precedence, Precedence::Power | Precedence::Comparison)),
        );
        Self {
            text: format!("{left} {operator} {}", right.parenthesized_if(right.precedence <= precedence)),
            precedence,
        }
    }
}

/// A list of arguments, from anything that displays.
macro_rules! args {
    ($($argument:expr),*) => { [$($argument.to_string()),*] };
}
pub(super) use args;

pub(super) fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect_dyn::<Vec<_>>().join(", ")
}

pub(super) fn tuple(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect_dyn();
    format!("({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
}

/// A string literal, all in printable ASCII.
pub(super) fn quoted(text: &str) -> String {
    let mut literal = String::from('"');
    for c in text.chars() {
        _ = match c {
            '"' | '\\' => write!(literal, "\\{c}"),
            '\n' => write!(literal, "\\n"),
            ' '..='~' => write!(literal, "{c}"),
            ..='\u{ffff}' => write!(literal, "\\u{:04x}", u32::from(c)),
            _ => write!(literal, "\\U{:08x}", u32::from(c)),
        };
    }
    literal + "\""
}

pub(super) fn dtype(dtype: DType) -> String {
    let kind = match dtype.to_string().chars().next() {
        _ if dtype == DType::Bool => return "torch.bool".to_owned(),
        Some('b') => "bfloat",
        Some('c') => "complex",
        Some('f') => "float",
        Some('u') => "uint",
        _ => "int",
    };
    format!("torch.{kind}{}", 8 * dtype.size())
}

const KEYWORDS: &str = "False None True and as assert async await break class continue def del elif else except finally \
    for from global if import in is lambda nonlocal not or pass raise return try while with yield";
/// What generated code refers to.
const IN_USE: &str = "F Tensor amax complex int min nn saturate self torch tuple";

/// Python would mangle a name with two underscores first, and fold some letters beyond ASCII.
pub(super) fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !name.starts_with("__")
        && !KEYWORDS.split_whitespace().any(|keyword| keyword == name)
}

/// The variables of a function.
#[derive(Default)]
pub(super) struct Names {
    taken: FxHashSet<String>,
    /// For each stem, the last number that was put after it.
    suffixes: FxHashMap<String, usize>,
    temporaries: usize,
}

impl Names {
    /// A new one, as much like `wish` as can be.
    pub(super) fn fresh(&mut self, wish: &str) -> String {
        let words: Vec<_> =
            wish.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect_dyn();
        let stem = if is_identifier(wish) { wish.to_owned() } else { words.join("_") };
        let stem = if stem.starts_with(|c: char| !c.is_ascii_digit()) { stem } else { format!("v{stem}") };
        let is_free = |name: &String| {
            is_identifier(name) && !self.taken.contains(name) && !IN_USE.split(' ').any(|used| used == name)
        };
        let mut name = stem.clone();
        while !is_free(&name) {
            let suffix = self.suffixes.entry(stem.clone()).or_default();
            *suffix += 1;
            name = format!("{stem}_{suffix}");
        }
        self.taken.insert(name.clone());
        name
    }

    pub(super) fn temporary(&mut self) -> String {
        self.temporaries += 1;
        self.fresh(&format!("t{}", self.temporaries))
    }
}
