//! What every transport must do, when all goes well and when a rank does not.

mod launchers;
#[cfg(feature = "mpi")]
mod mpi;
mod tcp;
mod threads;

use ottava::Cause;
use ottava::comm::Reduction;

use crate::common::*;

/// Every kind of call, on all ranks of `group`, with shards that are even and that are not.
pub fn make_every_call(device: &Device, group: &Group) -> Result<()> {
    let rank = group.rank();
    let size = group.size();
    let own = 1.0 + rank as f32;
    let all = (size * (size + 1) / 2) as f32;
    for (shape, axis) in
        [([2 * size, 3], 0), ([size - 1, 3], 0), ([2, size], 1), ([2, size + 1], 1), ([0, size], 1), ([9001, 2], 0)]
    {
        for dtype in [DType::F32, DType::BF16] {
            let whole: Vec<_> = (0..shape[0] * shape[1]).map(|index| (index % 7) as f32 - 3.0).collect();
            let whole = Tensor::from_f32(device, &shape, dtype, &whole)?;
            let shard = ops::narrow(&whole, axis, group.shard(shape[axis]))?;
            let term = scaled(&whole, own);
            let gathered = group.all_gather(&shard, axis, shape[axis])?;
            drop(group.all_reduce(&scaled(&term, 2.0), Reduction::Sum)?);
            let part = group.reduce_scatter(&term, axis)?;
            let sum = group.all_reduce(&term, Reduction::Sum)?;
            let last = group.broadcast(&term, size - 1)?;
            let found = [last.wait()?, sum.wait()?, part.wait()?, gathered.wait()?];
            assert_identical(&found, &[scaled(&whole, size as f32), scaled(&whole, all), scaled(&shard, all), whole]);
        }
    }
    let pair = tensor(device, &[2], &[own, if rank == 1 { f32::NAN } else { 0.0 }]);
    let largest = values(&group.all_reduce(&pair, Reduction::Max)?.wait()?);
    assert!(largest[0] == size as f32 && largest[1].is_nan());

    let piece = |from: usize, to: usize| indices(device, &[from, 2], &vec![(10 * from + to) as i32; 2 * from]);
    let received = group.all_to_all((0..size).map(|to| piece(rank, to)).collect())?.wait()?;
    for (from, found) in received.iter().enumerate() {
        assert_eq!((found.shape(), found.to_vec::<i32>()?), (piece(from, rank).shape(), piece(from, rank).to_vec()?));
    }
    let next = (rank + 1) % size;
    let previous = (rank + size - 1) % size;
    let ring = group.transfer(device, &[(next, &full(device, &[1 + rank], own))], &[previous])?.wait()?;
    assert_identical(&ring, &[full(device, &[1 + previous], 1.0 + previous as f32)]);
    match rank {
        0 => [5.0, 6.0].into_iter().try_for_each(|value| group.send(&full(device, &[3], value), 1))?,
        1 => {
            let first = group.receive(device, 0)?;
            let second = group.receive(device, 0)?;
            assert_eq!([values(&second.wait()?), values(&first.wait()?)], [[6.0; 3], [5.0; 3]]);
        }
        _ => {}
    }
    let half = group.split("half", rank as u64 % 2)?;
    let sum = half.all_reduce(&full(device, &[], own), Reduction::Sum)?.wait()?.to_scalar()?;
    assert_eq!((half.rank(), sum as usize), (rank / 2, (rank % 2..size).step_by(2).map(|each| each + 1).sum()));
    assert_eq!(group.exchange("names", &[rank as u8])?, (0..size).map(|each| vec![each as u8]).collect::<Vec<_>>());
    Ok(())
}

/// Each with the words that name it.
pub const FAULTS: [(&str, &str); 6] = [
    ("fails", "the disk is full"),
    ("panics", "on purpose"),
    ("skips a layer", "disagree"),
    ("passes another shape", "disagree"),
    ("uses another recipe", "disagree"),
    ("stalls", "did not join within"),
];

/// Three steps in FP8 on the axis `tensor`. In the second, the last rank has `fault`.
pub fn train_with_fault(mesh: &Mesh, fault: &str) -> Result<()> {
    let device = mesh.device();
    let parallel = Parallel::sequence(mesh.group("tensor")?);
    let build =
        |index| TransformerLayer::builder(16, 32, 4).parallel(parallel.clone()).build(Scope::new(device, 0).at(index));
    let layers = [build(0)?, build(1)?];
    let autocast = Autocast::new(device, delayed())?.data_parallel(mesh.group("data")?);
    for step in 0..3 {
        let has = |name| step == 1 && mesh.rank() + 1 == mesh.size() && fault == name;
        autocast.step(&layers, |cx| {
            let cx = &cx.with_recipe(if has("uses another recipe") { None } else { cx.recipe() })?;
            let input = random(device, &[2, if has("passes another shape") { 3 } else { 2 }, 16], step);
            forward_backward(cx, &layers[0], &input, &input)?;
            assert!(!has("panics"), "on purpose");
            if has("fails") {
                return Err(Error::File(Cause::new("loader", "the disk is full")));
            }
            if has("stalls") {
                std::thread::sleep(std::time::Duration::from_secs(5));
            }
            if has("is killed") {
                std::process::Command::new("kill").args(["-9", &std::process::id().to_string()]).status().unwrap();
            }
            if has("skips a layer") { Ok(()) } else { forward_backward(cx, &layers[1], &input, &input).map(drop) }
        })?;
    }
    Ok(())
}
