//! All the operations at once, compared between machines.

use ottava::CpuOptions;
use ottava::ops::Comparison;

use super::*;

/// Both passes of each operation on a matrix of values in -1..1. Every result is finite.
pub fn results(x: &Tensor) -> Result<Vec<Tensor>> {
    let positive = &ops::add_scalar(&scaled(x, 0.1), 1.0)?;
    let row = &ops::narrow(positive, 0, 0..1)?;
    let mut results = Vec::new();
    for function in unary::functions() {
        results.extend([(function.forward)(positive)?, (function.backward)(positive, x)?]);
    }
    for (forward, backward, _) in binary::OPERATIONS {
        results.push(forward(positive, row)?);
        results.extend(<[_; 2]>::from(backward(positive, row, x)?));
    }
    let condition = ops::compare(positive, Comparison::Less, row)?;
    results.extend([ops::where_(&condition, x, row)?, ops::broadcast(row, x.shape())?]);
    results.extend(<[_; 2]>::from(ops::where_backward(&condition, x, x.shape(), row.shape())?));
    for axis in 0..2 {
        let best = ops::top_k(x, 2, axis)?;
        results.extend([
            ops::softmax_backward(&ops::softmax(x, axis)?, x, axis)?,
            ops::log_softmax_backward(&ops::log_softmax(x, axis)?, x, axis)?,
            ops::cumsum_backward(&ops::cumsum(positive, axis)?, axis)?,
            ops::take_along_axis_backward(&best.values, &best.indices, x.shape(), axis)?,
            ops::take_along_axis(positive, &best.indices, axis)?,
        ]);
    }
    let a = ops::broadcast(x, &[2, x.shape()[0], x.shape()[1]])?;
    let b = ops::transpose(&a, 1, 2)?;
    let product = ops::batched_matmul(&a, &b)?;
    results.extend(<[_; 2]>::from(ops::batched_matmul_backward(&a, &b, &product)?));
    Ok(results)
}

pub fn assert_agree(found: &[Tensor], expected: &[Tensor]) {
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let tolerance = 2e-6 + 2.0 * unit_roundoff(expected.dtype());
        assert_all_close(std::slice::from_ref(found), std::slice::from_ref(expected), tolerance, index);
    }
}

#[test]
fn every_instruction_set_matches_scalar_code() -> Result<()> {
    for dtype in FLOATS {
        let on = |device: Device| results(&random_in(&device, &[9, 75], dtype, 0));
        let expected = on(every_cpu().next().unwrap())?;
        for device in every_cpu().skip(1) {
            assert_agree(&on(device)?, &expected);
        }
    }
    Ok(())
}

#[test]
fn the_thread_count_changes_no_bit() -> Result<()> {
    let on = |threads| results(&random(&CpuOptions::default().threads(threads).build()?, &[101, 403], 0));
    for (found, expected) in on(5)?.iter().zip(on(1)?) {
        assert!(found.to_bytes()? == expected.to_bytes()?);
    }
    Ok(())
}
