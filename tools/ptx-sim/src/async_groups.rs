//! The bookkeeping of `commit_group` and `wait_group`, which `cp.async`, `cp.async.bulk` and wgmma share.

use std::collections::VecDeque;

/// Asynchronous operations that are committed in groups, and waited for from the oldest group on.
pub struct AsyncGroups<T> {
    uncommitted: Vec<T>,
    committed: VecDeque<Vec<T>>,
}

impl<T> Default for AsyncGroups<T> {
    fn default() -> Self {
        Self { uncommitted: Vec::new(), committed: VecDeque::new() }
    }
}

impl<T> AsyncGroups<T> {
    /// Adds an operation to the group that the next commit closes.
    pub fn push(&mut self, operation: T) {
        self.uncommitted.push(operation);
    }

    pub fn commit(&mut self) {
        self.committed.push_back(std::mem::take(&mut self.uncommitted));
    }

    /// Completes all but the newest `max_pending` groups, and returns their operations.
    pub fn wait(&mut self, max_pending: usize) -> impl Iterator<Item = T> {
        let completed_groups = self.committed.len().saturating_sub(max_pending);
        self.committed.drain(..completed_groups).flatten()
    }

    /// Whether every operation has been waited for.
    pub fn is_empty(&self) -> bool {
        self.uncommitted.is_empty() && self.committed.iter().all(Vec::is_empty)
    }
}
