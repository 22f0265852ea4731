//! Cut-down forms of the models that people run, spelled as their authors spell them.

use std::cell::RefCell;

use einfuse::{ConvOptions, DType, Dim, Graph, Model, Session, Shapes, Tensor, Tensors, Value, shape};

use super::{assert_close, run_checked};

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD: usize = 16;
const WIDTH: usize = HEADS * HEAD;
const VOCABULARY: usize = 50;
const LAYERS: usize = 2;
const CACHE: usize = 24;

pub struct Family {
    pub name: &'static str,
    build: fn(&Net),
    /// The plan for the first must serve the second.
    sizes: [&'static [(&'static str, usize)]; 2],
    attention: usize,
    conv: usize,
}

const TEXTS: [&[(&str, usize)]; 2] = [&[("batch", 2), ("tokens", 19)], &[("batch", 3), ("tokens", 7)]];
const IMAGES: [&[(&str, usize)]; 2] = [&[("batch", 2)], &[("batch", 1)]];

pub const BERT: Family = Family { name: "BERT", build: bert, sizes: TEXTS, attention: LAYERS, conv: 0 };
pub const GPT2: Family = Family { name: "GPT-2", build: gpt2, sizes: TEXTS, attention: LAYERS, conv: 0 };
pub const LLAMA: Family = Family {
    name: "Llama",
    build: llama_with_growing_cache,
    sizes: [&[("batch", 2), ("tokens", 5), ("past", 9)], &[("batch", 1), ("tokens", 1), ("past", 33)]],
    attention: LAYERS,
    conv: 0,
};
pub const VIT: Family = Family { name: "ViT", build: vit, sizes: IMAGES, attention: LAYERS, conv: 1 };
pub const RESNET: Family = Family { name: "ResNet", build: resnet, sizes: IMAGES, attention: 0, conv: 5 };
pub const WHISPER: Family =
    Family { name: "Whisper", build: whisper, sizes: IMAGES, attention: LAYERS, conv: 2 };

impl Family {
    pub fn model(&self) -> Model {
        Net::model(self.build)
    }

    pub fn shapes(&self) -> [Shapes; 2] {
        self.sizes
            .map(|sizes| sizes.iter().fold(Shapes::new(), |shapes, &(name, size)| shapes.dim(name, size)))
    }

    /// It fuses, it is right at two sets of sizes, and the second neither plans nor compiles.
    pub fn check(&self, open: impl Fn(&Model) -> Session) {
        let session = open(&self.model());
        let counters = self.shapes().map(|shapes| {
            let plan = session.plan(&shapes).unwrap();
            assert_eq!(
                (plan.count("attention"), plan.count("conv")),
                (self.attention, self.conv),
                "{}",
                plan.explain()
            );
            let mut inputs = plan.random_inputs(1).unwrap();
            if let Some(mask) = inputs.get("mask") {
                let padded = (0..mask.len()).map(|position| i64::from(position + 3 < mask.len()));
                inputs.insert("mask", Tensor::new(mask.shape(), padded.collect()).unwrap());
            }
            run_checked(self.name, &session, &inputs);
            let counters = session.counters();
            (counters.plans_made, counters.kernels_compiled + counters.kernels_read_from_cache)
        });
        assert_eq!(counters, [(1, counters[0].1); 2], "{}", self.name);
    }
}

/// A prefill and then a token at a time, with either kind of cache passed on or in a state, gives what one pass does.
pub fn check_decoding(open: impl Fn(&Model) -> Session) {
    let tokens: Vec<i64> = (0..13).map(|position| position * 7 % VOCABULARY as i64).collect();
    let inputs = |range: std::ops::Range<usize>, cache: &Tensors| {
        let mut inputs = cache.clone();
        inputs.insert("ids", Tensor::new([1, range.len()], tokens[range.clone()].to_vec()).unwrap());
        inputs.insert("positions", Tensor::new([range.len()], range.map(|at| at as i64).collect()).unwrap());
        inputs
    };
    for (build, length) in [(llama_with_growing_cache as fn(&Net), 0), (llama_with_fixed_cache, CACHE)] {
        let session = open(&Net::model(build));
        let names =
            session.model().inputs().iter().map(|input| &input.name).filter(|name| name.starts_with("past"));
        let zeros = session.upload(&Tensor::zeros(DType::F32, [1, KV_HEADS, length, HEAD]).unwrap()).unwrap();
        let mut cache: Tensors = names.map(|name| (name, zeros.clone())).collect();
        let whole = run_checked("one pass", &session, &inputs(0..tokens.len(), &cache));
        let whole = whole["logits"].values::<f32>().unwrap();

        for range in std::iter::once(0..7).chain((7..tokens.len()).map(|position| position..position + 1)) {
            let mut outputs = session.run_on_device(inputs(range.clone(), &cache)).unwrap();
            assert!(outputs.iter().all(|(_, tensor)| tensor.device() == session.device()));
            let expected = whole[range.start * VOCABULARY..range.end * VOCABULARY].to_vec();
            let expected = Tensor::new([1, range.len(), VOCABULARY], expected).unwrap();
            let tolerance = session.plan(&Shapes::new().inputs(inputs(range, &cache))).unwrap().tolerance();
            assert_close("decoding", &outputs.remove("logits").unwrap(), &expected, tolerance);
            cache =
                outputs.into_iter().map(|(name, tensor)| (name.replace("present", "past"), tensor)).collect();
        }
        // An empty cache needs a plan of its own.
        let plans = if length == 0 { 2 } else { 1 };
        assert_eq!(session.counters().plans_made, plans);

        let (none, tolerance) =
            (Tensors::new(), session.plan(&Shapes::new().inputs(inputs(0..1, &cache))).unwrap().tolerance());
        let mut state = session.state([("past.*", "present.*")], &none).unwrap();
        for range in [0..7, 7..8, 8..9, 9..13] {
            let outputs = session.run_with_state(inputs(range.clone(), &none), &mut state).unwrap();
            let expected = whole[range.start * VOCABULARY..range.end * VOCABULARY].to_vec();
            let expected = Tensor::new([1, range.len(), VOCABULARY], expected).unwrap();
            assert_close("decoding with a state", &outputs["logits"], &expected, tolerance);
        }
        for (name, held) in &state.read().unwrap() {
            assert_close(name, held, &cache[name], tolerance);
        }
        assert_eq!(session.counters().plans_made, 2 * plans);
    }
}

struct Net {
    graph: Graph,
    rng: RefCell<fastrand::Rng>,
}

impl Net {
    fn model(build: fn(&Self)) -> Model {
        let net = Self { graph: Graph::new(), rng: fastrand::Rng::with_seed(7).into() };
        build(&net);
        net.graph.build().unwrap_or_else(|error| panic!("{error}"))
    }

    fn weight(&self, shape: &[usize], inputs: usize) -> Value {
        let draw = |_: usize| (2.0 * self.rng.borrow_mut().f32() - 1.0) * (3.0 / inputs as f32).sqrt();
        self.graph.constant(&Tensor::new(shape, (0..shape.iter().product()).map(draw).collect()).unwrap())
    }

    fn project(&self, x: &Value, from: usize, to: usize) -> Value {
        x.matmul(&self.weight(&[to, from], from).transpose(0, 1))
    }

    fn linear(&self, x: &Value, from: usize, to: usize) -> Value {
        self.project(x, from, to) + self.weight(&[to], 16)
    }

    fn norm(&self, x: &Value) -> Value {
        x.layer_norm(1e-5) * (self.weight(&[WIDTH], 64) + 1) + self.weight(&[WIDTH], 64)
    }

    fn mlp(&self, x: &Value, activation: fn(&Value) -> Value) -> Value {
        self.linear(&activation(&self.linear(x, WIDTH, 2 * WIDTH)), 2 * WIDTH, WIDTH)
    }

    fn self_attention(&self, x: &Value, modify: impl Fn(Value) -> Value) -> Value {
        let [q, k, v] = [(); 3].map(|()| heads(&self.linear(x, WIDTH, WIDTH)));
        self.linear(&attend(&q, &k, &v, modify), WIDTH, WIDTH)
    }

    /// Layers that normalise first, as in ViT and Whisper.
    fn encoder(&self, mut x: Value) -> Value {
        for _ in 0..LAYERS {
            x = self.self_attention(&self.norm(&x), |scores| scores) + &x;
            x = self.mlp(&self.norm(&x), Value::gelu) + &x;
        }
        self.norm(&x)
    }

    fn embedding(&self) -> Value {
        self.weight(&[VOCABULARY, WIDTH], 1)
            .take(0, &self.graph.input("ids", DType::I64, ["batch", "tokens"]))
    }

    fn learnt_positions(&self) -> Value {
        self.weight(&[32, WIDTH], 1).take(0, &self.graph.arange("tokens"))
    }

    fn conv(&self, x: &Value, filter: &[usize], stride: usize, padding: usize) -> Value {
        let options = ConvOptions::new().stride([stride]).padding([padding]);
        let bias = [&filter[..1], &vec![1; filter.len() - 2]].concat();
        x.conv(&self.weight(filter, filter[1..].iter().product()), &options) + self.weight(&bias, 16)
    }
}

fn heads(x: &Value) -> Value {
    x.unflatten(-1, shape![-1, HEAD]).transpose(1, 2)
}

fn attend(q: &Value, k: &Value, v: &Value, modify: impl Fn(Value) -> Value) -> Value {
    let scores = modify(q.matmul(&k.transpose(-1, -2)) / (HEAD as f64).sqrt());
    scores.softmax(-1).matmul(v).transpose(1, 2).flatten(2, 3)
}

fn bert(net: &Net) {
    let mut x = net.norm(&(net.embedding() + net.learnt_positions()));
    let mask = net.graph.input("mask", DType::I64, ["batch", "tokens"]).cast(DType::F32);
    let penalty = ((1.0 - mask) * f32::MIN).unsqueeze(1).unsqueeze(1);
    for _ in 0..LAYERS {
        x = net.norm(&(net.self_attention(&x, |scores| scores + &penalty) + &x));
        x = net.norm(&(net.mlp(&x, Value::gelu) + &x));
    }
    net.graph.output("hidden", &x);
    net.graph.output("pooled", &net.linear(&x.slice(1, ..1).squeeze(1), WIDTH, WIDTH).tanh());
}

fn gpt2(net: &Net) {
    let mut x = net.embedding() + net.learnt_positions();
    let causal = net.graph.arange("tokens").less_equal(net.graph.arange("tokens").unsqueeze(1));
    for _ in 0..LAYERS {
        let packed = net.linear(&net.norm(&x), WIDTH, 3 * WIDTH);
        let [q, k, v] =
            [0, 1, 2].map(|n| heads(&packed.slice(-1, n * WIDTH as isize..(n + 1) * WIDTH as isize)));
        x = net.linear(&attend(&q, &k, &v, |scores| causal.select(scores, f32::MIN)), WIDTH, WIDTH) + &x;
        x = net.mlp(&net.norm(&x), |x| 0.5 * x * (((x + x.pow(3) * 0.044715) * 0.7978845608).tanh() + 1))
            + &x;
    }
    net.graph.output("logits", &net.project(&net.norm(&x), WIDTH, VOCABULARY));
}

fn llama_with_growing_cache(net: &Net) {
    llama(net, "past".into(), Dim::from("past") + "tokens", |past, _, new| net.graph.concat(&[past, new], 2));
}

fn llama_with_fixed_cache(net: &Net) {
    llama(net, CACHE.into(), CACHE.into(), |past, positions, new| past.put(2, positions, new));
}

fn llama(net: &Net, past: Dim, keys: Dim, update: impl Fn(&Value, &Value, &Value) -> Value) {
    let graph = &net.graph;
    let mut x = net.embedding();
    let positions = graph.input("positions", DType::I64, ["tokens"]);
    let visible = graph.arange(&keys).less_equal(positions.unsqueeze(1));
    let angles =
        positions.cast(DType::F32).unsqueeze(1) * (graph.arange(HEAD / 2).cast(DType::F32) * -0.5).exp();
    let angles = graph.concat(&[&angles, &angles], -1);
    let half = HEAD as isize / 2;
    let rotate = |x: Value| {
        &x * angles.cos() + graph.concat(&[&-x.slice(-1, half..), &x.slice(-1, ..half)], -1) * angles.sin()
    };
    let norm = |x: &Value| x.rms_norm(1e-6) * (net.weight(&[WIDTH], 64) + 1);
    for layer in 0..LAYERS {
        let normed = norm(&x);
        let [q, k, v] =
            [HEADS, KV_HEADS, KV_HEADS].map(|count| heads(&net.project(&normed, WIDTH, count * HEAD)));
        let [k, v] = [("key", rotate(k)), ("value", v)].map(|(kind, new)| {
            let old = graph.input(
                &format!("past.{layer}.{kind}"),
                DType::F32,
                shape!["batch", KV_HEADS, &past, HEAD],
            );
            let present = update(&old, &positions, &new);
            graph.output(&format!("present.{layer}.{kind}"), &present);
            present
                .unsqueeze(2)
                .broadcast_to(shape!["batch", KV_HEADS, HEADS / KV_HEADS, &keys, HEAD])
                .flatten(1, 2)
        });
        let attended = attend(&rotate(q), &k, &v, |scores| scores + visible.select(0.0, f32::MIN));
        x = net.project(&attended, WIDTH, WIDTH) + &x;
        let normed = norm(&x);
        let gated = net.project(&normed, WIDTH, 96).silu() * net.project(&normed, WIDTH, 96);
        x = net.project(&gated, 96, WIDTH) + &x;
    }
    graph.output("logits", &net.project(&norm(&x), WIDTH, VOCABULARY));
}

fn vit(net: &Net) {
    let image = net.graph.input("image", DType::F32, shape!["batch", 3, 16, 16]);
    let patches = net.conv(&image, &[WIDTH, 3, 4, 4], 4, 0).flatten(2, 3).transpose(1, 2);
    let class = net.weight(&[WIDTH], 1).broadcast_to(shape!["batch", 1, WIDTH]);
    let encoded = net.encoder(net.graph.concat(&[&class, &patches], 1) + net.weight(&[17, WIDTH], 1));
    net.graph.output("logits", &net.linear(&encoded.slice(1, ..1).squeeze(1), WIDTH, 10));
}

fn resnet(net: &Net) {
    let batch_norm = |x: Value, channels: usize| {
        x * (net.weight(&[channels, 1, 1], 64) + 1) + net.weight(&[channels, 1, 1], 16)
    };
    let image = net.graph.input("image", DType::F32, shape!["batch", 3, 24, 24]);
    let stem = batch_norm(net.conv(&image, &[16, 3, 7, 7], 2, 3), 16).relu();
    let pooled = stem.unflatten(3, [6, 2]).unflatten(2, [6, 2]).max(5).max(3);
    let narrow = batch_norm(net.conv(&pooled, &[8, 16, 1, 1], 1, 0), 8).relu();
    let mixed = batch_norm(net.conv(&narrow, &[8, 8, 3, 3], 2, 1), 8).relu();
    let block =
        batch_norm(net.conv(&mixed, &[32, 8, 1, 1], 1, 0), 32) + net.conv(&pooled, &[32, 16, 1, 1], 2, 0);
    net.graph.output("logits", &net.linear(&block.relu().flatten(2, 3).mean(-1), 32, 10));
}

fn whisper(net: &Net) {
    let mel = net.graph.input("mel", DType::F32, shape!["batch", 8, 42]);
    let frames = net.conv(&net.conv(&mel, &[WIDTH, 8, 3], 1, 1).gelu(), &[WIDTH, WIDTH, 3], 2, 1).gelu();
    net.graph.output("hidden", &net.encoder(frames.transpose(1, 2) + net.weight(&[21, WIDTH], 1)));
}
