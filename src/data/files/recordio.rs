//! PaddlePaddle Fluid's RecordIO: chunks of records, each of which is a list of tensors with their levels.

use std::path::Path;

use super::columns::tensor_positions;
use super::{Input, snappy, whole};
use crate::data::{Feeder, Stream};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::tensor::{DType, Record, Tensor};

const MAGIC: u32 = 0x0102_0304;
/// A chunk ends early at this size, so that a reader needs little memory.
const CHUNK_BYTES: usize = 1 << 26;

const DTYPES: [(DType, u64); 9] = [
    (DType::Bool, 0),
    (DType::I16, 1),
    (DType::I32, 2),
    (DType::I64, 3),
    (DType::F16, 4),
    (DType::F32, 5),
    (DType::F64, 6),
    (DType::U8, 20),
    (DType::I8, 21),
];

// The keys of the two fields of a tensor's protobuf descriptor.
const DTYPE_KEY: u64 = 0x08;
const SIZE_KEY: u64 = 0x10;

/// Writes and reads the RecordIO files of PaddlePaddle Fluid. To train on one, use
/// [`open_files`](super::open_files).
///
/// ```
/// # use rillgraph::data::{Feeder, Reader, RecordIo, open_files};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("squares.recordio");
/// let feeder = Feeder::new([("x", "f32[n]"), ("square", "f32[n]")])?;
/// RecordIo::new().write(&path, Reader::new(&feeder, || (0..100).map(|x| (x, x * x))))?;
/// assert_eq!(open_files([&path], &feeder)?.batch(30).count(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct RecordIo {
    compresses: bool,
    records_per_chunk: usize,
}

impl Default for RecordIo {
    fn default() -> Self {
        Self::new()
    }
}

impl RecordIo {
    /// Writes as Fluid does by default: with Snappy, and 1,000 records in a chunk.
    pub fn new() -> Self {
        Self { compresses: true, records_per_chunk: 1000 }
    }

    /// Leaves out Snappy. The file is then byte for byte what Fluid would write.
    pub fn uncompressed(self) -> Self {
        Self { compresses: false, ..self }
    }

    /// Sets how many records a chunk has, which a reader holds at once. It also ends at 64 MiB.
    pub fn records_per_chunk(self, records_per_chunk: usize) -> Self {
        Self { records_per_chunk, ..self }
    }

    /// Writes each batch of a [`Reader`](crate::data::Reader), or each list of tensors, as a record, and
    /// gives their number. The file is replaced only once all are written.
    ///
    /// The format has no `u16`, `u32`, `u64`, `bf16` or `complex64`.
    pub fn write(
        &self,
        path: impl AsRef<Path>,
        records: impl IntoIterator<Item = Result<impl AsRef<[Tensor]>>>,
    ) -> Result<u64> {
        ensure!(self.records_per_chunk > 0, Config, "a chunk needs at least one record");
        whole::replace_with(path.as_ref(), |write| {
            let mut records = records.into_iter().fuse();
            let mut payload = Vec::new();
            let mut total = 0;
            loop {
                let mut count = 0;
                while let Some(record) =
                    (count < self.records_per_chunk && payload.len() < CHUNK_BYTES).then(|| records.next()).flatten()
                {
                    encode(record?.as_ref(), &mut payload)
                        .map_err(|error| error.context(format_args!("record {total}")))?;
                    (count, total) = (count + 1, total + 1);
                }
                if count == 0 {
                    return Ok(total);
                }
                let packed = self.compresses.then(|| snappy::compress(&payload));
                let stored = packed.as_ref().unwrap_or(&payload);
                let header =
                    [MAGIC, narrow(count)?, crc32fast::hash(stored), self.compresses.into(), narrow(stored.len())?];
                write(header.map(u32::to_le_bytes).as_flattened())?;
                write(stored)?;
                payload.clear();
            }
        })
    }

    /// The tensors of each record of a file, as they are stored. The iterator ends after an error.
    pub fn read(path: impl AsRef<Path>) -> Result<impl Iterator<Item = Result<Vec<Tensor>>>> {
        let path = path.as_ref().to_owned();
        let input = Input::open(&path).map_err(|error| error.context(path.display()))?;
        let mut scanner = Some(Scanner::new(input));
        Ok(std::iter::from_fn(move || {
            let record = scanner.as_mut()?.next().inspect_err(|_| scanner = None);
            record.map_err(|error| error.context(path.display())).transpose()
        }))
    }
}

fn narrow(size: usize) -> Result<u32> {
    size.try_into().map_err(|_| error!(Data, "{size} bytes are more than a record or a chunk can hold"))
}

fn encode(tensors: &[Tensor], payload: &mut Vec<u8>) -> Result<()> {
    let mut record = narrow(tensors.len())?.to_le_bytes().to_vec();
    for tensor in tensors {
        let code = DTYPES.iter().find(|pair| pair.0 == tensor.dtype());
        let code = code.ok_or_else(|| error!(Data, "RecordIO cannot hold {}", tensor.dtype()))?.1;
        let mut descriptor = Vec::new();
        let fields = tensor.shape().iter().flat_map(|&size| [SIZE_KEY, size as u64]);
        for mut number in [DTYPE_KEY, code].into_iter().chain(fields) {
            while number >= 0x80 {
                descriptor.push(number as u8 | 0x80);
                number >>= 7;
            }
            descriptor.push(number as u8);
        }
        let levels = tensor
            .offsets()
            .iter()
            .flat_map(|level| [level.len() * size_of::<u64>()].into_iter().chain(level.iter().copied()));
        record.extend(0u32.to_le_bytes());
        record.extend(
            [tensor.offsets().len()].into_iter().chain(levels).flat_map(|number| (number as u64).to_le_bytes()),
        );
        record.extend([0, narrow(descriptor.len())?].map(u32::to_le_bytes).as_flattened());
        record.extend(descriptor);
        record.extend_from_slice(tensor.as_bytes());
    }
    payload.extend(narrow(record.len())?.to_le_bytes());
    payload.extend(record);
    Ok(())
}

/// The rest of a record.
struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let taken = usize::try_from(len).ok().and_then(|len| self.0.split_off(..len));
        taken.ok_or_else(|| error!(Format, "the record is shorter than its contents"))
    }

    /// A little-endian integer of this many bytes.
    fn number(&mut self, bytes: u64) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// As many bytes as the integer before them says.
    fn counted(&mut self, bytes: u64) -> Result<Bytes<'a>> {
        self.number(bytes).and_then(|len| self.take(len)).map(Bytes)
    }

    fn varint(&mut self) -> Result<u64> {
        let len =
            self.0.iter().take(9).position(|&byte| byte < 0x80).ok_or_else(|| error!(Format, "a size is not valid"))?;
        Ok(self.take(len as u64 + 1)?.iter().rev().fold(0, |number, &byte| number << 7 | u64::from(byte & 0x7f)))
    }

    fn version(&mut self) -> Result<()> {
        let version = self.number(4)?;
        ensure!(version == 0, Format, "tensors of version {version} are not supported");
        Ok(())
    }

    fn tensor(&mut self) -> Result<Tensor> {
        self.version()?;
        let level = |bytes: Bytes<'_>| {
            bytes.0.as_chunks().0.iter().map(|&offset| u64::from_le_bytes(offset) as usize).collect()
        };
        let levels = (0..self.number(8)?).map(|_| self.counted(8).map(level)).collect::<Result<Vec<Vec<_>>>>()?;
        self.version()?;
        let mut descriptor = self.counted(4)?;
        let mut dtype = None;
        let mut shape = smallvec::SmallVec::<[usize; 4]>::new();
        while !descriptor.0.is_empty() {
            match (descriptor.varint()?, descriptor.varint()?) {
                (DTYPE_KEY, code) => dtype = DTYPES.iter().find(|pair| pair.1 == code).map(|pair| pair.0),
                (SIZE_KEY, size) => shape.push(size as usize),
                (key, _) => return Err(error!(Format, "the descriptor has an unknown field {key:#x}")),
            }
        }
        let dtype = dtype.ok_or_else(|| error!(Format, "the dtype is not supported"))?;
        let len = shape.iter().fold(dtype.size(), |len, &size| len.saturating_mul(size));
        let tensor = Tensor::from_bytes(dtype, shape, self.take(len as u64)?)?;
        levels.into_iter().rev().try_fold(tensor, Tensor::with_offsets)
    }
}

/// Reads one chunk at a time.
struct Scanner {
    input: Input,
    stored: Vec<u8>,
    payload: Vec<u8>,
    /// Where the next record starts in the payload, and how many are left there.
    rest: (usize, u32),
    chunks: u64,
    records: u64,
}

impl Scanner {
    fn new(input: Input) -> Self {
        Self { input, stored: Vec::new(), payload: Vec::new(), rest: (0, 0), chunks: 0, records: 0 }
    }

    fn next(&mut self) -> Result<Option<Record>> {
        let (chunk, record) = (self.chunks, self.records);
        if self.rest.1 == 0 {
            if self.input.is_at_end()? {
                return Ok(None);
            }
            self.read_chunk().map_err(|error| error.context(format_args!("chunk {chunk}, from record {record}")))?;
        }
        let mut rest = Bytes(&self.payload[self.rest.0..]);
        let mut decode = || -> Result<Record> {
            let mut bytes = rest.counted(4)?;
            let count = bytes.number(4)?;
            let tensor = |slot| bytes.tensor().map_err(|error| error.context(format_args!("tensor {slot}")));
            let tensors = (0..count).map(tensor).collect::<Result<Record>>()?;
            ensure!(bytes.0.is_empty(), Format, "the record is longer than its contents");
            Ok(tensors)
        };
        let tensors =
            decode().map_err(|error| error.with_kind(ErrorKind::Format).context(format_args!("record {record}")))?;
        (self.rest, self.records) = ((self.payload.len() - rest.0.len(), self.rest.1 - 1), record + 1);
        Ok(Some(tensors))
    }

    fn read_chunk(&mut self) -> Result<()> {
        let header = self.input.next_bytes(5 * size_of::<u32>())?;
        let [magic, count, checksum, compressor, size] =
            std::array::from_fn(|at| u32::from_le_bytes(header.as_chunks().0[at]));
        ensure!(magic == MAGIC, Format, "the file is damaged, or is no RecordIO: the chunk has no magic number");
        let target = if compressor == 0 { &mut self.payload } else { &mut self.stored };
        self.input.read_next(size as usize, target)?;
        ensure!(crc32fast::hash(target) == checksum, Format, "the chunk is damaged: its checksum does not match");
        match compressor {
            0 => {}
            1 => snappy::decompress(&self.stored, &mut self.payload, |len| self.input.admit(len))?,
            _ => return Err(error!(Format, "the compressor {compressor} is neither none nor Snappy")),
        }
        // The checksum does not cover the count.
        let mut rest = Bytes(&self.payload);
        let fits = count > 0 && (0..count).all(|_| rest.counted(4).is_ok()) && rest.0.is_empty();
        ensure!(fits, Format, "the chunk is damaged: it does not have the {count} records that it claims");
        (self.rest, self.chunks) = ((0, count), self.chunks + 1);
        Ok(())
    }
}

pub(super) fn records(input: Input, feeder: Feeder) -> Stream {
    let mut scanner = Scanner::new(input);
    Box::new(std::iter::from_fn(move || {
        let number = scanner.records;
        let fit = |tensors: Record| {
            let given = tensors.len();
            let wanted = feeder.slots.len();
            if feeder.slots.iter().all(|slot| slot.columns.is_empty()) {
                ensure!(given == wanted, Data, "record {number} has {given} tensors, but there are {wanted} inputs");
                return feeder.slots.iter().zip(tensors).map(|(slot, it)| slot.fit_record(number, Ok(it))).collect();
            }
            let positions =
                tensor_positions(&feeder, given).map_err(|error| error.context(format_args!("record {number}")))?;
            feeder
                .slots
                .iter()
                .zip(positions)
                .map(|(slot, at)| slot.fit_record(number, Ok(tensors[at].clone())))
                .collect()
        };
        scanner.next().transpose().map(|tensors| tensors.and_then(fit))
    }))
}
