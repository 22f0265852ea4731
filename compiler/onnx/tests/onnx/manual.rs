use std::path::Path;

#[test]
fn the_manual_is_current() {
    let (path, page) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/operators.md"),
        einfuse_onnx::operator_manual(),
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == page;
    assert!(is_current, "run `UPDATE_DOCS=1 cargo test -p einfuse-onnx manual`");
}
