//! Averaging gradients over data-parallel ranks.

use std::collections::VecDeque;

use super::gradients::agree;
use crate::comm::{Group, Pending, Reduction};
use crate::error::{Result, ensure};
use crate::kernels::{copy, elementwise, quantize};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Module, Parameter, Spread};

const NAME: &str = "reduce_gradients";
/// Small gradients travel together, up to this many values.
pub(crate) const BUCKET_VALUES: usize = 8 << 20;
/// One travels while the next is packed.
const BUCKETS_IN_FLIGHT: usize = 2;

/// What the sum of data-parallel gradients is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Averaging {
    /// The number of ranks.
    Mean,
    /// The sum of the ranks' counts. Each passes its own, and has summed its loss over that many tokens.
    Tokens(u64),
}

/// Averages the gradients of the parameters that are replicated over the data-parallel `group`, in f32 and in buckets
/// of 32 MiB.
///
/// The gradient of one that a rank [owns](Spread::Owned) is already the sum, and is only divided.
///
/// Call it once per update. A gradient that only some ranks have counts as zero on the others.
pub fn reduce_gradients(model: &(impl Module + ?Sized), group: &Group, averaging: Averaging) -> Result<()> {
    let mut parameters = model.parameters();
    agree(NAME, &parameters, Some(group), || Ok(()))?;
    let owned: Vec<_> =
        parameters.extract_if(.., |each| matches!(each.placement().spread(group), Spread::Owned(_))).collect();
    parameters.retain(|parameter| !parameter.is_frozen() && parameter.placement().spread(group) == Spread::Replicated);
    let (kind, weight) = if let Averaging::Tokens(tokens) = averaging { ("tokens", tokens) } else { ("ranks", 1) };
    let mut message =
        parameters.iter().map(|each| Ok(each.gradient()?.is_some().into())).collect::<Result<Vec<u8>>>()?;
    message.extend(weight.to_le_bytes());
    let messages = group.exchange(&format!("{NAME} of {} by {kind}", parameters.len()), &message)?;
    let divisor: f64 =
        messages.iter().filter_map(|message| message.last_chunk()).map(|&own| u64::from_le_bytes(own) as f64).sum();
    ensure!(divisor > 0.0, Config, NAME, "there are 0 tokens to divide by");
    let mut anywhere = (0..).map(|index| messages.iter().any(|message| message.get(index) == Some(&1)));
    parameters.retain(|_| anywhere.next() == Some(true));

    let mut in_flight = VecDeque::new();
    let factor = divisor.recip() as f32;
    if !owned.is_empty() {
        let factor = Tensor::full(owned[0].device(), &[], DType::F32, factor)?;
        owned.iter().try_for_each(|each| {
            each.update_gradient(|sum| elementwise::scale_in_place(each.device(), sum, &factor))
        })?;
    }
    for bucket in buckets(&parameters, if group.size() > 1 { BUCKET_VALUES } else { 0 }) {
        in_flight.push_back((bucket, group.all_reduce(&pack(bucket)?, Reduction::Sum)?));
        // A lone rank's bucket is the gradient itself, and holding it would move a store that it shares.
        if in_flight.len() == BUCKETS_IN_FLIGHT || group.size() == 1 {
            in_flight.drain(..1).try_for_each(|(bucket, sum)| unpack(bucket, sum, factor))?;
        }
    }
    in_flight.into_iter().try_for_each(|(bucket, sum)| unpack(bucket, sum, factor))
}

/// Runs of up to `most` values. A larger parameter goes alone.
fn buckets(mut rest: &[Parameter], most: usize) -> impl Iterator<Item = &[Parameter]> {
    std::iter::from_fn(move || {
        let device = rest.first()?.device();
        let mut values = 0;
        let fits = |each: &&Parameter| {
            values += each.shape().elements();
            values <= most && each.device() == device
        };
        rest.split_off(..rest.iter().take_while(fits).count().max(1))
    })
}

fn pack(bucket: &[Parameter]) -> Result<Tensor> {
    let device = bucket[0].device();
    let flat = |parameter: &Parameter| match parameter.gradient()? {
        Some(gradient) => quantize::convert(device, &gradient, DType::F32)?.reshape(&[parameter.shape().elements()]),
        None => Tensor::zeros(device, &[parameter.shape().elements()], DType::F32),
    };
    match &bucket.iter().map(flat).collect::<Result<Vec<_>>>()?[..] {
        [only] => Ok(only.clone()),
        all => copy::concatenate(device, 0, &all.iter().collect::<Vec<_>>()),
    }
}

fn unpack(bucket: &[Parameter], sum: Pending<Tensor>, factor: f32) -> Result<()> {
    let means = ops::scale(&sum.wait()?, factor)?;
    let mut first = 0;
    for parameter in bucket {
        parameter.set_gradient(&means.view(first, *parameter.shape()))?;
        first += parameter.shape().elements();
    }
    Ok(())
}
