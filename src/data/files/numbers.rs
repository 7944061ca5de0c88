//! Numbers in text, with a decimal point or a decimal comma.

use std::borrow::Cow;

use super::text::excerpt;
use crate::data::nested::exactly;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Scalar};

/// A number as Rust writes it, or a truth value. NaN stands for a missing value, and so is none.
pub(super) fn plain(text: &str) -> Result<Scalar> {
    ensure!(!text.is_empty(), Data, "the cell is empty");
    let truth = || ["false", "true"].iter().position(|word| word.eq_ignore_ascii_case(text)).map(Scalar::from);
    let is_written = |x: &f64| x.is_finite() || (x.is_infinite() && !text.contains(|c: char| c.is_ascii_digit()));
    let number = text.parse().map(Scalar::Int).ok().or_else(|| text.parse().ok().filter(is_written).map(Scalar::Real));
    number.or_else(truth).ok_or_else(|| error!(Data, "{} is no number", excerpt(text)))
}

/// Whether `text` is digits in groups of three between `separator`s, as in `-12,345`.
fn is_grouped(text: &str, separator: char) -> bool {
    let mut groups = text.trim_start_matches(['-', '+']).split(separator);
    let are_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    groups.next().is_some_and(|first| (1..=3).contains(&first.len()) && !first.starts_with('0') && are_digits(first))
        && groups.all(|group| group.len() == 3 && are_digits(group))
}

fn other(mark: char) -> char {
    if mark == '.' { ',' } else { '.' }
}

/// The decimal mark of one file.
pub(super) struct Notation {
    /// What a number has shown it to be.
    shown: Option<char>,
    /// Whether a float such as `1.500` is taken to have a decimal point until then.
    has_points: bool,
}

impl Notation {
    pub(super) fn new(has_points: bool) -> Self {
        Self { shown: None, has_points }
    }

    /// Reads a number, and learns from it. `1,5` shows the mark, while `1,500` may have a thousands separator.
    pub(super) fn read(&mut self, original: &str, dtype: DType) -> Result<Scalar> {
        let text = if original.is_ascii() { Cow::from(original) } else { original.replace('\u{2212}', "-").into() };
        let Some((whole, mark, fraction)) =
            text.rfind(['.', ',']).map(|at| (&text[..at], text[at..].chars().next().unwrap_or('.'), &text[at + 1..]))
        else {
            return exactly(plain(&text)?, dtype);
        };
        let no_number = || error!(Data, "{} is no number", excerpt(original));
        // A comma with no digit after it, as in `4,`, is punctuation, and must not pass for a decimal mark.
        if mark == ',' && fraction.is_empty() {
            return Err(no_number());
        }
        let is_doubtful = is_grouped(&text, mark);
        let decimal = self.shown.or((self.has_points && dtype.is_float()).then_some('.'));
        if is_doubtful && (whole.contains(mark) || decimal != Some(mark)) {
            let error =
                error!(Data, "the `{mark}` in {} may be a decimal mark or a thousands separator", excerpt(original));
            return Err(error.hint("save the file without thousands separators"));
        }
        let number = match whole.contains(other(mark)) {
            true if !is_grouped(whole, other(mark)) => return Err(no_number()),
            false if mark == '.' => plain(&text),
            _ => plain(&format!("{}.{fraction}", whole.replace(other(mark), ""))),
        };
        let number = number.map_err(|_| no_number())?;
        if !is_doubtful && *self.shown.get_or_insert(mark) != mark {
            return Err(error!(
                Data,
                "{} has the decimal mark `{mark}`, but other cells have `{}`",
                excerpt(original),
                other(mark)
            ));
        }
        exactly(number, dtype)
    }
}
