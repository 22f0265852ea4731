//! Failing devices, damaged caches, and load.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use einfuse::{Error, Model, Session, Shapes};
use einfuse_simulator::control::{count, set};

use crate::{LOOKUP, lookup_inputs, on, simulated, use_simulator};

fn handles() -> i64 {
    count("handles_created") as i64 - count("handles_destroyed") as i64
}

/// Runs plainly, from a graph, in a larger arena, on the device, without waiting, and with a profile.
fn work(session: &Session) -> einfuse::Result<()> {
    for length in [4, 4, 4, 900] {
        assert_eq!(session.run(lookup_inputs(&vec![2; length]))?["Y"].values::<f32>()?, vec![6.0; length]);
    }
    session.prepare(&Shapes::new().dim("n", 2))?;
    let [table, (name, positions)] = lookup_inputs(&[0, -2]);
    let outputs = session.run_on_device([table, (name, session.upload(&positions)?)])?;
    assert_eq!(*outputs["Y"].values::<f32>()?, [2.0, 4.0]);
    let queued = session.enqueue(lookup_inputs(&[1, 0]))?;
    assert_eq!(*queued["Y"].values::<f32>()?, [4.0, 2.0]);
    session.profile(lookup_inputs(&[1])).map(drop)
}

#[test]
#[ignore = "needs NVRTC"]
fn a_session_recovers_from_each_failure_and_leaks_nothing() {
    let (options, model) = (simulated("sm_90"), Model::from_ein(LOOKUP).unwrap());
    for call in ["cuMemAlloc", "cuLaunchKernel", "cuGraph", "cuMemcpy", "cuMemHost", "cuEvent"] {
        let fails = |ordinal: &usize| {
            set("FAIL", &format!("{call}:{ordinal}"));
            let session = Session::with_options(&model, &options);
            let outcome = session.as_ref().map(work);
            set("FAIL", "");
            let error = outcome.as_ref().map_or_else(|&error| Some(error), |worked| worked.as_ref().err());
            match error {
                None => {}
                Some(Error::OutOfMemory(_)) if ["cuMemAlloc", "cuMemHost"].contains(&call) => {}
                Some(Error::Device(message)) if call != "cuMemAlloc" && message.contains("cu") => {}
                Some(error) => panic!("{call}:{ordinal} gave {error:?}"),
            }
            let failed = error.is_some();
            assert_eq!(count("captures_begun"), count("captures_ended"), "{call}:{ordinal}");
            session.into_iter().for_each(|session| work(&session).unwrap());
            assert_eq!(handles(), 0, "{call}:{ordinal}");
            failed
        };
        assert!((1..).take_while(fails).count() >= 2, "{call}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn threads_share_a_session_over_many_shapes() {
    let session = on("sm_90", None)(&Model::from_ein(LOOKUP).unwrap());
    let client = |thread: usize| {
        for run in 0..1250 {
            let (length, position) = (1 + (run / 3 * 37 + thread * 25) % 200, (run + thread) % 3);
            let outputs = session.run(lookup_inputs(&vec![position as i64; length])).unwrap();
            assert_eq!(outputs["Y"].values::<f32>().unwrap(), vec![2.0 * (position + 1) as f32; length]);
        }
        handles()
    };
    let held: i64 = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..8).map(|thread| scope.spawn(move || client(thread))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });
    assert!(held < 80 && session.counters().plans_made == 1, "{held} handles, {:?}", session.counters());
}

#[test]
#[ignore = "needs NVRTC"]
fn positions_past_2_to_the_31_are_read() {
    crate::common::check_far_reads(&on("sm_80", None));
}

/// Starts a check of a one-kernel program.
fn start(folder: &Path, device: &str, change: impl FnOnce(&mut Command) -> &mut Command) -> Child {
    use_simulator();
    let mut command = Command::new(env!("CARGO_BIN_EXE_einfuse"));
    command.current_dir(folder).args(["check", "lookup.ein", "--dim", "n=5", "--device", device]);
    change(command.env("EINFUSE_CACHE_DIR", "cache").stdout(Stdio::piped()).stderr(Stdio::piped()))
        .spawn()
        .unwrap()
}

#[track_caller]
fn finish(child: Child, status: i32) -> String {
    let output = child.wait_with_output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{notes}");
    notes
}

fn folder_with_program() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("lookup.ein"), LOOKUP).unwrap();
    folder
}

#[test]
fn a_driver_that_is_too_old_is_named() {
    let folder = folder_with_program();
    let with_old =
        |device| start(folder.path(), device, |run| run.env("EINFUSE_SIMULATOR_DRIVER_VERSION", "11080"));
    assert!(finish(with_old("cuda"), 1).contains("CUDA 11.8"));
    assert!(finish(with_old("auto"), 0).contains("running on the CPU"));
}

#[test]
#[ignore = "needs NVRTC"]
fn processes_share_a_cache_and_mend_it() {
    let folder = folder_with_program();
    let run = || start(folder.path(), "cuda", |run| run);
    [run(), run(), run()].into_iter().for_each(|child| _ = finish(child, 0));
    let entries =
        fs::read_dir(folder.path().join("cache/kernels")).unwrap().map(|entry| entry.unwrap().path());
    let entries: Vec<_> = entries.map(|path| (fs::read(&path).unwrap(), path)).collect();
    assert!(!entries.is_empty() && entries.iter().all(|(_, path)| path.file_name().unwrap().len() == 32));

    let (whole, path) = &entries[0];
    let mut stale = whole.clone();
    stale[20] ^= 1;
    for damaged in [&whole[..whole.len() / 2], &stale] {
        fs::write(path, damaged).unwrap();
        finish(run(), 0);
        // The compiler's log, at the end, is never quite the same.
        let mended = fs::read(path).unwrap();
        assert!(mended[16..whole.len() * 3 / 4] == whole[16..whole.len() * 3 / 4]);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_home_that_cannot_be_written_to_is_no_matter() {
    let folder = folder_with_program();
    // Nothing can be made inside a file, even by root, whom permissions would not stop.
    let home = folder.path().join("lookup.ein");
    let child = start(folder.path(), "cuda", |run| {
        run.env_remove("EINFUSE_CACHE_DIR").env_remove("XDG_CACHE_HOME").env("HOME", &home)
    });
    finish(child, 0);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
