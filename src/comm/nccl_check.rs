//! Trying NCCL on one GPU. A group of one rank never calls it, so this is the only way to do that without a second.

use super::MeshOptions;
use super::nccl::{bytes, floats};
use crate::device::nccl::{self, Call, Clique};
use crate::device::{Backend, Device};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Tensor};

const NAME: &str = "NCCL";
const ELEMENTS: usize = 1000;

/// Runs each of the calls that ottava makes of NCCL on a communicator of one rank, which must return its input.
pub fn check_nccl(device: &Device) -> Result<()> {
    let Backend::Cuda(cuda) = device.backend() else {
        return Err(error!(Device, NAME, "it needs a GPU, but the device is {device}"));
    };
    let [timeout, _] = MeshOptions::default().limits()?;
    let clique = Clique::new(cuda.gpu, &nccl::unique_id()?, [0, 1], timeout, Box::new(|| None))?;
    let values: Vec<_> = (0..ELEMENTS).map(|index| (index % 251 + 1) as f32).collect();
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let input = Tensor::from_f32(device, &[ELEMENTS], dtype, &values)?;
        let check = |name: &str, calls: &dyn Fn(&Tensor) -> Vec<Call>| {
            let output = Tensor::zeros(device, &[ELEMENTS], dtype)?;
            clique.enqueue(&calls(&output), Box::new([input.clone(), output.clone()]))?.join()?;
            ensure!(output.to_f32()? == values, Communication, NAME, "one rank's {name} of {dtype} changed its input");
            Ok(())
        };
        check("all-gather", &|output| vec![Call::AllGather(bytes(&input), output.address())])?;
        check("reduce-scatter", &|output| vec![Call::ReduceScatter(input.address(), floats(output))])?;
        check("all-reduce", &|output| vec![Call::AllReduce(input.address(), floats(output))])?;
        check("broadcast", &|output| vec![Call::Broadcast(input.address(), bytes(output), 0)])?;
        check("send and receive", &|output| vec![Call::Send(bytes(&input), 0), Call::Receive(bytes(output), 0)])?;
    }
    Ok(())
}
