//! Converting between a store's whole values and what this rank holds of them, which may be a shard in host memory.

use super::sharding::ShardLevel;
use super::store::{Store, StoreState};
use super::value::Value;
use crate::comm::{Divided, Pending};
use crate::error::Result;
use crate::kernels::copy;
use crate::tensor::Tensor;

impl Store {
    /// What this rank holds of `whole`, where it holds it.
    pub fn hold(&self, whole: Value) -> Result<Value> {
        let group = self.group_at(ShardLevel::Parameters);
        if group.size() == 1 {
            return self.offload(whole);
        }
        let rows = group.shard(self.rows());
        let cut = |tensor: &Tensor| copy::narrow(&self.device, tensor, 0, rows.clone());
        self.offload(match whole.in_memory()? {
            Value::Compressed(matrix) => matrix.rows(rows.clone())?.with_rows(|field| cut(field(&matrix)))?.into(),
            dense => Value::Dense(cut(&dense.into_dense(self.dtype)?)?),
        })
    }

    /// Moves `held` to the host, if the weights are offloaded.
    pub fn offload(&self, held: Value) -> Result<Value> {
        match self.sharding.offload() {
            Some(offload) => held.offloaded(offload),
            None => Ok(held),
        }
    }

    /// The whole values. If they are sharded, all ranks of the shard group must call it.
    pub fn whole_value(&self) -> Result<Value> {
        let held = self.lock().value.clone();
        if self.sharding.gathers_weights() { self.start_gather(held)?.wait() } else { Ok(held) }
    }

    /// Starts to gather the whole values from what each rank has `held`. Codes and scales travel as they are.
    pub fn start_gather(&self, held: Value) -> Result<Pending<Value>> {
        let group = self.group_at(ShardLevel::Parameters);
        let rows = self.rows();
        Ok(match held.in_memory()? {
            Value::Compressed(shard) => {
                let divided =
                    |tensor: &Tensor| Divided { tensor: tensor.clone(), axis: 0, lengths: group.shard_lengths(rows) };
                let fields = group.all_gather_together(vec![divided(&shard.codes), divided(&shard.scales)])?;
                let first_row = group.shard(rows).start;
                fields.map(move |fields| {
                    let [codes, scales] = fields.try_into().expect("the group gives one result for each tensor");
                    Ok(shard.with_all_rows(first_row, codes, scales)?.into())
                })
            }
            dense => group.all_gather(&dense.into_dense(self.dtype)?, 0, rows)?.map(|whole| Ok(Value::Dense(whole))),
        })
    }

    /// Lets `update` change the dense values that this rank holds, on the device.
    pub fn update_held_values(
        &self,
        state: &mut StoreState,
        update: impl FnOnce(&mut Tensor) -> Result<()>,
    ) -> Result<()> {
        update(self.held_values_mut(state)?)?;
        self.offload_held_values(state)
    }

    /// Those values. They stay on the device until [`Self::offload_held_values`].
    pub fn held_values_mut<'a>(&self, state: &'a mut StoreState) -> Result<&'a mut Tensor> {
        if matches!(state.value, Value::Offloaded(_)) {
            // This frees the host's copy, so that the new one takes its place within the budget.
            state.value = state.value.clone().in_memory()?;
        }
        state.value.dense_mut(&self.path)
    }

    pub fn offload_held_values(&self, state: &mut StoreState) -> Result<()> {
        if self.sharding.offload().is_some() && !matches!(state.value, Value::Offloaded(_)) {
            state.value = self.offload(state.value.clone())?;
        }
        Ok(())
    }
}
