//! The compressed all-reduce of 1-bit Adam: a mean over the ranks that moves one bit for each element, twice.
//!
//! Each rank sends the signs of its matrix, and averages its split of the rows. It then sends the signs of that mean
//! to all. What either compression loses is added to the same rows in the next update, which is the error feedback.

use crate::comm::{Divided, Group, Pending, Reduction, split};
use crate::error::Result;
use crate::kernels::{reduce, signs};
use crate::ops;
use crate::tensor::{DType, Tensor};

/// What the last update's two compressions of one matrix have lost on this rank. DeepSpeed has the same names.
#[derive(Clone)]
pub(crate) struct CompressionErrors {
    /// For all rows.
    pub worker: Tensor,
    /// For the rows that this rank averages.
    pub server: Tensor,
}

/// A matrix as a sign for each element and a magnitude for each row.
struct Compressed {
    bits: Tensor,
    magnitudes: Tensor,
}

/// The first half of the all-reduce: each rank's compressed rows of this rank's split.
pub(super) struct Scattering {
    bits: Pending<Vec<Tensor>>,
    magnitudes: Pending<Vec<Tensor>>,
}

impl CompressionErrors {
    pub fn zeros(like: &Tensor, group: &Group) -> Result<Self> {
        let rows = like.shape().rows();
        let zeros = |rows| Tensor::zeros(like.device(), &[rows, like.shape().columns()], DType::F32);
        Ok(Self { worker: zeros(rows)?, server: zeros(group.shard(rows).len())? })
    }

    /// Compresses `matrix`, and starts to send each rank its split of the rows.
    pub(super) fn scatter(&mut self, group: &Group, matrix: &Tensor) -> Result<Scattering> {
        let Compressed { bits, magnitudes } = compress(matrix, &mut self.worker)?;
        let send = |tensor: &Tensor| {
            let rows_of = |rank| tensor.leading_rows(split(tensor.shape()[0], group.size(), rank));
            group.all_to_all((0..group.size()).map(rows_of).collect::<Result<_>>()?)
        };
        Ok(Scattering { bits: send(&bits)?, magnitudes: send(&magnitudes)? })
    }

    /// Averages this rank's split, and starts to gather the whole mean.
    pub(super) fn gather(&mut self, group: &Group, scattering: Scattering) -> Result<Pending<Tensor>> {
        const NAME: &str = "1-bit Adam";
        let device = self.server.device().clone();
        let own_rows = self.server.shape().rows();
        let columns = self.server.shape().columns();
        let mut terms = Vec::new();
        for (bits, magnitudes) in scattering.bits.wait()?.iter().zip(&scattering.magnitudes.wait()?) {
            bits.check(NAME, "another rank's signs", &device, &[own_rows, columns.div_ceil(8)], DType::U8)?;
            magnitudes.check(NAME, "another rank's magnitudes", &device, &[own_rows, 1], DType::F32)?;
            terms.push(signs::unpack(bits, magnitudes, columns)?);
        }
        let sum = reduce::reduce_tensors(&device, Reduction::Sum, &terms.iter().collect::<Vec<_>>(), None)?;
        let Compressed { bits, magnitudes } =
            compress(&ops::scale(&sum, 1.0 / group.size() as f32)?, &mut self.server)?;

        let rows = self.worker.shape().rows();
        let divided = |tensor| Divided { tensor, axis: 0, lengths: group.shard_lengths(rows) };
        let gathered = group.all_gather_together(vec![divided(bits), divided(magnitudes)])?;
        Ok(gathered.map(move |gathered| signs::unpack(&gathered[0], &gathered[1], columns)))
    }
}

/// Compresses `matrix` plus `error`, and leaves in `error` what that loses.
///
/// Magnitudes are for rows, and not for the whole matrix, so that the copies of a replicated key/value head stay equal.
fn compress(matrix: &Tensor, error: &mut Tensor) -> Result<Compressed> {
    let shape = *error.shape();
    let corrected = ops::add(&matrix.reshape(&shape)?, error)?;
    // The mean magnitude would leave a smaller error now. The root mean square pays errors back sooner, and trains
    // better.
    let mean_squares = ops::mean(&ops::multiply(&corrected, &corrected)?, 1)?;
    let magnitudes = ops::sqrt(&mean_squares)?.reshape(&[shape.rows(), 1])?;
    let bits = signs::pack(&corrected)?;
    *error = ops::subtract(&corrected, &signs::unpack(&bits, &magnitudes, shape.columns())?)?;
    Ok(Compressed { bits, magnitudes })
}
