//! The limits that only ONNX models meet.

use einfuse_ir::limits::{Limit, SPLIT_THE_MODEL};

/// Nodes, attributes, names and the like. Each takes far more room in memory than in the file.
pub const RECORDS: Limit = Limit::new(1 << 22, "records in a file", SPLIT_THE_MODEL);
pub const NODES: Limit = Limit::new(1 << 20, "nodes, with functions and loops unfolded", SPLIT_THE_MODEL);
pub const OPERANDS: Limit =
    Limit::new(1 << 23, "operands, with functions, loops and sequences unfolded", SPLIT_THE_MODEL);
/// A subgraph is three messages deep, and the decoder stops at 100.
pub const NESTING: Limit =
    Limit::new(30, "nested functions and subgraphs", "inline some, and let no function call itself");
pub const ROUNDS: Limit =
    Limit::new(1 << 16, "rounds in a loop that must be unrolled", "run the loop outside the model");
pub const SEQUENCE: Limit = Limit::new(1 << 16, "tensors in a sequence", "keep them as one tensor");
pub const DETERMINANT: Limit =
    Limit::new(256, "rows in the matrix of a determinant", "take it outside the model");
pub const DILATED_TAPS: Limit =
    Limit::new(1 << 16, "taps along an axis of a dilated transposed convolution", "use a shorter filter");
pub const SPARSE_BYTES: Limit = Limit::new(1 << 30, "bytes filled by sparse tensors", "store them dense");
