//! The embedding lookup and its backward pass on the CPU.

use super::TableShard;
use crate::device::Cpu;
use crate::error::{Result, ensure};
use crate::kernels::cpu::{Floats, SharedRows, add_to, scratch_length, split_scratch, store};
use crate::tensor::{DType, Tensor};

/// Fails with the first index that is not in `0..limit`.
pub fn check_range(operation: &str, indices: &[i32], limit: usize) -> Result<()> {
    for (position, &index) in indices.iter().enumerate() {
        let is_valid = usize::try_from(index).is_ok_and(|index| index < limit);
        ensure!(is_valid, Data, operation, "index {index} at position {position} is out of range; use 0..{limit}");
    }
    Ok(())
}

impl TableShard {
    /// The row that `index` names, if it is among this shard's `table_rows`.
    fn table_row(self, index: i32, table_rows: usize) -> Option<usize> {
        (index as usize).checked_sub(self.first_row).filter(|&row| row < table_rows)
    }
}

pub fn gather(
    cpu: Cpu<'_>,
    operation: &str,
    table: &Tensor,
    shard: TableShard,
    indices: &Tensor,
    output: &mut Tensor,
) -> Result<()> {
    let indices = indices.host::<i32>();
    check_range(operation, indices, shard.total_rows)?;
    let row_bytes = table.shape().columns() * table.dtype().size();
    let work = indices.len() * row_bytes / 16;
    let tasks = output.host_mut::<u8>()?.chunks_mut(row_bytes.max(1)).zip(indices);
    cpu.for_each(work, tasks, |(to, &index)| match shard.table_row(index, table.shape().rows()) {
        Some(row) => to.copy_from_slice(&table.host()[row * row_bytes..][..row_bytes]),
        None => to.fill(0),
    });
    Ok(())
}

pub fn scatter_add(
    cpu: Cpu<'_>,
    operation: &str,
    table: &mut Tensor,
    shard: TableShard,
    indices: &Tensor,
    rows: &Tensor,
    padding_row: Option<usize>,
) -> Result<()> {
    let isa = cpu.isa;
    let indices = indices.host::<i32>();
    check_range(operation, indices, shard.total_rows)?;

    // Sorting the tokens by index lets one task sum all that have the same.
    // The list is a tensor, so that its memory comes from the pool.
    let mut sorted_tokens = Tensor::empty(cpu.device, &[indices.len(), 2], DType::I32)?;
    let sorted_tokens = sorted_tokens.host_mut::<u64>()?;
    for (token, entry) in (0..).zip(&mut *sorted_tokens) {
        *entry = token;
    }
    sorted_tokens.sort_unstable_by_key(|&token| (indices[token as usize], token));
    let tasks = sorted_tokens.chunk_by(|&a, &b| indices[a as usize] == indices[b as usize]);

    let table_rows = table.shape().rows();
    let columns = table.shape().columns();
    let table = SharedRows::new(table)?;
    cpu.for_each_with_scratch(rows.shape().elements(), scratch_length(&[columns; 2]), tasks, |tokens, scratch| {
        let Some(table_row) = shard.table_row(indices[tokens[0] as usize], table_rows) else { return };
        if padding_row == Some(table_row) {
            return;
        }
        let [sum, buffer] = split_scratch(scratch, [columns; 2]);
        sum.fill(0.0);
        for &token in tokens {
            add_to(isa, sum, Floats::of(isa, rows).get(token as usize * columns, buffer));
        }
        // SAFETY: each task has an index of its own, and so a row of its own.
        let target = unsafe { table.elements_mut(table_row * columns, columns) };
        add_to(isa, sum, Floats::new(isa, table.dtype, target).get(0, buffer));
        store(isa, table.dtype, sum, target);
    })
}
