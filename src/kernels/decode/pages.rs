//! How a page of the KV cache is laid out, and the page tables of one pass.

use std::ops::Range;

use crate::tensor::{DType, Tensor};

/// The tokens of one page. `cuda/decode.cu` has the same constant.
pub const PAGE_TOKENS: usize = 16;

/// The keys and the values of some tokens, each as `[tokens, kv_heads, channels]`.
#[derive(Debug)]
pub struct KeysAndValues {
    pub keys: Tensor,
    pub values: Tensor,
}

/// Where a page holds one layer's keys, or its values. They are `[kv_heads, PAGE_TOKENS, channels]`, so that a head's
/// rows are contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// In bytes from the start of the page, and a multiple of 16.
    pub offset: usize,
    /// A floating-point type or E4M3. Rows of E4M3 are followed by an E8M0 scale for each. Those are powers of two, so
    /// that the scaled codes are exact in the model's dtype, and gathering rounds nothing.
    pub dtype: DType,
    pub kv_heads: usize,
    pub channels: usize,
}

impl Region {
    pub fn has_scales(self) -> bool {
        self.dtype == DType::E4M3
    }

    pub fn row_bytes(self) -> usize {
        self.channels * self.dtype.size()
    }

    /// The bytes of one head's rows for the tokens at `slots` of a page.
    pub fn rows(self, kv_head: usize, slots: &Range<usize>) -> Range<usize> {
        let start_of = |slot: usize| self.offset + (kv_head * PAGE_TOKENS + slot) * self.row_bytes();
        start_of(slots.start)..start_of(slots.end)
    }

    /// The byte that holds a row's scale.
    pub fn scale(self, kv_head: usize, slot: usize) -> usize {
        self.offset + self.kv_heads * PAGE_TOKENS * self.row_bytes() + kv_head * PAGE_TOKENS + slot
    }

    /// Where the next region starts.
    pub fn end(self) -> usize {
        self.offset + self.kv_heads * PAGE_TOKENS * (self.row_bytes() + usize::from(self.has_scales()))
    }
}

/// One layer's part of every page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerRegions {
    pub keys: Region,
    pub values: Region,
}

impl LayerRegions {
    /// For keys and values with the heads and channels of `example`, stored as `dtype` from byte `offset` on.
    pub fn new(example: &KeysAndValues, dtype: DType, offset: usize) -> Self {
        let region = |tensor: &Tensor, offset| Region {
            offset,
            dtype,
            kv_heads: tensor.shape()[1],
            channels: tensor.shape()[2],
        };
        let keys = region(&example.keys, offset);
        Self { keys, values: region(&example.values, keys.end()) }
    }

    pub fn bytes(self) -> Range<usize> {
        self.keys.offset..self.values.end()
    }
}

/// A sequence that takes part in a pass.
#[derive(Debug)]
pub struct PagedSequence {
    /// Its page table, as tensors of bytes. The pages for its new tokens are there, and no other sequence shares them.
    pub pages: Vec<Tensor>,
    /// The tokens before the new ones.
    pub length: usize,
    pub new_tokens: usize,
    /// Where the new tokens start among those of all sequences.
    pub first_row: usize,
    /// Whether the decode kernel attends for it. It then has one new token.
    pub is_decoding: bool,
}

impl PagedSequence {
    pub fn new_length(&self) -> usize {
        self.length + self.new_tokens
    }

    /// The rows of its new tokens among those of all sequences.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.new_tokens
    }
}

/// The page tables of a pass as a GPU reads them. Kernels take every length and address from these and from the tokens'
/// positions, so one graph can replay the steps of any sequences.
#[derive(Clone, Debug)]
pub struct DeviceTables {
    /// The 64-bit addresses of all sequences' pages, end to end, as bytes.
    pub addresses: Tensor,
    /// For each new token, the index among those of its sequence's first page, as `I32`.
    pub first_pages: Tensor,
    /// The rows of the sequences that decode, as `I32`.
    pub decoding_rows: Tensor,
}

/// The tokens of one page that lie in some range of positions.
pub struct PageSpan {
    /// The index in the sequence's page table.
    pub page: usize,
    pub slots: Range<usize>,
    /// How many tokens of the range come before these.
    pub earlier_tokens: usize,
}

/// Cuts a range of positions at the pages' boundaries.
pub fn page_spans(positions: Range<usize>) -> impl Iterator<Item = PageSpan> {
    let first_page = positions.start / PAGE_TOKENS;
    let end_page = if positions.is_empty() { first_page } else { positions.end.div_ceil(PAGE_TOKENS) };
    (first_page..end_page).map(move |page| {
        let page_start = page * PAGE_TOKENS;
        let start = positions.start.max(page_start);
        let end = positions.end.min(page_start + PAGE_TOKENS);
        PageSpan { page, slots: start - page_start..end - page_start, earlier_tokens: start - positions.start }
    })
}
