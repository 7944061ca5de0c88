//! The verifier. It checks that:
//!
//! - each value is defined once, before any use;
//! - each node's results have the types that its op infers, in nested blocks too;
//! - the declarations are the block's parameters, and every name labels a defined value;
//! - each update has the type of its state;
//! - each size is bound by an input, defined by an earlier node, or of the enclosing scan.

use super::{Block, Dim, Graph, Interface, Op, PerValue, Value};
use crate::error::{Result, ensure};

/// Checks a block, and returns which values it defines.
pub(crate) fn verify(block: &Block) -> Result<PerValue<bool>> {
    let mut defined = block.table(false);
    let define = |defined: &mut PerValue<bool>, values: &[Value]| {
        for &value in values {
            ensure!(!std::mem::replace(&mut defined[value], true), Build, "{value:?} is defined twice");
        }
        Ok(())
    };
    define(&mut defined, &block.params)?;
    for node in &block.nodes {
        let mut check = || {
            require_defined(&defined, node.operands.iter().copied())?;
            node.op.body().map(verify).transpose()?;
            let inferred = node.op.def().infer(&block.types_of(&node.operands))?;
            let declared = block.types_of(&node.results);
            let agree = inferred.iter().eq(declared.iter().copied());
            ensure!(agree, Build, "gives {inferred:?}, not {declared:?}");
            define(&mut defined, &node.results)
        };
        check().map_err(|error| error.context(format_args!("invalid {}", node.op.name())).at(&node.origin))?;
    }
    require_defined(&defined, block.results.iter().copied())?;
    Ok(defined)
}

fn require_defined(defined: &PerValue<bool>, values: impl IntoIterator<Item = Value>) -> Result<()> {
    for value in values {
        ensure!(defined[value], Build, "{value:?} is used before it is defined");
    }
    Ok(())
}

pub(crate) fn verify_graph(Graph { block, interface }: &Graph) -> Result<()> {
    let defined = verify(block)?;
    let declared = interface.declarations.values().map(|declared| &declared.value);
    ensure!(declared.eq(&block.params), Build, "the declarations are not the block's parameters");
    require_defined(&defined, interface.labels.values().chain(interface.handles.values()).copied())?;
    for (name, declared) in &interface.declarations {
        let Some(update) = declared.update else { continue };
        require_defined(&defined, [update])?;
        ensure!(block.types[update] == block.types[declared.value], Build, "`{name}` changes its type");
    }
    let mut scope = Interface { sizes: interface.sizes.clone(), ..Interface::default() };
    scope.sizes.retain(|_, size| !size.is_computed());
    verify_sizes(block, scope, false)
}

fn verify_sizes(block: &Block, mut scope: Interface, in_scan: bool) -> Result<()> {
    for node in &block.nodes {
        if let Some(body) = node.op.body() {
            verify_sizes(body, scope.clone(), matches!(node.op, Op::Scan(_)) || (in_scan && node.op.is_annotation()))?;
        }
        scope.sizes.extend(node.op.defines().and_then(|size| Some((size.atom()?.name()?.clone(), size.clone()))));
        let check = |dim: &Dim| {
            ensure!(in_scan || !dim.mentions_active(), Build, "the size `active` is used outside a scan");
            scope.require_bound(dim)
        };
        node.op.dims().iter().try_for_each(check).map_err(|error| error.in_op(node.op.name(), &node.origin))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::ops::Cast;
    use crate::{DType, Program};

    fn complaint(damage: impl FnOnce(&mut Block)) -> String {
        let mut program = Program::new();
        program.guard(|g| _ = g.input("x", [2]).exp().tanh()).unwrap();
        let mut block = program.graph.block.clone();
        verify(&block).unwrap();
        damage(&mut block);
        verify(&block).unwrap_err().to_string()
    }

    #[test]
    fn damaged_blocks_are_refused() {
        assert!(complaint(|block| block.nodes.reverse()).contains("before it is defined"));
        assert!(complaint(|block| block.nodes.push(block.nodes[0].clone())).contains("defined twice"));
        assert!(complaint(|block| block.nodes[0].op = Cast(DType::I8).into()).contains("gives [i8[2]]"));
        assert!(complaint(|block| block.nodes[0].operands.clear()).contains("takes 1 operands"));
    }
}
