//! Checks each live node of a graph against its operands.

use einfuse_ir::{Addressing, Graph, GroupedProduct, Node, NodeId, Op, Part};
use einfuse_plan::{DType, Dim, Sizes};

use super::bounds::Points;
use super::{Checked, result_type, routine_result};

pub fn check(graph: &Graph, sizes: &Sizes) -> Checked {
    let mut is_declared = vec![false; graph.node_count()];
    for input in &graph.inputs {
        require!(graph[input.node].op == Op::Input(input.name), "input `{}` is another node", input.name);
        is_declared[input.node] = true;
    }
    for port in graph.inputs.iter().chain(&graph.outputs) {
        let (len, shape) = (&graph[port.node].len, &port.shape);
        require!(
            product(shape, sizes) == len.eval(sizes),
            "`{}` is {shape:?}, but has {len} elements",
            port.name
        );
    }
    for id in graph.live() {
        let checked = match graph[id].op {
            Op::Input(name) if !is_declared[id] => Err(format!("`{name}` is not among the inputs")),
            _ => check_node(graph, id, sizes),
        };
        checked.map_err(|fault| match graph.origin_of(id) {
            Some(origin) => format!("node {id}, from `{}`: {fault}", origin.name),
            None => format!("node {id}: {fault}"),
        })?;
    }
    Ok(())
}

fn product<'a>(lengths: impl IntoIterator<Item = &'a Dim>, sizes: &Sizes) -> i64 {
    lengths.into_iter().map(|length| length.eval(sizes)).fold(1, i64::saturating_mul)
}

fn check_node(graph: &Graph, id: NodeId, sizes: &Sizes) -> Checked {
    let node = &graph[id];
    require!(node.args.iter().all(|&arg| arg < id), "an operand comes after it");
    require!(arity(&node.op).is_none_or(|n| n == node.args.len()), "it has {} operands", node.args.len());
    let args: Vec<&Node> = node.args.iter().map(|&arg| &graph[arg]).collect();
    let is_kernel = |arg: &&Node| matches!(arg.op, Op::Attention(_) | Op::AttentionGrad(_));
    require!(
        args.iter().any(is_kernel) == matches!(node.op, Op::Get(_)),
        "a kernel is read by `Get`, and only so"
    );

    let len = node.len.eval(sizes);
    let expected = expected_len(node, &args, sizes)?;
    require!(len == expected && len >= 0, "it has {len} elements, but its operation gives {expected}");
    let expected = expected_type(node, &args)?;
    require!(node.dtype == expected, "it is {}, but its operation gives {expected}", node.dtype);
    check_bounds(node, &args, sizes)
}

fn arity(op: &Op) -> Option<usize> {
    Some(match op {
        Op::Input(_) | Op::Const(_) | Op::Scalar(_) | Op::Index(_) => 0,
        Op::View(_) | Op::Reduce(..) | Op::Softmax(_) | Op::Get(_) => 1,
        Op::Map(func) => func.arity(),
        Op::Contract(_) => 2,
        Op::Grouped(_) => 3,
        Op::Gather(addressing) => 1 + addressing.axes.len(),
        Op::Scatter(addressing, _) => 2 + addressing.axes.len(),
        Op::Attention(attention) => attention.reads.len(),
        Op::AttentionGrad(gradient) => gradient.forward.reads.len() + gradient.given.len(),
        Op::Concat(_) | Op::Decode(_) | Op::Routine(_) => return None,
    })
}

fn expected_len(node: &Node, args: &[&Node], sizes: &Sizes) -> Checked<i64> {
    let len = |arg: &Node| arg.len.eval(sizes);
    let all_of = |args: &[&Node], expected: i64| {
        require!(args.iter().all(|arg| len(arg) == expected), "an operand does not have {expected} elements");
        Ok(expected)
    };
    let runs = |arg: &Node, run: &Dim| {
        let run = run.eval(sizes);
        require!(len(arg).checked_rem(run) == Some(0), "{run} does not divide an operand's {}", len(arg));
        Ok(len(arg) / run)
    };
    Ok(match &node.op {
        Op::Input(_) | Op::Attention(_) | Op::AttentionGrad(_) | Op::Get(Part::TableGrad(_)) => len(node),
        Op::Const(stored) => stored.0.len() as i64,
        Op::Decode(encoding) => {
            let parts: Vec<(DType, i64)> = args.iter().map(|arg| (arg.dtype, len(arg))).collect();
            encoding.decoded_len(&parts).ok_or_else(|| format!("{parts:?} do not fit {encoding:?}"))?
        }
        Op::Scalar(_) => 1,
        Op::Index(access) | Op::View(access) => product(&access.extents, sizes),
        Op::Map(_) => all_of(args, len(args[0]))?,
        Op::Reduce(_, run) => runs(args[0], run)?,
        Op::Softmax(run) => runs(args[0], run).map(|_| len(args[0]))?,
        Op::Routine(routine) => {
            let operands: Vec<_> = args.iter().map(|arg| (arg.dtype, &arg.len)).collect();
            routine_result(routine, &operands, sizes)?.1
        }
        Op::Contract(contraction) => product(&contraction.extents[..contraction.kept], sizes),
        Op::Grouped(product) => {
            all_of(&args[2..], product.extents[GroupedProduct::GROUP].eval(sizes))?;
            product.size().eval(sizes)
        }
        Op::Concat(rows) => args.iter().map(|arg| runs(arg, rows).map(|_| len(arg))).sum::<Checked<_>>()?,
        Op::Gather(addressing) => all_of(&args[1..], product(&addressing.base.extents, sizes))?,
        Op::Scatter(addressing, _) => {
            all_of(&args[1..], product(&addressing.base.extents, sizes)).map(|_| len(args[0]))?
        }
        Op::Get(part) => args[0].op.fold().map_or(0, |attention| {
            product(attention.digits_of(*part).iter().map(|&digit| &attention.extents[digit]), sizes)
        }),
    })
}

fn expected_type(node: &Node, args: &[&Node]) -> Checked<DType> {
    let types: Vec<DType> = args.iter().map(|arg| arg.dtype).collect();
    let same = |types: &[DType], expected: DType| {
        require!(types.iter().all(|&dtype| dtype == expected), "{types:?} should all be {expected}");
        Ok(expected)
    };
    // A product's operands may be stored in another precision than its result.
    let alike = |types: &[DType]| {
        let is_alike = |dtype: &DType| dtype.is_float() == node.dtype.is_float();
        require!(types.iter().all(is_alike), "a product in {} has operands {types:?}", node.dtype);
        Ok(node.dtype)
    };
    match &node.op {
        Op::Input(_) | Op::Scalar(_) | Op::Index(_) | Op::Decode(_) | Op::Get(_) => Ok(node.dtype),
        Op::Const(stored) => Ok(stored.0.dtype()),
        Op::Map(func) => result_type(*func, &types),
        Op::View(_) | Op::Reduce(..) | Op::Softmax(_) | Op::Concat(_) => same(&types, node.dtype),
        Op::Routine(routine) => Ok(routine.result(types[0]).0),
        Op::Contract(_) => alike(&types),
        Op::Grouped(_) if types[2] == DType::I32 => alike(&types[..2]),
        Op::Grouped(_) => same(&types[2..], DType::I64).and(alike(&types[..2])),
        Op::Attention(_) | Op::AttentionGrad(_) => {
            alike(&types[..node.op.fold().map_or(0, |fold| fold.matrices())])
        }
        Op::Gather(_) => same(&types[1..], DType::I64).and(Ok(types[0])),
        Op::Scatter(..) => same(&types[2..], DType::I64).and(same(&types[..2], node.dtype)),
    }
}

fn check_bounds(node: &Node, args: &[&Node], sizes: &Sizes) -> Checked {
    match (&node.op, node.op.fold()) {
        (Op::View(view), _) => {
            Points::new(&view.extents, sizes).check(&view.index, &view.bounds, &[], &args[0].len)
        }
        (Op::Gather(Addressing { base, axes }) | Op::Scatter(Addressing { base, axes }, _), _) => {
            Points::new(&base.extents, sizes).check(&base.index, &[], axes, &args[0].len)
        }
        (Op::Contract(product), _) => {
            let points = Points::new(&product.extents, sizes);
            let mut reads = product.reads.iter().zip(args);
            reads.try_for_each(|(read, arg)| points.check(&read.index, &read.bounds, &[], &arg.len))
        }
        (Op::Grouped(product), _) => {
            let points = Points::new(&product.extents, sizes);
            product
                .reads
                .iter()
                .zip(args)
                .try_for_each(|(index, arg)| points.check(index, &[], &[], &arg.len))
        }
        (_, Some(attention)) => {
            let points = Points::new(&attention.extents, sizes);
            attention
                .reads
                .iter()
                .zip(args)
                .try_for_each(|(index, arg)| points.check(index, &[], &[], &arg.len))
        }
        _ => Ok(()),
    }
}
