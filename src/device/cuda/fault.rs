//! Reporting the bad data that kernels find, such as a token id out of range.
//!
//! A device-side assert would end all use of the context. So a kernel writes the first bad value to a record on the
//! device instead, and the host reports it at its next read.

use bytemuck::{Pod, Zeroable};

use super::Cuda;
use crate::error::{Result, error};

pub(in crate::device) const FAULT_BYTES: usize = size_of::<FaultRecord>();

// The values of `FaultRecord::kind`, as the kernels write them. Any other stands for bad `cu_seqlens`.
const NO_FAULT: i64 = 0;
const BAD_INDEX: i64 = 1;
const BAD_TARGET: i64 = 2;
const BAD_OFFSET: i64 = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FaultRecord {
    kind: i64,
    /// The bad value.
    value: i64,
    /// Its index in its tensor.
    position: i64,
    /// The bound that it had to respect.
    limit: i64,
}

impl Cuda<'_> {
    /// Waits for all work. If a kernel has recorded a fault, it clears the record and returns the fault as an error.
    pub(super) fn check_fault(self) -> Result<()> {
        let mut record = FaultRecord::zeroed();
        self.gpu.download(self.fault_record.address(), bytemuck::bytes_of_mut(&mut record))?;
        let FaultRecord { kind, value, position, limit } = record;
        let cause = match kind {
            NO_FAULT => return Ok(()),
            BAD_INDEX => format!("index {value} at position {position} is out of range; use 0..{limit}"),
            BAD_TARGET => {
                format!("target {value} at position {position} is out of range; use 0..{limit} or ignore_index")
            }
            BAD_OFFSET => format!("offset {value} at position {position} does not fit; offsets rise from 0 to {limit}"),
            _ => format!("cu_seqlens has {value} at position {position}; they must rise from 0 to the {limit} tokens"),
        };
        self.gpu.clear(self.fault_record.address(), FAULT_BYTES)?;
        Err(error!(Data, format!("an earlier kernel on {}", self.device), "{cause}"))
    }
}
