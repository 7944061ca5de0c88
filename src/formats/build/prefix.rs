//! Running totals under any associative function, in a number of rounds that is logarithmic in their length.

use super::along;
use crate::ir::Var;

/// Combines each row of `x` with all the rows before it, back to the one that `starts` gives for it, or to the first.
///
/// Each round combines a row's total with that of the row at some distance before it, and then doubles that distance.
pub(in crate::formats) fn running_totals<'g>(
    x: Var<'g>,
    starts: Option<Var<'g>>,
    combine: fn(Var<'g>, Var<'g>) -> Var<'g>,
) -> Var<'g> {
    let g = x.guard();
    let rank = x.ty().rank();
    let rows = x.indices_along(0);
    let earlier_count = starts.map_or(rows, |starts| rows - starts);
    let most = earlier_count.max();
    let goes_on = |carried: Vec<Var<'g>>| carried[0].less_equal(most);
    let (last, _) = g.while_loop(vec![g.fill("i64[]", 1.0), x], goes_on, |carried| {
        let (distance, totals) = (carried[0], carried[1]);
        let earlier = totals.gather((rows - distance).maximum(0.0));
        let next = along(distance.less_equal(earlier_count), 0, rank).select(combine(earlier, totals), totals);
        (vec![distance * 2.0, next], Vec::<Var<'g>>::new())
    });
    last[1]
}
