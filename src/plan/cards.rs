//! The published figures of common GPUs, and of the links in the systems that they are sold in.

use super::Rates;
use crate::error::Result;
use crate::fp8::Recipe;

/// The share of the peak that whole layers are taken to reach. Megatron's published 14,451 tokens per second for
/// Llama 3 8B in FP8 on an H100 are 38% of it.
const UTILIZATION: f64 = 0.4;
/// Assumed for the smallest collective. Large ones do not feel it.
const NODE_LATENCY: f64 = 10e-6;
const NETWORK_LATENCY: f64 = 30e-6;

/// A GPU in its usual node. Rates are dense peaks, and bandwidths are bytes per second in one direction.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Card {
    /// Such as `h100`.
    pub name: &'static str,
    /// Its memory in bytes.
    pub memory: u64,
    /// FLOP/s in bfloat16.
    pub bf16_flops: f64,
    /// FLOP/s in FP8, if it has such tensor cores.
    pub fp8_flops: Option<f64>,
    /// The GPUs in a node.
    pub node_size: usize,
    /// To the other GPUs of the node, over NVLink or else PCIe.
    pub node_bandwidth: f64,
    /// Its share of the node's network adapters.
    pub network_bandwidth: f64,
    /// To host memory, over PCIe.
    pub host_bandwidth: f64,
}

const H100: Card = Card {
    name: "h100",
    memory: 80_000_000_000,
    bf16_flops: 989e12,
    fp8_flops: Some(1979e12),
    node_size: 8,
    node_bandwidth: 450e9,
    network_bandwidth: 50e9,
    host_bandwidth: 64e9,
};

impl Card {
    /// The SXM forms in DGX systems, and the L40S with one 200 Gb/s adapter for two cards.
    pub const ALL: &[Self] = &[
        Self {
            name: "a100",
            bf16_flops: 312e12,
            fp8_flops: None,
            node_bandwidth: 300e9,
            network_bandwidth: 25e9,
            host_bandwidth: 32e9,
            ..H100
        },
        Self {
            name: "l40s",
            memory: 48_000_000_000,
            bf16_flops: 362e12,
            fp8_flops: Some(733e12),
            node_bandwidth: 32e9,
            network_bandwidth: 12.5e9,
            host_bandwidth: 32e9,
            ..H100
        },
        H100,
        Self { name: "h200", memory: 141_000_000_000, ..H100 },
        Self {
            name: "b200",
            memory: 180_000_000_000,
            bf16_flops: 2250e12,
            fp8_flops: Some(4500e12),
            node_bandwidth: 900e9,
            ..H100
        },
    ];

    /// An estimate of its rates in training under `recipe`. Any recipe is given the FP8 rate, if the card has one.
    pub fn rates(&self, recipe: impl Into<Option<Recipe>>) -> Result<Rates> {
        let peak = recipe.into().and(self.fp8_flops).unwrap_or(self.bf16_flops);
        Rates::new(UTILIZATION * peak)?
            .collectives(NODE_LATENCY, self.node_bandwidth)?
            .node_size(self.node_size)?
            .network(NETWORK_LATENCY, self.network_bandwidth)?
            .host_bandwidth(self.host_bandwidth)
    }
}
