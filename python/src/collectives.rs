//! A `torch.distributed` group as ottava's transport. `ottava/pytorch/_collectives.py` makes the calls.

use std::sync::{Arc, Mutex};

use ottava::comm::{self, Collective, Communicator, Divided, InFlight, Reduction, Transfer};
use ottava::{Cause, DType, Error, Result, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{OrRaise, call_back};
use crate::runtime::{Runtime, lock};

/// A process group.
#[pyclass(frozen, module = "ottava._native")]
pub struct Group {
    /// Python's `Collectives`.
    collectives: Arc<Py<PyAny>>,
    /// One for each device that has used it. Modules that share one update their scales in one collective.
    by_device: Mutex<Vec<DeviceGroup>>,
}

struct DeviceGroup {
    gpu: Option<usize>,
    group: comm::Group,
}

#[pymethods]
impl Group {
    #[new]
    fn new(collectives: Py<PyAny>) -> Self {
        Self { collectives: Arc::new(collectives), by_device: Mutex::default() }
    }
}

impl Group {
    /// The group for tensors on the device of `runtime`.
    pub fn on(&self, runtime: &Runtime) -> PyResult<comm::Group> {
        Python::attach(|py| {
            let mut by_device = lock(py, &self.by_device);
            if let Some(known) = by_device.iter().find(|known| known.gpu == runtime.gpu) {
                return Ok(known.group.clone());
            }
            let communicator = TorchCommunicator {
                rank: self.collectives.getattr(py, "rank")?.extract(py)?,
                size: self.collectives.getattr(py, "size")?.extract(py)?,
                collectives: Arc::clone(&self.collectives),
                runtime: runtime.clone(),
            };
            let group = comm::Group::new("torch.distributed", communicator).or_raise()?;
            by_device.push(DeviceGroup { gpu: runtime.gpu, group: group.clone() });
            Ok(group)
        })
    }
}

struct TorchCommunicator {
    rank: usize,
    size: usize,
    collectives: Arc<Py<PyAny>>,
    runtime: Runtime,
}

/// A collective that has started.
struct Started {
    /// Waits, and returns a list of tensors.
    wait: Py<PyAny>,
    /// Theirs. PyTorch sees FP8 as bytes.
    dtype: DType,
}

impl TorchCommunicator {
    fn start_in_python(&self, py: Python<'_>, signature: &str, collective: &Collective) -> PyResult<Vec<Started>> {
        let collectives = self.collectives.bind(py);
        collectives.call_method1("compare_calls", (signature, self.runtime.gpu))?;
        let share = |tensor: &Tensor| self.runtime.share(py, tensor);
        let started = |wait: Bound<'_, PyAny>, tensor: &Tensor| Started { wait: wait.unbind(), dtype: tensor.dtype() };
        let divided = |method: &str, Divided { tensor, axis, lengths, .. }: &Divided| {
            Ok(started(collectives.call_method1(method, (share(tensor)?, axis, lengths))?, tensor))
        };
        match collective {
            Collective::AllGather(shards) => shards.iter().map(|shard| divided("all_gather", shard)).collect(),
            Collective::ReduceScatter(whole) => Ok(vec![divided("reduce_scatter", whole)?]),
            Collective::AllReduce(tensors, reduction) => {
                let is_max = *reduction == Reduction::Max;
                let reduce =
                    |tensor| Ok(started(collectives.call_method1("all_reduce", (share(tensor)?, is_max))?, tensor));
                tensors.iter().map(reduce).collect()
            }
            Collective::AllToAll(tensors) => {
                let shared: Vec<_> = tensors.iter().map(share).collect::<PyResult<_>>()?;
                Ok(vec![started(collectives.call_method1("all_to_all", (shared,))?, &tensors[self.rank])])
            }
            _ => Err(not_used(signature)).or_raise(),
        }
    }
}

fn not_used(operation: &str) -> Error {
    Error::Communication(Cause::new(operation, "no layer of the PyTorch front end makes this call"))
}

impl Communicator for TorchCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn start(&self, signature: &str, collective: Collective) -> Result<Box<dyn InFlight>> {
        let started = call_back(Error::Communication, |py| self.start_in_python(py, signature, &collective))?;
        let runtime = self.runtime.clone();
        Ok(Box::new(move || {
            call_back(Error::Communication, |py| {
                let mut results = Vec::new();
                for Started { wait, dtype } in started {
                    for tensor in wait.bind(py).call0()?.try_iter()? {
                        results.push(runtime.adopt(&tensor?, dtype)?);
                    }
                }
                Ok(results)
            })
        }))
    }

    fn exchange(&self, signature: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        call_back(Error::Communication, |py| {
            let arguments = (signature, PyBytes::new(py, message), self.runtime.gpu);
            self.collectives.bind(py).call_method1("exchange", arguments)?.extract()
        })
    }

    fn transfer(&self, signature: &str, _: Transfer) -> Result<Box<dyn InFlight>> {
        Err(not_used(signature))
    }

    fn subgroup(&self, _: &[usize]) -> Result<Box<dyn Communicator>> {
        Err(not_used("subgroup"))
    }

    /// The group is the caller's, and outlives an exception. The other ranks learn of a process that ends from PyTorch.
    fn abort(&self, _: &str) {}
}
