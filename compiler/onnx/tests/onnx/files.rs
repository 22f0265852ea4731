//! Files, stored tensors and external data.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use einfuse_core::DType;
use einfuse_ir::{Op, Request, Source};
use einfuse_onnx::Model;
use einfuse_onnx::proto::{AttributeProto, SparseTensorProto, TensorProto};

use crate::author::*;

fn holding(weight: TensorProto) -> Draft {
    let mut draft = Draft::new(&["y = Identity(w)"]);
    draft.graph().initializer.push(TensorProto { name: "w".into(), ..weight });
    draft
}

/// A model whose weight is two floats at byte 4 of another file.
fn with_external(location: &str) -> Vec<u8> {
    let external_data = vec![entry("location", location), entry("offset", "4"), entry("length", "8")];
    holding(TensorProto {
        dims: vec![2],
        data_type: 1,
        data_location: 1,
        external_data,
        ..Default::default()
    })
    .bytes()
}

fn write_data(path: &Path) {
    fs::write(path, counting(&[3]).bytes()).unwrap();
}

fn weight_addresses(model: &Model) -> Vec<*const u8> {
    let graph = einfuse_ir::build(model, &Request::default()).unwrap();
    let address =
        |id| if let Op::Const(stored) = &graph[id].op { Some(stored.0.bytes().as_ptr()) } else { None };
    graph.live().into_iter().filter_map(address).collect()
}

#[test]
fn weights_are_not_copied() {
    let bytes = Bytes::from(holding(stored("w", &noise(&[600], 0))).bytes());
    let addresses = weight_addresses(&Model::from_bytes(bytes.clone(), None).unwrap());
    assert_eq!(addresses.len(), 1);
    assert!(bytes.as_ptr_range().contains(&addresses[0]));
}

#[test]
fn every_build_gets_the_same_memory() {
    let data: Vec<f32> = (0..600).map(|n| n as f32).collect();
    let mut draft = Draft::new(&["c = Constant()", "y = Add(w, c)"]);
    let list = AttributeProto { name: "value_floats".into(), floats: data.clone(), ..Default::default() };
    draft.graph().node[0].attribute.push(list);
    let typed = TensorProto {
        name: "w".into(),
        dims: vec![600],
        data_type: 1,
        float_data: data,
        ..Default::default()
    };
    draft.graph().initializer.push(typed);
    let model = draft.open().unwrap();
    assert_eq!(weight_addresses(&model).len(), 2);
    assert_eq!(weight_addresses(&model), weight_addresses(&model));
}

#[test]
fn typed_fields_hold_narrow_types() {
    let read = |data_type: i32, int32_data: Vec<i32>| {
        let weight = TensorProto { dims: vec![2], data_type, int32_data, ..Default::default() };
        values(&holding(weight).run(&[]).unwrap()[0])
    };
    assert_eq!(read(3, vec![-5, 7]), [-5.0, 7.0]);
    assert_eq!(read(9, vec![1, 0]), [1.0, 0.0]);
    assert_eq!(read(10, vec![0x3c00, 0xc100]), [1.0, -2.5]);
    assert_eq!(read(16, vec![0x3f80, 0xc020]), [1.0, -2.5]);
}

#[test]
fn sparse_weights_are_filled_out() {
    let run = |indices| {
        let mut draft = Draft::new(&["y = Identity(w)"]);
        let (values, indices) = (Some(stored("w", &floats(&[2], &[5.0, 6.0]))), Some(stored("", &indices)));
        draft.graph().sparse_initializer.push(SparseTensorProto { values, indices, dims: vec![2, 2] });
        draft.run(&[])
    };
    for indices in [ints(&[1, 2]), ints(&[0, 1, 1, 0]).reshaped(vec![2, 2]).unwrap()] {
        assert_close(&run(indices).unwrap()[0], &[2, 2], &[0.0, 5.0, 6.0, 0.0]);
    }
    assert_refused(run(ints(&[1, 4])), &["weight `w`", "index 4"]);
}

#[test]
fn a_model_outlives_changes_to_its_files() {
    let folder = tempfile::tempdir().unwrap();
    let [model, data] = ["model.onnx", "data"].map(|name| folder.path().join(name));
    // The larger is copied to a file, and the smaller to memory.
    for count in [3, 1 << 17] {
        let weight = counting(&[count]);
        let external_data = vec![entry("location", "data")];
        let outside =
            TensorProto { data_location: 1, external_data, raw_data: Bytes::new(), ..stored("w", &weight) };
        for draft in [holding(stored("w", &weight)), holding(outside)] {
            fs::write(&model, draft.bytes()).and_then(|()| fs::write(&data, weight.bytes())).unwrap();
            let opened = Model::open(&model).unwrap();
            for replacement in [vec![0xff; 8 * count + 100], Vec::new()] {
                fs::write(&model, &replacement).and_then(|()| fs::write(&data, &replacement)).unwrap();
                assert_eq!(
                    run(&opened, &[]).unwrap()[0].get(count - 1).to_f64(),
                    weight.get(count - 1).to_f64()
                );
            }
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn the_holes_in_a_file_are_not_copied() {
    use std::os::unix::fs::FileExt;
    let (folder, offset) = (tempfile::tempdir().unwrap(), 1_u64 << 40);
    let data = fs::File::create(folder.path().join("data")).unwrap();
    data.write_all_at(&7_f32.to_le_bytes(), offset).and_then(|()| data.set_len(2 * offset)).unwrap();
    let external_data = vec![entry("location", "data"), entry("offset", &(offset - 4).to_string())];
    let weight =
        TensorProto { dims: vec![2], data_type: 1, data_location: 1, external_data, ..Default::default() };
    let model = Model::from_bytes(holding(weight).bytes(), Some(folder.path())).unwrap();
    assert_close(&run(&model, &[]).unwrap()[0], &[2], &[0.0, 7.0]);
}

#[cfg(unix)]
#[test]
fn links_may_lead_into_a_caches_shared_blobs() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| root.path().join(path);
    for folder in ["blobs/aa", "blobs/bb", "repository/blobs", "repository/snapshots/main"] {
        fs::create_dir_all(at(folder)).unwrap();
    }
    fs::write(at("blobs/aa/model"), with_external("data")).unwrap();
    fs::write(at("repository/blobs/small"), with_external("data")).unwrap();
    fs::write(at("repository/blobs/prying"), with_external("secret")).unwrap();
    ["blobs/bb/data", "token"].into_iter().for_each(|file| write_data(&at(file)));
    symlink("../../blobs/aa/model", at("repository/blobs/large")).unwrap();
    symlink("../../blobs/bb/data", at("repository/blobs/data")).unwrap();
    symlink("../../token", at("repository/blobs/secret")).unwrap();
    let in_snapshot = |name: &str| at("repository/snapshots/main").join(name);
    for name in ["small", "large", "prying", "data", "secret"] {
        symlink(format!("../../blobs/{name}"), in_snapshot(name)).unwrap();
    }
    for name in ["small", "large"] {
        assert_close(&run(&Model::open(in_snapshot(name)).unwrap(), &[]).unwrap()[0], &[2], &[1.0, 2.0]);
    }
    assert_refused(Model::open(in_snapshot("prying")), &["outside the model's folder"]);
}

#[test]
fn a_weight_must_fill_its_shape() {
    let with_dims =
        |dims: &[i64]| holding(TensorProto { dims: dims.into(), ..stored("w", &counting(&[3])) }).open();
    assert_refused(with_dims(&[4]), &["weight `w`", "takes 16 bytes", "holds 12"]);
    assert_refused(with_dims(&[-3]), &["weight `w`", "[-3]"]);
    assert_refused(with_dims(&[1 << 40, 1 << 40, 0]), &["weight `w`", "limit of 2^48 elements"]);
}

#[test]
fn external_data_is_read_from_the_models_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("weights")).unwrap();
    write_data(&folder.path().join("weights/data"));
    fs::write(folder.path().join("model.onnx"), with_external("weights/data")).unwrap();
    let from_memory = Model::from_bytes(with_external("weights/data"), Some(folder.path()));
    for model in [Model::open(folder.path().join("model.onnx")), from_memory] {
        assert_close(&run(&model.unwrap(), &[]).unwrap()[0], &[2], &[1.0, 2.0]);
    }
}

#[test]
fn bad_external_data_is_refused_by_name() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("other"));
    fs::create_dir(&folder).unwrap();
    write_data(&outside);
    fs::write(folder.join("short"), [0; 10]).unwrap();
    fs::write(folder.join("pointer"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    fs::write(folder.join("page"), "<!DOCTYPE html><title>Sign in</title>").unwrap();
    let open = |location: &str| Model::from_bytes(with_external(location), Some(&folder));
    assert_refused(open("missing"), &["weight `w`", "cannot read", "missing"]);
    assert_refused(open("short"), &["weight `w`", "`short`", "only 10 bytes"]);
    assert_refused(open("pointer"), &["`pointer`", "git lfs pull"]);
    assert_refused(open("page"), &["`page`", "HTML page"]);
    assert_refused(open("../other"), &["`../other`", "outside the model's folder"]);
    assert_refused(open(outside.to_str().unwrap()), &["outside the model's folder"]);
    assert_refused(Model::from_bytes(with_external("data"), None), &["`data`", "without a folder"]);
}

#[cfg(unix)]
#[test]
fn links_may_lead_only_to_where_the_model_lies() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshots/main"));
    [&blobs, &snapshot].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(blobs.join("1"), with_external("data")).unwrap();
    write_data(&blobs.join("2"));
    symlink("../../blobs/1", snapshot.join("model.onnx")).unwrap();
    symlink("../../blobs/2", snapshot.join("data")).unwrap();
    let model = Model::open(snapshot.join("model.onnx")).unwrap();
    assert_close(&run(&model, &[]).unwrap()[0], &[2], &[1.0, 2.0]);

    fs::write(snapshot.join("plain.onnx"), with_external("data")).unwrap();
    assert_refused(Model::open(snapshot.join("plain.onnx")), &["outside the model's folder"]);
}

#[test]
fn other_files_are_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let whole = holding(stored("w", &counting(&[64]))).bytes();
    let cases: [(&[u8], &str); 6] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"\n<!doctype html><html></html>", "HTML page"),
        (b"\xef\xbb\xbf<html></html>", "HTML page"),
        (b"PK\x03\x04", "zip archive"),
        (b"", "empty"),
        (&whole[..100], "cut short"),
    ];
    for (contents, phrase) in cases {
        fs::write(&path, contents).unwrap();
        assert_refused(Model::open(&path), &["model.onnx", "not an ONNX model", phrase]);
    }
    assert_refused(Model::open(folder.path()), &["cannot read"]);
}

#[test]
fn an_initializer_listed_as_an_input_is_a_weight() {
    let draft = Draft::new(&["y = Add(x, w)"]).input("w", DType::F32, "2").input("x", DType::F32, "2");
    let model = draft.weight("w", counting(&[2])).open().unwrap();
    assert_eq!(
        model.signature().inputs.iter().map(|input| input.name.to_string()).collect::<Vec<_>>(),
        ["x"]
    );
}

#[test]
fn any_byte_but_zero_is_true() {
    let weight =
        TensorProto { dims: vec![3], data_type: 9, raw_data: vec![0, 2, 255].into(), ..Default::default() };
    let graph = holding(weight).build(&[]).unwrap();
    let Op::Const(stored) = &graph[graph.outputs[0].node].op else { panic!("{graph:?}") };
    assert_eq!(stored.0.bytes()[..], [0, 1, 1]);
}

#[test]
fn errors_name_the_file_and_the_node() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    for node in ["y = Add(x, z)", "y = Frobnicate(x)", "y = MatMul(x, x)"] {
        fs::write(&path, Draft::new(&[node]).input("x", DType::F32, "2, 3").bytes()).unwrap();
        let built = Model::open(&path).and_then(|model| einfuse_ir::build(&model, &Request::default()));
        assert_refused(built, &["model.onnx: ", "`y`"]);
    }
}
