use super::*;

fn symbol(name: &str) -> Dim {
    Atom::Symbol(name.into()).into()
}

#[test]
fn algebra_is_canonical() {
    let (n, m) = (symbol("n"), symbol("m"));
    let product = (n.clone() + &m) * (n.clone() - &m);
    assert_eq!(product, n.clone() * &n - m.clone() * &m);
    assert_eq!((n.clone() + 2 - &n).fixed(), Some(2));
    assert_eq!((Dim::from(3) - n * 2 + m).to_string(), "m - 2*n + 3");
}

#[test]
fn quotients_round_down() {
    let n = symbol("n");
    assert_eq!((n.clone() * 6 - 1).quotient(3), n.clone() * 2 - 1);
    let half = (n.clone() - 3).quotient(2);
    assert_eq!(half.to_string(), "quotient(n + 1, 2) - 2");
    assert_eq!([3, 4, 5, 8].map(|n| half.evaluate(&mut |_| n)), [0, 0, 1, 2]);
    assert_eq!((half.clone() + 1).quotient(3), (n.clone() - 1).quotient(6));
    let gap = (Dim::from(16) - n).quotient(2);
    assert_eq!([0, 4, 15, 17, 20].map(|n| gap.evaluate_signed(&mut |_| n)), [8, 6, 0, -1, -2]);
}

#[test]
fn division_is_exact_or_refused() {
    let (n, m) = (symbol("n"), symbol("m"));
    assert_eq!((n.clone() * 6).divide(&(n.clone() * 2)), Some(3.into()));
    assert_eq!((n.clone() * 6 + 1).divide(&2.into()), None);
    assert_eq!(n.divide(&0.into()), None);
    let area = (n.clone() - 2) * (m.clone() + 1);
    assert_eq!((area.clone() * &n * 8).divide(&area), Some(n.clone() * 8));
    assert_eq!(area.divide(&(m + 2)), None);
}

#[test]
fn minima_are_canonical() {
    let n = symbol("n");
    let without_first = |len: Dim| len.clone() - len.minimum(&1.into());
    assert_eq!((n.clone() - 3).minimum(&0.into()).to_string(), "min(3, n) - 3");
    assert_eq!(without_first(without_first(n.clone())).to_string(), "n - min(2, n)");
    assert_eq!(n.minimum(&512.into()).minimum(&2.into()), n.minimum(&2.into()));
    assert_eq!((n.clone() + 1).quotient(2).minimum(&n), (n + 1).quotient(2));
}
