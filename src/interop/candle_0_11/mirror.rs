//! A parameter and the `Var` that stands for it.

use std::sync::Mutex;

use candle_core::{Result, Var};

use super::{from_candle, to_candle};
use crate::device::Backend;
use crate::sync::lock;
use crate::train::Parameter;

#[derive(Debug)]
pub(super) struct Mirror {
    pub parameter: Parameter,
    pub var: Var,
    /// The parameter's version when both last held the same values.
    version: Mutex<u64>,
}

impl Mirror {
    pub fn new(parameter: Parameter, device: &candle_core::Device) -> Result<Self> {
        let version = Mutex::new(parameter.version());
        Ok(Self { var: Var::from_tensor(&to_candle(parameter.value()?, device)?)?, parameter, version })
    }

    /// Gives both the same values. A `Var` does not tell when it was written, so it wins unless the parameter was.
    pub fn synchronize(&self) -> Result<()> {
        let (Self { parameter, var, .. }, mut version) = (self, lock(&self.version));
        if parameter.version() != *version {
            var.set(&to_candle(parameter.value()?, var.device())?)?;
        } else if parameter.compression().is_none() {
            let values = from_candle(var, parameter.device())?;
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
