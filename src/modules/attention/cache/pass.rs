//! Lends sequences to one forward pass: checks the call, finds pages for the new tokens, and commits or undoes it all.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use super::forward::{CachedForward, OTHER_LAYERS, Packing, PageLayout, page_bytes};
use super::{CachedSequence, KvCache, NAME};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::attention::MAX_SEQUENCE_LENGTH;
use crate::kernels::copy;
use crate::kernels::decode::{self, PAGE_TOKENS, PagedSequence};
use crate::modules::AttentionInputs;
use crate::sync::lock;
use crate::tensor::Tensor;
use crate::train::{Batch, Context};

/// A shared page that a sequence has replaced with a copy. It is kept in case the pass fails.
struct ReplacedPage {
    /// The sequence's index in the pass.
    sequence: usize,
    page: Tensor,
}

impl KvCache {
    /// Lends the sequences in `counts` to a pass while `work` runs. They change only if it succeeds.
    pub(super) fn with_lent_sequences<T>(
        &mut self,
        cx: &Context,
        counts: &[(u64, usize)],
        work: impl FnOnce(&Arc<Mutex<CachedForward>>, Packing) -> Result<T>,
    ) -> Result<T> {
        let mut pass = self.lend(cx, counts)?;
        let mut replaced = Vec::new();
        let packing = pass.reserve_pages(cx.device(), &mut replaced).and_then(|()| pass.pack(cx.device()));

        let shared_pass = Arc::new(Mutex::new(pass));
        let output = packing.and_then(|packing| work(&shared_pass, packing));
        let mut pass = std::mem::take(&mut *lock(&shared_pass));

        let result = output.and_then(|output| Ok((output, pass.finish(cx.device())?)));
        match &result {
            Ok((_, layout)) => pass.commit(layout, replaced),
            Err(_) => pass.undo(replaced),
        }
        self.take_back(counts, pass);
        result.map(|(output, _)| output)
    }

    /// Checks the call, and moves the sequences' pages into a pass.
    fn lend(&mut self, cx: &Context, counts: &[(u64, usize)]) -> Result<CachedForward> {
        ensure!(!cx.saves(), State, NAME, "a cache is for inference; use Context::inference");
        self.check_counts(counts)?;
        let layout = self.common_layout(cx.device(), counts)?;

        let mut sequences = Vec::with_capacity(counts.len());
        let mut first_row = 0;
        for &(id, new_tokens) in counts {
            let CachedSequence { pages, length, .. } = self.sequences.remove(&id).unwrap_or_default();
            // The decode kernel sums in another order than the training kernel.
            let is_decoding = new_tokens == 1 && !cx.is_batch_invariant();
            sequences.push(PagedSequence { pages, length, new_tokens, first_row, is_decoding });
            first_row += new_tokens;
        }
        Ok(CachedForward { sequences, layout, is_fp8: self.is_fp8, pool: self.pool, ..CachedForward::default() })
    }

    fn take_back(&mut self, counts: &[(u64, usize)], pass: CachedForward) {
        self.pool = pass.pool;
        for (&(id, _), PagedSequence { pages, length, .. }) in counts.iter().zip(pass.sequences) {
            self.sequences.insert(id, CachedSequence { pages, length, layout: pass.layout.clone() });
        }
    }

    /// Checks that each sequence exists, comes once and stays within the limit on its length.
    fn check_counts(&self, counts: &[(u64, usize)]) -> Result<()> {
        let max_tokens = self.max_tokens;
        let mut seen_ids = HashSet::new();
        let mut token_count = 0;
        for &(id, new_tokens) in counts {
            let old_length = self.length(id)?;
            let new_length = old_length.saturating_add(new_tokens);
            ensure!(seen_ids.insert(id), Config, NAME, "sequence {id} comes twice in one call");
            ensure!(
                new_length <= max_tokens,
                Shape,
                NAME,
                "sequence {id} would grow from {old_length} to {new_length} tokens; the limit is {max_tokens}"
            );
            token_count += new_tokens;
            ensure!(
                token_count <= MAX_SEQUENCE_LENGTH,
                Shape,
                NAME,
                "one call takes at most {MAX_SEQUENCE_LENGTH} tokens"
            );
        }
        Ok(())
    }

    /// The layout of the pages that the sequences have, if any has one. All must be within reach of `device`.
    fn common_layout(&self, device: &Device, counts: &[(u64, usize)]) -> Result<Option<PageLayout>> {
        let mut common = None;
        for (id, _) in counts {
            let CachedSequence { pages, layout, .. } = self.sequence(*id)?;
            let Some(page) = pages.first() else { continue };
            if device.is_gpu() || page.device().is_gpu() {
                page.check_device(NAME, "the sequence", device)?;
            }
            ensure!(*common.get_or_insert(layout) == layout, State, NAME, "{OTHER_LAYERS}");
        }
        Ok(common.cloned().flatten())
    }
}

/// Whether the first new token goes into a page that another sequence has too.
fn must_copy_last_page(sequence: &PagedSequence) -> bool {
    let last_page = sequence.pages.get(sequence.length / PAGE_TOKENS);
    sequence.new_tokens > 0 && last_page.is_some_and(|page| !page.is_unshared())
}

fn missing_pages(sequence: &PagedSequence) -> usize {
    sequence.new_length().div_ceil(PAGE_TOKENS) - sequence.pages.len()
}

impl CachedForward {
    /// Gives each sequence pages of its own for its new tokens, if their size is known.
    fn reserve_pages(&mut self, device: &Device, replaced: &mut Vec<ReplacedPage>) -> Result<()> {
        let needed = |sequence| missing_pages(sequence) + usize::from(must_copy_last_page(sequence));
        let bytes = self.layout.as_deref().map(page_bytes);
        self.pool.check_room(self.sequences.iter().map(needed).sum(), bytes.unwrap_or(0))?;
        let Some(bytes) = bytes else { return Ok(()) };

        for (index, sequence) in self.sequences.iter_mut().enumerate() {
            if must_copy_last_page(sequence) {
                let last_page = &mut sequence.pages[sequence.length / PAGE_TOKENS];
                let page = std::mem::replace(last_page, self.pool.allocate(device, bytes)?);
                let copying = copy::assign(device, last_page.as_slice_mut(), Some(&page));
                replaced.push(ReplacedPage { sequence: index, page });
                copying?;
            }
            for _ in 0..missing_pages(sequence) {
                sequence.pages.push(self.pool.allocate(device, bytes)?);
            }
        }
        Ok(())
    }

    fn pack(&self, device: &Device) -> Result<Packing> {
        let mut cu_seqlens = vec![0];
        let mut positions = Vec::new();
        for sequence in &self.sequences {
            positions.extend(sequence.length as i32..sequence.new_length() as i32);
            cu_seqlens.push(positions.len() as i32);
        }
        let upload = |values: &[i32]| Tensor::from_slice(device, &[values.len()], values);
        let tables = if self.layout.is_some() { decode::upload_tables(device, &self.sequences)? } else { None };
        Ok(Packing { cu_seqlens: upload(&cu_seqlens)?, positions: upload(&positions)?, tables })
    }

    fn commit(&mut self, layout: &PageLayout, replaced: Vec<ReplacedPage>) {
        for sequence in &mut self.sequences {
            sequence.length = sequence.new_length();
        }
        self.layout = Some(Arc::clone(layout));
        self.pool.release(replaced.into_iter().map(|replaced| replaced.page));
        self.pool.page_bytes = Some(page_bytes(layout));
        self.pool.peak_bytes = self.pool.peak_bytes.max(self.pool.bytes);
    }

    /// Gives the sequences the pages that they had. What the pass wrote lies past their lengths, and is never read.
    fn undo(&mut self, replaced: Vec<ReplacedPage>) {
        for sequence in &mut self.sequences {
            self.pool.release(sequence.pages.drain(sequence.length.div_ceil(PAGE_TOKENS)..));
        }
        for ReplacedPage { sequence, page } in replaced {
            let pages = &mut self.sequences[sequence].pages;
            self.pool.release(pages.pop());
            pages.push(page);
        }
    }
}

/// Calls `work` with a context for the packed new tokens, and with attention inputs that lead to the cache.
pub(super) fn run_layers<T>(
    cx: &Context,
    pass: &Arc<Mutex<CachedForward>>,
    packing: Packing,
    work: impl FnOnce(&Context, &AttentionInputs) -> Result<T>,
) -> Result<T> {
    let longest_here = lock(pass).sequences.iter().map(PagedSequence::new_length).max();
    let longest_sequence = longest_here.max(cx.batch().longest_sequence).unwrap_or(0);
    let Packing { cu_seqlens, positions, .. } = &packing;
    let batch = Batch::packed(cu_seqlens).positions(positions).sequence_length(positions.shape()[0]);
    let cx = cx.with_batch(batch.longest_sequence(longest_sequence));
    lock(pass).packing = Some(packing);
    let result = work(&cx, &AttentionInputs { cache: Some(Arc::clone(pass)), ..Default::default() });
    lock(pass).packing = None;
    result
}
