//! The names of stored tensors. A weight's is its path.

pub const FP8: &str = "fp8/";
pub const OPTIMIZER: &str = "optimizer/";
pub const USER: &str = "user/";
pub const RANK: &str = "rank/";
const AUTOCAST: &str = "autocast/";
const PIECE: &str = "piece/";

pub const STEPS: &str = "autocast/steps";
pub const LEDGER: &str = "optimizer/ledger";
/// A parameter's mean, variance, master weights and count of updates.
pub const MOMENTS: [&str; 4] = ["exp_avg", "exp_avg_sq", "master", "step"];

pub fn is_weight(name: &str) -> bool {
    name != "__metadata__"
        && ![FP8, OPTIMIZER, USER, RANK, AUTOCAST, PIECE].iter().any(|prefix| name.starts_with(prefix))
}

pub fn moments(path: &str) -> [String; 4] {
    MOMENTS.map(|kind| format!("{OPTIMIZER}{kind}/{path}"))
}

/// The parameter that one of [`moments`] belongs to.
pub fn owner(name: &str) -> Option<&str> {
    Some(name.strip_prefix(OPTIMIZER)?.split_once('/')?.1)
}

/// What a file calls one of a tensor's `count` pieces.
pub fn piece(name: &str, index: usize, count: usize) -> String {
    if count == 1 { name.to_owned() } else { format!("{PIECE}{index}/{name}") }
}
