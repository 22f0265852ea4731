//! Finalised descriptors, and the rules that cuDNN holds each to.

use std::collections::HashMap;
use std::sync::Arc;

use super::arithmetic::{Fold, Function};
use super::attributes::{Attributes, Kind, Name};
use super::engines::{self, Engine, Offer};
use super::operations::{Operation, Window, windows};
use crate::driver;
use crate::fault::{Result, ensure, fail};
use crate::isa::rounding::Format;

const FLOAT: i64 = 0;
const INT32: i64 = 4;
const BOOLEAN: i64 = 11;
const FALLBACK_HEURISTICS: i64 = 2;

pub enum Object {
    Tensor(Tensor),
    Windows(Vec<Window>),
    Function(Function),
    Product,
    Fold(Fold),
    Operation(Box<Operation>),
    Graph(Arc<Graph>),
    Heuristics(Offer),
    Config(Engine),
    Engine(Engine),
    Plan(Engine),
    Pack(Pack),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub id: i64,
    pub format: Format,
    /// Such values are held as `f32` too, and are never in device memory.
    pub is_integer: bool,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub alignment: i64,
    pub is_virtual: bool,
    pub is_by_value: bool,
}

pub struct Graph {
    /// Each reads only what the graph has computed before it, or is given.
    pub operations: Vec<Operation>,
}

pub struct Pack {
    pub pointers: HashMap<i64, u64>,
    pub workspace: u64,
}

/// An element of an attribute that is read.
pub enum Answer {
    Integer(i64),
    Note(u32),
    Descriptor(Kind, Object),
}

/// The object that an attribute names, which must be of one variant.
macro_rules! linked {
    ($attributes:expr, $name:expr, $variant:ident) => {
        match &*$attributes.objects($name)?[0] {
            Object::$variant(inner) => inner.clone(),
            _ => fail!(InvalidValue, "{:?} is no {}", $name, stringify!($variant)),
        }
    };
}
pub(super) use linked;

impl Object {
    pub fn new(set: &Attributes) -> Result<Self> {
        Ok(match set.kind {
            Kind::Tensor => Self::Tensor(Tensor::new(set)?),
            Kind::Windows => Self::Windows(windows(set)?),
            Kind::Function => {
                let is_known = [FLOAT, INT32, BOOLEAN].contains(&set.integer(Name::MathType)?);
                ensure!(is_known, NotSupported, "only 32-bit arithmetic is simulated");
                Self::Function(Function::numbered(set.integer(Name::Mode)?, set.integer(Name::Axis).ok())?)
            }
            Kind::Product => require_f32_sums(set, Name::ProductType).map(|()| Self::Product)?,
            Kind::Fold => {
                require_f32_sums(set, Name::FoldType)?;
                Self::Fold(Fold::numbered(set.integer(Name::FoldOperator)?)?)
            }
            Kind::Convolution
            | Kind::FilterGradient
            | Kind::Pointwise
            | Kind::Matmul
            | Kind::Reduction
            | Kind::Reshape => Self::Operation(Box::new(Operation::new(set)?)),
            Kind::Graph => Self::Graph(Arc::new(Graph::new(set.objects(Name::Operations)?)?)),
            Kind::Heuristics => {
                let mode = set.integer(Name::HeuristicsMode)?;
                ensure!(mode != FALLBACK_HEURISTICS, NotSupported, "the fallback engines are not simulated");
                Self::Heuristics(engines::offer(&linked!(set, Name::HeuristicsGraph, Graph))?)
            }
            Kind::Plan => {
                driver::require_context()?;
                // It may load a module.
                driver::capture::check_unsafe_call()?;
                set.integer(Name::PlanHandle)?;
                Self::Plan(linked!(set, Name::PlanConfig, Config))
            }
            Kind::Pack => Self::Pack(Pack::new(set)?),
            Kind::Engine | Kind::Config => fail!(NotSupported, "only the heuristics' engines are simulated"),
        })
    }

    pub fn answer(&self, name: Name) -> Result<Vec<Answer>> {
        Ok(match (self, name) {
            (Self::Heuristics(Ok(engines)), Name::Results) => engines
                .iter()
                .map(|engine| Answer::Descriptor(Kind::Config, Self::Config(engine.clone())))
                .collect(),
            // A refusal is no error: the list is empty, and the reason is there for the asking.
            (Self::Heuristics(Err(reason)), Name::Results) => {
                super::complain(reason.to_string());
                Vec::new()
            }
            (Self::Config(engine), Name::ConfigEngine) => {
                vec![Answer::Descriptor(Kind::Engine, Self::Engine(engine.clone()))]
            }
            (Self::Engine(engine), Name::GlobalIndex) => vec![Answer::Integer(engine.index)],
            (Self::Engine(engine), Name::NumericalNotes) => {
                engine.numerical_notes().map(Answer::Note).collect()
            }
            (Self::Engine(engine), Name::BehaviourNotes) => {
                engine.behaviour_notes().map(Answer::Note).collect()
            }
            (Self::Plan(engine), Name::WorkspaceSize) => {
                vec![Answer::Integer(engine.workspace_bytes() as i64)]
            }
            _ => fail!(NotSupported, "reading {name:?} is not simulated"),
        })
    }
}

pub fn require_f32_sums(set: &Attributes, name: Name) -> Result {
    ensure!(set.integer(name)? == FLOAT, NotSupported, "only f32 sums are simulated");
    Ok(())
}

impl Tensor {
    fn new(set: &Attributes) -> Result<Self> {
        let data_type = set.integer(Name::DataType)?;
        let format = match data_type {
            FLOAT | INT32 | BOOLEAN => Format::F32,
            2 => Format::F16,
            9 => Format::BF16,
            other => fail!(NotSupported, "data type {other} is not simulated"),
        };
        let tensor = Self {
            id: set.integer(Name::UniqueId)?,
            format,
            is_integer: [INT32, BOOLEAN].contains(&data_type),
            shape: set.integers(Name::Dimensions)?,
            strides: set.integers(Name::Strides)?,
            alignment: set.integer(Name::Alignment)?,
            is_virtual: set.flag(Name::IsVirtual),
            is_by_value: set.flag(Name::IsByValue),
        };
        let Self { shape, strides, alignment, .. } = &tensor;
        ensure!(
            shape.len() == strides.len(),
            InvalidValue,
            "shape {shape:?} does not go with strides {strides:?}"
        );
        ensure!(shape.iter().all(|&length| length > 0), InvalidValue, "shape {shape:?} is not positive");
        let is_aligned = *alignment > 0 && alignment % tensor.element_bytes() as i64 == 0;
        ensure!(is_aligned, InvalidValue, "alignment {alignment} is no multiple of an element");
        let is_scalar = !tensor.is_virtual && tensor.len() == 1;
        ensure!(is_scalar || !tensor.is_by_value, InvalidValue, "only a scalar can be passed by value");
        ensure!(
            !(tensor.is_integer && tensor.is_in_memory()),
            NotSupported,
            "only floats are simulated in memory"
        );
        Ok(tensor)
    }

    pub fn is_in_memory(&self) -> bool {
        !self.is_virtual && !self.is_by_value
    }

    pub fn element_bytes(&self) -> usize {
        if self.format == Format::F32 { 4 } else { 2 }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }
}

impl Graph {
    fn new(objects: &[Arc<Object>]) -> Result<Self> {
        let operations = objects.iter().map(|object| match &**object {
            Object::Operation(operation) => Some((**operation).clone()),
            _ => None,
        });
        let Some(operations) = operations.collect() else { fail!(InvalidValue, "a graph takes operations") };
        let graph = Self { operations };
        for tensor @ Tensor { id, is_virtual, .. } in graph.tensors() {
            let is_unique = graph.tensors().all(|other| other.id != *id || other == tensor);
            ensure!(is_unique, InvalidValue, "two tensors have the id {id}");
            let made = graph.results().filter(|result| result.id == *id).count();
            ensure!(made <= 1, InvalidValue, "tensor {id} is computed twice");
            ensure!(!is_virtual || made == 1, InvalidValue, "virtual tensor {id} is never computed");
        }
        for (position, operation) in graph.operations.iter().enumerate() {
            let is_early = |operand| graph.results().skip(position).any(|later| later == operand);
            let in_order = !operation.operands().into_iter().any(is_early);
            ensure!(in_order, NotSupported, "only operations that come in order are simulated");
        }
        Ok(graph)
    }

    pub fn operands(&self) -> impl Iterator<Item = &Tensor> {
        self.operations.iter().flat_map(Operation::operands)
    }

    pub fn results(&self) -> impl Iterator<Item = &Tensor> {
        self.operations.iter().map(Operation::result)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.operands().chain(self.results())
    }
}

impl Pack {
    fn new(set: &Attributes) -> Result<Self> {
        let (ids, addresses) = (set.integers(Name::UniqueIds)?, set.integers(Name::DataPointers)?);
        ensure!(
            ids.len() == addresses.len(),
            InvalidValue,
            "{} ids have {} pointers",
            ids.len(),
            addresses.len()
        );
        let pointers: HashMap<_, _> =
            ids.iter().zip(addresses).map(|(&id, address)| (id, address as u64)).collect();
        ensure!(pointers.len() == ids.len(), InvalidValue, "an id is given twice in {ids:?}");
        Ok(Self { pointers, workspace: set.integer(Name::Workspace).unwrap_or(0) as u64 })
    }
}
