//! Turning operations and traffic into time.

use crate::comm::Traffic;
use crate::error::{Result, ensure};

/// How fast one rank computes and communicates. The two are taken not to overlap.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Rates {
    flops: f64,
    latency: f64,
    bandwidth: f64,
}

impl Rates {
    /// For `flops` per second, as whole layers reach them, and collectives that take no time.
    pub fn new(flops: f64) -> Result<Self> {
        ensure!(flops >= 1.0 && flops.is_finite(), Config, "Rates", "the rate is {flops} FLOP/s; use at least 1");
        Ok(Self { flops, latency: 0.0, bandwidth: f64::INFINITY })
    }

    /// With the seconds that the smallest collective takes, and the bus bandwidth in bytes per second.
    pub fn collectives(self, latency: f64, bandwidth: f64) -> Result<Self> {
        let is_valid = (0.0..f64::INFINITY).contains(&latency) && bandwidth >= 1.0;
        ensure!(
            is_valid,
            Config,
            "Rates",
            "the latency is {latency} s and the bandwidth {bandwidth} B/s; use at least 0 and 1"
        );
        Ok(Self { latency, bandwidth, ..self })
    }

    /// The seconds for `flops` operations, and for `traffic` in a group of `ranks`.
    pub fn seconds(&self, flops: f64, traffic: &Traffic, ranks: usize) -> f64 {
        let others = 1.0 - 1.0 / ranks.max(1) as f64;
        let kinds = [
            (traffic.all_reduce, 2.0 * others),
            (traffic.all_gather, others),
            (traffic.reduce_scatter, others),
            (traffic.all_to_all, others),
            (traffic.broadcast, 1.0),
            (traffic.send, 1.0),
        ];
        let moving = kinds
            .map(|(count, on_bus)| count.calls as f64 * self.latency + count.bytes as f64 * on_bus / self.bandwidth);
        flops / self.flops + moving.iter().sum::<f64>()
    }
}
