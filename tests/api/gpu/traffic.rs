//! The bytes that memory-bound kernels move, by the interpreter's count of 32-byte sectors.

use ottava::fp8::{self, Role};

use super::rerun;
use crate::common::*;

const ROWS: usize = 2048;
const COLUMNS: usize = 256;

fn run_each_once(device: &Device) -> Result<()> {
    let (scope, x) = (Scope::new(device, 0), Tensor::full(device, &[ROWS, COLUMNS], DType::BF16, 0.5)?);
    let cx = Autocast::new(device, None)?.begin().context(Batch::default());
    fp8::cast(&x, DType::E4M3, 1.0)?;
    Quantizer::standalone(Recipe::block(Format::E4M3), Role::Weight)?.quantize(&x)?;
    let gated = ops::activation(Activation::SwiGlu, &x, &Quantizer::none())?.into_dense()?;
    ops::activation_backward(Activation::SwiGlu, &x, &gated)?;
    Dropout::new(&scope, 0.1)?.forward_add(&cx, &x, &x)?;
    ops::split(&x, 1, &[128, 64, 64])?;
    ops::add(&x, &x)?;
    // A norm's bands of rows are short until there are enough of them to fill a card.
    let (norm, tall) = (LayerNorm::builder(2 * COLUMNS).build(scope)?, full(device, &[4 * ROWS, 2 * COLUMNS], 0.5));
    norm.backward(&cx, norm.forward(&cx, &tall)?.1, &tall).map(drop)
}

#[test]
fn memory_bound_kernels_move_at_most_five_percent_more_than_they_need() {
    if std::env::var_os("PTX_SIM_LOG").is_some() {
        return run_each_once(&Device::cuda(0).unwrap()).unwrap();
    }
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("traffic.jsonl");
    std::fs::write(&path, "").unwrap();
    rerun("sm_89", &[("PTX_SIM_LOG", path.to_str().unwrap())]);
    let log = std::fs::read_to_string(path).unwrap();
    let kernels =
        ["convert", "cast_tiles", "activation", "gated_backward", "dropout", "copy", "combine", "forward", "backward"];
    for (kernel, bytes_per_element) in kernels.into_iter().zip([3, 3, 3, 5, 6, 4, 6, 8 * 8, 8 * 12]) {
        let line = log.lines().find(|line| line.contains(&format!("\"{kernel}\""))).unwrap();
        let sectors: f64 = line.split_once("\"sectors\":").unwrap().1.split(',').next().unwrap().parse().unwrap();
        let ratio = 32.0 * sectors / (bytes_per_element * ROWS * COLUMNS) as f64;
        assert!((1.0..=1.05).contains(&ratio), "{kernel} moves {ratio} times what it needs");
    }
}
