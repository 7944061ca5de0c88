//! Operators that make complex numbers and take them apart.

use super::Node;
use crate::error::{Result, ensure};
use crate::formats::build::complex::{conjugate, from_pairs, from_parts, from_polar, is_complex, parts, to_pairs};
use crate::ir::Var;

table! { n;
    "complex" "real imag" => from_parts([n.x()?, n.tensor("imag")?]);
    "polar" "abs angle" => from_polar(n.x()?, n.tensor("angle")?);
    "view_as_complex" "" View => from_pairs(viewed(n)?)?;
    "view_as_real" "" View => to_pairs(viewed(n)?);
    "real" "" View => if is_complex(viewed(n)?) { parts(n.x()?)[0] } else { n.x()? };
    "imag" "" View => parts(viewed(n)?)[1];
    "conj _conj" "" View => conjugate(viewed(n)?);
    "mH adjoint" "" View => conjugate(viewed(n)?).t();
    "_neg_view" "" View => -viewed(n)?;
    "conj_physical _conj_physical" "" => conjugate(n.x()?);
}

/// The first argument of a view that does more than move elements.
///
/// A write through a view applies it to a table of positions, which such a view cannot map.
pub(super) fn viewed<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    ensure!(!n.call.maps_positions, Unsupported, "a write through `{}` is not supported", n.call.row.name());
    n.x()
}
