//! One small ONNX model, written by field number so that it shares nothing with the reader.

use einfuse_onnx::proto::{Entry, ModelProto, TensorProto};
use prost::Message;

const FLOAT: u8 = 1;
const INT64: u8 = 7;

fn number(field: u8, value: u8) -> Vec<u8> {
    vec![field << 3, value]
}

fn nested(field: u8, contents: impl AsRef<[u8]>) -> Vec<u8> {
    let length = contents.as_ref().len();
    [&[field << 3 | 2, length as u8 | 0x80, (length >> 7) as u8], contents.as_ref()].concat()
}

fn input(name: &str, element: u8, dim: Vec<u8>) -> Vec<u8> {
    let tensor = [number(1, element), nested(2, nested(1, dim))].concat();
    nested(11, [nested(1, name), nested(2, nested(1, tensor))].concat())
}

fn node(operator: &str, inputs: &[&str], output: &str) -> Vec<u8> {
    let inputs = inputs.iter().flat_map(|name| nested(1, name)).collect();
    nested(1, [inputs, nested(2, output), nested(3, output), nested(4, operator)].concat())
}

/// `output = Reshape(Neg(x: f32[length]), shape: i64[2])`.
pub fn reshaping(output: &str) -> Vec<u8> {
    let graph = [
        node("Neg", &["x"], "negated"),
        node("Reshape", &["negated", "shape"], output),
        input("x", FLOAT, nested(2, "length")),
        input("shape", INT64, number(1, 2)),
        nested(12, nested(1, output)),
    ];
    [number(1, 8), nested(7, graph.concat()), nested(8, number(2, 17))].concat()
}

/// The same, with its input replaced by a weight in `weights.bin`.
pub fn with_external_data() -> Vec<u8> {
    let mut model = ModelProto::decode(&reshaping("y")[..]).unwrap();
    let graph = model.graph.as_mut().unwrap();
    graph.input.clear();
    let external_data = vec![Entry { key: "location".into(), value: "weights.bin".into() }];
    let x = TensorProto { name: "x".into(), dims: vec![2], data_type: 1, ..Default::default() };
    let shape = TensorProto { name: "shape".into(), data_type: 7, int64_data: vec![1, 2], ..x.clone() };
    graph.initializer = vec![TensorProto { data_location: 1, external_data, ..x }, shape];
    model.encode_to_vec()
}
