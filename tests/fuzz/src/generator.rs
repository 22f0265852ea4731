//! Writes an ONNX model, taking each choice from the next of some bytes.

use std::ops::RangeInclusive;

use einfuse_ir::limits::FIXED_INPUT;
use einfuse_ir::{Request, Source};
use einfuse_onnx::proto::{AttributeProto, GraphProto, NodeProto, ValueInfo};
use einfuse_plan::{DType, Dim, Sizes, Symbol, Tensor};

use super::author::{Draft, int, ints, node, stored, tensor};
use super::templates::{Kind, TEMPLATES};

const MOST_STEPS: usize = 10;
/// The most templates in one step.
const MOST_NESTED: usize = 4;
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
    /// Whether the model takes little memory at the first of those sizes.
    pub is_small: bool,
    /// Whether all that the current step reads is exact, and the kinds of the templates in it.
    is_exact: bool,
    kinds: Vec<Kind>,
}

/// The numbers that the words of one template share.
struct Shared {
    axis: i64,
    groups: i64,
    /// `H` and `K`.
    width: i64,
    pair: i64,
}

impl Shared {
    /// A length in the shape of an operand: a number, a letter, or their product.
    fn extent(&self, text: &str, x: &Value) -> Option<Dim> {
        let (factor, letter) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        let factor: i64 = factor.parse().unwrap_or(1);
        Some(match letter.as_bytes() {
            b"" => factor.into(),
            b"H" => self.width.checked_mul(factor)?.into(),
            b"K" => self.pair.into(),
            b"N" => Dim::named("n".into()),
            &[axis @ b'A'..=b'D'] => x.shape.get(usize::from(axis - b'A'))?.clone(),
            _ => unreachable!("the templates have no length `{text}`"),
        })
    }
}

impl<'a> Generator<'a> {
    pub fn new(bytes: &'a [u8], numbers: Numbers) -> Self {
        let (draft, (sizes, values)) = (Draft::new(&[]), Default::default());
        Self {
            bytes,
            numbers,
            draft,
            names: 0,
            sizes,
            values,
            is_small: true,
            is_exact: true,
            kinds: Vec::new(),
        }
    }

    /// The model, whose outputs are its last value and another.
    pub fn draft(&mut self) -> Draft {
        let lengths = [3, 1, 2, 4, 5, 6, 9, 14, 0];
        self.sizes = [8, 9]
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
        let (x, result) = (self.recent(), self.name("y"));
        (self.is_exact, self.kinds) = (x.is_exact, Vec::new());
        let nodes = self.instance(&x, &result)?;
        self.draft.graph().node.extend(nodes);

        let is_exact = self.is_exact && !self.kinds.contains(&Kind::Smooth);
        let is_comparable = self.kinds.iter().all(|kind| match kind {
            Kind::Exact => true,
            Kind::Sharp => is_exact,
            Kind::Smooth => matches!(x.dtype, DType::F32 | DType::F64),
            Kind::Unchecked => false,
        });
        (is_comparable || self.numbers == Numbers::Absurd).then_some(())?;
        if self.kinds == [Kind::Unchecked] {
            self.bytes = &[];
            return Some(Value { name: result, ..x });
        }
        (!self.kinds.contains(&Kind::Unchecked)).then_some(())?;
        let (model, sizes) = (self.draft.clone().outputs(&result).open().ok()?, &self.sizes[0]);
        let graph = einfuse_ir::build(&model, &request(&model, sizes)).ok()?;
        let (output, is_small) = (&graph.outputs[0], super::is_small(&graph, sizes));
        let is_short = graph[output.node].len.eval(sizes) <= MOST_ELEMENTS;
        ((is_small && is_short) || self.numbers == Numbers::Absurd).then_some(())?;
        self.is_small &= is_small;
        Some(Value { name: result, is_exact, dtype: graph[output.node].dtype, shape: output.shape.clone() })
    }

    /// The nodes of a template that takes `x` to `result`.
    fn instance(&mut self, x: &Value, result: &str) -> Option<Vec<NodeProto>> {
        let (kind, template) = self.pick(TEMPLATES);
        self.kinds.push(kind);
        (self.kinds.len() <= MOST_NESTED).then_some(())?;
        let text = self.filled(template, x, result)?;
        // The graphs that are open, the innermost last, and those that wait for their node.
        let (mut open, mut closed) = (vec![GraphProto::default()], Vec::new());
        let ports = |names: &str| {
            let names = names.split_terminator(',');
            names.map(|name| ValueInfo { name: name.trim().into(), r#type: None }).collect()
        };
        for statement in text.split("; ") {
            if let Some(inputs) = statement.strip_prefix("graph") {
                open.push(GraphProto { input: ports(inputs), ..GraphProto::default() });
            } else if let Some((name, outputs)) = statement.split_once(": ") {
                let graph = GraphProto { output: ports(outputs), ..open.pop()? };
                closed.push(AttributeProto {
                    name: name.into(),
                    g: Some(graph.into()),
                    ..Default::default()
                });
            } else {
                let mut node = node(statement);
                if matches!(&node.op_type[..], "If" | "Loop" | "Scan" | "SequenceMap") {
                    node.attribute.append(&mut closed);
                }
                let nodes = match &node.op_type[..] {
                    "Any" => {
                        self.instance(&Value { name: node.input[0].clone(), ..x.clone() }, &node.output[0])?
                    }
                    _ => vec![node],
                };
                open.last_mut()?.node.extend(nodes);
            }
        }
        Some(open.pop()?.node)
    }

    /// A template with its choices made and its words filled in.
    fn filled(&mut self, template: &str, x: &Value, result: &str) -> Option<String> {
        let axis = self.number(-(x.shape.len() as i64)..=(x.shape.len() as i64 - 1).max(0));
        let mut shared = Shared { axis, groups: 1, width: self.number(1..=5), pair: self.number(1..=2) };
        let mut text = template.to_owned();
        while let Some(end) = text.find('}') {
            let start = text[..end].rfind('{')?;
            let choice = self.pick(&text[start + 1..end].split('|').collect::<Vec<_>>()).to_owned();
            text.replace_range(start..=end, &choice);
        }
        while let Some(start) = text.find('$') {
            let rest = &text[start + 1..];
            let word = match rest.starts_with(['[', '<']) {
                true => &rest[..=rest.find([']', '>'])?],
                false => rest.split(|letter: char| !letter.is_ascii_alphanumeric()).next()?,
            };
            let filled = match word.as_bytes() {
                b"x" => x.name.clone(),
                b"y" => result.to_owned(),
                [b'a'..=b'z'] => format!("{result}{word}"),
                [b'[' | b'<', ..] => self.weight(literal(word, x.dtype)),
                _ => self.fill(word, x, &mut shared)?,
            };
            text.replace_range(start..=start + word.len(), &filled);
        }
        Some(text)
    }

    /// The name of an operand, or the text of an attribute, that should suit `x`.
    fn fill(&mut self, word: &str, x: &Value, shared: &mut Shared) -> Option<String> {
        let axis = shared.axis;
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
                    "groups" => Some(shared.groups.to_string()),
                    "H" => Some(shared.width.to_string()),
                    "direction" if shared.pair == 2 => Some("bidirectional".into()),
                    "direction" => Some(self.pick(&["forward", "reverse"]).into()),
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
                    _ => self.operand(word, x, shared),
                };
            }
        };
        Some(self.weight(ints(&vector)))
    }

    fn operand(&mut self, word: &str, x: &Value, shared: &mut Shared) -> Option<String> {
        let Shared { axis, groups, .. } = shared;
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
            _ => shape = word[2..].split('x').map(|text| shared.extent(text, x)).collect::<Option<_>>()?,
        }
        let (name, dtype) = match word {
            "positions" | "spots" => (self.name("p"), DType::I64),
            _ if word.starts_with("at") => (self.name("p"), DType::I64),
            "mask" => (self.name("x"), DType::Bool),
            _ => (self.name("x"), x.dtype),
        };
        // A product of absurd lengths would overflow.
        let mut lengths = shape.iter().filter(|extent| !extent.is_zero());
        let size = lengths.try_fold(1_i64, |size, extent| size.checked_mul(extent.as_const()?));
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

fn literal(word: &str, dtype: DType) -> Tensor {
    let text = &word[1..word.len() - 1];
    match text.parse() {
        _ if word.starts_with('[') => ints(&text.split(',').map(|n| n.parse().unwrap()).collect::<Vec<_>>()),
        Ok(integer) => int(integer),
        Err(_) => tensor(dtype, &[], &[text.parse().unwrap()]),
    }
}

/// The inputs that have at most so many elements.
pub fn inputs(model: &dyn Source, sizes: &Sizes, most: usize) -> Vec<(Symbol, Tensor)> {
    let inputs = model.signature().inputs.iter().filter_map(|input| {
        let shape: Vec<usize> = input.shape.iter().map(|extent| extent.eval(sizes) as usize).collect();
        let size = shape.iter().try_fold(1_usize, |size, &extent| size.checked_mul(extent.max(1)))?;
        (size <= most).then(|| (input.name, data(&input.name.to_string(), input.dtype, &shape)))
    });
    inputs.collect()
}

/// Asks for one straight graph. Its loops are unrolled, and it is specialised on any inputs that decide its shapes.
pub fn request(model: &dyn Source, sizes: &Sizes) -> Request {
    Request { sizes: sizes.clone(), values: inputs(model, sizes, FIXED_INPUT.most), ..Request::default() }
}

/// Small whole numbers with no pattern, which for positions, named `p…`, are from −1 to 1.
fn data(name: &str, dtype: DType, shape: &[usize]) -> Tensor {
    let (most, seed) =
        (if name.starts_with('p') { 1.49 } else { 3.49 }, name.bytes().map(usize::from).sum::<usize>());
    let value = |n: usize| (((n * n + 31 * seed) as f64 * 0.7).sin() * most).round();
    tensor(dtype, shape, &(0..shape.iter().product()).map(value).collect::<Vec<_>>())
}
