//! Parses the flags that give a benchmark a range of sizes, each of which becomes a case.

use anyhow::{Context, Result, bail, ensure};

use crate::flags::byte_size;

pub const MAX_CASES: usize = 4096;
const DEFAULT_FACTOR: &str = "2";

/// Parsed from `N`, or from `START:STOP` with an optional `:FACTOR`, `:xFACTOR` or `:+STEP`.
#[derive(Clone, Debug, PartialEq)]
pub struct SizeRange {
    /// Rising, and never empty.
    pub sizes: Vec<usize>,
}

impl std::str::FromStr for SizeRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse_size = |part: &str| {
            part.trim().parse::<usize>().ok().with_context(|| format!("{part:?} is no size, or overflows"))
        };
        let (start, stop, step) = match text.split(':').collect::<Vec<_>>()[..] {
            [size] => (size, size, DEFAULT_FACTOR),
            [start, stop] => (start, stop, DEFAULT_FACTOR),
            [start, stop, step] => (start, stop, step.trim()),
            _ => bail!("{text:?} has too many parts; use START:STOP:FACTOR"),
        };
        let start = parse_size(start)?;
        let stop = parse_size(stop)?;
        let is_additive = step.starts_with('+');
        let step = parse_size(step.trim_start_matches(['x', '+']))?;

        let next_size = |&size: &usize| {
            let next = if is_additive { size.checked_add(step)? } else { size.checked_mul(step)? };
            (size < next && next <= stop).then_some(next)
        };
        let sizes: Vec<_> = std::iter::successors(Some(start), next_size).take(MAX_CASES + 1).collect();
        ensure!(sizes.len() <= MAX_CASES, "{text:?} makes more than the limit of {MAX_CASES} cases");
        Ok(Self { sizes })
    }
}

/// The sizes of a GEMM that multiplies `[m, k]` by the transpose of `[n, k]`.
#[derive(Clone, Copy, PartialEq)]
pub struct GemmShape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// Parsed from `M,N,K`, each of which is a [`SizeRange`].
#[derive(Clone)]
pub struct ShapeRange {
    m: SizeRange,
    n: SizeRange,
    k: SizeRange,
}

impl std::str::FromStr for ShapeRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let [m, n, k] = text.split(',').collect::<Vec<_>>()[..] else { bail!("give three sizes, as M,N,K") };
        let shapes = Self { m: m.parse()?, n: n.parse()?, k: k.parse()? };
        let has_zero = [&shapes.m, &shapes.n, &shapes.k].iter().any(|range| range.sizes.contains(&0));
        ensure!(!has_zero, "a size is 0; use at least 1");
        Ok(shapes)
    }
}

impl ShapeRange {
    /// The one shape in which m, n and k are all `size`.
    pub fn cube(size: usize) -> Self {
        let range = || SizeRange { sizes: vec![size] };
        Self { m: range(), n: range(), k: range() }
    }

    /// Every combination of the sizes, with k changing fastest.
    pub fn shapes(&self) -> impl Iterator<Item = GemmShape> {
        self.m.sizes.iter().flat_map(move |&m| {
            self.n.sizes.iter().flat_map(move |&n| self.k.sizes.iter().map(move |&k| GemmShape { m, n, k }))
        })
    }
}

/// Parses a size in bytes. As in nccl-tests, a bare `K`, `M` or `G` counts in powers of 1024.
pub fn parse_bytes(text: &str) -> Result<usize> {
    let suffix = if text.ends_with(['K', 'M', 'G', 'k', 'm', 'g']) { "iB" } else { "" };
    Ok(usize::try_from(byte_size(&format!("{text}{suffix}"))?)?)
}

/// Keeps the first of each set of equal values, since two equal cases would report metrics of the same name.
pub fn without_duplicates<T: Copy + PartialEq>(values: &[T]) -> Vec<T> {
    let mut unique = Vec::new();
    for value in values {
        if !unique.contains(value) {
            unique.push(*value);
        }
    }
    unique
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_include_their_stop_and_always_their_start() {
        let largest = format!("{0}:{0}:9", usize::MAX);
        for (text, sizes) in [
            ("7", &[7][..]),
            ("2:16", &[2, 4, 8, 16]),
            ("2:20:3", &[2, 6, 18]),
            ("2:20:x4", &[2, 8]),
            ("0:9:+4", &[0, 4, 8]),
            ("0:8", &[0]),
            ("4:8:1", &[4]),
            ("8:4", &[8]),
            (&largest, &[usize::MAX]),
        ] {
            assert_eq!(text.parse::<SizeRange>().unwrap().sizes, sizes, "{text}");
        }
        assert!(
            ["", "-1", "1:2:3:4", "1:99999999:+1", "99999999999999999999"]
                .iter()
                .all(|text| text.parse::<SizeRange>().is_err())
        );
        assert_eq!(["8", "2K", "8G", "1MB"].map(|text| parse_bytes(text).unwrap()), [8, 2048, 8 << 30, 1_000_000]);
    }
}
