//! Files of settings in JSON, such as `config.json`.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value as Json};

use crate::error::bail_as;

/// The greatest size, such as a width or a count of positions, that a setting may give.
const MOST: u64 = 1 << 31;

/// An object of settings. Its errors name the file and the key, and a null counts as a missing key.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    file: String,
    pub(crate) values: Map<String, Json>,
}

impl Settings {
    /// The settings of a file, which are none if it has no text.
    pub(crate) fn parse(file: &str, text: Option<&str>) -> Result<Self> {
        let values = text.map(serde_json::from_str).transpose().with_context(|| format!("{file} is no JSON object"))?;
        Ok(Self { file: file.to_owned(), values: values.unwrap_or_default() })
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Json> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    fn read<'a, T>(&'a self, key: &str, kind: &str, convert: impl Fn(&'a Json) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value| format!("{}: `{key}` must be {kind}, not {value}", self.file);
        self.get(key).map(|value| convert(value).with_context(|| wrong(value))).transpose()
    }

    pub(crate) fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        let size = |value: &Json| value.as_u64().filter(|size| (1..=MOST).contains(size)).map(|size| size as usize);
        self.read(key, "a whole number from 1 to 2^31", size)
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.with_context(|| format!("{} has no `{key}`", self.file))
    }

    /// The id of a token. Some models write -1 for none, and some have a list, whose first counts.
    pub(crate) fn id(&self, key: &str) -> Result<Option<u32>> {
        let id = self.read(key, "the id of a token", |value| value.get(0).unwrap_or(value).as_i64())?;
        Ok(id.and_then(|id| id.try_into().ok()))
    }

    /// A list of the ids of tokens, or one alone. Any that is negative is left out.
    pub(crate) fn ids(&self, key: &str) -> Result<Vec<u32>> {
        let ids = self.read(key, "the id of a token, or a list of them", |value| match value {
            Json::Array(items) => items.iter().map(Json::as_i64).collect(),
            alone => Some(vec![alone.as_i64()?]),
        })?;
        Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
    }

    /// The text of a special token, which may be given as an object with options.
    pub(crate) fn token(&self, key: &str) -> Option<&str> {
        self.get(key).and_then(|token| token.get("content").unwrap_or(token).as_str())
    }

    pub(crate) fn number(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number that is not negative", |value| value.as_f64().filter(|&number| number >= 0.0))
    }

    pub(crate) fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.read(key, "true or false", Json::as_bool)?.unwrap_or(default))
    }

    pub(crate) fn text(&self, key: &str) -> Result<Option<&str>> {
        self.read(key, "a string", Json::as_str)
    }

    /// A list of strings, or one string alone.
    pub(crate) fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.read(key, "a list of strings", |value| match value {
            Json::Array(items) => items.iter().map(Json::as_str).collect(),
            alone => Some(vec![alone.as_str()?]),
        })
    }

    /// The object of settings under a key, which is empty if there is none.
    pub(crate) fn nested(&self, key: &str) -> Result<Self> {
        let values = self.read(key, "an object", Json::as_object)?.cloned().unwrap_or_default();
        Ok(Self { file: format!("{}: `{key}`", self.file), values })
    }

    /// The error for the value that a key has.
    pub(crate) fn refuse<T>(&self, key: &str) -> Result<T> {
        bail_as!(
            Unsupported,
            "{}: the setting `{key}`: {} is not implemented",
            self.file,
            self.get(key).unwrap_or(&Json::Null)
        )
    }

    /// Refuses a setting that is there and has another value than `implemented`.
    pub(crate) fn require(&self, key: &str, implemented: impl Into<Json>) -> Result<()> {
        let implemented = implemented.into();
        let is_equal =
            |value: &Json| *value == implemented || value.as_f64().is_some_and(|it| implemented.as_f64() == Some(it));
        if self.get(key).is_none_or(is_equal) { Ok(()) } else { self.refuse(key) }
    }

    /// Refuses each of these settings unless it is switched off: missing, false or empty.
    pub(crate) fn require_off(&self, keys: &[&str]) -> Result<()> {
        let is_off = |value: &Json| match value {
            Json::Array(items) => items.is_empty(),
            Json::Object(entries) => entries.is_empty(),
            other => *other == false,
        };
        keys.iter().try_for_each(|key| if self.get(key).is_none_or(is_off) { Ok(()) } else { self.refuse(key) })
    }

    /// The width of each of `heads` equal parts of `width`.
    pub(crate) fn head_width(&self, width: usize, heads: usize) -> Result<usize> {
        ensure!(width.is_multiple_of(heads), "{}: a width of {width} cannot be cut into {heads} heads", self.file);
        Ok(width / heads)
    }

    pub(crate) fn to_text(&self) -> String {
        format!("{:#}\n", Json::Object(self.values.clone()))
    }
}
