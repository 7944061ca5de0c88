//! The filter `tojson` of `transformers`, which is Python's `json.dumps`.
//!
//! MiniJinja's own filter escapes the characters of HTML, which would change the prompt, and lacks most of the options.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::{MOST_DEPTH, invalid};

/// The spaces of one level.
const MOST_INDENT: usize = 64;

pub(super) fn tojson(state: &State<'_, '_>, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    if indent.is_some_and(|indent| indent > MOST_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MOST_INDENT} spaces")));
    }
    let separators = match options.get::<Option<Value>>("separators")? {
        Some(pair) => [pair.get_item_by_index(0)?, pair.get_item_by_index(1)?].map(|it| it.to_string()),
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let [is_ascii, is_sorted] = [flag("ensure_ascii")?, flag("sort_keys")?];
    options.assert_all_used()?;
    let mut writer = Writer { state, text: String::new(), indent, separators, is_ascii, is_sorted };
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    text: String,
    indent: Option<usize>,
    /// What stands between items, and what stands after a key.
    separators: [String; 2],
    is_ascii: bool,
    is_sorted: bool,
}

impl Writer<'_, '_, '_> {
    /// All text goes through here and costs fuel, since a small value can hold another one any number of times.
    fn push(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(1 + text.len() as u64 / 64)?;
        self.text.push_str(text);
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.push("null"),
            ValueKind::Bool => self.push(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => self.push(&value.to_string()),
            ValueKind::String => self.string(&value.to_string()),
            _ if depth >= MOST_DEPTH => Err(invalid("the value is nested too deeply for tojson")),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(value, depth),
            kind => Err(invalid(format!("tojson cannot write a value of the kind {kind}"))),
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let mut escaped = String::new();
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.is_ascii && character > '~' {
                escaped.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                escaped.push(character);
            }
        }
        self.push(&escaped)
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let paid = |item| self.state.consume_fuel(1).map(|()| item);
        let mut items = value.try_iter()?.map(paid).collect::<Result<Vec<_>, _>>()?;
        if is_map && self.is_sorted {
            items.sort();
        }
        let [between_items, after_key] = self.separators.clone();
        self.push(if is_map { "{" } else { "[" })?;
        for (index, item) in items.iter().enumerate() {
            self.push(if index == 0 { "" } else { &between_items })?;
            self.start_line(depth + 1)?;
            if is_map {
                self.string(&item.to_string())?;
                self.push(&after_key)?;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.start_line(depth)?;
        }
        self.push(if is_map { "}" } else { "]" })
    }

    fn start_line(&mut self, depth: usize) -> Result<(), Error> {
        self.indent.map_or(Ok(()), |indent| self.push(&format!("\n{}", " ".repeat(indent * depth))))
    }
}
