//! Writing and reading the pages of the KV cache on the CPU.

use std::ops::Range;

use super::pages::{PageSpan, Region, page_spans};
use super::{KeysAndValues, PAGE_TOKENS, PagedLayer};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, Lanes, Prefetch, Strided, U, dispatch, for_lanes, store, take};
use crate::kernels::quantize::codec::{Codec, e8m0, finite_magnitude};
use crate::tensor::{DType, Tensor};

const CODEC: Codec = Codec::of(DType::E4M3);

/// The new tokens that go into one page.
struct PageWrite<'a> {
    page: &'a mut [u8],
    slots: Range<usize>,
    /// Where those tokens start among the packed ones.
    first_row: usize,
}

pub fn append(cpu: Cpu<'_>, layer: &mut PagedLayer<'_>, new_kv: &KeysAndValues) -> Result<()> {
    let regions = layer.regions;
    let mut writes = Vec::new();
    for sequence in &mut *layer.sequences {
        let spans = page_spans(sequence.length..sequence.new_length());
        for (span, page) in spans.zip(&mut sequence.pages[sequence.length / PAGE_TOKENS..]) {
            let first_row = sequence.first_row + span.earlier_tokens;
            writes.push(PageWrite { page: page.host_mut()?, slots: span.slots, first_row });
        }
    }

    let work = new_kv.keys.shape().elements() + new_kv.values.shape().elements();
    let widest = regions.keys.channels.max(regions.values.channels);
    cpu.for_each_with_scratch(work, widest, writes.into_iter(), |mut write, row_buffer| {
        write_rows(cpu.isa, &mut write, regions.keys, &new_kv.keys, row_buffer);
        write_rows(cpu.isa, &mut write, regions.values, &new_kv.values, row_buffer);
    })
}

fn write_rows(isa: Isa, write: &mut PageWrite<'_>, region: Region, new: &Tensor, row_buffer: &mut [f32]) {
    for (token, slot) in (write.first_row..).zip(write.slots.clone()) {
        for kv_head in 0..region.kv_heads {
            let row = token * region.kv_heads + kv_head;
            let stored = &mut write.page[region.rows(kv_head, &(slot..slot + 1))];
            if region.has_scales() {
                let values = Floats::of(isa, new).get(row * region.channels, &mut row_buffer[..region.channels]);
                let scale = cast_row(isa, values, stored);
                write.page[region.scale(kv_head, slot)] = scale;
            } else {
                stored.copy_from_slice(&new.host()[row * stored.len()..][..stored.len()]);
            }
        }
    }
}

/// Casts `values` as MXFP8 casts a block, and returns their E8M0 scale.
fn cast_row(isa: Isa, values: &[f32], codes: &mut [u8]) -> u8 {
    dispatch!(isa, |s| {
        let mut amax = F::all(s, 0.0);
        for_lanes!(s, values.len(), |at| amax = amax.max(finite_magnitude(at.load(values), f32::INFINITY)));
        let (exponent, scale) = CODEC.mx_scale(F::all(s, amax.largest()));
        for_lanes!(s, values.len(), |at| at.write(codes, CODEC.encode(at.load(values), scale).1, Lanes::narrow_u8));
        exponent.small_to_float().largest() as u8
    })
}

/// One head's keys, or its values, in the pages of one sequence.
#[derive(Clone, Copy)]
pub struct HeadReader<'a> {
    pub isa: Isa,
    pub pages: &'a [Tensor],
    pub region: Region,
    pub kv_head: usize,
}

impl<'a> HeadReader<'a> {
    /// The rows of `span` as f32, each padded with zeros to `stride`. They are widened into `tile`, unless the page
    /// holds them so already.
    pub fn read<'b>(self, span: &PageSpan, stride: usize, tile: &'b mut [f32]) -> Strided<&'b [f32]>
    where
        'a: 'b,
    {
        let Self { isa, region, kv_head, .. } = self;
        let page: &[u8] = self.pages[span.page].host();
        let rows = &page[region.rows(kv_head, &span.slots)];
        if region.dtype == DType::F32 && stride == region.channels {
            return Strided { values: bytemuck::cast_slice(rows), stride };
        }

        let tile = &mut tile[..span.slots.len() * stride];
        dispatch!(isa, |s| for (index, widened) in tile.chunks_exact_mut(stride).enumerate() {
            let (widened, padding) = widened.split_at_mut(region.channels);
            let row = &rows[index * region.row_bytes()..][..region.row_bytes()];
            if region.has_scales() {
                let scale = e8m0(page[region.scale(kv_head, span.slots.start + index)]);
                for_lanes!(s, row.len(), |at| {
                    at.store(widened, CODEC.decode(U(s, at.read(row, Lanes::widen_u8))) * scale)
                });
            } else {
                Floats::new(isa, region.dtype, row).read_with(s, 0, widened);
            }
            padding.fill(0.0);
        });
        Strided { values: tile, stride }
    }

    /// Prefetches the head's rows in `page`, if there is such a page. The hardware cannot know where it lies.
    pub fn prefetch(self, page: usize) {
        let Some(page) = self.pages.get(page) else { return };
        let rows = &page.host::<u8>()[self.region.rows(self.kv_head, &(0..PAGE_TOKENS))];
        Prefetch::new(rows.as_ptr(), 1, rows.len(), rows.len()).fetch(1);
    }
}

pub fn gather(
    cpu: Cpu<'_>,
    pages: &[Tensor],
    region: Region,
    positions: Range<usize>,
    output: &mut Tensor,
) -> Result<()> {
    let isa = cpu.isa;
    let Region { kv_heads, channels, .. } = region;
    let dtype = output.dtype();
    let row_bytes = channels * dtype.size();
    let work = output.shape().elements();

    let mut unassigned = output.host_mut::<u8>()?;
    let tasks = page_spans(positions).map(|span| {
        let tokens = take(&mut unassigned, span.slots.len() * kv_heads * row_bytes);
        (span, tokens)
    });
    cpu.for_each_with_scratch(work, PAGE_TOKENS * channels, tasks, |(span, tokens), tile| {
        for kv_head in 0..kv_heads {
            let rows = HeadReader { isa, pages, region, kv_head }.read(&span, channels, tile).values;
            for (row, token) in rows.chunks_exact(channels).zip(tokens.chunks_exact_mut(kv_heads * row_bytes)) {
                store(isa, dtype, row, &mut token[kv_head * row_bytes..][..row_bytes]);
            }
        }
    })
}
