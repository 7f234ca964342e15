//! What a launch costs.

/// The totals of one launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Instructions, each counted once per warp.
    pub instructions: u64,
    /// The bytes that threads read from and wrote to global memory.
    pub global_bytes: u64,
    /// Global accesses, each counted once per warp.
    pub requests: u64,
    /// The distinct 32-byte sectors of each request, summed.
    pub sectors: u64,
    /// The extra passes that shared-memory accesses took.
    pub bank_conflicts: u64,
    /// Bytes of local memory that threads touched.
    pub local_bytes: u64,
}

/// One warp's access: each active lane with its address.
pub(crate) type Addresses = [(usize, u64)];

impl Counters {
    pub(crate) fn global(&mut self, addresses: &Addresses, bytes: u64) {
        let mut sectors = [0; 32];
        let sectors = &mut sectors[..addresses.len()];
        sectors.iter_mut().zip(addresses).for_each(|(sector, (_, address))| *sector = address / 32);
        sectors.sort_unstable();
        self.global_bytes += bytes;
        self.requests += u64::from(!addresses.is_empty());
        self.sectors += sectors.chunk_by(|a, b| a == b).count() as u64;
    }

    /// Lanes are served in groups that ask for 128 bytes together. Within one, distinct words of a bank take turns.
    pub(crate) fn shared(&mut self, addresses: &Addresses, width: usize) {
        let width = width.max(4);
        for group in addresses.chunk_by(|a, b| a.0 * width / 128 == b.0 * width / 128) {
            let mut turns = [0u8; 32];
            let word = |access: &(usize, u64)| access.1 / width as u64;
            for (index, access) in group.iter().enumerate() {
                let bank = &mut turns[word(access) as usize % (128 / width)];
                *bank += u8::from(*bank == 0 || !group[..index].iter().any(|earlier| word(earlier) == word(access)));
            }
            self.bank_conflicts += u64::from(turns.into_iter().max().unwrap_or(1) - 1);
        }
    }
}
