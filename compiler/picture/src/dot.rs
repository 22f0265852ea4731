//! The model's graph for Graphviz, with a cluster for each step.

use std::fmt::Write;

use crate::outline::Mark;
use crate::style::{QUIET, WARNING, colours};
use crate::{Picture, plain};

impl Picture<'_> {
    pub fn to_dot(&self) -> String {
        let outline = self.folded();
        let mut dot = format!(
            "digraph plan {{\n  graph [label={}, labelloc=t, fontname=Helvetica];\n  \
             node [shape=box, style=\"rounded,filled\", fillcolor=white, fontname=Helvetica, fontsize=10];\n  \
             edge [color=\"{QUIET}\"];\n",
            quoted([format!("{}: plan for {}", self.title, self.plan.target), self.total_floor()])
        );
        for section in &outline.sections {
            let marks = section
                .marks
                .clone()
                .map(|mark| format!("n{mark} [{}];", self.attributes(outline.marks[mark])));
            let Some(step) = section.step else {
                marks.for_each(|mark| _ = writeln!(dot, "  {mark}"));
                continue;
            };
            let (strong, pale) = colours(self.kinds[step]);
            let label = quoted(std::iter::once(self.step_heading(step)).chain(self.step_lines(step)));
            _ = writeln!(dot, "  subgraph cluster_{step} {{");
            _ = writeln!(
                dot,
                "    graph [label={label}, style=\"rounded,filled\", color=\"{strong}\", fillcolor=\"{pale}\"];"
            );
            marks.for_each(|mark| _ = writeln!(dot, "    {mark}"));
            if section.marks.is_empty() {
                // Graphviz does not draw an empty cluster.
                _ = writeln!(dot, "    s{step} [shape=point, style=invis];");
            }
            dot += "  }\n";
        }
        outline.edges.iter().for_each(|(from, to)| _ = writeln!(dot, "  n{from} -> n{to};"));
        dot + "}\n"
    }

    fn attributes(&self, mark: Mark) -> String {
        let node = match mark {
            Mark::Node(node) => &self.nodes[node],
            Mark::Fold(repeat) => return format!("label={}, style=dashed", quoted([repeat.description()])),
        };
        let warning = self.why_unfused(node);
        let look = match &warning {
            Some(_) => format!(", color=\"{WARNING}\", fontcolor=\"{WARNING}\""),
            None if node.is_input => ", shape=ellipse".into(),
            None => String::new(),
        };
        let outputs = node.outputs.iter().map(|output| format!("output {}", plain(output)));
        let lines = [node.operator.clone(), plain(node.name)].into_iter().chain(outputs).chain(warning);
        format!("label={}{look}", quoted(lines))
    }
}

/// Graphviz expands both backslash escapes and HTML entities in a quoted label.
fn quoted(lines: impl IntoIterator<Item = String>) -> String {
    let escaped = |line: String| line.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", lines.into_iter().map(escaped).collect::<Vec<_>>().join("\\n"))
}
