//! Parsing the expressions over sizes that an archive has as text.
//!
//! Guards are Python, such as `L['x'].size()[0] % 2 == 0`. Recorded sizes are SymPy's constructors, such as
//! `Add(Symbol('s0', integer=True), Integer(3))`, which are Python too.

use crate::ir::{Operator, Token};

/// How deep an expression may nest.
const MOST_DEPTH: usize = 64;

/// What an expression refers to.
pub(super) enum Reference<'a> {
    Symbol(&'a str),
    /// An argument of `forward`, by its name and then the keys that lead into it, and an axis if it is a tensor.
    Argument {
        path: &'a [&'a str],
        axis: Option<usize>,
    },
}

/// The formula of an expression. There is none if it has a function or a reference that is not known.
pub(super) fn parse(text: &str, resolve: &dyn Fn(Reference<'_>) -> Option<Vec<Token>>) -> Option<Vec<Token>> {
    let mut parser = Parser { rest: text, resolve, tokens: Vec::new(), depth: 0 };
    parser.expression(0)?;
    parser.rest.trim().is_empty().then_some(parser.tokens)
}

/// The token of an operator that is known to exist.
pub(super) fn apply(name: &str) -> Token {
    Token::Apply(Operator::named(name).expect("formulas have this operator"))
}

/// How tightly `not` and a minus sign bind, on the scale of [`INFIX`].
const NOT: u8 = 3;
const MINUS: u8 = 9;

/// Each infix operator with how tightly it binds, and the operators of its formula. A longer one precedes its prefix.
const INFIX: [(&str, u8, &[&str]); 17] = [
    ("or", 1, &["or"]),
    ("and", 2, &["and"]),
    ("==", 4, &["equal"]),
    ("!=", 4, &["equal", "not"]),
    (">=", 4, &["less", "not"]),
    ("<=", 4, &["greater", "not"]),
    (">", 4, &["greater"]),
    ("<", 4, &["less"]),
    ("|", 5, &["bit_or"]),
    ("&", 6, &["bit_and"]),
    ("+", 7, &["add"]),
    ("-", 7, &["sub"]),
    ("**", 10, &["pow"]),
    ("*", 8, &["mul"]),
    ("//", 8, &["div", "floor"]),
    ("/", 8, &["div"]),
    ("%", 8, &["mod"]),
];

/// The operators of a function's formula. Those of a binary one join each further argument to those before.
fn function(name: &str) -> Option<&'static [&'static str]> {
    let last = name.rsplit('.').next()?;
    Some(match last.trim_start_matches('_').trim_start_matches("sym_") {
        "Integer" | "float" => &[],
        "Add" => &["add"],
        "Mul" => &["mul"],
        "Rational" => &["div"],
        "FloorDiv" | "CleanDiv" => &["div", "floor"],
        "Mod" | "PythonMod" => &["mod"],
        "Pow" | "PowByNatural" | "pow" => &["pow"],
        "Min" | "min" => &["min"],
        "Max" | "max" => &["max"],
        "abs" => &["abs"],
        "floor" => &["floor"],
        "ceil" => &["ceil"],
        "trunc" | "int" => &["trunc"],
        "round" => &["round"],
        "sqrt" => &["sqrt"],
        "log2" => &["log2"],
        "not" => &["not"],
        _ => return None,
    })
}

struct Parser<'a> {
    rest: &'a str,
    resolve: &'a dyn Fn(Reference<'_>) -> Option<Vec<Token>>,
    tokens: Vec<Token>,
    depth: usize,
}

impl<'a> Parser<'a> {
    /// Takes `prefix` if the text goes on with it.
    fn take(&mut self, prefix: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(prefix)?;
        Some(())
    }

    fn take_while(&mut self, belongs: fn(char) -> bool) -> &'a str {
        let text = self.rest.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
        self.rest = rest;
        taken
    }

    fn take_through(&mut self, end: &str) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(taken)
    }

    fn emit(&mut self, operators: &[&str]) {
        operators.iter().for_each(|name| self.tokens.push(apply(name)));
    }

    /// An operand, and the infix operators after it that bind more tightly than `floor`.
    fn expression(&mut self, floor: u8) -> Option<()> {
        self.depth += 1;
        (self.depth <= MOST_DEPTH).then_some(())?;
        self.operand()?;
        while let Some(&(text, binding, operators)) =
            INFIX.iter().find(|it| self.rest.trim_start().starts_with(it.0)).filter(|it| it.1 > floor)
        {
            self.take(text)?;
            // A power groups to the right.
            self.expression(binding - u8::from(text == "**"))?;
            self.emit(operators);
        }
        self.depth -= 1;
        Some(())
    }

    fn operand(&mut self) -> Option<()> {
        if self.take("(").is_some() {
            self.expression(0)?;
            self.take(")")?;
        } else if self.take("-").is_some() {
            self.expression(MINUS)?;
            self.tokens.extend([Token::Number(-1.0), apply("mul")]);
        } else if self.take("not ").is_some() {
            self.expression(NOT)?;
            self.emit(&["not"]);
        } else if self.take("Symbol('").is_some() {
            let name = self.take_through("'")?;
            self.take_through(")")?;
            self.tokens.extend((self.resolve)(Reference::Symbol(name))?);
        } else if self.rest.trim_start().starts_with("L[") {
            self.take("L")?;
            self.argument()?;
        } else {
            self.number_or_call()?;
        }
        Some(())
    }

    fn number_or_call(&mut self) -> Option<()> {
        let mut word = self.take_while(|c| c.is_alphanumeric() || c == '_' || c == '.').to_owned();
        if word.starts_with(|c: char| c.is_ascii_digit()) && word.ends_with('e') {
            word += self.take_while(|c| c == '-' || c == '+');
            word += self.take_while(|c| c.is_ascii_digit());
        }
        let number = match word.as_str() {
            "True" => Some(1.0),
            "False" => Some(0.0),
            word => word.trim_start_matches("math.").parse().ok(),
        };
        if let Some(number) = number {
            self.tokens.push(Token::Number(number));
            return Some(());
        }
        let operators = function(&word)?;
        self.take("(")?;
        self.expression(0)?;
        if operators.first().and_then(|name| Operator::named(name)).is_some_and(|it| it.operand_count() == 2) {
            while self.take(",").is_some() {
                self.expression(0)?;
                self.emit(operators);
            }
        } else {
            self.emit(operators);
        }
        self.take(")")
    }

    /// What follows the `L` of `L['inputs'][1].mask.size()[0]`.
    fn argument(&mut self) -> Option<()> {
        let mut path = Vec::new();
        let axis = loop {
            if self.take(".size()[").is_some() {
                break Some(self.take_through("]")?.parse().ok()?);
            } else if self.take("['").is_some() {
                path.push(self.take_through("']")?);
            } else if self.take("[").is_some() {
                path.push(self.take_through("]")?);
            } else if self.take(".").is_some() {
                path.push(self.take_while(|c| c.is_alphanumeric() || c == '_'));
            } else {
                break None;
            }
        };
        self.tokens.extend((self.resolve)(Reference::Argument { path: &path, axis })?);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Formula;

    /// Every reference is 6.
    fn value(text: &str) -> Option<f64> {
        let tokens = parse(text, &|_| Some(vec![Token::Number(6.0)]))?;
        Some(Formula::new(tokens)?.evaluate(&|_| 0, &|_| 0.0))
    }

    #[test]
    fn expressions_mean_what_they_do_in_python() {
        for (text, expected) in [
            ("(L['x'].size()[0] % 4) == 2", 1.0),
            ("(-7) + L['xs'][1]['a b'].mask.size()[2] >= 0 or not L['k'] <= 5 and True", 1.0),
            ("1 | L['n'] & L['n'] - 1", 5.0),
            ("(2 > 1) & (L['n'] & 1 == 0)", 1.0),
            ("-7 // 2 + -7 % 4 * 10", 6.0),
            ("-2 ** 2 ** 3 - 10 - 1", -267.0),
            ("math.trunc(torch.sym_float(L['x'].size()[0]) ** 0.5) + round(2.5) + 25e-1", 6.5),
            ("torch.sym_max(1, L['n'], 7) != 7", 0.0),
            ("Add(Mul(Integer(2), Symbol('s0', positive=True, integer=True)), Integer(-3))", 9.0),
        ] {
            assert_eq!(value(text), Some(expected), "{text}");
        }
    }

    #[test]
    fn what_is_not_understood_is_not_guessed() {
        for text in ["", "1 +", "math.cos(1)", "round(1.25, 1)", "1 << 2", "1 if 2 else 3", &"(".repeat(100_000)] {
            assert_eq!(value(text), None);
        }
    }
}
