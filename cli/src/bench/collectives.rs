//! `ottava bench collectives`: the time and the bandwidth of collectives, as nccl-tests defines them.

use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum};
use ottava::comm::{self, Reduction};
use ottava::prelude::*;

use super::benchmark::{Benchmark, RankContext, Roofline, TimedStep};
use super::measurement::{CaseResults, Measurement, Metric, mean};
use super::ranges::{parse_bytes, without_duplicates};
use super::timing::TimingFlags;
use crate::flags::name_of;
use crate::runtime::Runtime;

const ELEMENT_BYTES: usize = DType::F32.size();

#[derive(Args)]
pub struct CollectivesBench {
    /// The collectives to time, on float32
    #[arg(long, alias = "operation", ignore_case = true, num_args = 1.., value_delimiter = ',')]
    #[arg(default_value = "all-reduce")]
    collective: Vec<Collective>,
    /// The smallest size of the unsharded tensor
    #[arg(long, value_name = "SIZE", default_value = "8", value_parser = parse_bytes)]
    minbytes: usize,
    /// The largest size of the unsharded tensor
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = parse_bytes)]
    maxbytes: usize,
    /// The factor from one size to the next
    #[arg(long, default_value_t = 2)]
    stepfactor: usize,
    /// Also check every result
    #[arg(long, alias = "check", value_name = "BOOL", num_args = 0..=1)]
    #[arg(default_value = "false", default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), action = ArgAction::Set)]
    correctness: bool,
    #[command(flatten)]
    timing: TimingFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Collective {
    #[value(alias = "allreduce")]
    AllReduce,
    #[value(alias = "allgather")]
    AllGather,
    #[value(alias = "reducescatter")]
    ReduceScatter,
    Broadcast,
    #[value(alias = "alltoall")]
    AllToAll,
}

impl Collective {
    /// How SuperBench spells it in the names of metrics, such as `allreduce`.
    fn metric_prefix(self) -> String {
        name_of(&self).replace('-', "")
    }

    /// Runs the collective along the first axis of this rank's `input`. Only an all-gather reads `gathered_length`,
    /// which is the length of that axis in its output.
    pub fn run(self, group: &Group, input: &Tensor, gathered_length: usize) -> ottava::Result<Tensor> {
        const AXIS: usize = 0;
        const ROOT_RANK: usize = 0;
        match self {
            Self::AllReduce => group.all_reduce(input, Reduction::Sum)?.wait(),
            Self::AllGather => group.all_gather(input, AXIS, gathered_length)?.wait(),
            Self::ReduceScatter => group.reduce_scatter(input, AXIS)?.wait(),
            Self::Broadcast => group.broadcast(input, ROOT_RANK)?.wait(),
            Self::AllToAll => {
                let shard_length = |rank| comm::split(input.shape()[AXIS], group.size(), rank).len();
                let lengths: Vec<_> = (0..group.size()).map(shard_length).collect();
                let received = group.all_to_all(ops::split(input, AXIS, &lengths)?)?.wait()?;
                ops::concatenate(&received, AXIS)
            }
        }
    }

    /// What this rank must receive, if every rank's input is filled with its [`fill_value`].
    fn expected_output(self, group: &Group, unsharded_length: usize) -> Vec<f32> {
        let ranks = group.size();
        let local_length = group.shard(unsharded_length).len();
        let sum_of_values = (ranks * (ranks + 1) / 2) as f32;
        let shard_length = |rank| comm::split(unsharded_length, ranks, rank).len();
        match self {
            Self::AllReduce => vec![sum_of_values; unsharded_length],
            Self::ReduceScatter => vec![sum_of_values; local_length],
            Self::Broadcast => vec![fill_value(0); unsharded_length],
            Self::AllGather => (0..ranks).flat_map(|rank| vec![fill_value(rank); shard_length(rank)]).collect(),
            Self::AllToAll => (0..ranks).flat_map(|rank| vec![fill_value(rank); local_length]).collect(),
        }
    }

    /// The fraction of the output's elements that are wrong, missing or surplus.
    fn error_rate(self, group: &Group, input: &Tensor, unsharded_length: usize) -> Result<f64> {
        let actual = self.run(group, input, unsharded_length)?.to_f32()?;
        let expected = self.expected_output(group, unsharded_length);
        let count = actual.len().max(expected.len());
        let right_count = actual.iter().zip(&expected).filter(|(a, b)| a == b).count();
        Ok((count - right_count) as f64 / count.max(1) as f64)
    }

    /// The ratio of the bus bandwidth to the algorithm bandwidth.
    fn bus_factor(self, ranks: usize) -> f64 {
        let remote_fraction = 1.0 - 1.0 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * remote_fraction,
            Self::Broadcast => 1.0,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => remote_fraction,
        }
    }
}

fn fill_value(rank: usize) -> f32 {
    1.0 + rank as f32
}

pub struct CollectiveCase {
    collective: Collective,
    /// The size of the unsharded tensor.
    bytes: usize,
}

impl CollectivesBench {
    pub fn run(&self, runtime: &Runtime) -> Result<bool> {
        let Self { minbytes, maxbytes, stepfactor, .. } = *self;
        ensure!(runtime.tp_size > 1, "collectives need several ranks; pass --ranks 2, or use a launcher");
        ensure!(
            (ELEMENT_BYTES..=maxbytes).contains(&minbytes),
            "--minbytes is {minbytes}; use {ELEMENT_BYTES} to the --maxbytes of {maxbytes}"
        );
        ensure!(stepfactor > 1, "--stepfactor is {stepfactor}; use at least 2");

        let first_size = minbytes / ELEMENT_BYTES * ELEMENT_BYTES;
        let next_size = |size: &usize| size.checked_mul(stepfactor).filter(|&next| next <= maxbytes);
        let mut cases = Vec::new();
        for collective in without_duplicates(&self.collective) {
            for bytes in std::iter::successors(Some(first_size), next_size) {
                cases.push(CollectiveCase { collective, bytes });
            }
        }
        self.timing.run(self, &cases, runtime)
    }
}

impl Benchmark for CollectivesBench {
    type Case = CollectiveCase;
    const CATEGORY: &str = "micro";
    const UNIT: &str = "bus GB/s";

    fn name(&self) -> String {
        "ottava-collectives".to_owned()
    }

    fn case_name(&self, case: &CollectiveCase) -> String {
        format!("{}_{}", case.collective.metric_prefix(), case.bytes)
    }

    fn build_step<'a>(&'a self, case: &CollectiveCase, rank: RankContext<'a>) -> Result<TimedStep<'a>> {
        let collective = case.collective;
        let group = rank.parallel.group();
        let unsharded_length = case.bytes / ELEMENT_BYTES;
        let input_length =
            if collective == Collective::AllGather { group.shard(unsharded_length).len() } else { unsharded_length };
        let input = Tensor::full(rank.mesh.device(), &[input_length], DType::F32, fill_value(group.rank()))?;

        let error_rate =
            if self.correctness { Some(collective.error_rate(group, &input, unsharded_length)?) } else { None };
        let step = TimedStep::new(Roofline::None, move || collective.run(group, &input, unsharded_length));
        Ok(TimedStep { error_rate, ..step })
    }

    fn results(&self, case: &CollectiveCase, measurement: &Measurement, runtime: &Runtime) -> CaseResults {
        let name = self.case_name(case);
        let gigabytes = case.bytes as f64 / 1e9;
        let bus_factor = case.collective.bus_factor(runtime.tp_size);
        let algorithm_bandwidth = gigabytes / mean(&measurement.step_seconds);
        let metrics = vec![
            Metric::mean_of(format!("{name}_time"), measurement.step_microseconds()),
            Metric::new(format!("{name}_algbw"), algorithm_bandwidth),
            Metric::new(format!("{name}_busbw"), bus_factor * algorithm_bandwidth),
        ];
        CaseResults { rate: bus_factor * gigabytes / measurement.median_seconds(), utilization: None, metrics }
    }
}
