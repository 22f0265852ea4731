//! Writes small models, and runs them on the reference.

use einfuse_core::{DType, Scalar, Sizes, Symbol, Tensor};
use einfuse_ir::{Graph, Request, Result, Source, reference};
use einfuse_onnx::Model;
use einfuse_onnx::proto::*;
use prost::Message;

pub const NAN: f64 = f64::NAN;
pub const INF: f64 = f64::INFINITY;

pub fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    let flat = Tensor::from_scalars(dtype, values.iter().map(|&value| Scalar::of(dtype, value)));
    flat.reshaped(shape.to_vec()).expect("the values fill the shape")
}

pub fn floats(shape: &[usize], values: &[f64]) -> Tensor {
    tensor(DType::F32, shape, values)
}

pub fn ints(values: &[i64]) -> Tensor {
    Tensor::vector(values.to_vec())
}

pub fn int(value: i64) -> Tensor {
    ints(&[value]).reshaped(Vec::new()).unwrap()
}

/// 0, 1, 2 and so on.
pub fn counting(shape: &[usize]) -> Tensor {
    floats(shape, &(0..shape.iter().product::<usize>()).map(|n| n as f64).collect::<Vec<_>>())
}

/// Values between −1 and 1 with no pattern.
pub fn noise(shape: &[usize], seed: usize) -> Tensor {
    let value = |n: usize| ((n * n + 31 * seed + 1) as f64 * 0.7).sin();
    floats(shape, &(0..shape.iter().product()).map(value).collect::<Vec<_>>())
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::to_f64).collect()
}

#[track_caller]
pub fn assert_close(found: &Tensor, shape: &[usize], expected: &[f64]) {
    assert_eq!((found.shape(), found.len()), (shape, expected.len()));
    let is_close = |(&a, &b): (&f64, &f64)| match b.is_finite() {
        true => (a - b).abs() <= 1e-5 * b.abs().max(1.0),
        false => a == b || (a.is_nan() && b.is_nan()),
    };
    assert!(values(found).iter().zip(expected).all(is_close), "{:?} is not {expected:?}", values(found));
}

fn code(dtype: DType) -> i32 {
    [9, 2, 4, 12, 13, 3, 5, 6, 7, 10, 16, 1, 11][dtype as usize]
}

pub fn stored(name: &str, tensor: &Tensor) -> TensorProto {
    TensorProto {
        name: name.into(),
        dims: tensor.shape().iter().map(|&extent| extent as i64).collect(),
        data_type: code(tensor.dtype()),
        raw_data: tensor.bytes().clone(),
        ..Default::default()
    }
}

pub fn entry(key: &str, value: &str) -> Entry {
    Entry { key: key.to_owned().into(), value: value.to_owned().into() }
}

pub fn opset(domain: &str, version: i64) -> OperatorSetId {
    OperatorSetId { domain: domain.into(), version }
}

fn names(list: &str) -> Vec<String> {
    list.split_terminator(',').map(|name| name.trim().into()).collect()
}

/// A node written as `y, z = domain.Operator(a, , c) int=1 float=0.5 list=[1,2] text=abc reference=@other`.
pub fn node(text: &str) -> NodeProto {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let (operator, rest) = call.split_once('(').unwrap();
    let (inputs, attributes) = rest.split_once(')').unwrap();
    let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
    NodeProto {
        input: names(inputs),
        output: names(outputs),
        op_type: operator.into(),
        domain: domain.into(),
        attribute: attributes.split_whitespace().map(attribute).collect(),
        ..Default::default()
    }
}

pub fn attribute(text: &str) -> AttributeProto {
    let (name, value) = text.split_once('=').unwrap();
    let mut attribute = AttributeProto { name: name.into(), ..Default::default() };
    if let Some(list) = value.strip_prefix('[').and_then(|list| list.strip_suffix(']')) {
        attribute.ints = list.split_terminator(',').map(|item| item.parse().unwrap()).collect();
        attribute.r#type = attribute_type::INTS;
    } else if let Some(target) = value.strip_prefix('@') {
        attribute.ref_attr_name = target.into();
    } else if let Ok(integer) = value.parse() {
        attribute.i = Some(integer);
    } else if let Ok(float) = value.parse() {
        attribute.f = Some(float);
    } else {
        attribute.s = Some(value.to_owned().into());
    }
    attribute
}

/// A model under construction.
#[derive(Clone)]
pub struct Draft {
    pub proto: ModelProto,
}

impl Draft {
    /// A model with these nodes, whose outputs are those of the last.
    pub fn new(nodes: &[&str]) -> Self {
        let node: Vec<NodeProto> = nodes.iter().map(|text| self::node(text)).collect();
        let outputs = node.last().map(|last| last.output.join(",")).unwrap_or_default();
        let graph = Some(GraphProto { node, ..Default::default() });
        let proto = ModelProto { graph, opset_import: vec![opset("", 29)], ..Default::default() };
        Self { proto }.outputs(&outputs)
    }

    pub fn graph(&mut self) -> &mut GraphProto {
        self.proto.graph.as_mut().unwrap()
    }

    pub fn opset(mut self, version: i64) -> Self {
        self.proto.opset_import[0].version = version;
        self
    }

    pub fn outputs(mut self, list: &str) -> Self {
        let named = names(list).into_iter().filter(|name| !name.is_empty());
        self.graph().output = named.map(|name| ValueInfo { name, r#type: None }).collect();
        self
    }

    /// Declares an input. Its shape is lengths and names, between commas.
    pub fn input(mut self, name: &str, dtype: DType, shape: &str) -> Self {
        let axis = |text: String| match text.parse() {
            Ok(length) => Dimension { dim_value: Some(length), dim_param: None },
            Err(_) => Dimension { dim_value: None, dim_param: Some(text) },
        };
        let shape = Some(Shape { dim: names(shape).into_iter().map(axis).collect() });
        let tensor_type = Some(TensorType { elem_type: code(dtype), shape });
        let declared = TypeProto { tensor_type, optional_type: None };
        self.graph().input.push(ValueInfo { name: name.into(), r#type: Some(declared) });
        self
    }

    pub fn weight(mut self, name: &str, tensor: Tensor) -> Self {
        self.graph().initializer.push(stored(name, &tensor));
        self
    }

    /// Gives the last node a graph as an attribute.
    pub fn subgraph(mut self, name: &str, mut body: Draft) -> Self {
        let attribute = AttributeProto {
            name: name.into(),
            g: Some(Box::new(body.graph().clone())),
            ..Default::default()
        };
        self.graph().node.last_mut().unwrap().attribute.push(attribute);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.proto.encode_to_vec()
    }

    pub fn open(&self) -> Result<Model> {
        Model::from_bytes(self.bytes(), None)
    }

    pub fn build(&self, sizes: &[(&str, i64)]) -> Result<Graph> {
        einfuse_ir::build(
            &self.open()?,
            &Request { sizes: sizes.iter().copied().collect(), ..Request::default() },
        )
    }

    /// Runs the model, after declaring with fixed shapes those of the inputs that it lacks.
    pub fn run(&self, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
        let mut draft = self.clone();
        for (name, tensor) in inputs {
            if draft.graph().input.iter().all(|input| input.name != *name) {
                let shape: Vec<String> = tensor.shape().iter().map(usize::to_string).collect();
                draft = draft.input(name, tensor.dtype(), &shape.join(","));
            }
        }
        run(&draft.open()?, inputs)
    }
}

pub fn request(model: &Model, inputs: &[(&str, Tensor)]) -> Request {
    let values: Vec<(Symbol, Tensor)> =
        inputs.iter().map(|(name, x)| (Symbol::new(name), x.clone())).collect();
    let mut sizes = Sizes::default();
    for input in &model.signature().inputs {
        let given =
            values.iter().find(|given| given.0 == input.name).map_or(&[][..], |given| given.1.shape());
        for (extent, &length) in input.shape.iter().zip(given) {
            extent.symbols().for_each(|name| sizes.set(name, length as i64));
        }
    }
    Request { sizes, values, ..Request::default() }
}

pub fn run(model: &Model, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
    let request = request(model, inputs);
    let graph = einfuse_ir::build(model, &request)?;
    let outputs = reference::run(&graph, &request.sizes, &request.values)?;
    Ok(outputs.into_iter().map(|output| output.1).collect())
}

/// Runs one node, whose inputs are given in order.
pub fn try_apply(text: &str, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let names = node(text).input;
    let named = names.iter().map(String::as_str).filter(|name| !name.is_empty());
    Draft::new(&[text]).run(&named.zip(inputs.iter().cloned()).collect::<Vec<_>>())
}

#[track_caller]
pub fn apply(text: &str, inputs: &[Tensor]) -> Tensor {
    try_apply(text, inputs).unwrap().remove(0)
}

/// Checks that there is an error, and that it says each of some things.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, phrases: &[&str]) {
    let message = result.err().expect("it is refused").to_string();
    phrases.iter().for_each(|phrase| assert!(message.contains(phrase), "`{message}` lacks `{phrase}`"));
}
