//! Choosing the scale, the codebook and the codes of each q4 block.
//!
//! The scale covers the block's largest magnitude. The codebook is the one with the least squared error, weighted by
//! each column's importance. Trying them all is cheap: a value is rounded to whole units, and a table holds the error
//! that this number of units has in every codebook. So a vector's lanes are codebooks, and a value costs one load,
//! one product and one sum for each vector of them.

use std::array::from_fn;
use std::sync::LazyLock;

use crate::kernels::cpu::{F, Lanes, Span, U, for_lanes};
use crate::tensor::BLOCK;
use crate::tensor::q4::{BLOCK_BYTES, CODEBOOK_COUNT, CODEBOOKS, CodePosition, Header, LEVELS, Scale, UNITS_PER_SCALE};

/// A bin is a whole number of units, counted from minus the scale.
const BINS: usize = 2 * UNITS_PER_SCALE + 1;
/// The vectors of errors that are summed at once. They must fit in the registers.
const VECTORS_PER_PASS: usize = 8;
/// A block that already holds q4's values has its scale at most this many steps above the covering one.
const MAX_SCALE_STEPS: u16 = 4;

/// The squared error of one bin in each codebook.
#[repr(align(64))]
struct SquaredErrors([f32; CODEBOOK_COUNT]);

/// What each bin becomes in each codebook.
struct Tables {
    /// By bin.
    squared_errors: Box<[SquaredErrors]>,
    /// The code of the nearest level, by codebook and then by bin.
    codes: Box<[[u8; BINS]]>,
}

/// A constant, which the compiler would take too long to evaluate.
static TABLES: LazyLock<Tables> = LazyLock::new(|| {
    let distance = |bin: usize, level: i8| bin.abs_diff(UNITS_PER_SCALE.wrapping_add_signed(level.into()));
    let nearest = |levels: &[i8; LEVELS], bin| (0..LEVELS).min_by_key(|&code| distance(bin, levels[code])).unwrap_or(0);
    let codes: Box<[[u8; BINS]]> = CODEBOOKS.iter().map(|levels| from_fn(|bin| nearest(levels, bin) as u8)).collect();
    let squared_error = |bin: usize, codebook: usize| {
        let level = CODEBOOKS[codebook][usize::from(codes[codebook][bin])];
        distance(bin, level).pow(2) as f32
    };
    let squared_errors = (0..BINS).map(|bin| SquaredErrors(from_fn(|codebook| squared_error(bin, codebook)))).collect();
    Tables { squared_errors, codes }
});

/// The values of one block, and how much the error of each counts. Padding has the value and the importance zero.
#[derive(Clone, Copy)]
struct Block<'a> {
    values: &'a [f32; BLOCK],
    importance: &'a [f32; BLOCK],
}

/// One way to encode a block.
struct Encoding {
    header: Header,
    bins: [u32; BLOCK],
}

/// Encodes whole blocks of `values` into `to`. Returns whether every value is finite and within the largest scale.
#[inline(always)]
pub fn encode_row<S: Lanes>(s: S, values: &[f32], importance: &[f32], to: &mut [u8]) -> bool {
    let tables = &*TABLES;
    let blocks = values.as_chunks().0.iter().zip(importance.as_chunks().0);
    for ((values, importance), to) in blocks.zip(to.chunks_exact_mut(BLOCK_BYTES)) {
        let Some(scale) = covering_scale(s, values) else { return false };
        Block { values, importance }.search(s, tables, scale).write(tables, to);
    }
    true
}

/// It has the sign of the value of largest magnitude, so the codebooks can assume that this value is positive.
#[inline(always)]
fn covering_scale<S: Lanes>(s: S, values: &[f32; BLOCK]) -> Option<Scale> {
    let mut high = F::all(s, 0.0);
    let mut negated_low = F::all(s, 0.0);
    // Infinity or NaN times zero is NaN.
    let mut nan_unless_finite = F::all(s, 0.0);
    for_lanes!(s, BLOCK, |at| {
        let value = at.load(values);
        high = high.max(value);
        negated_low = negated_low.max(-value);
        nan_unless_finite += value * 0.0;
    });
    let high = high.largest();
    let low = -negated_low.largest();
    let extreme = if high >= -low { high } else { low };
    let fits = nan_unless_finite.sum() == 0.0 && extreme.abs() <= Scale::LARGEST.value();
    fits.then_some(Scale::covering(extreme))
}

impl Block<'_> {
    #[inline(always)]
    fn search<S: Lanes>(self, s: S, tables: &Tables, covering: Scale) -> Encoding {
        if covering.value() == 0.0 {
            return Encoding { header: Header { scale: Scale::ZERO, codebook: 0 }, bins: [0; BLOCK] };
        }
        let mut best = self.best_with_scale(s, tables, covering);
        if !best.has_few_distinct_bins() {
            return best;
        }

        // These may be q4's own values, from a checkpoint or an export. Finding their scale avoids a second rounding.
        let mut least_error = self.error(tables, &best);
        for steps in 0..=MAX_SCALE_STEPS {
            for scale in [covering.widened(steps), covering.widened(steps).negated()] {
                if least_error == 0.0 {
                    return best;
                }
                let encoding = self.best_with_scale(s, tables, scale);
                let error = self.error(tables, &encoding);
                if error < least_error {
                    least_error = error;
                    best = encoding;
                }
            }
        }
        best
    }

    /// Products and sums are rounded one by one, so that every instruction set chooses the same codebook.
    #[inline(always)]
    fn best_with_scale<S: Lanes>(self, s: S, tables: &Tables, scale: Scale) -> Encoding {
        // Adding 2²³ rounds to a whole number, and moves it into the low bits of the float.
        const TO_BIN: f32 = 8_388_608.0 + UNITS_PER_SCALE as f32;
        let mut bins = [0u32; BLOCK];
        for_lanes!(s, BLOCK, |at| {
            let bin = (at.load(self.values) / scale.unit() + TO_BIN).bits() & 0xffff;
            at.store(bytemuck::cast_slice_mut(&mut bins), bin.floats());
        });

        // The low bits of each error give way to its codebook's index, so the least error also names its codebook.
        const INDEX_MASK: u32 = CODEBOOK_COUNT as u32 - 1;
        let mut least = F::all(s, f32::MAX);
        for first_codebook in (0..CODEBOOK_COUNT).step_by(VECTORS_PER_PASS * S::F32_LANES) {
            // They start at one, since an index in an error of zero would be subnormal, and slow.
            let mut errors = [F::all(s, 1.0); VECTORS_PER_PASS];
            for (&bin, &importance) in bins.iter().zip(self.importance) {
                let squared_errors = &tables.squared_errors[bin as usize].0[first_codebook..];
                for (vector, error) in errors.iter_mut().enumerate() {
                    *error += Span::whole(s, vector * S::F32_LANES).load(squared_errors) * importance;
                }
            }
            for (vector, error) in errors.into_iter().enumerate() {
                let codebooks = U::ramp(s) + (first_codebook + vector * S::F32_LANES) as u32;
                least = least.min((error.bits() & !INDEX_MASK | codebooks).floats());
            }
        }
        let codebook = ((-least).largest().to_bits() & INDEX_MASK) as usize;
        Encoding { header: Header { scale, codebook }, bins }
    }

    /// The weighted squared error, from the values themselves and not from their bins.
    fn error(self, tables: &Tables, encoding: &Encoding) -> f32 {
        let Header { scale, codebook } = encoding.header;
        let mut total = 0.0;
        for element in 0..BLOCK {
            let level = CODEBOOKS[codebook][usize::from(encoding.code(tables, element))];
            let error = f32::from(level) * scale.unit() - self.values[element];
            total += error * error * self.importance[element];
        }
        total
    }
}

impl Encoding {
    #[inline(always)]
    fn code(&self, tables: &Tables, element: usize) -> u8 {
        tables.codes[self.header.codebook][self.bins[element] as usize]
    }

    /// It holds whenever the block has no more distinct values than a codebook has levels, and seldom otherwise.
    #[inline(always)]
    fn has_few_distinct_bins(&self) -> bool {
        let occupied = self.bins.iter().fold(0u64, |occupied, bin| occupied | 1 << (bin % u64::BITS));
        occupied.count_ones() as usize <= LEVELS
    }

    #[inline(always)]
    fn write(&self, tables: &Tables, block: &mut [u8]) {
        let mut bytes = [0; BLOCK_BYTES];
        for element in 0..BLOCK {
            let CodePosition { byte, shift } = CodePosition::of(element);
            bytes[byte] |= self.code(tables, element) << shift;
        }
        self.header.write(&mut bytes);
        block.copy_from_slice(&bytes);
    }
}
