//! The flags of `train` and `finetune` that `plan` takes as given.

use anyhow::{Result, ensure};
use clap::Args;
use ottava::models::Methods;

use crate::flags::{at_least_one, name_of};
use crate::layout_names::{ExchangeName, MomentsName, OffloadName, OptimizerName, PipelineScheduleName, ShardName};

#[derive(Args)]
pub struct MethodFlags {
    /// Copies of the model that share each batch [default: any]
    #[arg(long, value_parser = at_least_one)]
    data_parallel: Option<usize>,
    /// What the copies divide among them [default: the best]
    #[arg(long, ignore_case = true, value_name = "STATE")]
    shard: Option<ShardName>,
    /// Shard only within each run of this many copies [default: all, or those of a node]
    #[arg(long, value_name = "COPIES", value_parser = at_least_one)]
    shard_within: Option<usize>,
    /// Ranks that each hold some of the layers [default: any]
    #[arg(long, value_name = "RANKS", value_parser = at_least_one)]
    pipeline: Option<usize>,
    /// The order of the pipeline's passes [default: 1f1b or zero-bubble]
    #[arg(long, ignore_case = true, value_name = "SCHEDULE")]
    pipeline_schedule: Option<PipelineScheduleName>,
    /// The stages on each rank of an interleaved pipeline [default: 2]
    #[arg(long, value_name = "STAGES", value_parser = clap::value_parser!(u16).range(2..))]
    interleave: Option<u16>,
    /// Ranks that each hold a part of every sequence
    #[arg(long, value_name = "RANKS", default_value_t = 1, value_parser = at_least_one)]
    context_parallel: usize,
    /// How attention reaches the other parts [default: all-to-all if the ranks divide the heads]
    #[arg(long, ignore_case = true, value_name = "EXCHANGE")]
    context_exchange: Option<ExchangeName>,
    /// Overlap sequence parallelism's gathers and reduce-scatters with their GEMMs
    #[arg(long)]
    overlap: bool,
    /// What to keep in host memory between its uses
    #[arg(long, ignore_case = true, value_name = "STATE", num_args = 1.., value_delimiter = ',')]
    offload: Vec<OffloadName>,
    /// The type of AdamW's moments
    #[arg(long, ignore_case = true, value_name = "TYPE", default_value = "float32")]
    moments: MomentsName,
    /// 1-bit Adam is priced as after its warm-up
    #[arg(long, ignore_case = true, default_value = "adamw")]
    optimizer: OptimizerName,
}

impl MethodFlags {
    pub fn methods(&self) -> Result<Methods> {
        let is_interleaved = self.pipeline_schedule == Some(PipelineScheduleName::Interleaved);
        ensure!(self.interleave.is_none() || is_interleaved, "--interleave needs --pipeline-schedule interleaved");
        ensure!(
            self.context_exchange.is_none() || self.context_parallel > 1,
            "--context-exchange needs --context-parallel"
        );
        ensure!(
            self.shard_within.is_none() || self.shard != Some(ShardName::Nothing),
            "--shard-within needs another --shard"
        );
        ensure!(
            self.shard_within.is_none() || self.optimizer != OptimizerName::OnebitAdam,
            "--optimizer onebit-adam needs the whole state on every rank; leave out --shard-within"
        );
        let mut methods = Methods::default()
            .context_parallel(self.context_parallel)
            .overlap(self.overlap)
            .moment_type(self.moments.moment_type())
            .one_bit(self.optimizer == OptimizerName::OnebitAdam)
            .offload_optimizer(self.offload.contains(&OffloadName::Optimizer))
            .offload_parameters(self.offload.contains(&OffloadName::Parameters))
            .offload_activations(self.offload.contains(&OffloadName::Activations));
        methods = self.data_parallel.into_iter().fold(methods, Methods::data_parallel);
        methods = self.shard.map(ShardName::level).into_iter().fold(methods, Methods::shard_level);
        methods = self.shard_within.into_iter().fold(methods, Methods::shard_within);
        methods = self.pipeline.into_iter().fold(methods, Methods::pipeline);
        methods =
            self.context_exchange.map(ExchangeName::exchange).into_iter().fold(methods, Methods::context_exchange);
        let schedule = self.pipeline_schedule.map(|name| name.schedule(self.interleave.map(usize::from)));
        Ok(schedule.into_iter().fold(methods, Methods::schedule))
    }

    pub fn has_overlap(&self) -> bool {
        self.overlap
    }

    /// Those that no plan decides, as they go into its command.
    pub fn as_given(&self) -> Vec<String> {
        let mut words = Vec::new();
        if !self.offload.is_empty() {
            words.extend(["--offload".to_owned(), self.offload.iter().map(name_of).collect::<Vec<_>>().join(",")]);
        }
        if self.moments != MomentsName::Float32 {
            words.extend(["--moments".to_owned(), name_of(&self.moments)]);
        }
        if self.optimizer != OptimizerName::Adamw {
            words.extend(["--optimizer".to_owned(), name_of(&self.optimizer)]);
        }
        words
    }
}
