//! Writes an ONNX model, taking each choice from the next of some bytes.

use std::ops::RangeInclusive;

use einfuse_ir::Request;
use einfuse_plan::{DType, Dim, Sizes, Tensor};

use super::author::{Draft, int, ints, node, stored, tensor};
use super::templates::{Kind, TEMPLATES};

const MOST_STEPS: usize = 10;
const MOST_ELEMENTS: i64 = 1500;
const ABSURD: [i64; 10] =
    [0, -1, 1 << 16, (1 << 30) - 1, 1 << 31, 1 << 40, -(1 << 47), 1 << 62, i64::MAX, i64::MIN];

#[derive(Clone, Copy, PartialEq)]
pub enum Numbers {
    Sensible,
    Absurd,
}

#[derive(Clone)]
pub struct Value {
    pub name: String,
    pub is_exact: bool,
    dtype: DType,
    shape: Vec<Dim>,
}

pub struct Generator<'a> {
    bytes: &'a [u8],
    numbers: Numbers,
    draft: Draft,
    names: usize,
    /// For the dimensions `n` and `m`: those that the model is known to fit, then two others.
    pub sizes: [Sizes; 2],
    pub values: Vec<Value>,
    /// Whether all that the current step reads is exact.
    is_exact: bool,
}

impl<'a> Generator<'a> {
    pub fn new(bytes: &'a [u8], numbers: Numbers) -> Self {
        let (draft, (sizes, values)) = (Draft::new(&[]), Default::default());
        Self { bytes, numbers, draft, names: 0, sizes, values, is_exact: true }
    }

    /// The model, whose outputs are its last value and another.
    pub fn draft(&mut self) -> Draft {
        let lengths = [3, 1, 2, 4, 5, 6, 9, 0];
        self.sizes = [7, 8]
            .map(|choices| ["n", "m"].map(|name| (name, self.pick(&lengths[..choices]))))
            .map(Sizes::from_iter);
        let extents = ["n", "2", "m", "4", "1", "3", "n", "8", "17"];
        let shape: Vec<&str> = (0..self.pick(&[2, 3, 4, 4, 1, 5])).map(|_| self.pick(&extents)).collect();
        let dtype = self.pick(&[DType::F32, DType::F32, DType::F32, DType::F16, DType::F64, DType::I32]);
        self.draft = self.draft.clone().input("x", dtype, &shape.join(","));
        let shape =
            shape.iter().map(|&text| text.parse().map_or(Dim::named(text.into()), Dim::new)).collect();
        self.values.push(Value { name: "x".into(), is_exact: true, dtype, shape });
        for _ in 0..MOST_STEPS {
            let before = self.draft.clone();
            match if self.bytes.is_empty() { None } else { self.step() } {
                Some(value) => self.values.push(value),
                None => self.draft = before,
            }
        }
        let other = self.recent().name;
        self.draft.clone().outputs(&format!("{},{other}", self.values[self.values.len() - 1].name))
    }

    /// Adds a template's nodes, and gives their result if they fit.
    fn step(&mut self) -> Option<Value> {
        let (kind, template) = self.pick(TEMPLATES);
        let (x, result) = (self.recent(), self.name("y"));
        let axis = self.number(-(x.shape.len() as i64)..=(x.shape.len() as i64 - 1).max(0));
        let mut text = template.to_owned();
        while let Some((start, end)) = text.find('{').zip(text.find('}')) {
            let choice = self.pick(&text[start + 1..end].split('|').collect::<Vec<_>>()).to_owned();
            text.replace_range(start..=end, &choice);
        }
        self.is_exact = x.is_exact;
        let mut groups = 1;
        while let Some(start) = text.find('$') {
            let word: String = text[start + 1..].chars().take_while(char::is_ascii_alphanumeric).collect();
            let filled = match &word[..] {
                "x" => x.name.clone(),
                "y" => result.clone(),
                "t" | "u" | "v" => format!("{result}{word}"),
                _ => self.fill(&word, &x, axis, &mut groups)?,
            };
            text.replace_range(start..=start + word.len(), &filled);
        }
        self.draft.graph().node.extend(text.split("; ").map(node));

        let is_comparable = match kind {
            Kind::Exact => true,
            Kind::Sharp => self.is_exact,
            Kind::Smooth => matches!(x.dtype, DType::F32 | DType::F64),
        };
        (is_comparable || self.numbers == Numbers::Absurd).then_some(())?;
        let model = self.draft.clone().outputs(&result).open().ok()?;
        let graph =
            einfuse_ir::build(&model, &Request { sizes: self.sizes[0].clone(), ..Request::default() })
                .ok()?;
        let (output, is_exact) = (&graph.outputs[0], self.is_exact && kind != Kind::Smooth);
        let is_small = graph[output.node].len.eval(&self.sizes[0]) <= MOST_ELEMENTS;
        let value =
            Value { name: result, is_exact, dtype: graph[output.node].dtype, shape: output.shape.clone() };
        (is_small || self.numbers == Numbers::Absurd).then_some(value)
    }

    /// The name of an operand, or the text of an attribute, that should suit `x`.
    fn fill(&mut self, word: &str, x: &Value, axis: i64, groups: &mut i64) -> Option<String> {
        let (rank, spatial) = (x.shape.len(), x.shape.len().saturating_sub(2));
        let listed = |list: Vec<i64>| (!list.is_empty()).then(|| format!("{list:?}").replace(' ', ""));
        let vector = match word {
            "axis1" => vec![axis],
            "axes" => (0..rank as i64).filter(|_| self.pick(&[false, true])).collect(),
            "first" => self.list(1, -1..=0),
            "end" => vec![if self.pick(&[false, false, true]) { i64::MAX } else { self.number(-3..=4) }],
            "step" => vec![self.number(1..=1).saturating_mul(self.pick(&[1, 1, 1, -1, 2, -2, 3]))],
            "shuffle" => self.order(rank),
            "shape" => [self.list(rank.saturating_sub(1).min(2), 0..=3), vec![-1]].concat(),
            "pads" => (0..2 * rank)
                .map(|_| if self.pick(&[false, true]) { self.number(-1..=2) } else { 0 })
                .collect(),
            "counts" => self.list(rank, 1..=2),
            _ => {
                return match word {
                    "axis" => Some(axis.to_string()),
                    "other" => Some(self.number(0..=rank as i64).to_string()),
                    "count" => Some(self.number(1..=2).to_string()),
                    "groups" => Some(groups.to_string()),
                    "order" => listed(self.order(rank)),
                    "moves" => listed(self.list(spatial, 1..=3)),
                    "margins" => listed(self.list(2 * spatial, 0..=1)),
                    "axis0" => Some(self.weight(int(axis))),
                    "integer" => {
                        let number = self.number(-2..=2);
                        Some(self.weight(int(number)))
                    }
                    "scales" => {
                        let scales: Vec<f64> =
                            (0..rank).map(|_| self.pick(&[1.0, 1.0, 1.0, 2.0, 0.5, 1.5])).collect();
                        Some(self.weight(tensor(DType::F32, &[rank], &scales)))
                    }
                    _ => self.operand(word, x, axis, groups),
                };
            }
        };
        Some(self.weight(ints(&vector)))
    }

    fn operand(&mut self, word: &str, x: &Value, axis: i64, groups: &mut i64) -> Option<String> {
        let mut shape = x.shape.clone();
        let taps = self.list(shape.len().saturating_sub(2), 1..=3).into_iter().map(Dim::new);
        let count = Dim::new(self.pick(&[2, 1, 3, 5, 16]));
        match word {
            "any" | "same" => {
                let fits = |y: &&Value| y.dtype == x.dtype && (word == "any" || y.shape == x.shape);
                let earlier: Vec<Value> = self.values.iter().filter(fits).cloned().collect();
                if word == "any" || !shape.iter().all(is_declarable) || self.pick(&[false, true]) {
                    let chosen = self.pick(&earlier);
                    self.is_exact &= chosen.is_exact;
                    return Some(chosen.name);
                }
            }
            "part" | "mask" | "spots" => {
                for extent in &mut shape {
                    if !is_declarable(extent) || self.pick(&[false, true]) {
                        *extent = Dim::ONE;
                    }
                }
            }
            "piece" => *shape.get_mut(axis.checked_rem_euclid(x.shape.len() as i64)? as usize)? = count,
            "scalar" => shape.clear(),
            "positions" => shape = vec![self.pick(&[count, Dim::named("n".into())])],
            "matrix" => shape = vec![x.shape.last()?.clone(), count],
            "filter" => {
                let channels = x.shape.get(1)?;
                *groups = self.pick(&[1, channels.as_const().unwrap_or(1)]);
                shape = [count * *groups, channels.div_exact(&Dim::new(*groups))?]
                    .into_iter()
                    .chain(taps)
                    .collect();
            }
            "spreader" => shape = [x.shape.get(1)?.clone(), count].into_iter().chain(taps).collect(),
            _ => unreachable!("the templates have no word `{word}`"),
        }
        let (name, dtype) = match word {
            "positions" | "spots" => (self.name("p"), DType::I64),
            "mask" => (self.name("x"), DType::Bool),
            _ => (self.name("x"), x.dtype),
        };
        let size = shape.iter().filter(|extent| !extent.is_zero()).product::<Dim>().as_const();
        let size = size.filter(|_| shape.iter().all(Dim::is_non_negative));
        if size.is_some_and(|size| (0..=MOST_ELEMENTS).contains(&size)) && self.pick(&[true, false]) {
            let shape: Vec<usize> = shape.iter().map(|extent| extent.generous() as usize).collect();
            self.draft = self.draft.clone().weight(&name, data(&name, dtype, &shape));
        } else {
            shape.iter().all(is_declarable).then_some(())?;
            let shape: Vec<String> = shape.iter().map(Dim::to_string).collect();
            self.draft = self.draft.clone().input(&name, dtype, &shape.join(","));
        }
        Some(name)
    }

    fn weight(&mut self, tensor: Tensor) -> String {
        let name = self.name("w");
        self.draft.graph().initializer.push(stored(&name, &tensor));
        name
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn recent(&mut self) -> Value {
        let back = self.pick(&[0, 0, 0, 0, 0, 1, 2, 4]);
        self.values[self.values.len().saturating_sub(1 + back)].clone()
    }

    fn order(&mut self, rank: usize) -> Vec<i64> {
        let mut axes: Vec<i64> = (0..rank as i64).collect();
        (0..rank).for_each(|last| axes.swap(last, usize::from(self.byte()) % (last + 1)));
        axes
    }

    fn list(&mut self, count: usize, range: RangeInclusive<i64>) -> Vec<i64> {
        (0..count).map(|_| self.number(range.clone())).collect()
    }

    fn number(&mut self, range: RangeInclusive<i64>) -> i64 {
        match self.byte() {
            224.. if self.numbers == Numbers::Absurd => self.pick(&ABSURD),
            byte => range.start() + i64::from(byte) % (range.end() - range.start() + 1),
        }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()].clone()
    }

    fn byte(&mut self) -> u8 {
        self.bytes.split_off_first().copied().unwrap_or(0)
    }
}

/// Whether ONNX can state this length in an input's shape.
fn is_declarable(extent: &Dim) -> bool {
    extent.as_const().is_some() || extent.symbols().next().is_some_and(|name| *extent == Dim::named(name))
}

/// Small whole numbers with no pattern, which for positions, named `p…`, are from −1 to 1.
pub fn data(name: &str, dtype: DType, shape: &[usize]) -> Tensor {
    let (most, seed) =
        (if name.starts_with('p') { 1.49 } else { 3.49 }, name.bytes().map(usize::from).sum::<usize>());
    let value = |n: usize| (((n * n + 31 * seed) as f64 * 0.7).sin() * most).round();
    tensor(dtype, shape, &(0..shape.iter().product()).map(value).collect::<Vec<_>>())
}
