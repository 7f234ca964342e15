//! Fetching, from a small hub of the test's own on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};

use crate::fixture;

const COMMIT: &str = "0123abcd";

/// A server that speaks enough of the Hugging Face Hub's protocol, with an empty `HF_HOME` for its client.
struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<String>>>,
    home: tempfile::TempDir,
}

/// Sends the weights from byte `start` on with the fault that `owner` stands for, or returns `None` if it has none.
fn send_badly(
    stream: &mut TcpStream,
    owner: &str,
    weights: &[u8],
    start: Option<usize>,
) -> Option<std::io::Result<()>> {
    let from = start.unwrap_or(0);
    let size = weights.len();
    let range = |first| format!("206 Part\r\nContent-Range: bytes {first}-{}/{size}", size - 1);
    let (status, content_length, sent) = match (owner, start) {
        ("flaky" | "stalling", Some(_)) => (range(from), size - from, &weights[from..size.min(from + size / 3 + 1)]),
        ("flaky" | "stalling" | "rangeless" | "shifted", None) => ("200 OK".to_owned(), size, &weights[..size / 2]),
        ("shifted", Some(_)) => (range(1), size - 1, &weights[1..]),
        ("busy", _) => ("503 Busy".to_owned(), 0, &weights[..0]),
        _ => return None,
    };
    if owner == "stalling" && start.is_none() {
        // The connection stays open.
        std::mem::forget(stream.try_clone());
    }
    let head = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {content_length}\r\nConnection: close\r\n\r\n");
    Some(head.and_then(|()| stream.write_all(sent)))
}

/// The owner in a model's name picks the hub's behaviour, and the rest is a fixture. `repeats` counts the earlier
/// requests that were the same.
fn answer(stream: &mut TcpStream, request: &str, repeats: usize) -> std::io::Result<()> {
    let [method, path] = request.split(' ').take(2).collect::<Vec<_>>()[..] else { return Ok(()) };
    let [_, owner, name, _, _, file] = path.split('/').collect::<Vec<_>>()[..] else { return Ok(()) };
    let content = match (owner, file) {
        ("pickled", "model.safetensors") => None,
        ("pickled", "pytorch_model.bin") => Some(Vec::new()),
        ("older", "special_tokens_map.json" | "added_tokens.json" | "chat_template.json") => Some(b"{}".to_vec()),
        _ => fs::read(Path::new(&fixture(name)).join(file)).ok(),
    };
    if method == "GET"
        && file == "model.safetensors"
        && let Some(content) = &content
    {
        let start = request
            .to_lowercase()
            .split("range: bytes=")
            .nth(1)
            .and_then(|range| range.split('-').next()?.parse().ok());
        if let Some(sent) = send_badly(stream, owner, content, start) {
            return sent;
        }
    }
    let own_address = stream.local_addr()?;
    let (status, body) = match (owner, content) {
        ("down", _) => ("503 Down".to_owned(), Vec::new()),
        ("refusing", _) => ("400 Bad".to_owned(), Vec::new()),
        ("limited", Some(_)) if repeats == 0 => ("429 Slow\r\nRetry-After: 1".to_owned(), Vec::new()),
        ("shaky", _) if repeats == 0 => (format!("{} Oops", if method == "GET" { 500 } else { 502 }), Vec::new()),
        ("moved", _) => {
            (format!("308 Moved\r\nLocation: http://{own_address}{}", path.replacen("moved", "gated", 1)), Vec::new())
        }
        ("store", Some(content)) => ("200 OK\r\nETag: \"not/the/hubs\"".to_owned(), content),
        (_, Some(content)) if owner.starts_with("stored-") => {
            let authority =
                owner.strip_prefix("stored-at-").map_or(String::new(), |port| format!("//127.0.0.1:{port}"));
            let linked = format!("X-Linked-ETag: \"tag-{file}\"\r\nX-Linked-Size: {}", content.len());
            let location = format!("Location: {authority}{}", path.replacen(owner, "store", 1));
            (format!("302 Found\r\n{location}\r\n{linked}\r\nX-Repo-Commit: {COMMIT}"), Vec::new())
        }
        ("circular", _) => (format!("307 Moved\r\nLocation: {file}"), Vec::new()),
        ("gated", _) if !request.contains("Bearer secret") => ("401 No".to_owned(), Vec::new()),
        ("old", _) => (format!("307 Moved\r\nLocation: {}", path.replacen("old", "new", 1)), Vec::new()),
        (_, None) => ("404 No".to_owned(), Vec::new()),
        (_, Some(content)) => {
            let etag = if owner == "climbing" { "../up".to_owned() } else { format!("tag-{file}") };
            (format!("200 OK\r\nETag: W/\"{etag}\"\r\nX-Repo-Commit: {COMMIT}"), content)
        }
    };
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
    if method == "HEAD" {
        return Ok(());
    }
    let is_cut = owner == "cut" && file == "model.safetensors";
    stream.write_all(if is_cut { &body[..body.len() / 2] } else { &body })
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let log = Arc::clone(&requests);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let request = lines.collect::<Vec<_>>().join("\n");
                let repeats = log.lock().unwrap().iter().filter(|&earlier| *earlier == request).count();
                log.lock().unwrap().push(request.clone());
                let _ = answer(&mut stream, &request, repeats);
            }
        });
        Self { endpoint, requests, home: tempfile::tempdir().unwrap() }
    }

    fn run_fetch(&self, model: &str, variables: &[(&str, &str)]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ottava"));
        command
            .args(["fetch", "--model", model])
            .env_clear()
            .env("HF_HOME", self.home.path())
            .env("HF_ENDPOINT", &self.endpoint);
        command.envs(variables.iter().copied()).output().unwrap()
    }

    /// Runs `ottava fetch`. Returns the model's folder, or the exit status and the message.
    fn fetch(&self, model: &str, variables: &[(&str, &str)]) -> Result<String, String> {
        let output = self.run_fetch(model, variables);
        match output.status.code() {
            Some(0) => Ok(String::from_utf8(output.stdout).unwrap().trim().to_owned()),
            status => Err(format!("{status:?} {}", String::from_utf8_lossy(&output.stderr))),
        }
    }

    /// How many requests since the last call started with `start`.
    fn count(&self, start: &str) -> usize {
        self.requests.lock().unwrap().drain(..).filter(|request| request.starts_with(start)).count()
    }
}

/// Checks each case on a thread of its own. The command sleeps between its retries, and those sleeps then overlap.
fn in_parallel<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| check(case));
        }
    });
}

#[test]
fn a_sharded_model_is_fetched_once_into_the_shared_layout() {
    let hub = Hub::start();
    let folder = hub.fetch("old/llama", &[]).unwrap();
    let root = hub.home.path().join("hub/models--old--llama");
    assert_eq!(Path::new(&folder), &*root.join("snapshots").join(COMMIT));
    assert_eq!(hub.count("GET"), 5);
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), COMMIT);
    for file in ["config.json", "model-00002-of-00002.safetensors"] {
        let copies =
            [Path::new(&folder).join(file), root.join(format!("blobs/tag-{file}"))].map(|path| fs::read(path).unwrap());
        assert!(copies.iter().all(|copy| *copy == fs::read(Path::new(&fixture("llama")).join(file)).unwrap()));
    }
    assert_eq!(hub.fetch("old/llama", &[]), Ok(folder.clone()));
    assert_eq!(hub.count("GET"), 0);
    assert_eq!(hub.fetch("old/llama", &[("HF_HUB_OFFLINE", "1")]), Ok(folder));
    assert_eq!(hub.count(""), 0);
    assert!(hub.fetch("old/gpt2", &[("HF_HUB_OFFLINE", "yes")]).unwrap_err().contains("HF_HUB_OFFLINE"));
    let elsewhere = hub.home.path().join("elsewhere");
    assert!(
        hub.fetch("a/gpt2", &[("HF_HUB_CACHE", crate::path_str(&elsewhere))])
            .unwrap()
            .starts_with(crate::path_str(&elsewhere))
    );
}

#[test]
fn a_token_comes_from_its_variable_or_its_file_and_the_cache_serves_when_the_hub_refuses() {
    let hub = Hub::start();
    assert!(hub.fetch("gated/gpt2", &[]).unwrap_err().contains("HF_TOKEN"));
    let folder = hub.fetch("gated/gpt2", &[("HF_TOKEN", "secret")]).unwrap();
    assert_eq!(hub.fetch("gated/gpt2", &[]), Ok(folder));
    fs::write(hub.home.path().join("token"), "secret\n").unwrap();
    assert!(hub.fetch("gated/bert", &[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).is_err());
    assert!(hub.fetch("gated/bert", &[]).is_ok());
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let hub = Hub::start();
    let store = Hub::start();
    let port = store.endpoint.trim_end_matches('/').rsplit(':').next().unwrap();
    for owner in ["moved", "stored-here", &format!("stored-at-{port}")] {
        let folder = hub.fetch(&format!("{owner}/gpt2"), &[("HF_TOKEN", "secret")]).unwrap();
        let weights = |folder: &str| fs::read(Path::new(folder).join("model.safetensors")).unwrap();
        assert!(weights(&folder) == weights(&fixture("gpt2")));
    }
    let [hub_requests, store_requests] = [&hub, &store].map(|server| server.requests.lock().unwrap().clone());
    assert!(hub_requests.iter().all(|request| request.contains("secret")));
    assert!(!store_requests.is_empty(), "{store_requests:?}");
    assert!(!store_requests.concat().contains("secret"), "{store_requests:?}");
}

#[test]
fn a_download_that_breaks_or_stalls_goes_on() {
    let weights = |folder: &str| fs::read(Path::new(folder).join("model.safetensors")).unwrap();
    in_parallel(["flaky", "stalling", "rangeless"], |owner| {
        let hub = Hub::start();
        let folder = hub.fetch(&format!("{owner}/gpt2"), &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]).unwrap();
        assert!(weights(&folder) == weights(&fixture("gpt2")), "{owner}");
        assert!(hub.count(&format!("GET /{owner}/gpt2/resolve/{COMMIT}/model.safetensors")) > 1, "{owner}");
    });
}

#[test]
fn every_request_is_retried_while_the_hub_is_busy() {
    // The pause that is logged is the one that is slept. Without Retry-After the first is under 0.3 s.
    let pauses = [("limited", "in 1.0 s: the hub failed with status 429", 5), ("shaky", "Trying again in 0.", 7)];
    in_parallel(pauses, |(owner, words, least_retries)| {
        let hub = Hub::start();
        let output = hub.run_fetch(&format!("{owner}/gpt2"), &[]);
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{log}");
        assert!(log.matches(words).count() >= least_retries, "{log}");
        let weights = |folder: &str| fs::read(Path::new(folder).join("model.safetensors")).unwrap();
        assert!(weights(String::from_utf8_lossy(&output.stdout).trim()) == weights(&fixture("gpt2")));
    });
}

#[test]
fn retries_end_and_a_bad_request_gets_none() {
    in_parallel([("down", "gave up after 6 tries", 6), ("refusing", "400", 1)], |(owner, words, requests)| {
        let hub = Hub::start();
        let message = hub.fetch(&format!("{owner}/gpt2"), &[]).unwrap_err();
        assert!(message.contains(words), "{message}");
        assert_eq!(hub.count("HEAD"), requests);
    });
}

#[test]
fn the_older_files_of_a_tokenizer_are_fetched_too() {
    let hub = Hub::start();
    let folder = hub.fetch("older/gpt2", &[]).unwrap();
    for file in ["special_tokens_map.json", "added_tokens.json", "chat_template.json"] {
        assert!(Path::new(&folder).join(file).exists(), "{file}");
    }
}

#[test]
fn the_quantisation_config_of_modelopt_is_fetched_too() {
    let hub = Hub::start();
    let folder = hub.fetch("plain/nvfp4_modelopt", &[]).unwrap();
    assert!(Path::new(&folder).join("hf_quant_config.json").exists());
}

#[test]
fn paths_in_variables_are_expanded() {
    let hub = Hub::start();
    let home = crate::path_str(hub.home.path());
    fs::write(hub.home.path().join("key"), "secret").unwrap();
    for (cache, end) in [("~/a", "a"), ("$HOME/b", "b"), ("${HOME}/$UNSET", "$UNSET")] {
        let folder = hub.fetch("gated/gpt2", &[("HOME", home), ("HF_HUB_CACHE", cache), ("HF_TOKEN_PATH", "~/key")]);
        assert!(Path::new(&folder.unwrap()).starts_with(hub.home.path().join(end)), "{cache}");
    }
}

#[test]
fn a_failed_fetch_names_its_cause_and_leaves_nothing_that_looks_whole() {
    let hub = Hub::start();
    let failures = [
        ("cut/gpt2", "model.safetensors"),
        ("busy/gpt2", "503"),
        ("shifted/gpt2", "not the bytes from"),
        ("pickled/gpt2", "pickled weights"),
        ("a/nothing", "no config.json"),
        ("climbing/gpt2", "ETag"),
        ("circular/gpt2", "redirected"),
    ];
    in_parallel(failures, |(model, words)| {
        let message = hub.fetch(model, &[]).unwrap_err();
        assert!(message.starts_with("Some(2)"), "{message}");
        assert!(message.lines().last().unwrap().contains(words), "{message}");
        assert!(hub.fetch(model, &[("HF_HUB_OFFLINE", "1")]).is_err());
    });
    assert_eq!(fs::read_dir(hub.home.path().join("hub/models--cut--gpt2/blobs")).unwrap().count(), 2);
}
