//! Running a test's work in a process of its own, for what belongs to a whole process.

use std::process::Command;

const IS_OWN_PROCESS: &str = "OTTAVA_TEST_OWN_PROCESS";

/// Runs the calling test again, and `work` only there. It returns that run's standard error, and in that run `None`.
pub fn in_own_process(work: impl FnOnce()) -> Option<String> {
    if std::env::var_os(IS_OWN_PROCESS).is_some() {
        work();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(IS_OWN_PROCESS, "1");
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{errors}");
    Some(errors)
}

/// Asserts that `work` warns once for each of `expected` and in that order, with those words. A test may call it once.
#[track_caller]
pub fn assert_warns(expected: &[&str], work: impl FnOnce() -> ottava::Result<()>) {
    let Some(errors) = in_own_process(|| work().unwrap()) else { return };
    let warnings: Vec<_> = errors.lines().filter(|line| line.starts_with("warning: ")).collect();
    assert_eq!(warnings.len(), expected.len(), "{errors}");
    assert!(warnings.iter().zip(expected).all(|(warning, words)| warning.contains(words)), "{errors}");
}
