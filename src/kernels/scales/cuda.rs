//! Launches `cuda/scales.cu`. The lists of tensors travel in the kernel's argument, so long ones take several launches.

use super::HistoryUpdate;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::{kernel_argument, padded_array};
use crate::tensor::{DType, Tensor};

const MAX_AMAXES: usize = 160;
const MAX_HISTORIES: usize = 56;

kernel_argument! {
    #[derive(Default)]
    struct AmaxEntry {
        amax: Array,
        output_index: usize,
    }

    struct ReduceAmaxes {
        output: Array,
        count: usize,
        entries: [AmaxEntry; MAX_AMAXES],
    }

    #[derive(Default)]
    struct HistoryEntry {
        amax: Array,
        old_history: Array,
        new_history: Array,
        old_length: usize,
        new_length: usize,
        wants_most_recent: bool,
    }

    struct UpdateHistories {
        entries: [HistoryEntry; MAX_HISTORIES],
    }
}

pub fn update(cuda: Cuda<'_>, updates: &[HistoryUpdate], amaxes: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut new_histories = Vec::with_capacity(updates.len());
    let mut entries = Vec::with_capacity(updates.len());
    for (update, amax) in updates.iter().zip(amaxes) {
        let new_history = Tensor::empty(cuda.device, &[1 + update.length], DType::F32)?;
        entries.push(HistoryEntry {
            amax: amax.into(),
            old_history: update.history.as_ref().into(),
            new_history: Array::from(&new_history),
            old_length: update.history.as_ref().map_or(0, |history| history.shape()[0] - 1),
            new_length: update.length,
            wants_most_recent: update.wants_most_recent,
        });
        new_histories.push(new_history);
    }

    for entries in entries.chunks(MAX_HISTORIES) {
        let arguments = UpdateHistories { entries: padded_array(entries.iter().copied()) };
        cuda.launch(Launch::new("scales", "update", entries.len()), &arguments)?;
    }
    Ok(new_histories)
}

pub fn reduce_amaxes(cuda: Cuda<'_>, lists: &[&[Tensor]]) -> Result<Tensor> {
    let output = Tensor::zeros(cuda.device, &[lists.len()], DType::F32)?;
    let mut entries = Vec::new();
    for (output_index, list) in lists.iter().enumerate() {
        entries.extend(list.iter().map(|amax| AmaxEntry { amax: amax.into(), output_index }));
    }

    let launch = Launch { threads: MAX_AMAXES as u32, ..Launch::new("scales", "largest_of_each", 1) };
    for entries in entries.chunks(MAX_AMAXES) {
        let arguments = ReduceAmaxes {
            output: Array::from(&output),
            count: entries.len(),
            entries: padded_array(entries.iter().copied()),
        };
        cuda.launch(launch, &arguments)?;
    }
    Ok(output)
}
