//! The flags of `plan` that describe the ranks' memory and speed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use ottava::plan::{Card, Rates};

use crate::bench::read_metrics;
use crate::flags::{at_least_one, byte_size};
use crate::precision::Numerics;

/// The metrics of `bench collectives` that give the latency and the bandwidth between ranks start with these.
const COLLECTIVE_PREFIXES: [&str; 3] = ["allreduce_", "allgather_", "reducescatter_"];
/// Assumed for the smallest collective, in seconds.
const INFINIBAND_LATENCY: f64 = 30e-6;
const ETHERNET_LATENCY: f64 = 100e-6;

#[derive(Args)]
pub struct HardwareFlags {
    /// Plan for this GPU, with its memory and with step times from its published rates
    #[arg(long, ignore_case = true, value_parser = card_parser())]
    pub card: Option<Card>,
    /// The budget of each rank, such as 80GB [default: the memory of --card, or of the device]
    #[arg(long, alias = "budget", value_name = "SIZE", value_parser = byte_size)]
    memory: Option<u64>,
    /// The share of that to leave free
    #[arg(long, value_name = "PERCENT", default_value_t = 10, value_parser = clap::value_parser!(u8).range(0..=90))]
    pub headroom: u8,
    /// Plan for GPUs from Ada on, whatever this machine has
    #[arg(long)]
    gpu: bool,
    /// The ranks of one machine [default: 8 with --card, or else all]
    #[arg(long, value_name = "RANKS", value_parser = at_least_one)]
    node_size: Option<usize>,
    /// The link between machines [default: that of the card's usual system]
    #[arg(long, ignore_case = true, value_name = "LINK")]
    network: Option<Network>,
    /// Results of `bench layer` or `bench model` on one rank, and of `bench collectives`, which give step times
    #[arg(long, value_name = "FILE", num_args = 1..)]
    bench: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Network {
    /// InfiniBand with 400 Gb/s for each rank
    Ndr,
    /// InfiniBand with 200 Gb/s for each rank
    Hdr,
    /// Ethernet with 100 Gb/s for each machine
    #[value(name = "100gbe")]
    Ethernet100,
    /// Ethernet with 25 Gb/s for each machine
    #[value(name = "25gbe")]
    Ethernet25,
    /// Ethernet with 10 Gb/s for each machine
    #[value(name = "10gbe")]
    Ethernet10,
}

fn card_parser() -> impl TypedValueParser<Value = Card> {
    let named = |name: String| Card::ALL.iter().find(|card| card.name.eq_ignore_ascii_case(&name)).copied();
    PossibleValuesParser::new(Card::ALL.iter().map(|card| card.name))
        .try_map(move |name| named(name).context("no such card"))
}

impl Network {
    fn apply_to(self, rates: Rates, node_size: usize) -> ottava::Result<Rates> {
        let bytes_per_second = |gigabits: f64| gigabits * 1e9 / 8.0;
        let ethernet = |gigabits| rates.network(ETHERNET_LATENCY, bytes_per_second(gigabits) / node_size as f64);
        match self {
            Self::Ndr => rates.network(INFINIBAND_LATENCY, bytes_per_second(400.0)),
            Self::Hdr => rates.network(INFINIBAND_LATENCY, bytes_per_second(200.0)),
            Self::Ethernet100 => ethernet(100.0),
            Self::Ethernet25 => ethernet(25.0),
            Self::Ethernet10 => ethernet(10.0),
        }
    }
}

impl HardwareFlags {
    /// Whether the plan is for GPUs that this machine need not have.
    pub fn names_gpu(&self) -> bool {
        self.gpu || self.card.is_some()
    }

    pub fn budget(&self, device_bytes: usize) -> Result<u64> {
        let given = self.memory.or(self.card.map(|card| card.memory));
        ensure!(!self.gpu || given.is_some(), "--gpu needs --memory, such as 80GB, or a --card");
        Ok(given.unwrap_or(device_bytes as u64))
    }

    pub fn node_size(&self) -> Option<usize> {
        self.node_size.or(self.card.map(|card| card.node_size))
    }

    /// Measured rates come before published ones. Without either, no step has a time.
    pub fn rates(&self, numerics: Numerics, ranks: usize) -> Result<Option<Rates>> {
        let mut rates = match self.card {
            _ if !self.bench.is_empty() => self.measured_rates(numerics, ranks).context("--bench")?,
            Some(card) => card.rates(numerics.recipe)?,
            None => {
                ensure!(
                    self.node_size.is_none() && self.network.is_none(),
                    "--node-size and --network need --card or --bench"
                );
                return Ok(None);
            }
        };
        let Some(node_size) = self.node_size() else {
            ensure!(self.network.is_none(), "--network needs --node-size");
            return Ok(Some(rates));
        };
        match (self.network, self.card) {
            (Some(network), _) => rates = network.apply_to(rates, node_size)?,
            (None, Some(card)) => rates = rates.network(INFINIBAND_LATENCY, card.network_bandwidth)?,
            (None, None) => ensure!(ranks <= node_size, "--node-size needs --network, or a --card"),
        }
        if let Some(card) = self.card {
            rates = rates.host_bandwidth(card.host_bandwidth)?;
        }
        Ok(Some(rates.node_size(node_size)?))
    }

    /// The best FLOP rate, latency and bus bandwidth in the files of `--bench`.
    fn measured_rates(&self, numerics: Numerics, ranks: usize) -> Result<Rates> {
        let mut metrics = BTreeMap::new();
        for path in &self.bench {
            metrics.extend(read_metrics(path)?);
        }

        let flops_metric = format!("{}_train_flops", numerics.precision.metric_prefix());
        let teraflops = matching_values(&metrics, |name| name.ends_with(&flops_metric))
            .reduce(f64::max)
            .with_context(|| format!("no file has {flops_metric}; run `bench layer --json` in this precision"))?;
        let rates = Rates::new(1e12 * teraflops)?;
        if ranks == 1 {
            return Ok(rates);
        }

        let is_collective = |name: &str| COLLECTIVE_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let times = matching_values(&metrics, |name| is_collective(name) && name.ends_with("_time"));
        let bandwidths = matching_values(&metrics, |name| is_collective(name) && name.ends_with("_busbw"));
        let missing = "several ranks need the results of `bench collectives --json` too";
        let microseconds = times.reduce(f64::min).context(missing)?;
        let gigabytes_per_second = bandwidths.reduce(f64::max).context(missing)?;
        Ok(rates.collectives(1e-6 * microseconds, 1e9 * gigabytes_per_second)?)
    }
}

/// The values of the metrics for which `is_wanted` holds. It sees each name without its `BENCHMARK/`.
fn matching_values(metrics: &BTreeMap<String, f64>, is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = f64> {
    metrics.iter().filter(move |(name, _)| name.rsplit('/').next().is_some_and(&is_wanted)).map(|(_, &value)| value)
}
