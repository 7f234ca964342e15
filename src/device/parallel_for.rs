//! The parallel loops that CPU kernels run their tasks in.
//!
//! Each takes the `cost` of all tasks together, counted in element-wise operations, and uses as many of the device's
//! threads as that is worth.

use std::sync::Mutex;

use super::Cpu;
use crate::error::Result;
use crate::sync::lock;

/// Below this many element-wise operations, waking a thread costs more than it saves.
const MIN_COST_PER_THREAD: usize = 1 << 13;

impl Cpu<'_> {
    /// How many threads `cost` element-wise operations are worth.
    pub fn threads_for(self, cost: usize) -> usize {
        (cost / MIN_COST_PER_THREAD).clamp(1, self.device.threads())
    }

    /// Runs every task once, in any order and on any thread.
    pub fn for_each<T>(self, cost: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
        self.run_tasks(self.threads_for(cost), tasks, |_, task| run(task));
    }

    /// Like [`Self::for_each`], and lends each task an aligned workspace of `scratch_floats`, with arbitrary contents.
    pub fn for_each_with_scratch<T>(
        self,
        cost: usize,
        scratch_floats: usize,
        tasks: impl Iterator<Item = T> + Send,
        run: impl Fn(T, &mut [f32]) + Sync,
    ) -> Result<()> {
        let threads = self.threads_for(cost).min(max_task_count(&tasks)).max(1);
        let scratch_bytes = scratch_floats.saturating_mul(size_of::<f32>());
        let allocate = |_| self.device.allocate(scratch_bytes).map(Mutex::new);
        let scratch_per_thread = (0..threads).map(allocate).collect::<Result<Vec<_>>>()?;
        self.run_tasks(threads, tasks, |thread_index, task| {
            let mut scratch = lock(&scratch_per_thread[thread_index]);
            run(task, bytemuck::cast_slice_mut(scratch.host_mut()));
        });
        Ok(())
    }

    /// Up to `threads` threads take tasks from one queue. `run` also gets the index of its thread.
    fn run_tasks<T>(self, threads: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(usize, T) + Sync) {
        let threads = threads.min(max_task_count(&tasks));
        let queue = Mutex::new(tasks);
        // The closure drops the lock before the task runs, which a guard in the loop's condition would not.
        let next_task = || lock(&queue).next();
        self.thread_pool.run(threads, &|thread_index| {
            while let Some(task) = next_task() {
                run(thread_index, task);
            }
        });
    }
}

fn max_task_count(tasks: &impl Iterator) -> usize {
    let (_, upper_bound) = tasks.size_hint();
    upper_bound.unwrap_or(usize::MAX)
}
