//! The model's nodes down the left, each run of them funnelled into its step on the right.

use maud::{Markup, PreEscaped, html};

use crate::nodes::Node;
use crate::outline::{Mark, Outline, Section};
use crate::style::{QUIET, WARNING, colours};
use crate::{Picture, lanes, plain};

const ROW: f32 = 20.0;
const LINE: f32 = 16.0;
const MARGIN: f32 = 12.0;
const PADDING: f32 = 6.0;
const HEADER: f32 = 30.0;
/// The advance of the monospaced font.
const LETTER: f32 = 7.25;
const WIDEST_LANES: f32 = 150.0;
const FUNNEL: f32 = 44.0;
/// The most letters that a label may have.
const LONGEST_LABEL: usize = 58;
const CARD_TEXT: usize = 46;

const STYLE: &str = "text{font:12px ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;fill:#1f2328;\
dominant-baseline:central}.quiet{fill:#59636e}.strong{font-weight:700}.edge{fill:none;stroke:#8b949e;stroke-width:1.4}";

/// Where everything goes.
struct Sheet<'a> {
    picture: &'a Picture<'a>,
    /// The centre of each mark.
    points: Vec<(f32, f32)>,
    /// The top and height of each section.
    bands: Vec<(f32, f32)>,
    labels_at: f32,
    label_letters: usize,
    is_linked: bool,
}

impl Picture<'_> {
    pub fn to_svg(&self) -> String {
        self.diagram(&self.folded(), false).into_string()
    }

    /// If `is_linked`, each step links to `#step-N`.
    pub(crate) fn diagram(&self, outline: &Outline, is_linked: bool) -> Markup {
        let sheet = Sheet::new(self, outline, is_linked);
        let width = sheet.cards_at() + card_width() + MARGIN;
        let bottom = sheet.bands.last().map_or(HEADER, |(top, height)| top + height);
        let height = bottom + HEADER;
        html! {
            svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height) viewBox={"0 0 " (width) " " (height)} {
                title { "The plan of " (self.title) }
                style { (PreEscaped(STYLE)) }
                rect width="100%" height="100%" fill="#fff" {}
                text .strong x=(MARGIN) y=(HEADER / 2.0) { (shortened(&self.title, sheet.label_letters)) }
                text .strong x=(sheet.cards_at()) y=(HEADER / 2.0) { "plan for " (self.plan.target.to_string()) }
                text .quiet x=(MARGIN) y=(bottom + HEADER / 2.0) { (self.total_floor()) }
                @for (section, &band) in outline.sections.iter().zip(&sheet.bands) { (sheet.section(section, band)) }
                path .edge d=(outline.edges.iter().map(|&edge| sheet.edge(edge)).collect::<String>()) {}
                @for (&mark, &point) in outline.marks.iter().zip(&sheet.points) { (sheet.mark(mark, point)) }
            }
        }
    }

    fn card_lines(&self, step: usize) -> Vec<String> {
        let facts = self.why_fused(step).into_iter().flat_map(|reason| &reason.facts);
        let facts = facts.filter_map(|(label, value)| match *label {
            "shape" | "filter" => Some(value.clone()),
            "mask" if !value.starts_with("none") => Some(format!("mask {value}")),
            "saves" if !value.starts_with("0 ") => Some(format!("saves {value}")),
            _ => None,
        });
        self.step_lines(step).chain(facts).flat_map(|fact| wrapped(&fact, CARD_TEXT)).collect()
    }
}

impl<'a> Sheet<'a> {
    fn new(picture: &'a Picture<'a>, outline: &Outline, is_linked: bool) -> Self {
        let lanes = lanes::assign(outline);
        let lane_count = lanes.iter().max().map_or(1, |last| last + 1) as f32;
        let pitch = (WIDEST_LANES / lane_count).min(14.0);
        let letters = outline.marks.iter().map(|&mark| match mark {
            Mark::Node(node) if picture.why_unfused(&picture.nodes[node]).is_some() => LONGEST_LABEL,
            Mark::Node(node) => {
                picture.nodes[node].operator.chars().count() + 1 + name(&picture.nodes[node]).chars().count()
            }
            Mark::Fold(repeat) => repeat.description().chars().count(),
        });
        let mut sheet = Self {
            picture,
            points: Vec::new(),
            bands: Vec::new(),
            labels_at: (2.0 * MARGIN + PADDING + lane_count * pitch).round(),
            label_letters: letters.max().unwrap_or(0).clamp(24, LONGEST_LABEL),
            is_linked,
        };

        let mut top = HEADER;
        for section in &outline.sections {
            let heights: Vec<f32> = outline.marks[section.marks.clone()]
                .iter()
                .map(|&mark| ROW + sheet.warning(mark).len() as f32 * LINE)
                .collect();
            let rows = heights.iter().sum::<f32>();
            let height = section.step.map_or(0.0, |step| sheet.card_height(step)).max(rows + 2.0 * PADDING);
            let mut y = top + ((height - rows) / 2.0).floor();
            for (lane, row) in lanes[section.marks.clone()].iter().zip(heights) {
                sheet.points.push(((2.0 * MARGIN + *lane as f32 * pitch).round(), y + ROW / 2.0));
                y += row;
            }
            sheet.bands.push((top, height));
            top += height + PADDING;
        }
        sheet
    }

    fn cards_at(&self) -> f32 {
        (self.labels_at + self.label_letters as f32 * LETTER + MARGIN + FUNNEL).round()
    }

    fn card_height(&self, step: usize) -> f32 {
        (1 + self.picture.card_lines(step).len()) as f32 * LINE + 2.0 * PADDING
    }

    fn warning(&self, mark: Mark) -> Vec<String> {
        let Mark::Node(node) = mark else { return Vec::new() };
        let reason = self.picture.why_unfused(&self.picture.nodes[node]);
        reason.map(|reason| wrapped(&reason, self.label_letters)).unwrap_or_default()
    }

    fn section(&self, section: &Section, (top, height): (f32, f32)) -> Markup {
        let (left, card_width) = (self.cards_at(), card_width());
        let Some(step) = section.step else {
            return html! {
                rect x=(MARGIN) y=(top) width=(left + card_width - MARGIN) height=(height) rx="6"
                    fill="none" stroke=(QUIET) stroke-dasharray="4 4" {}
            };
        };
        let (kind, card_height) = (self.picture.kinds[step], self.card_height(step));
        let (strong, pale) = colours(kind);
        let (bottom, card_top) = (top + height, top + ((height - card_height) / 2.0).floor());
        let (card_bottom, mouth, bend) = (card_top + card_height, left - FUNNEL, left - FUNNEL / 2.0);
        let funnel = format!(
            "M{MARGIN} {top}H{mouth}C{bend} {top} {bend} {card_top} {left} {card_top}h6V{card_bottom}h-6\
             C{bend} {card_bottom} {bend} {bottom} {mouth} {bottom}H{MARGIN}z"
        );
        let line = |number: usize| card_top + PADDING + (number as f32 + 0.5) * LINE;
        let drawing = html! {
            g .step data-kind=(kind) {
                path d=(funnel) fill=(pale) {}
                rect x=(left) y=(card_top) width=(card_width) height=(card_height) rx="5" fill=(pale) stroke=(strong) {}
                text .strong x=(left + MARGIN) y=(line(0)) style={"fill:" (strong)} {
                    (shortened(&self.picture.step_heading(step), CARD_TEXT))
                }
                @for (number, fact) in self.picture.card_lines(step).iter().enumerate() {
                    text .quiet x=(left + MARGIN) y=(line(number + 1)) { (fact) }
                }
            }
        };
        if self.is_linked {
            html! { a href={"#step-" (step)} { (drawing) } }
        } else {
            drawing
        }
    }

    /// Down the lane of the value, then across to its reader.
    fn edge(&self, (from, to): (usize, usize)) -> String {
        let ((x0, y0), (x1, y1)) = (self.points[from], self.points[to]);
        if x0 == x1 {
            format!("M{x0} {y0}V{y1}")
        } else {
            format!("M{x0} {y0}V{}Q{x0} {y1} {x1} {y1}", y1 - 12.0)
        }
    }

    fn mark(&self, mark: Mark, (x, y): (f32, f32)) -> Markup {
        let node = match mark {
            Mark::Node(node) => &self.picture.nodes[node],
            Mark::Fold(repeat) => {
                return html! {
                    g .fold {
                        path d={"M" (x) " " (y - 6.0) "l6 6-6 6-6-6z"} fill=(QUIET) {}
                        text .strong x=(self.labels_at) y=(y) { (repeat.description()) }
                    }
                };
            }
        };
        let warning = self.warning(mark);
        let kind = self.picture.kinds.get(node.step).copied().unwrap_or_default();
        let colour = if warning.is_empty() { colours(kind).0 } else { WARNING };
        let operator = shortened(&node.operator, LONGEST_LABEL / 2);
        let room = self.label_letters - operator.chars().count() - 1;
        html! {
            g .node {
                title { (node.operator) " " (name(node)) @if let Some(module) = node.module { " in " (plain(module)) } }
                @if node.is_input {
                    rect x=(x - 4.0) y=(y - 4.0) width="8" height="8" fill="#fff" stroke="#1f2328" stroke-width="1.5" {}
                } @else {
                    circle cx=(x) cy=(y) r="4" fill=(if node.does_work { colour } else { "#fff" }) stroke=(colour) stroke-width="1.5" {}
                }
                text x=(self.labels_at) y=(y) {
                    tspan .strong[node.does_work] { (operator) } " " tspan .quiet { (shortened(&name(node), room)) }
                }
                @for (number, line) in warning.iter().enumerate() {
                    text x=(self.labels_at) y=(y + (number + 1) as f32 * LINE) style={"fill:" (WARNING)} { (line) }
                }
            }
        }
    }
}

fn card_width() -> f32 {
    (CARD_TEXT as f32 * LETTER + 2.0 * MARGIN).round()
}

fn name(node: &Node) -> String {
    match &node.outputs[..] {
        [] => plain(node.name),
        [output] if *output == node.name => format!("{} (output)", plain(output)),
        outputs => {
            format!("{} → {}", plain(node.name), outputs.iter().map(plain).collect::<Vec<_>>().join(", "))
        }
    }
}

/// Keeps the end, since the names in a model share their beginnings.
fn shortened(text: &str, letters: usize) -> String {
    match text.chars().count().checked_sub(letters) {
        Some(excess @ 1..) => std::iter::once('…').chain(text.chars().skip(excess + 1)).collect(),
        _ => text.into(),
    }
}

fn wrapped(text: &str, letters: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < letters => line.extend([" ", word]),
            _ => lines.push(shortened(word, letters)),
        }
    }
    lines
}
