//! Writes the manual's page of operators from the table.

use super::{FAMILIES, NEWEST_OPSET, Operator};

/// The text of `docs/operators.md`.
pub fn operator_manual() -> String {
    let count: usize = FAMILIES.iter().map(|family| family.1.len()).sum();
    let mut page = include_str!("manual.md")
        .replace("{count}", &count.to_string())
        .replace("{opset}", &NEWEST_OPSET.to_string());
    for (title, operators) in FAMILIES {
        let mut operators: Vec<&Operator> = operators.iter().collect();
        operators.sort_by_key(|operator| (operator.domain, operator.name));
        let names: Vec<String> = operators.iter().map(|operator| label(operator)).collect();
        page += &format!("\n### {title}\n\n{}\n", names.join(", "));
        operators.retain(|operator| !operator.note.is_empty());
        if !operators.is_empty() {
            page += "\n| Operator | Note |\n|---|---|\n";
            page.extend(
                operators.iter().map(|operator| format!("| {} | {} |\n", label(operator), operator.note)),
            );
        }
    }
    page
}

fn label(operator: &Operator) -> String {
    match operator.domain {
        "" => format!("`{}`", operator.name),
        domain => format!("`{domain}.{}`", operator.name),
    }
}
