//! Counts the pages of a KV cache, and keeps them within its limits.
//!
//! A page is one tensor of bytes, which holds its tokens' keys and values in all layers. So it has a tensor's reference
//! count, and the device's memory pool is its free list: the cache itself holds no page that is not in use.

use super::NAME;
use crate::device::{Device, Lifetime};
use crate::error::{Result, ensure};
use crate::kernels::decode::PAGE_TOKENS;
use crate::tensor::{DType, Tensor};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PagePool {
    pub max_pages: Option<usize>,
    pub max_bytes: Option<usize>,
    /// The pages in use. A shared one counts once.
    pub pages: usize,
    pub bytes: usize,
    /// The most that was in use after any pass.
    pub peak_bytes: usize,
    /// The size of a page in the last pass. It is not known before the layers have run.
    pub page_bytes: Option<usize>,
}

impl PagePool {
    /// Fails unless the limits allow `pages` more pages of `page_bytes` each.
    pub fn check_room(&self, pages: usize, page_bytes: usize) -> Result<()> {
        const ADVICE: &str = "free a sequence, or raise the limit";
        if let Some(max_pages) = self.max_pages {
            ensure!(
                pages <= max_pages.saturating_sub(self.pages),
                Memory,
                NAME,
                "out of pages: the call needs {pages} more, of {PAGE_TOKENS} tokens each, and {} of the limit of \
                 {max_pages} are in use; {ADVICE}",
                self.pages
            );
        }
        if let Some(max_bytes) = self.max_bytes {
            let bytes = pages.saturating_mul(page_bytes);
            ensure!(
                bytes <= max_bytes.saturating_sub(self.bytes),
                Memory,
                NAME,
                "out of pages: the call needs at least {bytes} more bytes, and {} of the limit of {max_bytes} are in \
                 use; {ADVICE}",
                self.bytes
            );
        }
        Ok(())
    }

    /// A page with arbitrary contents.
    pub fn allocate(&mut self, device: &Device, page_bytes: usize) -> Result<Tensor> {
        let page = Tensor::empty_for(device, &[page_bytes], DType::U8, Lifetime::Long)?;
        self.pages += 1;
        self.bytes += page_bytes;
        Ok(page)
    }

    /// Drops one reference to each of `pages`.
    pub fn release(&mut self, pages: impl IntoIterator<Item = Tensor>) {
        for page in pages {
            if page.is_unshared() {
                self.pages -= 1;
                self.bytes -= page.byte_len();
            }
        }
    }
}
