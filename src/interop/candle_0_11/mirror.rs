//! Keeping a parameter and the candle `Var` that stands for it equal.

use std::sync::{Arc, Mutex, Weak};

use candle_core::Var;

use super::candle_error;
use super::convert::{export, import};
use crate::device::Backend;
use crate::error::Result;
use crate::sync::lock;
use crate::train::Parameter;

/// A parameter, and the `Var` that candle trains in its place.
#[derive(Debug)]
pub(super) struct Mirror {
    pub parameter: Parameter,
    pub var: Var,
    /// The parameter's version when both last held the same values.
    synced_version: Mutex<u64>,
    /// Alive while a forward pass that used the parameter awaits its backward.
    in_flight: Mutex<Weak<InFlight>>,
}

/// Marks a parameter as used by a forward pass whose backward has not run.
#[derive(Debug)]
pub(super) struct InFlight {
    step_id: u64,
}

impl Mirror {
    pub fn new(parameter: Parameter, device: &candle_core::Device) -> Result<Self> {
        let synced_version = Mutex::new(parameter.version());
        let var = Var::from_tensor(&export(parameter.value()?, device)?).map_err(candle_error)?;
        Ok(Self { parameter, var, synced_version, in_flight: Mutex::default() })
    }

    /// Synchronises for a forward pass. In a step it returns a mark, and does not synchronise again in that step while
    /// the mark lives, because a recomputed pass needs the weights' versions to hold until its backward.
    pub fn prepare_forward(&self, step_id: Option<u64>) -> Result<Option<Arc<InFlight>>> {
        let mut in_flight = lock(&self.in_flight);
        if let Some(mark) = in_flight.upgrade()
            && Some(mark.step_id) == step_id
        {
            return Ok(Some(mark));
        }
        self.synchronize()?;

        let Some(step_id) = step_id else { return Ok(None) };
        let mark = Arc::new(InFlight { step_id });
        *in_flight = Arc::downgrade(&mark);
        Ok(Some(mark))
    }

    /// Gives both the same values. If the parameter's version has changed, it is copied to the `Var`. Otherwise the
    /// `Var` is copied to the parameter, since candle does not tell whether it has been written.
    pub fn synchronize(&self) -> Result<()> {
        let Self { parameter, var, .. } = self;
        let mut synced_version = lock(&self.synced_version);
        if parameter.version() != *synced_version {
            var.set(&export(parameter.value()?, var.device())?).map_err(candle_error)?;
        } else if parameter.compression().is_none() {
            let values = import(var, parameter.device())?;
            // Writing equal values would needlessly drop the weight's cached FP8 cast. On a GPU they are
            // written anyway, since comparing would make the host wait.
            let is_same = matches!(parameter.device().backend(), Backend::Cpu(_))
                && values.host::<u8>() == parameter.value()?.host::<u8>();
            if !is_same {
                parameter.set_value(&values)?;
            }
        }
        *synced_version = parameter.version();
        Ok(())
    }
}
