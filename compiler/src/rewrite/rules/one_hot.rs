//! The rule that looks up a table's rows, where the model multiplies the table by one-hot rows.

use einfuse_plan::{Affine, DType, Func};

use super::choices::as_choice;
use super::folds::looked_up;
use crate::rewrite::matcher::{Found, Matcher};
use crate::rewrite::rule::{OrMiss, Outcome, Rule, either_side, is_plain_product};

/// With fewer rows than this, the one-hot matrix is no larger than an ordinary activation.
const FEWEST_ROWS: i64 = 256;

pub static ONE_HOT: Rule = Rule::new(
    "one-hot",
    "contract(where(j = n, 1, 0), w) → where(n is a row of w, w[n], 0)",
    is_plain_product,
    one_hot,
);

fn one_hot(m: &mut Matcher, root: &Found) -> Outcome {
    let product = m.open(root, None).or_miss()?;
    let [row] = product.summed[..] else { return None.or_miss() };
    let rows = m.space.extent(row).clone();
    (rows.as_const().is_some_and(|rows| rows >= FEWEST_ROWS)).or_miss()?;
    either_side(|side| {
        let (is_hot, numbers) = as_choice(m, &product.operands[side]).or_miss()?;
        let compared = m.as_map::<2>(Func::Eq, &is_hot).filter(|_| numbers == [1.0, 0.0]).or_miss()?;
        let is_row = |m: &mut Matcher, n: usize| {
            m.as_index(&compared[n]).is_some_and(|index| m.space.equal(&index, &Affine::axis(row)))
        };
        let wanted = &compared[1 - (0..2).find(|&n| is_row(m, n)).or_miss()?];
        let (table, support) = (&product.operands[1 - side], m.support(wanted));
        (m.dtype(wanted) == DType::I64
            && !m.varies_along(wanted, &[row])
            && !m.varies_along(table, &support))
        .or_miss()?;

        let [first, last] = [0.into(), &rows - 1].map(|end| m.index(&Affine::constant(&end)));
        let position = m.combine(Func::Max, wanted, &first);
        let position = m.combine(Func::Min, &position, &last);
        let found = looked_up(m, table, &[], row, &position).or_miss()?;
        let (is_inside, zero) = (m.combine(Func::Eq, &position, wanted), m.number(m.dtype(&found), 0.0));
        Ok(m.apply(Func::Select, &[is_inside, found, zero]))
    })
}
