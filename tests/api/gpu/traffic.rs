//! The bytes that memory-bound kernels move, by the interpreter's count of 32-byte sectors, and bank conflicts.

use ottava::fp8::{self, Role};

use super::{interpreter_log_of, log_counter};
use crate::common::*;

const ROWS: usize = 128;
const COLUMNS: usize = 2048;

/// Runs the kernels of [`BYTES_PER_ELEMENT`] in that order.
fn run_each_once(device: &Device) -> Result<()> {
    let scope = Scope::new(device, 0);
    let x = Tensor::full(device, &[ROWS, COLUMNS], DType::BF16, 0.5)?;
    let cx = Autocast::new(device, None)?.begin().context(Batch::default());
    fp8::cast(&x, DType::E4M3, 1.0)?;
    Quantizer::standalone(Recipe::block(Format::E4M3), Role::Weight)?.quantize(&x)?;
    ops::activation(Activation::Gelu, &x, &Quantizer::standalone(Recipe::mxfp8(Format::E4M3), Role::Input)?)?;
    let gated = ops::activation(Activation::SwiGlu, &x, &Quantizer::none())?.into_dense()?;
    ops::activation_backward(Activation::SwiGlu, &x, &gated)?;
    Dropout::new(scope.clone(), 0.1)?.forward_add(&cx, &x, &x)?;
    ops::split(&x, 1, &[1024, 512, 512])?;
    ops::add(&x, &x)?;
    ops::sum(&x, 0)?;
    for interleaved in [false, true] {
        ops::rope(&cx, Rope::new(1e4).interleaved(interleaved), &x.reshape(&[ROWS, 1, COLUMNS / 64, 64])?)?;
    }
    let ids = indices(device, &[ROWS], &(0..ROWS as i32).collect::<Vec<_>>());
    ops::gather_rows(&x, &ids)?;
    ops::scatter_rows(&x, &ids, ROWS)?;
    let (outputs, saved) = CrossEntropy::new().forward(&cx, &x, &ids)?;
    CrossEntropy::new().backward(&cx, saved, &outputs.loss, None)?;
    // With fewer rows each block would take only a few, and its partial sums would be much of the traffic.
    let norm = LayerNorm::builder(512).build(scope.clone())?;
    let tall = full(device, &[64 * ROWS, 512], 0.5);
    norm.backward(&cx, norm.forward(&cx, &tall)?.1, &tall)?;
    let linear = Linear::builder(COLUMNS, ROWS).bias(false).build(scope)?;
    linear.weight().set_gradient(&linear.weight().value()?)?;
    AdamW::new([ParameterGroup::new(&linear)])?.step(0.1)?;
    let without_nccl = ottava::comm::MeshOptions::default().transport(ottava::comm::Transport::Threads);
    Mesh::run_with(&without_nccl, device, &[("tensor", 2)], |mesh| {
        mesh.group("tensor")?.all_reduce(&x.to_device(mesh.device())?, ottava::comm::Reduction::Sum)?.wait()
    })
    .map(drop)
}

/// The bytes that each kernel must move for one element of a `ROWS` x `COLUMNS` tensor.
const BYTES_PER_ELEMENT: [(&str, f64); 20] = [
    ("convert_bfloat16", 3.0),
    // A weight also gets a transposed copy.
    ("convert_bfloat16", 4.0),
    // Two copies, and one of them transposed as well. A block's four scales in a row fill no sector, but take one.
    ("activation_bfloat16", 5.0 + 1.0 / 4.0 + 1.0 / 32.0),
    ("activation_bfloat16", 3.0),
    ("activation_bfloat16", 5.0),
    ("dropout_bfloat16", 6.0),
    ("copy", 4.0),
    ("combine", 6.0),
    ("sum_axis", 2.0),
    ("rotate", 4.0),
    ("rotate", 4.0),
    ("gather", 4.0),
    ("scatter_add", 6.0),
    ("forward", 2.0),
    ("backward", 4.0),
    ("forward", 16.0 * 8.0),
    ("backward", 16.0 * 12.0),
    ("add_squares", 4.0),
    ("update", 28.0),
    ("across", 6.0),
];

#[test]
fn memory_bound_kernels_move_at_most_five_percent_more_than_they_need() {
    let Some(log) = interpreter_log_of("sm_89", &[], run_each_once) else { return };
    let mut lines = log.lines();
    for (kernel, needed) in BYTES_PER_ELEMENT {
        let line = lines.find(|line| line.contains(&format!("\"{kernel}\""))).unwrap();
        let ratio = 32.0 * log_counter(line, "sectors") as f64 / (needed * (ROWS * COLUMNS) as f64);
        assert!((1.0..=1.05).contains(&ratio), "{kernel} moves {ratio} times what it needs");
    }
}

#[test]
fn gemms_and_attention_meet_no_bank_conflicts_in_any_type() {
    let Some(log) = interpreter_log_of("sm_80", &[], |device| {
        let fp8 =
            [Recipe::current(Format::Hybrid), Recipe::mxfp8(Format::E4M3)].map(|recipe| (DType::BF16, Some(recipe)));
        for (dtype, recipe) in [DType::F32, DType::BF16, DType::F16].map(|dtype| (dtype, None)).into_iter().chain(fp8) {
            let attention = MultiheadAttention::builder(64, 1).build(Scope::new(device, 0).with_dtype(dtype))?;
            let x = Tensor::full(device, &[64, 1, 64], dtype, 0.5)?;
            train_step(&Autocast::new(device, recipe)?, &attention, &x, &x);
        }
        Ok(())
    }) else {
        return;
    };
    for kernel in ["exact", "f16_", "bf16_", "fp8_forward", "fp8_tiles", "forward_", "backward_", "convert"] {
        let launches: Vec<_> = log.lines().filter(|line| line.contains(&format!("\"{kernel}"))).collect();
        assert!(!launches.is_empty(), "{launches:?}");
        assert!(launches.iter().all(|line| log_counter(line, "bank_conflicts") == 0), "{launches:?}");
    }
}
