//! The parts of the CUDA driver's API, cuBLASLt, NCCL and NVML that the interpreter answers.
//!
//! Work is done by the time each call returns. Every exported function has the signature and the pointer rules of its
//! namesake in NVIDIA's headers.
//!
//! Each file uses only those before it: `ffi`, `profiler`, `settings`, `removal_trials`, `state`, and then the API in
//! `devices`, `memory`, `streams`, `communicator`, `nccl`, `graphs`, `modules`, `kernels`, `tensor_maps`,
//! `third_party`, `matmul`, `cublaslt`, `nvml`. The exception is `capture`, which is part of the state and holds
//! NCCL's calls.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

mod block_scales;
mod capture;
mod communicator;
mod cublaslt;
mod devices;
mod ffi;
mod graphs;
mod kernels;
mod matmul;
mod memory;
mod modules;
mod nccl;
mod nvml;
mod profiler;
mod removal_trials;
mod settings;
mod state;
mod streams;
mod tensor_maps;
mod third_party;
