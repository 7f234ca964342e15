//! Tests on the public API alone. They share one binary, which links faster than many.
// Some helpers serve only the slow tests. Clippy runs with those, and so still finds what nothing uses.
#![cfg_attr(not(feature = "slow-tests"), allow(dead_code, unused_imports))]

mod adapters;
mod attention;
mod attention_variants;
mod autograd;
mod bad_input;
#[cfg(feature = "candle-0_11")]
mod candle;
mod casts;
mod checkpoints;
mod common;
mod composition;
mod compression;
mod context_parallel;
mod cross_entropy;
mod data_parallel;
mod dropout;
mod experts;
mod finite_differences;
mod fp4;
mod fp8_attention;
#[cfg(unix)]
#[path = "../fuzz/mod.rs"]
mod fuzz;
#[cfg(unix)]
mod fuzzing;
#[cfg(all(target_os = "linux", feature = "slow-tests"))]
mod gpu;
mod health;
mod health_advice;
mod int16_decoding;
mod internals;
mod invariance;
mod keep_out;
mod layering;
mod layouts;
mod learning;
mod linear;
mod linear_cross_entropy;
mod loss_scaling;
mod machines;
mod memory;
mod misuse;
mod models;
mod norms;
mod operations;
mod ops;
mod optimizer;
mod other_frameworks;
mod overlap;
mod packed_documents;
mod per_call_attention;
mod plan;
mod pool;
mod q4;
mod random_layer;
mod ranks;
mod recompute;
mod release;
mod replicated_heads;
mod ring_attention;
mod routing;
mod scaling;
mod sequences;
mod steps;
mod text;
mod transports;
mod vocabulary_parallel;
