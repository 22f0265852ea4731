//! The colours that all formats share. The recognised kinds stand out, also to the colour-blind.

pub const WARNING: &str = "#c2262e";
pub const QUIET: &str = "#8b949e";

/// A strong colour for lines, and a pale one for areas.
pub fn colours(kind: &str) -> (&'static str, &'static str) {
    match kind {
        "attention" | "fold" => ("#0b6bcb", "#dcecfd"),
        "attention_backward" | "fold_backward" => ("#6741d9", "#e9e3fc"),
        "head_matmul" => ("#0a8a62", "#d8f3e8"),
        "conv" => ("#c96a00", "#fdebd2"),
        "conv_backward" => ("#b4478c", "#fae1f0"),
        "matmul" => ("#4a5866", "#e6eaee"),
        _ => ("#7b8590", "#f4f6f8"),
    }
}
