//! Sizes and ranges of sizes, as flags give them.

use anyhow::{Context, Result, bail, ensure};

pub const MAX_CASES: usize = 4096;

/// `N`, or `START:STOP` with an optional `:FACTOR`, `:xFACTOR` or `:+STEP`. The factor is 2 by default.
#[derive(Clone, Debug, PartialEq)]
pub struct Sizes(pub Vec<usize>);

impl std::str::FromStr for Sizes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |part: &str| {
            part.trim().parse::<usize>().ok().with_context(|| format!("{part:?} is no size, or overflows"))
        };
        let (start, stop, step) = match text.split(':').collect::<Vec<_>>()[..] {
            [only] => (only, only, "2"),
            [start, stop] => (start, stop, "2"),
            [start, stop, step] => (start, stop, step.trim()),
            _ => bail!("{text:?} has too many parts; use START:STOP:FACTOR"),
        };
        let start = number(start)?;
        let stop = number(stop)?;
        let adds = step.starts_with('+');
        let step = number(step.trim_start_matches(['x', '+']))?;
        let next = |&size: &usize| {
            if adds { size.checked_add(step) } else { size.checked_mul(step) }
                .filter(|&next| next > size && next <= stop)
        };
        let sizes: Vec<_> = std::iter::successors(Some(start), next).take(MAX_CASES + 1).collect();
        ensure!(sizes.len() <= MAX_CASES, "{text:?} makes more than the limit of {MAX_CASES} cases");
        Ok(Self(sizes))
    }
}

/// `M,N,K`.
pub fn shape(text: &str) -> Result<[Sizes; 3]> {
    let [m, n, k] = text.split(',').collect::<Vec<_>>()[..] else { bail!("give three sizes, as M,N,K") };
    let sizes: [Sizes; 3] = [m.parse()?, n.parse()?, k.parse()?];
    ensure!(sizes.iter().all(|own| own.0[0] > 0), "a size is 0; use at least 1");
    Ok(sizes)
}

/// As in nccl-tests, a bare `K`, `M` or `G` counts in powers of 1024.
pub fn bytes(text: &str) -> Result<usize> {
    let unit = if text.ends_with(['K', 'M', 'G', 'k', 'm', 'g']) { "iB" } else { "" };
    Ok(usize::try_from(crate::flags::byte_size(&format!("{text}{unit}"))?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_include_their_stop_and_always_their_start() {
        let most = format!("{0}:{0}:9", usize::MAX);
        for (text, sizes) in [
            ("7", &[7][..]),
            ("2:16", &[2, 4, 8, 16]),
            ("2:20:3", &[2, 6, 18]),
            ("2:20:x4", &[2, 8]),
            ("0:9:+4", &[0, 4, 8]),
            ("0:8", &[0]),
            ("4:8:1", &[4]),
            ("8:4", &[8]),
            (&most, &[usize::MAX]),
        ] {
            assert_eq!(text.parse::<Sizes>().unwrap().0, sizes, "{text}");
        }
        assert!(
            ["", "-1", "1:2:3:4", "1:99999999:+1", "99999999999999999999"]
                .iter()
                .all(|text| text.parse::<Sizes>().is_err())
        );
        assert_eq!(["8", "2K", "8G", "1MB"].map(|text| bytes(text).unwrap()), [8, 2048, 8 << 30, 1_000_000]);
    }
}
