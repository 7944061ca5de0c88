//! NumPy's `.npz`: a zip archive of `.npy` files.

use std::io::{Cursor, Read, Seek, SeekFrom, Write};

use zip::result::ZipError;
use zip::write::SimpleFileOptions;

use super::header::Header;
use super::{Input, unreadable};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::limits::require_backed;
use crate::tensor::{DType, Tensor};

pub(crate) struct Archive<R> {
    zip: zip::ZipArchive<R>,
    len: u64,
    /// The bytes of the arrays so far.
    taken: u64,
    pub(crate) names: Vec<String>,
}

fn damaged(why: ZipError) -> Error {
    error!(Format, "this is no `.npz` file, or it is damaged: {why}")
}

impl<R: Read + Seek> Archive<R> {
    pub(crate) fn new(mut file: R) -> Result<Self> {
        let len = file.seek(SeekFrom::End(0)).map_err(unreadable)?;
        let zip = zip::ZipArchive::new(file).map_err(damaged)?;
        let names = zip.file_names().map(|name| name.map(|name| name.strip_suffix(".npy").unwrap_or(&name).to_owned()));
        Ok(Self { names: names.collect_dyn::<Result<_, _>>().map_err(damaged)?, zip, len, taken: 0 })
    }

    pub(crate) fn array(&mut self, index: usize) -> Result<Tensor> {
        let mut entry = Input { bytes: self.zip.by_index(index).map_err(damaged)?, packed: Some(self.len) };
        let header = Header::of_npy(&mut entry)?;
        self.taken = self.taken.saturating_add(header.bytes(&header.shape) as u64);
        require_backed(self.taken, self.len)?;
        let tensor = header.read(&mut entry, &header.shape, &mut Vec::new())?;
        // Reading on to the end checks the checksum.
        ensure!(entry.append(1, &mut Vec::new())? == 0, Format, "the array has more data than it claims");
        Ok(tensor)
    }
}

/// The contents of an archive of these arrays.
pub(crate) fn write<'a>(tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Result<Vec<u8>> {
    const ALIGN: usize = 64;

    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let failure = |why: ZipError| error!(Format, "cannot make an `.npz` file: {why}");
    for (name, tensor) in tensors {
        ensure!(tensor.offsets().is_empty(), Format, "`{name}` has sequence levels, which `.npz` cannot hold");
        let kind = match tensor.dtype() {
            DType::BF16 => {
                return Err(error!(Format, "`{name}` is of bf16, which `.npz` cannot hold").hint("use safetensors"));
            }
            dtype => dtype.to_string().remove(0),
        };
        let sizes: String = tensor.shape().iter().map(|size| format!("{size}, ")).collect_dyn();
        let header =
            format!("{{'descr': '<{kind}{}', 'fortran_order': False, 'shape': ({sizes})}}", tensor.dtype().size());
        let len = (header.len() + 13).next_multiple_of(ALIGN) - 12;
        let header = format!("{header:width$}\n", width = len - 1);
        let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored).large_file(true);
        zip.start_file(format!("{name}.npy"), options).map_err(failure)?;
        let parts = [b"\x93NUMPY\x02\x00", &(len as u32).to_le_bytes()[..], header.as_bytes(), tensor.as_bytes()];
        parts.into_iter().try_for_each(|part| zip.write_all(part)).map_err(|why| failure(why.into()))?;
    }
    Ok(zip.finish().map_err(failure)?.into_inner())
}
