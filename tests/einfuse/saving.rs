//! What `--output` must not destroy, and must not leave behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

use crate::onnx;

/// A folder with `model.onnx`, its data in `weights.bin`, and its outputs in `whole`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.at("model.onnx"), onnx::with_external_data()).unwrap();
        fs::write(folder.at("weights.bin"), [0; 8]).unwrap();
        assert!(folder.shell("save whole").status.success());
        folder
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.at(name)).unwrap()
    }

    /// In the script, `save FILE` runs the model, and `$0` is the command.
    fn shell(&self, script: &str) -> Output {
        let script = format!("save() {{ \"$0\" run model.onnx --device cpu -o \"$1\"; }}; {script}");
        let mut shell = Command::new("sh");
        shell.current_dir(&self.0).args(["-c", &script, env!("CARGO_BIN_EXE_einfuse")]).stdin(Stdio::null());
        shell.output().unwrap()
    }
}

#[test]
fn the_model_its_data_and_protected_files_are_refused() {
    let folder = Folder::new();
    symlink("weights.bin", folder.at("soft")).unwrap();
    symlink("whole", folder.at("to_whole")).unwrap();
    fs::hard_link(folder.at("model.onnx"), folder.at("hard")).unwrap();
    fs::set_permissions(folder.at("whole"), Permissions::from_mode(0o444)).unwrap();
    let contents = || ["model.onnx", "weights.bin", "whole"].map(|name| folder.read(name));
    let before = contents();
    for (script, cause) in [
        ("save ./model.onnx", "holds the model"),
        ("save weights.bin", "holds the model"),
        ("save soft", "holds the model"),
        ("save hard", "holds the model"),
        ("save /dev/stdout >> weights.bin", "holds the model"),
        ("save whole", "write-protected"),
        ("save to_whole", "write-protected"),
        ("save /dev/stdin < whole", "write-protected"),
    ] {
        let Output { status, stderr, .. } = folder.shell(script);
        let notes = String::from_utf8(stderr).unwrap();
        assert!(status.code() == Some(1) && notes.contains(cause), "{script}: {notes}");
        assert_eq!(contents(), before, "{script}");
    }
}

#[test]
fn a_stream_gets_the_tensors_alone_and_keeps_what_it_held() {
    let folder = Folder::new();
    assert_eq!(folder.shell("save /dev/stdout").stdout, folder.read("whole"));
    symlink("/dev/fd/3", folder.at("link")).unwrap();
    for script in [
        "{ echo first; save /dev/stdout; echo last; } > log",
        "echo first > log; save log >> log; echo last >> log",
        "echo first > log; save link 3>> log; echo last >> log",
    ] {
        assert!(folder.shell(script).status.success());
        assert_eq!(
            folder.read("log"),
            [&b"first\n"[..], &folder.read("whole"), b"last\n"].concat(),
            "{script}"
        );
    }
}

#[test]
fn a_link_is_written_through_even_to_a_new_file() {
    let folder = Folder::new();
    symlink("new", folder.at("link")).unwrap();
    assert!(folder.shell("save link").status.success());
    assert!(folder.at("link").is_symlink() && folder.read("new") == folder.read("whole"));
}

#[test]
fn a_save_that_is_killed_leaves_nothing() {
    let folder = Folder::new();
    fs::write(folder.at("long.ein"), "index i < 100000\noutput Y[i] = sqrt(i)").unwrap();
    let state = || (folder.0.path().read_dir().unwrap().count(), folder.read("whole"));
    let before = state();
    // Passing the limit on a file's size kills the process in the middle of its write.
    let killed = folder.shell("ulimit -c 0; ulimit -f 8; exec \"$0\" run long.ein --device cpu -o whole");
    assert_eq!((killed.status.code(), state()), (None, before));
}
