//! The files of a published model.

mod folder;
mod hub;
mod paths;
mod settings;
mod weights;

pub(crate) use self::folder::{Folder, MOST_TEXT};
pub(crate) use self::paths::write_file;
pub(crate) use self::settings::Settings;
pub(crate) use self::weights::{WEIGHTS, WEIGHTS_INDEX, load_safetensors, load_weights};
