//! The attributes that each kind of descriptor has, with their numbers and types from `cudnn_graph.h`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;

use super::objects::Object;
use super::{SESSIONS, finalised};
use crate::driver::handles::Handle;
use crate::fault::{Kind as FaultKind, Result, ensure, fail};

/// A `cudnnBackendAttributeType_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Handle = 0,
    Data = 1,
    Boolean = 2,
    Int64 = 3,
    Float = 4,
    Pointer = 6,
    ConvolutionMode = 7,
    HeuristicsMode = 8,
    NanPropagation = 10,
    NumericalNote = 11,
    PointwiseMode = 14,
    Descriptor = 15,
    Fold = 18,
    BehaviourNote = 19,
}

macro_rules! schema {
    ($($kind:ident = $kind_number:literal { $($name:ident = $number:literal: [$type:ident; $most:literal],)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Kind {
            $($kind = $kind_number,)*
        }

        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Name {
            $($($name = $number,)*)*
        }

        const KINDS: &[Kind] = &[$(Kind::$kind,)*];
        /// With the most elements that can be set, which is 0 for an attribute that is only read.
        const NAMES: &[(Kind, Name, Type, i64)] = &[$($((Kind::$kind, Name::$name, Type::$type, $most),)*)*];
    };
}

schema! {
    Function = 0 {
        Mode = 0: [PointwiseMode; 1],
        MathType = 1: [Data; 1],
        NanPropagation = 2: [NanPropagation; 1],
        Axis = 9: [Int64; 1],
    }
    Windows = 1 {
        ComputeType = 100: [Data; 1],
        ConvolutionMode = 101: [ConvolutionMode; 1],
        Dilations = 102: [Int64; 6],
        FilterStrides = 103: [Int64; 6],
        PostPaddings = 104: [Int64; 6],
        PrePaddings = 105: [Int64; 6],
        SpatialDims = 106: [Int64; 1],
    }
    Engine = 2 {
        GlobalIndex = 1301: [Int64; 0],
        NumericalNotes = 1303: [NumericalNote; 0],
        BehaviourNotes = 1305: [BehaviourNote; 0],
    }
    Config = 3 {
        ConfigEngine = 300: [Descriptor; 0],
    }
    Heuristics = 4 {
        HeuristicsMode = 200: [HeuristicsMode; 1],
        HeuristicsGraph = 201: [Descriptor; 1],
        Results = 202: [Descriptor; 0],
    }
    Plan = 5 {
        PlanHandle = 400: [Handle; 1],
        PlanConfig = 401: [Descriptor; 1],
        WorkspaceSize = 402: [Int64; 0],
    }
    Convolution = 10 {
        Alpha = 700: [Float; 1],
        Beta = 701: [Float; 1],
        ConvolutionWindows = 702: [Descriptor; 1],
        ConvolutionW = 703: [Descriptor; 1],
        ConvolutionX = 704: [Descriptor; 1],
        ConvolutionY = 705: [Descriptor; 1],
    }
    FilterGradient = 11 {
        GradientAlpha = 712: [Float; 1],
        GradientBeta = 713: [Float; 1],
        GradientWindows = 714: [Descriptor; 1],
        GradientW = 715: [Descriptor; 1],
        GradientX = 716: [Descriptor; 1],
        GradientY = 717: [Descriptor; 1],
    }
    Pointwise = 13 {
        PointwiseFunction = 750: [Descriptor; 1],
        PointwiseX = 751: [Descriptor; 1],
        PointwiseB = 752: [Descriptor; 1],
        PointwiseY = 753: [Descriptor; 1],
        Alpha1 = 754: [Float; 1],
        Alpha2 = 755: [Float; 1],
        PointwiseT = 758: [Descriptor; 1],
    }
    Graph = 15 {
        GraphHandle = 800: [Handle; 1],
        Operations = 801: [Descriptor; 250],
    }
    Pack = 16 {
        UniqueIds = 1000: [Int64; 1000],
        DataPointers = 1001: [Pointer; 1000],
        Workspace = 1003: [Pointer; 1],
    }
    Tensor = 17 {
        Alignment = 900: [Int64; 1],
        DataType = 901: [Data; 1],
        Dimensions = 902: [Int64; 8],
        Strides = 903: [Int64; 8],
        UniqueId = 906: [Int64; 1],
        IsVirtual = 907: [Boolean; 1],
        IsByValue = 908: [Boolean; 1],
    }
    Product = 18 {
        ProductType = 1500: [Data; 1],
    }
    Matmul = 19 {
        MatmulA = 1520: [Descriptor; 1],
        MatmulB = 1521: [Descriptor; 1],
        MatmulC = 1522: [Descriptor; 1],
        MatmulProduct = 1523: [Descriptor; 1],
    }
    Fold = 21 {
        FoldOperator = 1600: [Fold; 1],
        FoldType = 1601: [Data; 1],
    }
    Reduction = 22 {
        ReductionX = 1610: [Descriptor; 1],
        ReductionY = 1611: [Descriptor; 1],
        ReductionFold = 1612: [Descriptor; 1],
    }
    Reshape = 31 {
        ReshapeX = 2200: [Descriptor; 1],
        ReshapeY = 2201: [Descriptor; 1],
    }
}

impl Kind {
    pub fn numbered(number: u32) -> Result<Self> {
        let kind = KINDS.iter().copied().find(|&kind| kind as u32 == number);
        kind.ok_or_else(|| {
            FaultKind::NotSupported.because(format!("descriptor type {number} is not simulated"))
        })
    }
}

pub enum Values {
    Integers(Vec<i64>),
    Float(f32),
    Objects(Vec<Arc<Object>>),
}

/// Finds an attribute, with its type and the most elements that it takes.
pub fn check(kind: Kind, number: u32, element: u32) -> Result<(Name, Type, i64)> {
    let Some(&(owner, name, wanted, most)) = NAMES.iter().find(|entry| entry.1 as u32 == number) else {
        fail!(NotSupported, "attribute {number} is not simulated")
    };
    ensure!(owner == kind, InvalidValue, "a {kind:?} has no {name:?}");
    ensure!(wanted as u32 == element, InvalidValue, "{name:?} has type {wanted:?}, not type {element}");
    Ok((name, wanted, most))
}

/// # Safety
/// `elements` must be null, or point to `count` values of type `element`.
pub unsafe fn read(
    kind: Kind,
    number: u32,
    element: u32,
    count: i64,
    elements: *const c_void,
) -> Result<(Name, Values)> {
    let (name, element, most) = check(kind, number, element)?;
    ensure!((1..=most).contains(&count), InvalidValue, "{name:?} cannot be set to {count} elements");
    ensure!(!elements.is_null(), InvalidValue, "the elements of {name:?} are null");
    let positions = 0..count as usize;
    // SAFETY: the caller's promise, and each arm reads the representation of its type.
    let values = unsafe {
        let handle = |n| *elements.cast::<Handle>().add(n);
        match element {
            Type::Float => Values::Float(*elements.cast()),
            Type::Boolean => Values::Integers(vec![(*elements.cast::<u8>()).into()]),
            Type::Int64 | Type::Pointer => {
                Values::Integers(positions.map(|n| *elements.cast::<i64>().add(n)).collect())
            }
            Type::Descriptor => {
                Values::Objects(positions.map(|n| finalised(handle(n))).collect::<Result<_>>()?)
            }
            Type::Handle => SESSIONS.get(handle(0)).map(|_| Values::Integers(vec![handle(0) as i64]))?,
            _ => Values::Integers(vec![(*elements.cast::<u32>()).into()]),
        }
    };
    Ok((name, values))
}

/// What has been set on a descriptor. Asking for what has not is a fault.
pub struct Attributes {
    pub kind: Kind,
    values: HashMap<Name, Values>,
}

impl Attributes {
    pub fn new(kind: Kind) -> Self {
        Self { kind, values: HashMap::new() }
    }

    pub fn set(&mut self, name: Name, values: Values) {
        self.values.insert(name, values);
    }

    pub fn has(&self, name: Name) -> bool {
        self.values.contains_key(&name)
    }

    pub fn integers(&self, name: Name) -> Result<Vec<i64>> {
        let Some(Values::Integers(values)) = self.values.get(&name) else {
            fail!(InvalidValue, "{name:?} is not set")
        };
        Ok(values.clone())
    }

    pub fn integer(&self, name: Name) -> Result<i64> {
        Ok(self.integers(name)?[0])
    }

    pub fn flag(&self, name: Name) -> bool {
        self.integer(name).is_ok_and(|value| value != 0)
    }

    pub fn float_or(&self, name: Name, default: f32) -> f32 {
        if let Some(Values::Float(value)) = self.values.get(&name) { *value } else { default }
    }

    pub fn objects(&self, name: Name) -> Result<&[Arc<Object>]> {
        let Some(Values::Objects(objects)) = self.values.get(&name) else {
            fail!(InvalidValue, "{name:?} is not set")
        };
        Ok(objects)
    }
}
