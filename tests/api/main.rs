//! Tests on the public API alone. They share one binary, which links faster than many.

mod adapters;
mod attention;
mod bad_input;
mod casts;
mod collectives;
mod common;
mod composition;
mod compression;
mod dropout;
mod finite_differences;
#[cfg(target_os = "linux")]
mod gpu;
mod learning;
mod linear;
mod machines;
mod memory;
mod models;
mod norms;
mod operations;
mod optimizer;
mod random_layer;
mod ranks;
mod scaling;
mod steps;
