//! Random changes to files, which mostly leave their syntax whole. The fuzzers use them too.

use fastrand::Rng;
use serde_json::Value as Json;

pub type Edit = fn(&[u8], &mut Rng) -> Option<Vec<u8>>;

fn number(rng: &mut Rng) -> i64 {
    let edges = [1 << 16, (1 << 31) - 1, 1 << 32, 1 << 47, 1 << 62, i64::MAX, i64::MIN, -1 << 31];
    if rng.u8(..3) == 0 { edges[rng.usize(..edges.len())] } else { rng.i64(-3..18) }
}

pub fn bytes(file: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (mut file, at) = (file.to_vec(), rng.choice(0..file.len())?);
    match rng.u8(..8) {
        0 => file.truncate(at),
        1 => _ = file.remove(at),
        2 => file[at..].iter_mut().take(4).for_each(|byte| *byte = 255),
        _ => file[at] = [0, 1, 2, 127, 128, rng.u8(..), file[rng.usize(..file.len())]][rng.usize(..7)],
    }
    Some(file)
}

/// Replaces a number, or a word or a line with another of the text, or removes a line.
pub fn text(file: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_#".contains(byte);
    let kind = rng.u8(..8);
    let mut pieces: Vec<&[u8]> = match kind {
        0 | 1 => file.split_inclusive(|&byte| byte == b'\n').collect(),
        _ => file.chunk_by(|a, b| is_in_word(a) == is_in_word(b)).collect(),
    };
    let at = rng.choice(0..pieces.len())?;
    let number = number(rng).to_string();
    let is_number = |piece: &[u8]| piece[0].is_ascii_digit();
    let is_alike = |other: &&[u8]| {
        (is_in_word(&other[0]), is_number(other)) == (is_in_word(&pieces[at][0]), is_number(pieces[at]))
    };
    pieces[at] = match kind {
        0 => &[],
        2 | 3 if is_number(pieces[at]) => number.as_bytes(),
        _ => rng.choice(Vec::from_iter(pieces.iter().copied().filter(is_alike)))?,
    };
    Some(pieces.concat())
}

/// Adds all parts of a value, each with its path and the last key on that.
fn parts<'a>(json: &'a Json, (path, key): (&mut Vec<usize>, &'a str), all: &mut Vec<(Vec<usize>, &'a str, &'a Json)>) {
    all.push((path.clone(), key, json));
    let items = json.as_array().into_iter().flatten().map(|item| (key, item));
    let fields = json.as_object().into_iter().flatten().map(|(key, field)| (key.as_str(), field));
    for (index, (key, part)) in items.chain(fields).enumerate() {
        path.push(index);
        parts(part, (path, key), all);
        path.pop();
    }
}

/// Changes one part, mostly into another that has the same key.
pub fn json(file: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (original, mut all): (Json, _) = (serde_json::from_slice(file).ok()?, Vec::new());
    parts(&original, (&mut Vec::new(), ""), &mut all);
    let (mut json, (path, key, _)) = (original.clone(), rng.choice(&all)?);
    let other = rng.choice(Vec::from_iter(all.iter().filter(|other| other.1 == *key)))?.2.clone();
    let part = path.iter().try_fold(&mut json, |json, &index| match json {
        Json::Object(fields) => fields.values_mut().nth(index),
        list => list.get_mut(index),
    })?;
    match (&mut *part, rng.u8(..3)) {
        (Json::Number(_), 0 | 1) => *part = number(rng).into(),
        (Json::Bool(flag), _) => *flag = !*flag,
        (Json::Array(items), 0) => _ = items.pop(),
        (Json::Array(items), 1) => items.extend(rng.choice(items.iter()).cloned()),
        _ => *part = other,
    }
    serde_json::to_vec(&json).ok()
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|&byte| byte < 0x80)?;
    Some(bytes.split_off(..=len)?.iter().rev().fold(0, |number, &byte| number << 7 | u64::from(byte & 0x7f)))
}

pub fn varint(number: u64) -> Vec<u8> {
    if number < 0x80 { vec![number as u8] } else { [vec![number as u8 | 0x80], varint(number >> 7)].concat() }
}

/// Drops, repeats or changes one field of a message, or of one inside it.
pub fn protobuf(file: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (mut rest, mut fields) = (file, Vec::new());
    while !rest.is_empty() {
        let (start, key) = (file.len() - rest.len(), take_varint(&mut rest)?);
        let len = match key & 7 {
            0 => take_varint(&mut rest).map(|_| 0)?,
            2 => take_varint(&mut rest)? as usize,
            5 => 4,
            _ => return None,
        };
        fields.push((key, rest.split_off(..len)?, start..file.len() - rest.len()));
    }
    // Messages are likelier to be chosen than numbers.
    let (key, contents, range) = rng.choose_multiple(fields, 2).into_iter().max_by_key(|it| it.1.len())?;
    let new = match (rng.u8(..16), key & 7) {
        (0, _) => Vec::new(),
        (1, _) => file[range.clone()].repeat(2),
        (_, 0) => [varint(key), varint(number(rng) as u64)].concat(),
        (_, 5) => [varint(key), (number(rng) as f32).to_le_bytes().into()].concat(),
        _ => {
            let inner = protobuf(contents, rng).or_else(|| {
                let (mut data, at) = (contents.to_vec(), rng.choice(0..contents.len() / 8)?);
                data[8 * at..][..8].copy_from_slice(&number(rng).to_le_bytes());
                Some(data)
            });
            let inner = inner.or_else(|| bytes(contents, rng))?;
            [varint(key), varint(inner.len() as u64), inner].concat()
        }
    };
    Some([&file[..range.start], &new, &file[range.end..]].concat())
}
