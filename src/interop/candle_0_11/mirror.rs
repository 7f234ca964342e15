//! A parameter and the `Var` that stands for it.

use std::sync::{Arc, Mutex, Weak};

use candle_core::Var;

use super::convert::{export, import};
use super::failed;
use crate::device::Backend;
use crate::error::Result;
use crate::sync::lock;
use crate::train::Parameter;

#[derive(Debug)]
pub(super) struct Mirror {
    pub parameter: Parameter,
    pub var: Var,
    /// The parameter's version when both last held the same values.
    version: Mutex<u64>,
    /// The step of a forward pass that used the parameter and still awaits its backward.
    in_flight: Mutex<Weak<u64>>,
}

impl Mirror {
    pub fn new(parameter: Parameter, device: &candle_core::Device) -> Result<Self> {
        let version = Mutex::new(parameter.version());
        let var = Var::from_tensor(&export(parameter.value()?, device)?).map_err(failed)?;
        Ok(Self { parameter, var, version, in_flight: Mutex::default() })
    }

    /// Synchronises for a forward pass. In a step, the result puts off the next time for as long as it lives, because
    /// a recomputed pass needs the weights' versions to hold until its backward.
    pub fn prepare(&self, step: Option<u64>) -> Result<Option<Arc<u64>>> {
        let mut in_flight = lock(&self.in_flight);
        if let Some(mark) = in_flight.upgrade().filter(|mark| Some(**mark) == step) {
            return Ok(Some(mark));
        }
        self.synchronize()?;
        Ok(step.map(Arc::new).inspect(|mark| *in_flight = Arc::downgrade(mark)))
    }

    /// Gives both the same values. A `Var` does not tell when it was written, so it wins unless the parameter was.
    pub fn synchronize(&self) -> Result<()> {
        let Self { parameter, var, .. } = self;
        let mut version = lock(&self.version);
        if parameter.version() != *version {
            var.set(&export(parameter.value()?, var.device())?).map_err(failed)?;
        } else if parameter.compression().is_none() {
            let values = import(var, parameter.device())?;
            // Writing would drop the weight's cast. On a GPU, comparing would make the host wait.
            let is_same = matches!(parameter.device().backend(), Backend::Cpu(_))
                && values.host::<u8>() == parameter.value()?.host::<u8>();
            if !is_same {
                parameter.set_value(&values)?;
            }
        }
        *version = parameter.version();
        Ok(())
    }
}
