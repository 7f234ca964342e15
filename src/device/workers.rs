//! Sharing a kernel's tasks among a CPU device's threads.

use std::sync::Mutex;

use super::Cpu;
use crate::error::Result;
use crate::sync::lock;

/// Work, in element-wise operations, below which waking a thread costs more than it saves.
const WORK_PER_THREAD: usize = 1 << 13;

impl Cpu<'_> {
    /// How many threads `work` element-wise operations are worth.
    pub fn threads_for(self, work: usize) -> usize {
        (work / WORK_PER_THREAD).clamp(1, self.device.threads())
    }

    /// Runs every task once, in any order and on any thread. `work` is their total in element-wise operations.
    pub fn for_each<T>(self, work: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
        self.distribute(self.threads_for(work), tasks, |_, task| run(task));
    }

    /// Like [`Self::for_each`], and lends each task `floats` of aligned scratch memory with arbitrary contents.
    pub fn for_each_with_scratch<T>(
        self,
        work: usize,
        floats: usize,
        tasks: impl Iterator<Item = T> + Send,
        run: impl Fn(T, &mut [f32]) + Sync,
    ) -> Result<()> {
        let threads = self.threads_for(work).min(tasks.size_hint().1.unwrap_or(usize::MAX)).max(1);
        let allocate = |_| self.device.allocate(floats.saturating_mul(size_of::<f32>())).map(Mutex::new);
        let scratch = (0..threads).map(allocate).collect::<Result<Vec<_>>>()?;
        self.distribute(threads, tasks, |thread, task| {
            run(task, bytemuck::cast_slice_mut(lock(&scratch[thread]).host_mut()))
        });
        Ok(())
    }

    fn distribute<T>(self, threads: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(usize, T) + Sync) {
        let threads = threads.min(tasks.size_hint().1.unwrap_or(usize::MAX));
        let queue = Mutex::new(tasks);
        let next = || lock(&queue).next();
        self.team.run(threads, &|thread| {
            while let Some(task) = next() {
                run(thread, task);
            }
        });
    }
}
