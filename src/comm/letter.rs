//! What one rank's host sends another's, and its form as bytes.

use serde::{Deserialize, Serialize};

use crate::device::Device;
use crate::error::{Result, error};
use crate::tensor::{DType, Shape, Tensor};

/// Starts a message that gives why its sender failed. That says more than that its call is not the receiver's.
pub const FAILED: &str = "failed: ";

/// Each has its own count of calls, so that pairs of ranks can talk between collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lane {
    Collective,
    Sent,
    /// The receiver has made its call.
    Ready,
    /// The sender has left. The signature holds why, unless it simply ended.
    Farewell,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    /// Tells one group from another.
    pub channel: u64,
    pub lane: Lane,
    pub call: u64,
}

#[derive(Clone)]
pub struct Letter {
    pub address: Address,
    pub signature: String,
    pub message: Vec<u8>,
    cargo: Cargo,
}

#[derive(Clone)]
enum Cargo {
    Shared(Vec<Tensor>),
    /// A frame, with each tensor's type, shape and first byte in it.
    Encoded(Vec<u8>, Vec<(DType, Shape, usize)>),
}

/// A tensor without its values.
#[derive(Serialize, Deserialize)]
pub struct Outline(String, Vec<usize>);

impl Outline {
    pub fn of(tensor: &Tensor) -> Self {
        Self(tensor.dtype().to_string(), tensor.shape().to_vec())
    }

    pub fn read(&self) -> Option<(DType, Shape)> {
        DType::named(&self.0).zip(Shape::new(&self.1).ok())
    }
}

/// A frame is this one's length in four bytes, itself as JSON, the message, and the tensors' bytes.
#[derive(Serialize, Deserialize)]
struct Header {
    address: Address,
    signature: String,
    message_bytes: usize,
    tensors: Vec<Outline>,
}

impl Letter {
    pub fn new(address: Address, signature: &str, message: &[u8], tensors: Vec<Tensor>) -> Self {
        Self { address, signature: signature.to_owned(), message: message.to_vec(), cargo: Cargo::Shared(tensors) }
    }

    pub fn farewell(failure: &str) -> Self {
        Self::new(Address { channel: 0, lane: Lane::Farewell, call: 0 }, failure, &[], Vec::new())
    }

    pub fn tensors(&self, device: &Device) -> Result<Vec<Tensor>> {
        match &self.cargo {
            Cargo::Shared(tensors) => tensors.iter().map(|tensor| tensor.to_device(device)).collect(),
            Cargo::Encoded(frame, tensors) => tensors
                .iter()
                .map(|&(dtype, shape, start)| {
                    Tensor::from_bytes(device, &shape, dtype, &frame[start..][..shape.elements() * dtype.size()])
                })
                .collect(),
        }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let tensors = match &self.cargo {
            Cargo::Shared(tensors) => tensors,
            Cargo::Encoded(frame, _) => return Ok(frame.clone()),
        };
        let header = Header {
            address: self.address,
            signature: self.signature.clone(),
            message_bytes: self.message.len(),
            tensors: tensors.iter().map(Outline::of).collect(),
        };
        let header = serde_json::to_vec(&header).expect("a header is plain data");
        let mut frame = [&(header.len() as u32).to_le_bytes()[..], &header, &self.message].concat();
        let bytes = tensors.iter().map(Tensor::byte_len).sum();
        frame
            .try_reserve_exact(bytes)
            .map_err(|_| error!(Memory, self.signature, "out of memory: no room to send {bytes} bytes"))?;
        tensors.iter().try_for_each(|tensor| tensor.read().map(|bytes| frame.extend_from_slice(&bytes)))?;
        Ok(frame)
    }

    pub fn decode(frame: Vec<u8>) -> Option<Self> {
        let (length, rest) = frame.split_first_chunk()?;
        let (header, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let Header { address, signature, message_bytes, tensors } = serde_json::from_slice(header).ok()?;
        let (message, mut rest) = rest.split_at_checked(message_bytes)?;
        let locate = |outline: &Outline| {
            let (dtype, shape) = outline.read()?;
            let start = frame.len() - rest.len();
            rest = rest.get(shape.elements() * dtype.size()..)?;
            Some((dtype, shape, start))
        };
        let tensors = tensors.iter().map(locate).collect::<Option<_>>()?;
        Some(Self { address, signature, message: message.to_vec(), cargo: Cargo::Encoded(frame, tensors) })
    }
}
