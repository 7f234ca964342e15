use super::Held;
use crate::device::Cpu;
use crate::error::{Result, error};
use crate::kernels::cpu::{Floats, SharedRows, add_to, carve, carved, store};
use crate::tensor::{DType, Tensor};

pub fn check_range(operation: &str, indices: &[i32], rows: usize) -> Result<()> {
    match indices.iter().position(|&index| usize::try_from(index).map_or(true, |index| index >= rows)) {
        Some(at) => {
            Err(error!(Data, operation, "index {} at position {at} is out of range; use 0..{rows}", indices[at]))
        }
        None => Ok(()),
    }
}

impl Held {
    fn row(self, index: i32, rows: usize) -> Option<usize> {
        (index as usize).checked_sub(self.first).filter(|&row| row < rows)
    }
}

pub fn gather(
    cpu: Cpu<'_>,
    operation: &str,
    (table, held): (&Tensor, Held),
    indices: &Tensor,
    output: &mut Tensor,
) -> Result<()> {
    let indices = indices.host::<i32>();
    let length = table.shape().columns() * table.dtype().size();
    check_range(operation, indices, held.all)?;
    cpu.for_each(
        indices.len() * length / 16,
        output.host_mut::<u8>()?.chunks_mut(length.max(1)).zip(indices),
        |(to, &index)| match held.row(index, table.shape().rows()) {
            Some(row) => to.copy_from_slice(&table.host()[row * length..][..length]),
            None => to.fill(0),
        },
    );
    Ok(())
}

pub fn scatter_add(
    cpu: Cpu<'_>,
    operation: &str,
    (table, held): (&mut Tensor, Held),
    indices: &Tensor,
    rows: &Tensor,
) -> Result<()> {
    let isa = cpu.isa;
    let indices = indices.host::<i32>();
    let columns = table.shape().columns();
    check_range(operation, indices, held.all)?;
    let mut order = Tensor::empty(cpu.device, &[indices.len(), 2], DType::I32)?;
    let order = order.host_mut::<u64>()?;
    (0..).zip(&mut *order).for_each(|(row, slot)| *slot = row);
    order.sort_unstable_by_key(|&row| (indices[row as usize], row));
    let groups = order.chunk_by(|&a, &b| indices[a as usize] == indices[b as usize]);
    let height = table.shape().rows();
    let table = SharedRows::new(table)?;
    cpu.for_each_with_scratch(rows.shape().elements(), carved(&[columns; 2]), groups, |group, scratch| {
        let Some(line) = held.row(indices[group[0] as usize], height) else { return };
        let [sum, room] = carve(scratch, [columns; 2]);
        sum.fill(0.0);
        for &row in group {
            add_to(isa, sum, Floats::of(isa, rows).get(row as usize * columns, room));
        }
        // SAFETY: each group has an index of its own, and so a row of its own.
        let target = unsafe { table.run(line * columns, columns) };
        add_to(isa, sum, Floats::new(isa, table.dtype, target).get(0, room));
        store(isa, table.dtype, sum, target);
    })
}
