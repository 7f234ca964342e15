//! Runs the command lines that release 0071590 ran, on the files that it wrote, and compares the two reports.
//!
//! `tests/release-0071590/README.md` describes the stored files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ottava::Tuning;
use safetensors::SafeTensors;
use serde_json::Value;

use crate::fuzz::read_files;
use crate::interpreter::json_lines;
use crate::path_str;

/// The values under these keys are measured, so only their types must stay.
const MEASURED_KEYS: [&str; 4] = ["seconds", "prompt_seconds", "tokens_per_second", "peak_memory"];
/// Relative. Another order of summation can tip an FP8 rounding.
const TOLERANCE: f64 = 1e-3;

fn released_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/release-0071590").join(name)
}

/// One line of `commands.txt`.
struct Case {
    name: String,
    arguments: String,
}

/// The cases whose names start with one of `prefixes`.
fn cases(prefixes: &[&str]) -> Vec<Case> {
    let text = fs::read_to_string(released_file("commands.txt")).unwrap();
    let mut definitions = Vec::<Case>::new();
    let mut cases = Vec::new();
    for (name, arguments) in text.lines().filter_map(|line| line.split_once(' ')) {
        let expand = |arguments: String, definition: &Case| arguments.replace(&definition.name, &definition.arguments);
        let case = Case { name: name.to_owned(), arguments: definitions.iter().fold(arguments.to_owned(), expand) };
        if name.starts_with('$') {
            definitions.push(case);
        } else if name != "#" && prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            cases.push(case);
        }
    }
    assert!(!cases.is_empty(), "{prefixes:?}");
    cases
}

impl Case {
    fn run(&self, out: &Path) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ottava"));
        command.args(self.arguments.split(' ').map(|word| word.replace("OUT", path_str(out)))).arg("--json");
        command.current_dir(released_file("")).env("OTTAVA_DEVICE", "cpu");
        if self.arguments.contains("--device cuda") {
            ptx_sim::stand_in(command.env("PTX_SIM_CUBLASLT", "right"), "sm_89", 1).unwrap();
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}: {}", self.name, String::from_utf8_lossy(&output.stderr));
        output
    }
}

/// Asserts that `today` has each key of `released` with the same type. The value must be the same too, unless it is
/// under one of `varying_keys`. `path` is the case's name and the keys that lead to the two.
fn assert_keeps(released: &Value, today: &Value, path: &[&str], varying_keys: &[&str]) {
    let may_vary = path[1..].iter().any(|key| varying_keys.contains(key) || MEASURED_KEYS.contains(key));
    let is_kept = match (released, today) {
        (Value::Object(released), Value::Object(today)) => released.iter().all(|(key, value)| {
            let path = [path, &[key]].concat();
            today.get(key).inspect(|today| assert_keeps(value, today, &path, varying_keys)).is_some()
        }),
        (Value::Array(released), Value::Array(today)) => {
            for (released, today) in released.iter().zip(today) {
                assert_keeps(released, today, path, varying_keys);
            }
            may_vary || released.len() == today.len()
        }
        (Value::Number(then), Value::Number(now)) if then.is_f64() => {
            now.is_f64() && (may_vary || is_close(then.as_f64().unwrap(), now.as_f64().unwrap()))
        }
        (Value::Number(_), Value::Number(now)) if may_vary => !now.is_f64(),
        (Value::String(_), Value::String(_)) | (Value::Bool(_), Value::Bool(_)) if may_vary => true,
        // Such as the driver's version, which only some machines have.
        (Value::Null, _) | (_, Value::Null) if path.contains(&"cuda") => true,
        _ => released == today,
    };
    assert!(is_kept, "{} was {released}, and is now {today}", path.join("/"));
}

fn is_close(released: f64, today: f64) -> bool {
    (released - today).abs() <= TOLERANCE * released.abs()
}

/// Runs `case` and holds its report against the release's. Returns its log.
fn check_case(case: &Case, varying_keys: &[&str]) -> String {
    let out = tempfile::tempdir().unwrap();
    let output = case.run(out.path());
    let today = String::from_utf8_lossy(&output.stdout).replace(path_str(out.path()), "OUT");
    let released = fs::read(released_file(&format!("reports/{}.json", case.name))).unwrap();
    assert_keeps(&json_lines(&released).into(), &json_lines(today.as_bytes()).into(), &[&case.name], varying_keys);
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn check_cases(prefixes: &[&str], varying_keys: &[&str]) {
    for case in cases(prefixes) {
        check_case(&case, varying_keys);
    }
}

#[test]
fn its_checkpoints_resume_with_the_losses_that_it_got() {
    for case in cases(&["resume-"]) {
        let log = check_case(&case, &[]);
        assert!(!log.contains("Note:") && !log.contains("afresh"), "{log}");
    }
    check_cases(&["inspect", "reshard"], &[]);
}

/// The bytes of each tensor of the checkpoint in `folder`, by name.
fn tensors_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut tensors = BTreeMap::new();
    for (_, bytes) in read_files(folder).into_iter().filter(|(name, _)| name.ends_with(".safetensors")) {
        let file = SafeTensors::deserialize(&bytes).unwrap();
        tensors.extend(file.iter().map(|(name, view)| (name.to_owned(), view.data().to_vec())));
    }
    tensors
}

/// A few steps' losses would hardly show a wrong amax history.
#[test]
fn every_tensor_of_its_checkpoints_is_loaded_exactly() {
    for mut case in cases(&["save-"]) {
        let checkpoint = case.name.replace("save-", "checkpoints/");
        // No step is left to make, so it saves what it has loaded.
        case.arguments += &format!(" --resume {checkpoint}");
        let out = tempfile::tempdir().unwrap();
        case.run(out.path());
        let saved_again = tensors_in(&out.path().join(&checkpoint));
        let mut released = tensors_in(&released_file(&checkpoint));
        // Today's settings have more flags.
        released.remove("user/train/settings").unwrap();
        for (name, bytes) in &released {
            assert!(saved_again.get(name) == Some(bytes), "{checkpoint}: {name}");
        }
    }
}

/// A new run leaves the LM head's bias at zero, which the release trained. So only the first loss is the same.
#[test]
fn new_training_runs_report_its_keys() {
    check_cases(&["train", "save-", "gpu-train"], &["losses", "health", "sample"]);
}

#[test]
fn pretrained_models_give_its_results() {
    check_cases(&["eval", "generate", "gpu-generate", "fetch", "export"], &[]);
}

#[test]
fn replay_reports_its_keys() {
    check_cases(&["replay"], &["error"]);
}

const MEASURED_BENCH_KEYS: [&str; 4] = ["start_time", "end_time", "raw_data", "result"];

#[test]
fn benchmarks_report_its_metrics_and_read_its_results() {
    check_cases(&["bench-", "gpu-bench"], &MEASURED_BENCH_KEYS);
}

/// The planner has more layouts to choose from today.
#[test]
fn plan_reports_its_keys_and_reads_its_bench_results() {
    check_cases(&["plan"], &["layouts"]);
}

#[test]
fn check_and_report_give_its_keys() {
    check_cases(&["check"], &["passed", "checks"]);
    check_cases(&["report"], &["instruction_sets", "cuda", "transports", "missing_transports"]);
}

/// A tuning whose descriptions of GEMMs were no longer today's would load, and then never apply.
#[test]
fn its_tuning_loads_and_describes_the_gemms_as_they_are_described_today() {
    let text = fs::read_to_string(released_file("tuning.txt")).unwrap();
    let tuning: Tuning = text.parse().unwrap();
    assert_eq!(tuning.to_string(), text);
    assert!(tuning.choices().len() > 0);

    let log = check_case(&cases(&["gpu-tune"])[0], &MEASURED_BENCH_KEYS);
    let tuned_today: BTreeSet<_> = log.lines().filter_map(|line| Some(line.rsplit_once(": ")?.0)).collect();
    for (gemm, _) in tuning.choices() {
        assert!(tuned_today.contains(gemm), "{gemm} is not in {log}");
    }
}
