//! Labelled images from IDX files.

use std::ffi::c_char;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use rillgraph::data::{Feeder, open_files};

use crate::pointers::{Buffer, free, give, item, path};
use crate::status::{RgStatus, guarded};

/// Images with a label each, in memory.
pub struct RgDataset {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

/// The caller's buffers for a batch. The lengths count floats.
struct Destination {
    images: *mut f32,
    images_len: usize,
    labels: *mut f32,
    labels_len: usize,
}

impl RgDataset {
    fn load(images: &Path, labels: &Path) -> Result<Self> {
        let reader = open_files([images], &Feeder::new([("images", "u8[n, rows, columns]")])?)?;
        let reader = reader.beside(open_files([labels], &Feeder::new([("labels", "u8[n]")])?)?)?;
        let mut all = Self { pixels: Vec::new(), labels: Vec::new() };
        for record in reader {
            let record = record?;
            all.pixels.extend(record.get("images")?.as_bytes());
            all.labels.extend(record.get("labels")?.as_bytes());
        }
        Ok(all)
    }

    fn width(&self) -> usize {
        self.pixels.len() / self.labels.len().max(1)
    }

    /// The images of one of `total` parts. If they do not divide evenly, the first parts have one more.
    fn partition(&self, part: usize, total: usize) -> Result<Range<usize>> {
        let (part, total) = if total == 0 { (0, 1) } else { (part, total) };
        let count = self.labels.len();
        ensure!(part < total, "there is no part {part} of {total}");
        let start = |part: usize| part * (count / total) + part.min(count % total);
        ensure!(start(part) < start(part + 1), "part {part} of {total} has none of the {count} images");
        Ok(start(part)..start(part + 1))
    }

    /// Copies a batch, whose item `i` is image `index_of(i)`. The pointers must be valid for their lengths.
    unsafe fn copy(&self, batch: usize, to: Destination, index_of: impl FnMut(usize) -> usize) -> Result<()> {
        let Destination { images, images_len, labels, labels_len } = to;
        let width = self.width();
        ensure!(batch.checked_mul(width) == Some(images_len), "{images_len} floats are not {batch} images of {width}");
        ensure!(labels_len == batch, "{labels_len} floats are not {batch} labels");
        // SAFETY: the caller vouches for them.
        let [images, labels] =
            unsafe { [Buffer::new("images", images, images_len)?, Buffer::new("labels", labels, batch)?] };
        let indices = Vec::from_iter((0..batch).map(index_of));
        let pixels = indices.iter().flat_map(|index| &self.pixels[index * width..][..width]);
        images.fill(pixels.map(|&pixel| f32::from(pixel) / 255.0));
        labels.fill(indices.iter().map(|&index| self.labels[index].into()));
        Ok(())
    }
}

/// Reads images and labels of unsigned bytes from two IDX files, gzipped or not, such as those of MNIST.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_dataset_load(
    images: *const c_char,
    labels: *const c_char,
    out: *mut *mut RgDataset,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        give(out, || Ok(Box::into_raw(Box::new(RgDataset::load(path("images", images)?, path("labels", labels)?)?))))
    })
}

/// Frees a data set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_dataset_free(dataset: *mut RgDataset) {
    // SAFETY: the header's contract.
    unsafe { free(dataset) }
}

/// Gives the number of images, and of the pixels of each. Either may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_dataset_size(dataset: *const RgDataset, count: *mut usize, pixels: *mut usize) -> RgStatus {
    guarded(|| {
        // SAFETY: the header's contract.
        let (dataset, count, pixels) = unsafe {
            (item("dataset", dataset)?, Buffer::optional("count", count)?, Buffer::optional("pixels", pixels)?)
        };
        count.fill([dataset.labels.len()]);
        pixels.fill([dataset.width()]);
        Ok(())
    })
}

/// Copies `batch` images from number `first` on, with pixels from 0 to 1, and their labels. The lengths count
/// floats, and must be just those of the batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_dataset_read(
    dataset: *const RgDataset,
    first: usize,
    batch: usize,
    images: *mut f32,
    images_len: usize,
    labels: *mut f32,
    labels_len: usize,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        let dataset = item("dataset", dataset)?;
        let count = dataset.labels.len();
        ensure!(first.saturating_add(batch) <= count, "there are {count} images, and not {batch} from {first} on");
        dataset.copy(batch, Destination { images, images_len, labels, labels_len }, |index| first + index)
    })
}

/// Like rg_dataset_read, with images that are drawn at random, with replacement. The data set is cut into
/// `total` runs, and they come from number `part`, which counts from 0. A `total` of 0 means all of it.
///
/// `random` is the state of the draws. Start it at any seed, and keep one for each thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_dataset_sample(
    dataset: *const RgDataset,
    part: usize,
    total: usize,
    random: *mut u64,
    batch: usize,
    images: *mut f32,
    images_len: usize,
    labels: *mut f32,
    labels_len: usize,
) -> RgStatus {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        let dataset = item("dataset", dataset)?;
        let mut draws = fastrand::Rng::with_seed(*item("random", random)?);
        let range = dataset.partition(part, total)?;
        dataset.copy(batch, Destination { images, images_len, labels, labels_len }, |_| draws.usize(range.clone()))?;
        Buffer::new("random", random, 1).map(|state| state.fill([draws.get_seed()]))
    })
}
