//! What each mistake is told.

use crate::lower;

const PRELUDE: &str = "dim rows, width = 4\ninput Query: f32[rows, width]\nindex i < rows, j, k < width\n";

fn messages(statements: &[&str]) -> String {
    let message = |statement| match lower(format!("{PRELUDE}{statement}\n").as_bytes(), &[]) {
        Ok(_) => panic!("`{statement}` was accepted"),
        Err(error) => error.to_string(),
    };
    statements.iter().map(message).collect::<Vec<_>>().join("\n\n")
}

#[test]
fn syntax() {
    insta::assert_snapshot!(messages(&[
        "output Y[i] = sum(j) exp(Query[i, j]",
        "output Y[i] = sum(j) exp(Query[i, j)]",
        "output Y[i, j] = 2 Query[i, j]",
        "output Y[i, j] = Query[i, j] +",
        "output Y[i, j] = Query[i, j];",
        "output Y[i, j] = 0 < i < j",
        "output Y[i] += Query[i, j]",
        "output Y[i, j] = max(Query[i, j], 0)",
        "output Y[i, j] = max(i, j) - 1",
        "ouptut Y[i, j] = Query[i, j]",
        "// a comment",
        "Y[i, j] = Query[i, j]",
    ]));
}

#[test]
fn names() {
    insta::assert_snapshot!(messages(&[
        "output Y[i, j] = Qeury[i, j]",
        "output Y[i, j] = Query[i, j] / sqrt(widht)",
        "output Y[i, j] = tahn(Query[i, j])",
        "output Y[i, j] = Query(i, j)",
        "output Y[i] = Query[i, j]",
        "output Y[i, j] = sum(j) Query[i, j]",
        "output Y[i] = Query[i]",
        "output Query[i] = 1",
    ]));
}

#[test]
fn declarations() {
    insta::assert_snapshot!(messages(&[
        "input W: float32[width]",
        "input W: f32[width // 2]",
        "input W: u8[width] pad -1",
        "index t < i",
        "index t < rows - 5\noutput Y[t] = 1",
        "dim scale = 0.5",
    ]));
}

#[test]
fn subscripts() {
    insta::assert_snapshot!(messages(&[
        "output Y[i, j] = Query[i, j + 1]",
        "output Y[i, j] = Query[i, (j - 1) // 3]",
        "output Y[j, k] = Query[0, j * k]",
        "output Y[j] = Query[0, j / 2]",
        "output Y[j] = Query[0, j % 0]",
        "output Y[j] = Query[0, Query[0, j]]",
        "output Y[j] = where(Query[0, j], 1, 2)",
    ]));
}

#[test]
fn left_sides() {
    insta::assert_snapshot!(messages(&[
        "output Y[j + k] = 1",
        "output Y[2 * j] = 1",
        "output Y[j + 1] = 1",
        "output Y[j, j] = 1",
        "output Y[j // 2] = 1",
        "output Y[j // 3, j % 3] = 1",
    ]));
}
