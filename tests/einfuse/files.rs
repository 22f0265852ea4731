//! Files of tensors. NumPy wrote those in `numpy/`, from `arange(24).reshape(2, 3, 4)`.

use std::fs;

use einfuse::{DType, Error, Tensor, Tensors};

use crate::{counting, values};

#[test]
fn numpy_files_are_read_in_every_order() {
    for file in ["stored", "compressed"] {
        let tensors = Tensors::load(format!("tests/einfuse/numpy/{file}.npz")).unwrap();
        let types: Vec<_> = tensors.iter().map(|(name, tensor)| format!("{name} {tensor:?}")).collect();
        assert_eq!(
            types,
            ["plain f32[2, 3, 4]", "fortran f64[2, 3, 4]", "big_endian i16[2, 3, 4]", "both f16[2, 3, 4]"]
        );
        assert!(tensors.iter().all(|(_, tensor)| values(tensor) == values(&counting(&[24]))));
    }
    let error = Tensors::load("tests/einfuse/numpy/strings.npz").unwrap_err().to_string();
    assert!(
        error.ends_with("strings.npz: `words`: the array holds `<U1`, not numbers or booleans"),
        "{error}"
    );
}

fn every_type(but: Option<DType>) -> Tensors {
    let types = DType::ALL.into_iter().filter(|&dtype| Some(dtype) != but);
    let mut tensors: Tensors =
        types.map(|dtype| (dtype.name(), counting(&[3, 1]).cast(dtype).unwrap())).collect();
    tensors.extend([("scalar", Tensor::scalar(-1.5_f32)), ("a/empty", counting(&[0, 4]))]);
    tensors
}

#[test]
fn what_is_saved_is_loaded() {
    let folder = tempfile::tempdir().unwrap();
    for (file, saved) in [("a.safetensors", every_type(None)), ("a.NPZ", every_type(Some(DType::Bf16)))] {
        saved.save(folder.path().join(file)).unwrap();
        let loaded = Tensors::load(folder.path().join(file)).unwrap();
        let contents = |tensor: &Tensor| (format!("{tensor:?}"), values(tensor));
        assert!(
            loaded.len() == saved.len()
                && saved.iter().all(|(name, x)| contents(x) == contents(&loaded[name]))
        );
    }
    Tensors::from_iter([("x", counting(&[5]))]).save(folder.path().join("x.npy")).unwrap();
    assert_eq!(values(&Tensor::load(folder.path().join("x.npy")).unwrap()), [0.0, 1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn a_failed_save_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.npz");
    fs::write(&path, "precious").unwrap();
    assert!(every_type(None).save(&path).unwrap_err().to_string().contains("NumPy has no bf16"));
    assert_eq!(
        (fs::read_to_string(&path).unwrap(), folder.path().read_dir().unwrap().count()),
        ("precious".into(), 1)
    );
}

#[test]
fn tensors_outlive_the_file_that_they_came_from() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    Tensors::from_iter([("x", counting(&[5000]))]).save(&path).unwrap();
    Tensors::load(&path).unwrap().save(&path).unwrap();
    let loaded = Tensors::load(&path).unwrap();
    fs::write(&path, "").unwrap();
    assert_eq!(values(&loaded["x"]), values(&counting(&[5000])));
}

#[test]
fn a_file_cut_short_anywhere_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["x.safetensors", "x.npz", "x.npy"] {
        let path = folder.path().join(file);
        Tensors::from_iter([("x", counting(&[2, 3]))]).save(&path).unwrap();
        let whole = fs::read(&path).unwrap();
        // A zip archive ends with a comment's length, which its reader can do without.
        for length in 0..whole.len() - if file == "x.npz" { 2 } else { 0 } {
            fs::write(&path, &whole[..length]).unwrap();
            let error = if file == "x.npy" { Tensor::load(&path).err() } else { Tensors::load(&path).err() };
            assert!(
                matches!(&error, Some(Error::InvalidTensor(message)) if message.contains(file)),
                "{length}: {error:?}"
            );
        }
    }
}

#[test]
fn a_damaged_archive_never_gives_other_numbers() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("damaged.npz");
    for file in ["stored", "compressed"] {
        let whole = fs::read(format!("tests/einfuse/numpy/{file}.npz")).unwrap();
        for position in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[position] ^= 0x55;
            fs::write(&path, damaged).unwrap();
            let tensors = Tensors::load(&path).unwrap_or_default();
            assert!(
                tensors.iter().all(|(_, tensor)| values(tensor) == values(&counting(&[24]))),
                "{position}"
            );
        }
    }
}

#[test]
fn files_that_are_not_what_they_claim_are_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let refusal = |contents: &[u8]| {
        fs::write(&path, contents).unwrap();
        Tensors::load(&path).unwrap_err().to_string()
    };
    assert!(refusal(b"version https://git-lfs.github.com/spec/v1").contains("git lfs pull"));
    assert!(refusal(b"\n<!DOCTYPE html>").contains("HTML page"));
    assert!(Tensor::load(&path).unwrap_err().to_string().contains("HTML page"));
    let mut bomb = fs::read("tests/einfuse/numpy/compressed.npz").unwrap();
    let directory = bomb.windows(4).position(|magic| magic == b"PK\x01\x02").unwrap();
    bomb[directory + 27] = 0x7f;
    assert!(refusal(&bomb).contains("claims to hold"));

    Tensors::from_iter([("x", counting(&[2, 2]))]).save(&path).unwrap();
    let mut unsure = fs::read(&path).unwrap();
    let order = unsure.windows(5).position(|word| word == b"False").unwrap();
    unsure[order..][..5].copy_from_slice(b"true ");
    fs::write(&path, unsure).unwrap();
    assert!(Tensor::load(&path).is_err());
}

#[test]
fn a_name_that_safetensors_reserves_is_not_saved() {
    let folder = tempfile::tempdir().unwrap();
    let saved =
        Tensors::from_iter([("__metadata__", counting(&[1]))]).save(folder.path().join("x.safetensors"));
    assert!(saved.unwrap_err().to_string().contains("use .npz"));
}
