//! Turning operations and traffic into time.

use crate::comm::{Count, Traffic};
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
    /// `flops` is the rate per second that whole layers reach. Collectives take no time until [`Self::collectives`] is
    /// set.
    pub fn new(flops: f64) -> Result<Self> {
        ensure!(flops >= 1.0 && flops.is_finite(), Config, "Rates", "the rate is {flops} FLOP/s; use at least 1");
        Ok(Self { flops, latency: 0.0, bandwidth: f64::INFINITY })
    }

    /// Sets the seconds that the smallest collective takes, and the bus bandwidth in bytes per second.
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
        // The factors are those of nccl-tests' bus bandwidth: how much of a tensor crosses each link.
        let remote_share = 1.0 - 1.0 / ranks.max(1) as f64;
        let seconds = |count: Count, bus_factor: f64| {
            count.calls as f64 * self.latency + count.bytes as f64 * bus_factor / self.bandwidth
        };
        let communication = seconds(traffic.all_reduce, 2.0 * remote_share)
            + seconds(traffic.all_gather, remote_share)
            + seconds(traffic.reduce_scatter, remote_share)
            + seconds(traffic.all_to_all, remote_share)
            + seconds(traffic.broadcast, 1.0)
            + seconds(traffic.send, 1.0);
        flops / self.flops + communication
    }
}
