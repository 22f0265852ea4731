//! Binds a model's dimensions from the shapes of its inputs.

use std::borrow::Borrow;

use einfuse_ir::{InputSpec, Signature};
use einfuse_plan::{Atom, Dim, Sizes, Symbol};

use crate::feed::shape_at;
use crate::{Error, Model, Port, Result, Tensor, Tensors};

/// Where a size came from, when it is the model's own.
pub(crate) const IN_THE_MODEL: &str = "in the model";

/// The sizes to plan for: any mixture of dimensions, shapes of inputs, and example inputs.
///
/// ```
/// use einfuse::Shapes;
///
/// let by_dimension = Shapes::new().dim("batch", 8).dim("sequence", 128);
/// let by_input = Shapes::new().shape("input_ids", [8, 128]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Shapes {
    dims: Vec<(String, usize)>,
    shapes: Vec<(String, Vec<usize>)>,
    inputs: Tensors,
}

impl Shapes {
    /// No sizes, which is enough for a model whose shapes are fixed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a named dimension, also in place of the model's own value for it.
    pub fn dim(mut self, name: impl Into<String>, size: usize) -> Self {
        self.dims.push((name.into(), size));
        self
    }

    /// Sets the dimensions that an input's shape decides.
    pub fn shape(mut self, input: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        self.shapes.push((input.into(), shape.into()));
        self
    }

    /// Takes shapes from example inputs, and their values too where those decide a shape.
    pub fn inputs(
        mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Self {
        self.inputs
            .extend(inputs.into_iter().map(|(name, x)| (name.as_ref().to_owned(), x.borrow().clone())));
        self
    }

    /// The sizes, and the example inputs by their positions in the model.
    pub(crate) fn bind(
        &self,
        model: &Model,
        preset: &[(String, usize)],
    ) -> Result<(Sizes, Vec<(usize, &Tensor)>)> {
        let own = self.inputs.iter().filter(|(name, _)| !model.takes_further(name));
        let inputs = own.map(|(name, tensor)| Ok((model.checked_position(name, tensor)?, tensor)));
        let inputs: Vec<(usize, &Tensor)> = inputs.collect::<Result<_>>()?;
        let shapes = self.shapes.iter().map(|(name, shape)| Ok((model.position(name)?, &shape[..])));
        let shapes = shapes.chain(inputs.iter().map(|&(position, tensor)| Ok((position, tensor.shape()))));
        let shapes: Vec<_> = shapes.collect::<Result<_>>()?;
        Ok((bind(model.signature(), preset.iter().chain(&self.dims), &shapes)?, inputs))
    }

    /// The example inputs, and the shapes of the model's others.
    pub(crate) fn examples(&self, model: &Model, preset: &[(String, usize)]) -> Result<(Tensors, Vec<Port>)> {
        let missing = model.inputs().iter().zip(&model.signature().inputs);
        let missing =
            missing.filter(|(input, _)| self.inputs.get(&input.name).is_none()).map(|(input, spec)| {
                let shape = match self.shapes.iter().find(|given| given.0 == input.name) {
                    Some((_, shape)) => shape.clone(),
                    None => shape_at(&spec.shape, &self.bind(model, preset)?.0),
                };
                Ok(Port { name: input.name.clone(), dtype: input.dtype, shape })
            });
        let (inputs, missing) = (self.inputs.clone(), missing.collect::<Result<Vec<_>>>()?);
        let shapes = inputs
            .iter()
            .map(|(name, x)| (name, x.shape()))
            .chain(missing.iter().map(|x| (&*x.name, &*x.shape)));
        let shapes: Vec<_> =
            shapes.filter_map(|(name, shape)| Some((model.position(name).ok()?, shape))).collect();
        check_axes(model.signature(), &[preset, &self.dims].concat(), &shapes)?;
        Ok((inputs, missing))
    }
}

/// As [`bind`], but with no demand that axes of one name agree, unless its size is given.
pub(crate) fn check_axes(
    signature: &Signature,
    dims: &[(String, usize)],
    shapes: &[(usize, &[usize])],
) -> Result<()> {
    let Err(error) = bind(signature, dims, shapes) else { return Ok(()) };
    let given = |name: Symbol| dims.iter().find(|dim| Symbol::new(&dim.0) == name).map(|dim| signed(dim.1));
    let fits = |&(position, shape): &(usize, &[usize])| {
        let declared = &signature.inputs[position].shape;
        let agrees = |(extent, &size): (&Dim, &usize)| {
            plain_name(extent).map_or(extent.as_const(), given).is_none_or(|fixed| fixed == signed(size))
        };
        declared.len() == shape.len() && declared.iter().zip(shape).all(agrees)
    };
    if matches!(error, Error::DimensionConflict { .. }) && shapes.iter().all(fits) {
        Ok(())
    } else {
        Err(error)
    }
}

/// Solves for every dimension, given some of them and the shapes of the inputs at some positions.
pub(crate) fn bind<'a>(
    signature: &Signature,
    dims: impl IntoIterator<Item = &'a (String, usize)>,
    shapes: &[(usize, &[usize])],
) -> Result<Sizes> {
    let mut solver = Solver::default();
    for (name, size) in dims {
        solver.learn(dimension(signature, name)?, signed(*size), SizeOrigin::Given)?;
    }
    for &(name, size) in &signature.dims {
        if let Some(size) = size.filter(|_| solver.get(name).is_none()) {
            solver.learn(name, size, SizeOrigin::Model)?;
        }
    }

    let mut pending = Vec::new();
    for &(position, shape) in shapes {
        let input = &signature.inputs[position];
        if input.shape.len() != shape.len() {
            return Err(misfit(input, shape, format!(", of rank {}", input.shape.len())));
        }
        pending.extend((0..shape.len()).map(|axis| Axis { input, shape, axis }));
    }
    // Plain names go first, so that a disagreement is told in its simplest terms.
    pending.sort_by_key(|axis| plain_name(axis.extent()).is_none());
    loop {
        let (before, mut open) = (pending.len(), Vec::new());
        for axis in pending {
            if !solver.settle(axis)? {
                open.push(axis);
            }
        }
        pending = open;
        if pending.len() == before {
            break;
        }
    }

    let unbound = signature.dims.iter().filter(|(name, _)| solver.get(*name).is_none());
    let names: Vec<String> = unbound.map(|(name, _)| name.to_string()).collect();
    if !names.is_empty() {
        return Err(Error::UnboundDimensions { names });
    }
    Ok(solver.known.iter().map(|&(name, size, _)| (name, size)).collect())
}

pub(crate) fn dimension(signature: &Signature, name: &str) -> Result<Symbol> {
    let mut names = signature.dims.iter().map(|dim| dim.0);
    let all = names.clone();
    names.find(|known| known.to_string() == name).ok_or_else(|| Error::unknown("dimension", name, all))
}

#[derive(Clone, Copy)]
struct Axis<'a> {
    input: &'a InputSpec,
    shape: &'a [usize],
    axis: usize,
}

#[derive(Clone, Copy)]
enum SizeOrigin<'a> {
    Given,
    Model,
    Axis(Axis<'a>),
}

#[derive(Default)]
struct Solver<'a> {
    known: Vec<(Symbol, i64, SizeOrigin<'a>)>,
}

impl Axis<'_> {
    fn extent(&self) -> &Dim {
        &self.input.shape[self.axis]
    }
}

impl SizeOrigin<'_> {
    fn describe(self) -> String {
        match self {
            Self::Given => "as given".into(),
            Self::Model => IN_THE_MODEL.into(),
            Self::Axis(Axis { input, shape, axis }) => {
                format!("by axis {axis} of input `{}` {shape:?}", input.name)
            }
        }
    }
}

impl<'a> Solver<'a> {
    fn get(&self, name: Symbol) -> Option<(i64, SizeOrigin<'a>)> {
        self.known.iter().find(|known| known.0 == name).map(|known| (known.1, known.2))
    }

    fn learn(&mut self, name: Symbol, size: i64, source: SizeOrigin<'a>) -> Result<()> {
        match self.get(name) {
            None => self.known.push((name, size, source)),
            Some((earlier, _)) if earlier == size => {}
            Some((earlier, first)) => {
                let (sizes, sources) =
                    ([earlier as usize, size as usize], [first, source].map(SizeOrigin::describe));
                return Err(Error::DimensionConflict { name: name.to_string(), sizes, sources });
            }
        }
        Ok(())
    }

    /// Checks an axis, or solves it for its one unknown. It is `false` if there are still several.
    fn settle(&mut self, axis: Axis<'a>) -> Result<bool> {
        let (extent, size) = (axis.extent(), signed(axis.shape[axis.axis]));
        if let Some(name) = plain_name(extent) {
            return self.learn(name, size, SizeOrigin::Axis(axis)).map(|()| true);
        }
        let rest =
            extent.substitute(|name| self.get(name).map_or_else(|| Dim::named(name), |known| known.0.into()));
        let Some(unknown) = rest.symbols().next() else {
            return if rest.as_const() == Some(size) { Ok(true) } else { Err(self.misfit(axis)) };
        };
        // Several sizes round to one length, so such an axis can only be checked.
        if !rest.is_polynomial() || rest.symbols().any(|name| name != unknown) {
            return Ok(false);
        }
        let solution = solve(|x| rest.eval_with(|_| x), size).ok_or_else(|| self.misfit(axis))?;
        self.learn(unknown, solution, SizeOrigin::Axis(axis)).map(|()| true)
    }

    fn misfit(&self, axis: Axis) -> Error {
        let involved = self.known.iter().filter(|known| axis.extent().symbols().any(|name| name == known.0));
        let involved =
            involved.map(|(name, size, source)| format!("; `{name}` is {size} {}", source.describe()));
        misfit(axis.input, axis.shape, involved.collect())
    }
}

fn misfit(input: &InputSpec, given: &[usize], details: String) -> Error {
    let expected = format!("{:?}{details}", input.shape);
    Error::InputShape { name: input.name.to_string(), expected, given: given.into() }
}

pub(crate) fn plain_name(extent: &Dim) -> Option<Symbol> {
    let mut terms = extent.terms();
    match (terms.next(), terms.next()) {
        (Some((&[Atom::Named(name)], 1)), None) => Some(name),
        _ => None,
    }
}

fn signed(size: usize) -> i64 {
    size.try_into().unwrap_or(i64::MAX)
}

/// The size at which a length that only rises, or only falls, is `wanted`.
fn solve(length: impl Fn(i64) -> i64, wanted: i64) -> Option<i64> {
    let (mut low, mut high) = (0, 1 << 48);
    let rises = length(low) < length(high);
    while low < high {
        let middle = low + (high - low) / 2;
        let is_early = if rises { length(middle) < wanted } else { length(middle) > wanted };
        (low, high) = if is_early { (middle + 1, high) } else { (low, middle) };
    }
    (length(low) == wanted).then_some(low)
}
