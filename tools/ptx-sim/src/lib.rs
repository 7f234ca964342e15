//! A PTX interpreter for tests. It runs whatever text it is given, and fails on what a GPU would get wrong in silence.
//!
//! Built as a shared library it answers the CUDA driver's API. [`Gpu`] offers the same to Rust.
//!
//! Each module uses only those before it in this order, which is also a good one to read them in:
//!
//! 1. Numbers: `simd`, `minifloat`, `tensor_core`.
//! 2. PTX text: `syntax`, `parser`.
//! 3. The machine and its race detection: `spec`, `registers`, `counters`, `profile`, `vector_clock`, `async_groups`,
//!    `global_memory`, `grid_order`, `shared_memory`, `tensor_map`, `barriers`, `wgmma_tracker`, `block`, `warp`.
//! 4. Compiling: `instructions`, `kernel`.
//! 5. Running: `warp_executor`, `scheduler`, `launch`, `grid_scheduler`, `gpu`.
//! 6. The host's side: `stream_order`, `driver`, `stand_in`.
//!
//! `instructions` and `driver` give the order of their own files.

mod async_groups;
mod barriers;
mod block;
mod block_scaled_core;
mod counters;
mod driver;
mod global_memory;
mod gpu;
mod grid_order;
mod grid_scheduler;
mod instructions;
mod kernel;
mod launch;
mod minifloat;
mod parser;
mod profile;
mod registers;
mod scheduler;
mod shared_memory;
mod simd;
mod spec;
mod stand_in;
mod stream_order;
mod syntax;
mod tensor_core;
mod tensor_map;
mod vector_clock;
mod warp;
mod warp_executor;
mod wgmma_tracker;

pub use counters::Counters;
pub use gpu::Gpu;
pub use kernel::Kernel;
pub use launch::LaunchConfig;
pub use spec::{Fault, GpuSpec};
pub use stand_in::stand_in;
pub use syntax::Module;
pub use tensor_map::TensorMap;
