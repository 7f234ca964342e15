//! Finding data-parallel replicas that were initialised differently, as by different seeds.
//!
//! Averaging their gradients would succeed, and train none of them. So before the first update they compare a sample.
//! `reduce_gradients` does so for any optimiser. `AdamW` also compares over a model's other groups, in `agreement.rs`.

use super::averaging::NAME;
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::tensor::Shape;
use crate::train::Parameter;

/// A sample has one bit for each of this many of a parameter's first values.
const SAMPLED_VALUES: usize = u64::BITS as usize;

/// The signs of a parameter's first values, which do not depend on how a machine's maths library rounds.
pub(super) fn signs(parameter: &Parameter) -> Result<u64> {
    let count = parameter.shape().elements().min(SAMPLED_VALUES);
    let values = parameter.value()?.view(0, Shape::new(&[count])?).to_f32()?;
    Ok(values.iter().fold(0, |signs, value| signs << 1 | u64::from(*value < 0.0)))
}

/// Eight bytes for each parameter, or none once any has been written. So only the first update waits for the device.
pub(super) fn sample(parameters: &[Parameter], replicas: &Group) -> Result<Vec<u8>> {
    let mut sample = Vec::new();
    if replicas.size() == 1 || parameters.iter().any(|parameter| parameter.version() > 0) {
        return Ok(sample);
    }
    for parameter in parameters {
        sample.extend(signs(parameter)?.to_le_bytes());
    }
    Ok(sample)
}

/// Fails if two of the replicas' [`sample`]s differ.
pub(super) fn compare<'a>(parameters: &[Parameter], samples: impl Iterator<Item = &'a [u8]>) -> Result<()> {
    let mut samples = samples.enumerate().filter(|(_, sample)| !sample.is_empty());
    let Some((first_rank, first)) = samples.next() else { return Ok(()) };
    for (rank, sample) in samples {
        let pairs = first.chunks(size_of::<u64>()).zip(sample.chunks(size_of::<u64>()));
        for (parameter, (first_signs, signs)) in parameters.iter().zip(pairs) {
            ensure!(
                first_signs == signs,
                Config,
                NAME,
                "the ranks disagree: replicas {first_rank} and {rank} have different initial values of {}; give every \
                 rank the same seed",
                parameter.path()
            );
        }
    }
    Ok(())
}
