//! Decoding a model straight from its file, so that the bytes of its tensors are read once, to where they stay.

use std::sync::Arc;

use prost::Message;
use prost::bytes::{Buf, Bytes};
use rillgraph_kernels::AlignedBytes;
use rustc_hash::FxHashMap;

use super::proto;
use crate::data::files::whole::Contents;
use crate::error::{Error, Result, error};

/// The size of the window on the file. A field of bytes that is at least this long gets memory of its own.
const WINDOW_BYTES: usize = 16 << 10;

/// The memory of a model's long fields of bytes, by its address.
#[derive(Default)]
pub(super) struct Blobs(FxHashMap<usize, Arc<AlignedBytes>>);

impl Blobs {
    /// The memory of a field, if a tensor can take it over.
    pub(super) fn of(&self, field: &Bytes) -> Option<Arc<AlignedBytes>> {
        self.0.get(&field.as_ptr().addr()).filter(|blob| blob.len() == field.len()).cloned()
    }
}

pub(super) fn decode(contents: Contents<'_>) -> Result<(proto::Model, Blobs)> {
    let mut reader =
        Reader { contents, position: 0, window: Vec::new(), in_window: 0, blobs: Blobs::default(), failure: None };
    reader.move_window();
    let model = proto::Model::decode(&mut reader);
    if let Some(failure) = reader.failure {
        return Err(failure);
    }
    let mut model = model.map_err(|why| error!(Format, "this is no ONNX model, or it is damaged: {why}"))?;
    normalize(&mut model);
    Ok((model, reader.blobs))
}

/// The domains besides the standard one of which some ops can be imported.
const KNOWN_DOMAINS: [&str; 2] = ["com.microsoft", "ai.onnx.preview"];
/// The standard ops that had another meaning in one opset, and have a row of their own for that.
const REDEFINED: [(&str, i64); 1] = [("Resize", 10)];

/// Brings the graphs of a model into the form that the importer expects.
struct Normalizer<'a> {
    /// The version of the standard domain.
    opset: Option<i64>,
    /// The domain and the name of each of the model's own functions.
    functions: &'a [(String, String)],
}

fn normalize(model: &mut proto::Model) {
    let functions = &Vec::from_iter(model.functions.iter().map(|it| (it.domain.clone(), it.name.clone())));
    let opset = proto::standard_version(&model.opsets);
    if let Some(graph) = &mut model.graph {
        Normalizer { opset, functions }.graph(graph);
    }
    for function in &mut model.functions {
        Normalizer { opset: proto::standard_version(&function.opsets).or(opset), functions }.nodes(&mut function.nodes);
    }
}

impl Normalizer<'_> {
    /// Also turns each sparse initializer into a `Constant` node.
    fn graph(&self, graph: &mut proto::Graph) {
        self.nodes(&mut graph.nodes);
        let mut constants = Vec::new();
        for sparse in std::mem::take(&mut graph.sparse_initializers) {
            let name = sparse.values.as_ref().map(|values| values.name.clone()).unwrap_or_default();
            graph.inputs.retain(|input| input.name != name);
            let value = proto::Attribute {
                name: "sparse_value".to_owned(),
                attribute_type: proto::AttributeType::SparseTensor as i32,
                sparse: Some(Box::new(sparse)),
                ..Default::default()
            };
            let op = "Constant".to_owned();
            constants.push(proto::Node { op, outputs: vec![name], attributes: vec![value], ..Default::default() });
        }
        graph.nodes.splice(..0, constants);
    }

    /// Renames ops so that a name alone says what a node means, as in `com.microsoft.Attention` and `Resize-10`. The
    /// calls of the model's own functions keep their names.
    fn nodes(&self, nodes: &mut [proto::Node]) {
        for node in nodes {
            for graph in node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_mut()) {
                self.graph(graph);
            }
            if self.functions.iter().any(|(domain, name)| *domain == node.domain && *name == node.op) {
                continue;
            }
            if KNOWN_DOMAINS.contains(&node.domain.as_str()) {
                node.op = format!("{}.{}", node.domain, node.op);
            } else if let Some(opset) = self.opset
                && proto::is_standard(&node.domain)
                && REDEFINED.contains(&(&node.op, opset))
            {
                node.op = format!("{}-{opset}", node.op);
            }
        }
    }
}

/// A file as the decoder reads it. That interface cannot fail, so after a failure this gives zeros, which are no valid tag.
struct Reader<'a> {
    contents: Contents<'a>,
    position: u64,
    /// Some bytes of the file, of which the one at `in_window` is at the present position.
    window: Vec<u8>,
    in_window: usize,
    blobs: Blobs,
    failure: Option<Error>,
}

impl Reader<'_> {
    fn move_window(&mut self) {
        self.window.resize(self.remaining().min(WINDOW_BYTES), 0);
        self.in_window = 0;
        if let Err(error) = self.contents.read_at(self.position, &mut self.window) {
            self.window.fill(0);
            self.failure.get_or_insert(error);
        }
    }
}

/// Lets [`Bytes`] share the memory of a blob.
struct SharedBlob(Arc<AlignedBytes>);

impl AsRef<[u8]> for SharedBlob {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Buf for Reader<'_> {
    fn remaining(&self) -> usize {
        usize::try_from(self.contents.len() - self.position).unwrap_or(usize::MAX)
    }

    fn chunk(&self) -> &[u8] {
        &self.window[self.in_window..]
    }

    fn advance(&mut self, count: usize) {
        self.position += count as u64;
        self.in_window += count;
        if self.in_window >= self.window.len() {
            self.move_window();
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        if len < WINDOW_BYTES {
            let mut bytes = vec![0; len];
            self.copy_to_slice(&mut bytes);
            return bytes.into();
        }
        let blob = self.contents.aligned_at(self.position, len).map_err(|error| _ = self.failure.get_or_insert(error));
        let blob = Arc::new(blob.unwrap_or_default());
        self.advance(len);
        self.blobs.0.insert(blob.as_ptr().addr(), Arc::clone(&blob));
        Bytes::from_owner(SharedBlob(blob))
    }
}
