use std::ops::Range;

use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{padded, words};
use crate::tensor::{Tensor, Window};

const AXES: usize = 5;
const MOST_PIECES: usize = 4;

/// A copy between two addresses.
struct Piece {
    units: usize,
    words: Vec<u64>,
}

impl Piece {
    /// Runs of `run` bytes. Each axis, from the last, has its size and both strides in bytes.
    fn new([from, to]: [u64; 2], run: usize, axes: &[[usize; 3]]) -> Self {
        let bits = axes.iter().fold(from as usize | to as usize | run, |bits, axis| bits | axis[1] | axis[2]);
        let unit = [16, 4].into_iter().find(|&unit| bits.is_multiple_of(unit)).unwrap_or(1);
        let axes: Vec<_> = [[run / unit, 1, 1]]
            .into_iter()
            .chain(axes.iter().map(|&[size, from, to]| [size, from / unit, to / unit]))
            .collect();
        let units = axes.iter().map(|axis| axis[0]).product();
        let each = |field: usize| padded(axes.iter().map(|axis| axis[field] as u64).collect(), AXES);
        Self { units, words: words![from, to, unit, units, each(0), each(1), each(2)] }
    }

    /// `length` indices of `axis`, from a start in one tensor to a start in another.
    fn along(axis: usize, length: usize, ends: [(&Tensor, usize); 2]) -> Self {
        let (outer, inner) = ends[0].0.shape().around(axis);
        let step = inner * ends[0].0.dtype().size();
        let [from, to] = ends.map(|(tensor, _)| tensor.shape()[axis] * step);
        Self::new(
            ends.map(|(tensor, start)| tensor.address() + (start * step) as u64),
            length * step,
            &[[outer, from, to]],
        )
    }
}

fn copy(cuda: Cuda<'_>, pieces: &[Piece]) -> Result<()> {
    pieces.chunks(MOST_PIECES).try_for_each(|pieces| {
        let mut launch = Launch::grid_stride("copy", "copy", pieces.iter().map(|piece| piece.units).max().unwrap_or(0));
        launch.blocks[1] = pieces.len();
        launch.run(
            cuda,
            padded(pieces.iter().flat_map(|piece| piece.words.clone()).collect(), MOST_PIECES * pieces[0].words.len()),
        )
    })
}

pub fn join(cuda: Cuda<'_>, axis: usize, pieces: &[(&Tensor, Range<usize>)], output: &Tensor) -> Result<()> {
    let mut end = 0;
    let piece = |(tensor, range): &(&Tensor, Range<usize>)| {
        end += range.len();
        Piece::along(axis, range.len(), [(tensor, range.start), (output, end - range.len())])
    };
    copy(cuda, &pieces.iter().map(piece).collect::<Vec<_>>())
}

pub fn split(cuda: Cuda<'_>, input: &Tensor, axis: usize, ranges: &[Range<usize>]) -> Result<Vec<Tensor>> {
    let empty =
        |range: &Range<usize>| Tensor::empty(cuda.device, &input.shape().with(axis, range.len())?, input.dtype());
    let parts = ranges.iter().map(empty).collect::<Result<Vec<_>>>()?;
    let pieces = ranges
        .iter()
        .zip(&parts)
        .map(|(range, part)| Piece::along(axis, range.len(), [(input, range.start), (part, 0)]));
    copy(cuda, &pieces.collect::<Vec<_>>()).map(|()| parts)
}

pub fn swap_axes(cuda: Cuda<'_>, input: &Tensor, first: usize, second: usize, output: &Tensor) -> Result<()> {
    let shape = input.shape();
    let run = input.shape().around(second).1 * input.dtype().size();
    let early = shape[first];
    let between = shape[first + 1..second].iter().product::<usize>();
    let late = shape[second];
    let all = early * between * late * run;
    let axes = [
        [early, between * late * run, run],
        [between, late * run, early * run],
        [late, run, between * early * run],
        [shape.around(first).0, all, all],
    ];
    copy(cuda, &[Piece::new([input.address(), output.address()], run, &axes)])
}

pub fn assign(cuda: Cuda<'_>, target: Window<'_>, source: Option<&Tensor>) -> Result<()> {
    let target = target.writable()?;
    let gpu = cuda.gpu;
    match source {
        Some(source) => gpu.copy(target.address(), gpu, source.address(), target.byte_len()),
        None => gpu.clear(target.address(), target.byte_len()),
    }
}
