//! The module's parameters and buffers, under the names that its `state_dict` must have.

use indexmap::{IndexMap, IndexSet};

use super::python::{Expr, is_identifier, quoted};
use crate::erased::IteratorExt;
use crate::formats::dense::Weight;
use crate::origin::outer_scopes;
use crate::tensor::Tensor;

/// What a module has already, besides what starts with `register_` or two underscores.
const ATTRIBUTES: &str = "T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double \
    dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu \
    load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters requires_grad_ \
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu zero_grad";

const SCOPE: &str = r#"

class Scope(nn.Module):
    """A module whose members can have any name, as in `layers[0]`."""

    def __getitem__(self, name: int | str):
        return getattr(self, str(name))

    def __setitem__(self, name: int | str, member) -> None:
        setattr(self, str(name), member)
"#;

const RENAMING: &str = r#"

def rename(names: dict[str, str]):
    """A hook that changes keys of a `state_dict`."""

    def hook(module, state, prefix, *_):
        moved = {new: state.pop(prefix + old) for old, new in names.items() if prefix + old in state}
        state.update({prefix + new: tensor for new, tensor in moved.items()})

    return hook
"#;

#[derive(Default)]
pub(super) struct Weights {
    /// The path of each name from the module. Where a name cannot be one, it is a single other piece.
    paths: IndexMap<String, Vec<String>>,
    /// What `__init__` says after it has made the scopes.
    assignments: Vec<String>,
    tensors: IndexMap<String, Tensor>,
    /// The first piece of each path.
    members: IndexSet<String>,
    /// For each stem of a made-up piece, the next number to try.
    next_numbers: IndexMap<&'static str, usize>,
}

fn member(owner: Expr, piece: &String) -> Expr {
    match piece.parse::<u32>() {
        _ if is_identifier(piece) => owner.then(format_args!(".{piece}")),
        Ok(number) if number.to_string() == *piece => owner.then(format_args!("[{number}]")),
        _ => owner.then(format_args!("[{}]", quoted(piece))),
    }
}

fn reference(path: &[String]) -> Expr {
    path.iter().fold(Expr::atom("self"), member)
}

impl Weights {
    pub(super) fn new(weights: &[Weight]) -> Self {
        let names: IndexSet<&String> = weights.iter().flat_map(|weight| &weight.names).collect_dyn();
        let scopes: IndexSet<&str> = names.iter().flat_map(|name| outer_scopes(name)).collect_dyn();
        let is_usable = |piece: &str| {
            let is_taken = piece.starts_with('_')
                || piece.starts_with("register_")
                || ATTRIBUTES.split_whitespace().any(|it| it == piece);
            !piece.is_empty() && !is_taken
        };
        let mut own = Self::default();
        let (plain, odd): (Vec<&String>, Vec<_>) =
            names.iter().partition(|name| name.split('.').all(is_usable) && !scopes.contains(name.as_str()));
        own.paths.extend(
            plain.into_iter().map(|name| (name.clone(), name.split('.').map(Into::into).collect_dyn())).as_dyn(),
        );
        own.members = own.paths.values().map(|path| path[0].clone()).collect_dyn();
        for name in odd {
            let piece = own.free_piece("renamed");
            own.paths.insert(name.clone(), vec![piece]);
        }
        for Weight { names, tensor, is_trained, .. } in weights {
            let target = own.reference(&names[0]);
            let stored = format!("weights[{}]", quoted(&names[0]));
            own.assignments.push(match is_trained {
                Some(true) => format!("{target} = nn.Parameter({stored})"),
                Some(false) => format!("{target} = nn.Parameter({stored}, requires_grad=False)"),
                None => format!("{target} = nn.Buffer({stored})"),
            });
            let ties: Vec<_> = names[1..]
                .iter()
                .map(|alias| {
                    let tie = if is_trained.is_some() { target.to_string() } else { format!("nn.Buffer({target})") };
                    format!("{} = {tie}", own.reference(alias))
                })
                .collect_dyn();
            own.assignments.extend(ties);
            own.tensors.insert(names[0].clone(), tensor.clone());
        }
        own
    }

    /// Makes up a name for a member of the module.
    fn free_piece(&mut self, stem: &'static str) -> String {
        let number = self.next_numbers.entry(stem).or_default();
        loop {
            let piece = format!("{stem}_{number}");
            *number += 1;
            if !self.paths.contains_key(&piece) && !self.members.contains(&piece) {
                return piece;
            }
        }
    }

    pub(super) fn reference(&self, name: &str) -> Expr {
        reference(&self.paths[name])
    }

    /// Stores a tensor that is no part of the `state_dict`.
    pub(super) fn constant(&mut self, tensor: &Tensor) -> Expr {
        let name = self.free_piece("constant");
        self.assignments.push(format!("self.{name} = nn.Buffer(weights[\"{name}\"], persistent=False)"));
        self.tensors.insert(name.clone(), tensor.clone());
        self.paths.insert(name.clone(), vec![name.clone()]);
        self.reference(&name)
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    fn renamed(&self) -> impl Iterator<Item = String> {
        let renamed = self.paths.iter().filter(|(name, path)| path.join(".") != **name);
        renamed.map(|(name, path)| format!("{}: {}", quoted(&path[0]), quoted(name)))
    }

    fn has_subscripts(&self) -> bool {
        self.paths.values().flatten().any(|piece| !is_identifier(piece))
    }

    pub(super) fn base_class(&self) -> &'static str {
        if self.has_subscripts() { "Scope" } else { "nn.Module" }
    }

    /// The definitions that the module needs before it.
    pub(super) fn helpers(&self) -> String {
        [(self.has_subscripts(), SCOPE), (self.renamed().next().is_some(), RENAMING)]
            .iter()
            .filter(|it| it.0)
            .map(|it| it.1)
            .collect_dyn()
    }

    /// The body of `__init__`.
    pub(super) fn statements(&self) -> Vec<String> {
        let scopes: IndexSet<&[String]> =
            self.paths.values().flat_map(|path| (1..path.len()).map(|len| &path[..len])).collect_dyn();
        let mut lines = Vec::from_iter(
            (!self.tensors.is_empty())
                .then(|| r#"weights = load_file(Path(__file__).with_suffix(".safetensors"))"#.to_owned()),
        );
        let class = self.base_class();
        lines.extend(scopes.iter().map(|scope| format!("{} = {class}()", reference(scope))).as_dyn());
        lines.extend_from_slice(&self.assignments);
        if self.renamed().next().is_some() {
            lines.extend([
                format!("names = {{{}}}", super::python::joined(self.renamed())),
                "self.register_state_dict_post_hook(rename(names))".to_owned(),
                "self.register_load_state_dict_pre_hook(rename({new: old for old, new in names.items()}))".to_owned(),
            ]);
        }
        lines
    }
}
