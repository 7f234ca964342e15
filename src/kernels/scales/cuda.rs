//! The lists travel as kernel arguments, so one launch takes only so many.

use super::Update;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{padded, words};
use crate::tensor::{DType, Shape, Tensor};

const MOST_AMAXES: usize = 160;
const MOST_UPDATES: usize = 70;

pub fn update(cuda: Cuda<'_>, updates: &[Update], amaxes: &Tensor) -> Result<Vec<Tensor>> {
    let histories = updates
        .iter()
        .map(|update| Tensor::empty(cuda.device, &[1 + update.length], DType::F32))
        .collect::<Result<Vec<_>>>()?;
    let entry = |(update, after): (&Update, &Tensor)| {
        words![
            update.history,
            after,
            update.history.as_ref().map_or(0, |before| before.shape()[0] - 1),
            update.length,
            update.most_recent
        ]
    };
    let entries: Vec<_> = updates.iter().zip(&histories).map(entry).collect();
    for (index, entries) in entries.chunks(MOST_UPDATES).enumerate() {
        let amaxes = amaxes.view(index * MOST_UPDATES, Shape::new(&[entries.len()])?);
        Launch::new("scales", "update", entries.len())
            .run(cuda, words![amaxes, padded(entries.concat(), MOST_UPDATES * entries[0].len())])?;
    }
    Ok(histories)
}

pub fn largest_of_each(cuda: Cuda<'_>, lists: &[&[Tensor]]) -> Result<Tensor> {
    let largest = Tensor::zeros(cuda.device, &[lists.len()], DType::F32)?;
    let entries: Vec<_> =
        lists.iter().enumerate().flat_map(|(slot, list)| list.iter().map(move |amax| words![amax, slot])).collect();
    for entries in entries.chunks(MOST_AMAXES) {
        let launch = Launch { threads: MOST_AMAXES as u32, ..Launch::new("scales", "largest_of_each", 1) };
        launch.run(cuda, words![largest, entries.len(), padded(entries.concat(), MOST_AMAXES * entries[0].len())])?;
    }
    Ok(largest)
}
