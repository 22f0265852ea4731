//! Counts what a file holds before it is decoded, so that refusing a huge one takes no memory.

use einfuse_ir::Result;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::limits::{NESTING, NODES, RECORDS};

/// The messages of [`proto`](crate::proto), as far as they hold lists.
#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    Value,
    Type,
    Optional,
    TensorType,
    Shape,
    Leaf,
}

impl Message {
    /// What a field holds, if it is a message or is repeated.
    fn field(self, tag: u32) -> Option<Self> {
        use Message::*;
        Some(match (self, tag) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph, 15) | (Attribute, 22) => Sparse,
            (Graph | Attribute, 5) | (Sparse, 1 | 2) => Tensor,
            (Graph, 11 | 12) => Value,
            (Value, 2) | (Optional, 1) => Type,
            (Type, 9) => Optional,
            (Type, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Model, 8 | 14) | (Function, 4 | 5 | 9) | (Node, 1 | 2 | 9) | (Tensor, 13) | (Shape, 1) => Leaf,
            _ => return None,
        })
    }
}

/// Checks the limits on a file's contents. Damage is left for the decoder to report.
pub(crate) fn check(model: &[u8]) -> Result<()> {
    let (mut records, mut nodes) = (0_usize, 0_usize);
    // Each open message, with its unread bytes and the number of graphs that it is in.
    let mut open = vec![(Message::Model, model, 0_usize)];
    while let Some((message, rest, graphs)) = open.last_mut() {
        let Some((inner, contents)) = next_record(*message, rest) else {
            open.pop();
            continue;
        };
        let graphs = *graphs + usize::from(inner == Message::Graph);
        (records, nodes) = (records + 1, nodes + usize::from(inner == Message::Node));
        NESTING.check(graphs.saturating_sub(1))?;
        NODES.check(nodes)?;
        RECORDS.check(records)?;
        open.push((inner, contents, graphs));
    }
    Ok(())
}

fn next_record<'a>(message: Message, rest: &mut &'a [u8]) -> Option<(Message, &'a [u8])> {
    while message != Message::Leaf && !rest.is_empty() {
        let (tag, wire_type) = decode_key(rest).ok()?;
        if let (Some(inner), WireType::LengthDelimited) = (message.field(tag), wire_type) {
            let length = decode_varint(rest).ok()?.try_into().ok()?;
            return Some((inner, rest.split_off(..length)?));
        }
        skip_field(wire_type, tag, rest, DecodeContext::default()).ok()?;
    }
    None
}
