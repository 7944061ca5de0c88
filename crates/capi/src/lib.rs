//! The C ABI. The comments of its items become those of `include/rillgraph.h`, whose head has what each function
//! needs of its caller to be safe.

#![allow(clippy::missing_safety_doc, reason = "the contract is the same for all, and stands once in the header")]

mod batch;
mod dataset;
mod model;
mod network;
mod pointers;
mod status;
mod streams;
mod tensors;
mod weights;

pub use self::dataset::*;
pub use self::network::*;
pub use self::status::*;
pub use self::streams::*;
pub use self::tensors::*;
pub use self::weights::*;

#[cfg(test)]
mod tests {
    /// With `RILLGRAPH_FREEZE` set, this writes the header.
    #[test]
    fn the_header_is_up_to_date() {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
        let bindings = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs")).generate();
        let path = folder.join("include/rillgraph.h");
        let mut generated = Vec::new();
        bindings.unwrap().write(&mut generated);
        if std::env::var_os("RILLGRAPH_FREEZE").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        assert_eq!(std::fs::read_to_string(path).unwrap(), String::from_utf8(generated).unwrap());
    }
}
