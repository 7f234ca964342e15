//! The time and bandwidth of collectives, by the definitions of nccl-tests.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::comm::Reduction;
use ottava::prelude::*;

use super::distinct;
use super::ranges;
use super::report::{Metric, Results, mean};
use super::timing::{Benchmark, Limit, Measured, Place, Subject, Timing};
use crate::flags::name_of;
use crate::ranks::Shared;

#[derive(Args)]
pub struct CollectivesBench {
    /// The collectives to time, on float32
    #[arg(long, ignore_case = true, num_args = 1.., value_delimiter = ',', default_value = "allreduce")]
    operation: Vec<Operation>,
    /// The size of the first whole tensor
    #[arg(long, default_value = "8", value_parser = ranges::bytes)]
    minbytes: usize,
    /// The size that none exceeds
    #[arg(long, default_value = "64M", value_parser = ranges::bytes)]
    maxbytes: usize,
    /// From one size to the next
    #[arg(long, default_value_t = 2)]
    stepfactor: usize,
    /// Also check every result
    #[arg(long, num_args = 0..=1, default_value = "0", default_missing_value = "1", value_parser = clap::builder::BoolishValueParser::new(), action = clap::ArgAction::Set)]
    check: bool,
    #[command(flatten)]
    timing: Timing,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "lower")]
pub enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    AllToAll,
}

impl Operation {
    /// The collective on this rank's `input`, whose first axis is what gets divided. A gather makes `whole` of those.
    pub fn call(self, group: &Group, input: &Tensor, whole: usize) -> ottava::Result<Tensor> {
        match self {
            Self::AllReduce => group.all_reduce(input, Reduction::Sum)?.wait(),
            Self::AllGather => group.all_gather(input, 0, whole)?.wait(),
            Self::ReduceScatter => group.reduce_scatter(input, 0)?.wait(),
            Self::Broadcast => group.broadcast(input, 0)?.wait(),
            Self::AllToAll => {
                let lengths: Vec<_> = (0..group.size())
                    .map(|rank| ottava::comm::split(input.shape()[0], group.size(), rank).len())
                    .collect();
                ops::concatenate(&group.all_to_all(ops::split(input, 0, &lengths)?)?.wait()?, 0)
            }
        }
    }

    /// What this rank must get if each rank's values are its number plus one.
    fn expected(self, group: &Group, whole: usize) -> Vec<f32> {
        let ranks = group.size();
        let own = group.shard(whole).len();
        let by_rank = |length: &dyn Fn(usize) -> usize| {
            (0..ranks).flat_map(|rank| vec![1.0 + rank as f32; length(rank)]).collect()
        };
        match self {
            Self::AllReduce | Self::ReduceScatter => {
                vec![(ranks * (ranks + 1) / 2) as f32; if self == Self::AllReduce { whole } else { own }]
            }
            Self::Broadcast => vec![1.0; whole],
            Self::AllGather => by_rank(&|rank| ottava::comm::split(whole, ranks, rank).len()),
            Self::AllToAll => by_rank(&|_| own),
        }
    }
}

impl CollectivesBench {
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        let Self { minbytes, maxbytes, stepfactor, .. } = *self;
        ensure!(shared.ranks > 1, "collectives need several ranks; pass --ranks 2, or use a launcher");
        ensure!(
            minbytes >= 4 && minbytes <= maxbytes,
            "--minbytes is {minbytes}; use 4 to the --maxbytes of {maxbytes}"
        );
        ensure!(stepfactor > 1, "--stepfactor is {stepfactor}; use at least 2");
        let sizes = std::iter::successors(Some(minbytes / 4 * 4), |size| {
            size.checked_mul(stepfactor).filter(|&next| next <= maxbytes)
        });
        let cases = distinct(&self.operation)
            .into_iter()
            .flat_map(|operation| sizes.clone().map(move |bytes| (operation, bytes)));
        self.timing.run(self, &cases.collect::<Vec<_>>(), shared)
    }
}

impl Benchmark for CollectivesBench {
    type Case = (Operation, usize);
    const UNIT: &str = "bus GB/s";

    fn title(&self) -> (String, &'static str) {
        ("ottava-collectives".to_owned(), "micro")
    }

    fn name(&self, (operation, bytes): &Self::Case) -> String {
        format!("{}_{bytes}", name_of(operation))
    }

    fn subject<'a>(&'a self, &(operation, bytes): &Self::Case, place: Place<'a>) -> Result<Subject<'a>> {
        let group = place.parallel.group();
        let whole = bytes / 4;
        let length = if operation == Operation::AllGather { group.shard(whole).len() } else { whole };
        let input = Tensor::full(place.mesh.device(), &[length], DType::F32, 1.0 + group.rank() as f32)?;
        let check = || {
            let found = operation.call(group, &input, whole)?.to_f32()?;
            let expected = operation.expected(group, whole);
            let count = found.len().max(expected.len());
            let right = found.iter().zip(&expected).filter(|(a, b)| a == b).count();
            anyhow::Ok((count - right) as f64 / count.max(1) as f64)
        };
        let error_rate = self.check.then(check).transpose()?;
        Ok(Subject { error_rate, ..Subject::new(Limit::None, move || operation.call(group, &input, whole)) })
    }

    fn results(&self, case @ &(operation, bytes): &Self::Case, measured: &Measured, shared: &Shared) -> Results {
        let name = self.name(case);
        let others = 1.0 - 1.0 / shared.ranks as f64;
        let gigabytes = bytes as f64 / 1e9;
        let on_bus = match operation {
            Operation::AllReduce => 2.0 * others,
            Operation::Broadcast => 1.0,
            _ => others,
        };
        let bandwidth = gigabytes / mean(&measured.seconds);
        let metrics = vec![
            Metric::mean_of(format!("{name}_time"), measured.times(1e6)),
            Metric::new(format!("{name}_algbw"), bandwidth),
            Metric::new(format!("{name}_busbw"), on_bus * bandwidth),
        ];
        Results { rate: on_bus * gigabytes / measured.median(), share: None, metrics }
    }
}
