//! The order of a picture: a section for each step or fold, and the edges between what the sections hold.

use std::ops::Range;

use indexmap::IndexSet;

use crate::nodes::Node;
use crate::repeats::Repeat;

pub struct Outline {
    pub sections: Vec<Section>,
    pub marks: Vec<Mark>,
    /// From a mark to a later one.
    pub edges: IndexSet<(usize, usize)>,
}

pub struct Section {
    /// `None` for a fold, and for the nodes of a plan with no steps.
    pub step: Option<usize>,
    pub marks: Range<usize>,
}

#[derive(Clone, Copy)]
pub enum Mark {
    Node(usize),
    /// All the nodes of the steps that a repeat hides.
    Fold(Repeat),
}

impl Outline {
    pub fn new(nodes: &[Node], steps: usize, repeats: &[Repeat]) -> Self {
        let mut by_step = vec![Vec::new(); steps.max(1)];
        nodes.iter().enumerate().for_each(|(position, node)| by_step[node.step].push(position));

        let (mut sections, mut marks, mut mark_of) = (Vec::new(), Vec::new(), vec![0; nodes.len()]);
        let (mut step, mut repeats) = (0, repeats.iter().peekable());
        while step < by_step.len() {
            let first = marks.len();
            if let Some(&repeat) = repeats.next_if(|repeat| repeat.hidden().start == step) {
                by_step[repeat.hidden()].iter().flatten().for_each(|&node| mark_of[node] = first);
                marks.push(Mark::Fold(repeat));
                sections.push(Section { step: None, marks: first..marks.len() });
                step = repeat.hidden().end;
            } else {
                for &node in &by_step[step] {
                    mark_of[node] = marks.len();
                    marks.push(Mark::Node(node));
                }
                sections.push(Section { step: (step < steps).then_some(step), marks: first..marks.len() });
                step += 1;
            }
        }

        // A gradient shares its origin's node, so an edge that runs backwards is a gradient's.
        let edges =
            nodes.iter().zip(&mark_of).flat_map(|(node, &to)| node.args.iter().map(move |&arg| (arg, to)));
        let edges = edges.map(|(arg, to)| (mark_of[arg], to)).filter(|(from, to)| from < to).collect();
        Self { sections, marks, edges }
    }
}
