//! `transpose` and `narrow`, for every rank, axis and size of element.

use super::*;

pub fn check_views(device: &Device) -> Result<()> {
    let shapes: [&[usize]; 7] =
        [&[5], &[67, 70], &[3, 4, 2], &[2, 3, 0, 2], &[2, 3, 1, 8], &[2; 5], &[2, 1, 3, 2, 2, 3]];
    for dtype in [DType::F32, DType::BF16, DType::I32, DType::Bool] {
        for shape in shapes {
            let input = arbitrary(device, shape, dtype, 0)?;
            for first in 0..shape.len() {
                check_narrow(&input, first)?;
                (0..=first).try_for_each(|second| check_transpose(&input, first, second))?;
            }
        }
    }
    Ok(())
}

fn check_transpose(input: &Tensor, first: usize, second: usize) -> Result<()> {
    let mut shape = input.shape().to_vec();
    shape.swap(first, second);
    let sources = coordinates(&shape).map(|mut at| {
        at.swap(first, second);
        index_of(input.shape(), &at)
    });
    assert_copied(&ops::transpose(input, first, second)?, &shape, input, sources);
    Ok(())
}

fn check_narrow(input: &Tensor, axis: usize) -> Result<()> {
    let range = input.shape()[axis] / 2..input.shape()[axis];
    let mut shape = input.shape().to_vec();
    shape[axis] = range.len();
    let sources = coordinates(&shape).map(|mut at| {
        at[axis] += range.start;
        index_of(input.shape(), &at)
    });
    assert_copied(&ops::narrow(input, axis, range.clone())?, &shape, input, sources);
    Ok(())
}

#[test]
fn any_axes_are_swapped_and_narrowed() -> Result<()> {
    check_views(&cpu())?;
    // It takes several tasks.
    check_transpose(&random(&cpu(), &[3, 150, 130], 0), 1, 2)
}
