//! Work on a GPU that is recorded once, and then launched whole on new inputs.

use crate::device::{Backend, Device, Recording};
use crate::error::{Result, ensure, error};
use crate::tensor::Tensor;

const NAME: &str = "graph capture";

pub struct Captured {
    recording: Recording,
    /// The graph's own. No one else sees them change, since values are copied in and out.
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

/// Where a GPU's tensor is, or zero for none.
pub fn place_of(tensor: Option<&Tensor>) -> u64 {
    tensor.map_or(0, Tensor::address)
}

impl Captured {
    /// Records `work` on tensors like `inputs`, and runs nothing.
    pub fn new(
        device: &Device,
        inputs: &[Tensor],
        work: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        let Backend::Cuda(cuda) = device.backend() else { return Err(error!(Device, NAME, "{device} is no GPU")) };
        let like = |tensor: &Tensor| Tensor::empty(device, tensor.shape(), tensor.dtype());
        let inputs = inputs.iter().map(like).collect::<Result<Vec<_>>>()?;
        let (outputs, recording) = cuda.gpu.capture(|| {
            let mut outputs = work(&inputs)?;
            outputs.iter_mut().try_for_each(|output| {
                output.check_device(NAME, "an output", device).and_then(|()| output.make_unique())
            })?;
            Ok(outputs)
        })?;
        let is_contained = recording.buffers_in_use() <= outputs.len() && inputs.iter().all(Tensor::is_unshared);
        ensure!(
            is_contained,
            State,
            NAME,
            "the work keeps a tensor that each replay would overwrite; return it instead"
        );
        Ok(Self { recording, inputs, outputs })
    }

    pub fn launch(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        for (own, given) in self.inputs.iter_mut().zip(inputs) {
            super::copy::assign(given.device(), own.whole_window(), Some(given))?;
        }
        self.recording.launch()?;
        self.outputs.iter().map(|output| output.copy_to(output.device())).collect()
    }
}
