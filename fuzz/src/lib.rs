//! The parsers and mutators of the tests, for `cargo fuzz`.

#[path = "../../tests/core/mutations/targets.rs"]
mod core_targets;
#[path = "../../tests/core/mutations/edit.rs"]
pub mod edit;
#[path = "../../crates/cli/tests/mutations/text_targets.rs"]
mod text_targets;
#[path = "../../crates/cli/tests/tiny/mod.rs"]
mod tiny;

pub mod targets {
    pub use crate::core_targets::*;
    pub use crate::text_targets::*;
}

/// Fuzzes a parser. Three changes in four keep to the format's syntax, and the rest are libFuzzer's own.
#[macro_export]
macro_rules! fuzz {
    ($target:ident, $edit:ident $(, init: $init:expr)?) => {
        libfuzzer_sys::fuzz_target!($(init: $init,)? |file: &[u8]| drop($crate::targets::$target(file)));

        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], len: usize, most: usize, seed: u32| {
            let mut rng = fastrand::Rng::with_seed(seed.into());
            let edited = (rng.u8(..4) > 0).then(|| $crate::edit::$edit(&buffer[..len], &mut rng)).flatten();
            let Some(file) = edited.filter(|file| file.len() <= most) else {
                return libfuzzer_sys::fuzzer_mutate(buffer, len, most);
            };
            buffer[..file.len()].copy_from_slice(&file);
            file.len()
        });
    };
    ($target:ident) => {
        libfuzzer_sys::fuzz_target!(|file: &[u8]| drop($crate::targets::$target(file)));
    };
}
