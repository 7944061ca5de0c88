//! A position in the text, and the words, numbers and punctuation that can be read from there.
//!
//! What a character means depends on where it is: a dot is part of a name, but ends the size in `0..n`. So there are no
//! tokens, and the parser asks for what it expects. A statement ends with its line, and `;` starts a comment.

use std::str::FromStr;

use crate::error::{Error, ErrorKind, Result, error};

#[derive(Clone, Copy)]
pub(super) struct Cursor<'t> {
    text: &'t str,
    /// What has not been read yet. It never starts with a blank or a comment.
    rest: &'t str,
}

impl<'t> Cursor<'t> {
    pub(super) fn new(text: &'t str) -> Self {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut cursor = Self { text, rest: text };
        cursor.advance(0);
        cursor
    }

    /// Reads `len` bytes and returns them, and skips any blanks and comment after them.
    fn advance(&mut self, len: usize) -> &'t str {
        let (read, rest) = self.rest.split_at(len);
        self.rest = rest.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
        if self.rest.starts_with(';') {
            self.rest = self.rest.trim_start_matches(|c| c != '\n');
        }
        read
    }

    /// Gives an error the line and column of this position, and shows the line.
    #[cold]
    pub(super) fn locate(&self, error: Error) -> Error {
        /// How many characters of the line are shown on either side.
        const SHOWN: usize = 60;

        let before = &self.text[..self.text.len() - self.rest.len()];
        let start = before.rsplit('\n').next().unwrap_or_default();
        let (line, column) = (before.matches('\n').count() + 1, start.chars().count());
        let shown = start.chars().skip(column.saturating_sub(SHOWN));
        let shown = shown.chain(self.rest.lines().next().unwrap_or_default().chars().take(SHOWN));
        let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
        let kind = if error.kind() == ErrorKind::Unsupported { error.kind() } else { ErrorKind::Format };
        let error = error.with_kind(kind).context(format_args!("line {line}, column {}", column + 1));
        error.note(format!("| {shown}")).note(format!("| {:>1$}", '^', column.min(SHOWN) + 1))
    }

    /// The error for text that is not `what` it should be.
    #[cold]
    pub(super) fn expected(&self, what: &str) -> Error {
        let word = || self.rest.chars().take_while(|c| c.is_alphanumeric() || *c == '_').take(40).collect::<String>();
        let found = match self.rest.chars().next() {
            None => "the end of the text".to_owned(),
            Some('\n') => "the end of the line".to_owned(),
            Some(c) if c.is_alphanumeric() || c == '_' => format!("`{}`", word()),
            Some(c) => format!("`{}`", c.escape_debug()),
        };
        self.locate(error!(Format, "expected {what}, found {found}"))
    }

    pub(super) fn is_at(&self, text: &str) -> bool {
        self.rest.starts_with(text)
    }

    pub(super) fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    pub(super) fn is_at_line_end(&self) -> bool {
        self.is_at_end() || self.is_at("\n")
    }

    pub(super) fn skip_empty_lines(&mut self) {
        while self.eat("\n") {}
    }

    /// Requires the statement to end here, and goes on to the next.
    pub(super) fn end_line(&mut self) -> Result<()> {
        if !self.is_at_line_end() {
            return Err(self.expected("the end of the line"));
        }
        self.skip_empty_lines();
        Ok(())
    }

    /// Reads some punctuation, if it comes next.
    pub(super) fn eat(&mut self, punctuation: &str) -> bool {
        self.is_at(punctuation).then(|| self.advance(punctuation.len())).is_some()
    }

    pub(super) fn require(&mut self, punctuation: &str) -> Result<()> {
        if self.eat(punctuation) { Ok(()) } else { Err(self.expected(&format!("`{punctuation}`"))) }
    }

    /// Reads any letters, digits, underscores and `other` characters that come next.
    pub(super) fn word(&mut self, other: &str) -> &'t str {
        let rest = self.rest.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_' || other.contains(c));
        self.advance(self.rest.len() - rest.len())
    }

    /// Reads a word, if it is the next one. A value with the same name, which a colon follows, is not taken for it.
    pub(super) fn eat_word(&mut self, word: &str) -> bool {
        let mut after = *self;
        let is_next = after.word(".@") == word && !after.is_at(":");
        if is_next {
            *self = after;
        }
        is_next
    }

    pub(super) fn require_word(&mut self, word: &str) -> Result<()> {
        if self.eat_word(word) { Ok(()) } else { Err(self.expected(&format!("`{word}`"))) }
    }

    /// Reads one of some words, and returns what goes with it.
    pub(super) fn one_of<T: Clone>(&mut self, choices: &[(&str, T)]) -> Result<T> {
        let chosen = choices.iter().find(|(word, _)| self.eat_word(word)).map(|(_, meaning)| meaning.clone());
        chosen.ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|(word, _)| format!("`{word}`")).collect();
            self.expected(&words.join(" or "))
        })
    }

    /// Reads a word that may have `other` characters, as a `T`.
    pub(super) fn parsed<T: FromStr>(&mut self, other: &str, what: &str) -> Result<T> {
        let start = *self;
        self.word(other).parse().map_err(|_| start.expected(what))
    }

    pub(super) fn count(&mut self) -> Result<usize> {
        self.parsed("", "a whole number")
    }

    pub(super) fn float(&mut self) -> Result<f64> {
        self.parsed(".+-", "a number")
    }

    /// Reads items with commas between them, up to and including `end`.
    pub(super) fn list<T>(&mut self, end: &str, item: &mut dyn FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() && !self.eat(",") {
                return Err(self.expected(&format!("`,` or `{end}`")));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Reads text in double quotes, with Rust's escapes.
    pub(super) fn quoted(&mut self) -> Result<String> {
        let mut chars = self.rest.strip_prefix('"').ok_or_else(|| self.expected("`\"`"))?.chars();
        let mut text = String::new();
        loop {
            let here = Self { rest: chars.as_str(), ..*self };
            text.push(match chars.next() {
                Some('"') => break,
                Some('\\') => escaped(&mut chars).ok_or_else(|| here.locate(error!(Format, "this is no escape")))?,
                None | Some('\n') => return Err(here.expected("`\"`")),
                Some(c) => c,
            });
        }
        self.advance(self.rest.len() - chars.as_str().len());
        Ok(text)
    }

    /// Reads a name, which is quoted unless it is plain.
    pub(super) fn name(&mut self) -> Result<String> {
        match self.rest.chars().next() {
            Some('"') => self.quoted(),
            Some(c) if c.is_alphabetic() || c == '_' => Ok(self.word(".@").to_owned()),
            _ => Err(self.expected("a name")),
        }
    }
}

/// The character that an escape stands for. Its backslash has been read.
fn escaped(chars: &mut std::str::Chars<'_>) -> Option<char> {
    Some(match chars.next()? {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        '0' => '\0',
        'u' => {
            let (digits, rest) = chars.as_str().strip_prefix('{')?.split_once('}')?;
            *chars = rest.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
        }
        c @ ('\\' | '"' | '\'') => c,
        _ => return None,
    })
}
