//! Turning sums over steps into carries.

use crate::error::Result;
use crate::ir::ops::{Binary, Fill, Role, Rowwise, Scan, Yield};
use crate::ir::{Block, Op};
use crate::passes::rewrite::rewrite;
use crate::tensor::Scalar;

/// Rewrites each sum that has one row per sequence as a carry and an addition, so that the addition fuses with the
/// region that computes its terms. The results keep their exact bits.
///
/// ```text
/// scan { ...; yield sum(a) }   becomes   scan(carry s = zeros) { ...; yield carry(s = s + a) }
/// ```
pub(crate) fn carry_sums(block: &Block) -> Result<Block> {
    rewrite(block, |site| {
        let Op::Scan(scan) = site.op else { return None };
        let mut carried = Scan::clone(scan);
        let mut operands = site.operands.to_vec();
        let Scan { span, body, roles, yields } = &mut carried;
        let producers = scan.body.producers();
        for (result, (term, how)) in scan.results().enumerate() {
            let ty = &scan.body.types[term];
            let fuses = producers[term].filter(|node| Rowwise::of(&scan.body, node).is_some());
            let outer = span.outer_type(ty, Role::Static).filter(|_| !ty.shape()[0].is_ragged());
            let (Yield::Sum, Some(source), Some(outer)) = (how, fuses, outer) else { continue };
            let before = body.add_param(ty.clone());
            let after = body.add_node(Binary::Add, &[before, term], ty.clone(), &source.origin);
            (body.results[result], yields[result]) = (after, Yield::Carry(roles.len()));
            roles.push(Role::Carry);
            operands.push(site.g.source(Fill { value: Scalar::of(ty.dtype(), 0.0), ty: outer }));
        }
        Some(site.g.emit(carried, &operands))
    })
}
