//! Models named `hf:…`, against a stand-in hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::command_line::command;
use crate::onnx::with_external_data as model;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the repository `owner/name`, and has a home folder for its client.
struct Hub {
    endpoint: String,
    home: TempDir,
    /// The head of each request.
    requests: Arc<Mutex<Vec<String>>>,
}

/// The status, the headers and the body.
type Answer = (u16, String, Vec<u8>);

/// As the real hub does, it redirects within itself for a small file, and to a store for a large one.
fn answer(path: &str, endpoint: &str) -> Answer {
    let weights = [1.5_f32, -2.0].map(f32::to_le_bytes).concat();
    let about = |etag: &str| format!("x-repo-commit: {COMMIT}\r\netag: \"{etag}\"\r\n");
    let file = path.strip_prefix("/owner/name/resolve/").and_then(|rest| rest.split_once('/'));
    match (path, file.map(|(_, file)| file)) {
        ("/small", _) => (200, about("aaaa"), model()),
        ("/large", _) => (200, String::new(), weights),
        (_, Some("onnx/model.onnx")) => (307, "location: /small\r\n".into(), Vec::new()),
        (_, Some("onnx/weights.bin")) => {
            let linked =
                format!("x-linked-etag: \"bbbb\"\r\nx-linked-size: 8\r\nlocation: {endpoint}/large\r\n");
            (302, about("pointer") + &linked, Vec::new())
        }
        (_, Some("lacking/model.onnx")) => (200, about("aaaa"), model()),
        (_, Some("short.onnx")) => (200, about("cccc") + "x-linked-size: 100\r\n", vec![0; 10]),
        (_, Some("escapes.onnx")) => (200, about("../../escaped"), model()),
        (_, Some(_)) => (404, String::new(), Vec::new()),
        (_, None) => (401, String::new(), Vec::new()),
    }
}

impl Hub {
    fn start() -> Self {
        Self::with(|_, usual| usual)
    }

    /// `alter` is given each request, and the usual answer to it.
    fn with(mut alter: impl FnMut(&str, Answer) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub =
            Self { endpoint: endpoint.clone(), home: tempfile::tempdir().unwrap(), requests: Arc::default() };
        let requests = hub.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                let (status, mut headers, body) =
                    alter(&request, answer(request.split(' ').nth(1).unwrap(), &endpoint));
                if !headers.contains("content-length") {
                    headers += &format!("content-length: {}\r\n", body.len());
                }
                let head = format!("HTTP/1.1 {status} X\r\n{headers}");
                let body = if request.starts_with("HEAD") { &[][..] } else { &body };
                requests.lock().unwrap().push(request);
                stream.write_all(&[head.as_bytes(), b"connection: close\r\n\r\n", body].concat()).unwrap();
            }
        });
        hub
    }

    fn run(&self, model: &str) -> Command {
        let mut run = command(self.home.path());
        run.env_clear().env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.endpoint);
        run.args(["run", model, "--device", "cpu"]);
        run
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

#[track_caller]
fn assert_ends(run: &mut Command, status: i32, text: &str) {
    let output = run.output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.code() == Some(status) && printed.contains(text), "{printed}");
}

#[test]
fn a_model_and_its_data_are_downloaded_once_into_the_standard_cache() {
    let hub = Hub::start();
    fs::write(hub.home.path().join("token"), "secret\n").unwrap();
    assert_ends(&mut hub.run("hf:owner/name"), 0, "-1.5000 2");
    assert!(hub.take_requests()[0].contains("authorization: Bearer secret"));

    let cache = hub.home.path().join("hub/models--owner--name");
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    let link = cache.join("snapshots").join(COMMIT).join("onnx/weights.bin");
    assert_eq!(link.canonicalize().unwrap(), cache.join("blobs/bbbb").canonicalize().unwrap());

    assert_ends(&mut hub.run("hf:owner/name/onnx/model.onnx"), 0, "-1.5000 2");
    assert!(hub.take_requests().iter().all(|request| request.starts_with("HEAD")));
    assert_ends(hub.run("hf:owner/name").env("HF_HUB_OFFLINE", "1"), 0, "-1.5000 2");
    assert_ends(&mut hub.run(&format!("hf:owner/name@{COMMIT}")), 0, "-1.5000 2");
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn failures_say_what_to_do_and_leave_nothing_in_the_cache() {
    let hub = Hub::start();
    for (model, message) in [
        ("hf:owner", "hf:OWNER/NAME"),
        ("hf:owner/name/../model.onnx", "hf:OWNER/NAME"),
        ("hf:owner/private", "HF_TOKEN"),
        ("hf:owner/name/absent.onnx", "has no absent.onnx"),
        ("hf:owner/name/short.onnx", "10 of short.onnx's 100 bytes"),
        ("hf:owner/name/escapes.onnx", "does not answer as a Hugging Face hub does"),
    ] {
        assert_ends(&mut hub.run(model), 1, message);
    }
    assert_ends(hub.run("hf:owner/name").env("HF_HUB_OFFLINE", "true"), 1, "HF_HUB_OFFLINE");
    let cache = hub.home.path().join("hub/models--owner--name");
    assert_eq!(fs::read_dir(cache.join("blobs")).unwrap().count(), 0);

    // A branch moves only once its model is whole.
    assert_ends(&mut hub.run("hf:owner/name/lacking/model.onnx"), 1, "lacking/weights.bin");
    assert!(!cache.join("refs").exists());
}

#[test]
fn a_busy_hub_is_waited_for_unless_the_cache_can_serve() {
    let mut refusals = vec![("GET", 429), ("HEAD", 503)];
    let hub = Hub::with(move |request, usual| match refusals.pop_if(|next| request.starts_with(next.0)) {
        Some((_, status)) => (status, "retry-after: 0\r\n".into(), Vec::new()),
        None => usual,
    });
    assert_ends(&mut hub.run("hf:owner/name"), 0, "-1.5000 2");

    let down = Hub::with(|_, _| (503, String::new(), Vec::new()));
    assert_ends(hub.run("hf:owner/name").env("HF_ENDPOINT", &down.endpoint), 0, "-1.5000 2");
    assert_eq!(down.take_requests().len(), 1);
}

#[test]
fn a_broken_download_goes_on_from_where_it_stopped() {
    for takes_ranges in [true, false] {
        let hub =
            Hub::with(move |request, (status, headers, body)| match request.contains("range: bytes=3-") {
                _ if !request.starts_with("GET /large") => (status, headers, body),
                false => (200, "content-length: 8\r\n".into(), body[..3].into()),
                true if takes_ranges => (206, "content-range: bytes 3-7/8\r\n".into(), body[3..].into()),
                true => (status, headers, body),
            });
        assert_ends(&mut hub.run("hf:owner/name"), 0, "-1.5000 2");
    }
}

#[test]
fn the_token_follows_redirects_only_within_the_hub() {
    let store = Hub::start();
    let elsewhere = format!("location: {}", store.endpoint);
    let hub = Hub::with(move |request, (status, headers, body)| {
        let host = request.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
        match request.split(' ').nth(1).unwrap().strip_prefix("/owner/old/") {
            Some(rest) => (307, format!("location: http://{host}/owner/name/{rest}\r\n"), Vec::new()),
            None => (status, headers.replace(&format!("location: http://{host}"), &elsewhere), body),
        }
    });
    assert_ends(hub.run("hf:owner/old@refs/pr/7").env("HF_TOKEN", "secret"), 0, "-1.5000 2");
    let (ours, theirs) = (hub.take_requests(), store.take_requests());
    assert!(
        ours[0].contains("/resolve/refs%2Fpr%2F7/") && ours.iter().all(|request| request.contains("secret"))
    );
    assert!(theirs.len() == 1 && !theirs[0].contains("secret"), "{theirs:?}");
    assert_ends(hub.run("hf:owner/old@refs%2Fpr%2F7").env("HF_HUB_OFFLINE", "1"), 0, "-1.5000 2");
}

#[test]
fn only_the_proxy_for_the_hubs_scheme_is_used() {
    let (hub, proxy) = (Hub::start(), Hub::start());
    assert_ends(hub.run("hf:owner/name").env("http_proxy", &proxy.endpoint), 1, "proxy");
    assert_eq!(proxy.take_requests().len(), 1);
    assert_ends(hub.run("hf:owner/name").env("https_proxy", &proxy.endpoint), 0, "-1.5000 2");
    assert_eq!(proxy.take_requests().len(), 0);
}
