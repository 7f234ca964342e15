//! The flags that spread a run's state over ranks and host memory.

use anyhow::{Context, Result, ensure};
use clap::Args;
use ottava::comm::Settings;
use ottava::models::TrainerOptions;
use ottava::parallel::{Offload, Pipeline, ShardLevel, Sharding};
use ottava::prelude::{Mesh, Parallel};

use crate::flags::{at_least_one, byte_size, given_or_not, name_of};
use crate::layout_names::{ExchangeName, MomentsName, OffloadName, OptimizerName, PipelineScheduleName, ShardName};
use crate::runtime::{OuterRanks, Runtime};

const DEFAULT_ONEBIT_WARMUP_STEPS: usize = 30;

#[derive(Args)]
pub struct LayoutFlags {
    /// Copies of the model that share each batch
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    data_parallel: usize,
    /// What the copies divide among them. Each choice includes those before it, as in ZeRO 1 to 3
    #[arg(long, ignore_case = true, value_name = "STATE", default_value = "nothing")]
    shard: ShardName,
    /// Shard only within each run of this many copies, such as those of a node [default: all]
    #[arg(long, value_name = "COPIES", value_parser = at_least_one)]
    shard_within: Option<usize>,
    /// Ranks that each hold some of the layers
    #[arg(long, value_name = "RANKS", default_value_t = 1, value_parser = at_least_one)]
    pipeline: usize,
    /// The order of the pipeline's passes
    #[arg(long, ignore_case = true, value_name = "SCHEDULE", default_value = "1f1b")]
    pipeline_schedule: PipelineScheduleName,
    /// The stages on each rank of an interleaved pipeline [default: 2]
    #[arg(long, value_name = "STAGES", value_parser = at_least_one)]
    interleave: Option<usize>,
    /// The number of layers in each stage [default: as even as can be]
    #[arg(long, value_name = "N,N,..", value_delimiter = ',')]
    pipeline_layers: Vec<usize>,
    /// Ranks that each hold a part of every sequence
    #[arg(long, value_name = "RANKS", default_value_t = 1, value_parser = at_least_one)]
    context_parallel: usize,
    /// How attention reaches the other parts. Only all-to-all needs the ranks to divide the heads [default: all-to-all
    /// if they do]
    #[arg(long, ignore_case = true, value_name = "EXCHANGE")]
    context_exchange: Option<ExchangeName>,
    /// Overlap the gathers and reduce-scatters of --sequence-parallel with their GEMMs
    #[arg(long)]
    overlap: bool,
    /// What to keep in host memory between its uses
    #[arg(long, ignore_case = true, value_name = "STATE", num_args = 1.., value_delimiter = ',')]
    offload: Vec<OffloadName>,
    /// The host memory that each rank may offload to. The rest stays on the device [default: its share of half of all]
    #[arg(long, value_name = "SIZE", requires = "offload", value_parser = byte_size)]
    offload_memory: Option<u64>,
    /// The type of AdamW's moments
    #[arg(long, ignore_case = true, value_name = "TYPE", default_value = "float32")]
    moments: MomentsName,
    /// 1-bit Adam sends far less between the copies, for slow links
    #[arg(long, ignore_case = true, default_value = "adamw")]
    optimizer: OptimizerName,
    /// The steps of AdamW before 1-bit Adam compresses [default: 30]
    #[arg(long, value_name = "STEPS", value_parser = at_least_one)]
    onebit_warmup_steps: Option<usize>,
}

/// One rank's part in the layout.
#[derive(Clone, Default)]
pub struct RankLayout {
    pub parallel: Parallel,
    pub sharding: Sharding,
    pub pipeline: Pipeline,
    /// Present if anything is offloaded.
    pub offload: Option<Offload>,
}

impl RankLayout {
    /// What this rank's collectives and sends have moved so far, as [`Traffic`](ottava::comm::Traffic) counts it.
    pub fn bytes_sent(&self) -> u64 {
        let Self { parallel, sharding, pipeline, .. } = self;
        (parallel.group().traffic() + parallel.context().traffic() + sharding.traffic() + pipeline.traffic())
            .total()
            .bytes
    }
}

impl LayoutFlags {
    pub fn outer_ranks(&self) -> OuterRanks {
        OuterRanks { pipeline: self.pipeline, data: self.data_parallel, context: self.context_parallel }
    }

    /// Refuses flags that contradict each other.
    pub fn check(&self, runtime: &Runtime) -> Result<()> {
        let is_sharded = self.shard != ShardName::Nothing;
        let is_one_bit = self.optimizer == OptimizerName::OnebitAdam;
        ensure!(self.shard_within.is_none() || is_sharded, "--shard-within needs --shard");
        ensure!(
            self.interleave.is_none() || self.pipeline_schedule == PipelineScheduleName::Interleaved,
            "--interleave needs --pipeline-schedule interleaved"
        );
        ensure!(!self.overlap || runtime.is_sequence_parallel, "--overlap needs --sequence-parallel");
        ensure!(
            self.onebit_warmup_steps.is_none() || is_one_bit,
            "--onebit-warmup-steps needs --optimizer onebit-adam"
        );
        ensure!(
            !is_one_bit || !is_sharded,
            "--optimizer onebit-adam needs the whole state on every rank; leave out --shard"
        );
        Ok(())
    }

    /// A warning for each flag that has nothing to act on, since its axis has one rank.
    pub fn idle_flags(&self) -> Vec<String> {
        let needs = |is_given: bool, flag: &str, ranks: usize, axis: &str| {
            (is_given && ranks == 1).then(|| format!("warning: {flag} does nothing unless --{axis} is 2 or more"))
        };
        let has_schedule = self.pipeline_schedule != PipelineScheduleName::OneForwardOneBackward;
        let warnings = [
            needs(self.shard != ShardName::Nothing, "--shard", self.data_parallel, "data-parallel"),
            self.shard_within.and_then(|copies| needs(true, "--shard", copies, "shard-within")),
            (self.optimizer == OptimizerName::OnebitAdam && self.data_parallel == 1).then(|| {
                "warning: --optimizer onebit-adam only loses precision unless --data-parallel is 2 or more".to_owned()
            }),
            needs(has_schedule, "--pipeline-schedule", self.pipeline, "pipeline"),
            needs(self.context_exchange.is_some(), "--context-exchange", self.context_parallel, "context-parallel"),
        ];
        warnings.into_iter().flatten().collect()
    }

    /// Whether the passes of one data-parallel copy make collectives with the others.
    pub fn are_copies_in_lockstep(&self) -> bool {
        self.shard.level() >= ShardLevel::Gradients
    }

    /// The flag that needs the host during a step, and so rules out a CUDA graph.
    pub fn flag_against_graphs(&self) -> Option<&'static str> {
        let offloads_in_step = self.offload.iter().any(|&state| state != OffloadName::Optimizer);
        let flags = [
            (self.pipeline > 1, "--pipeline"),
            (self.are_copies_in_lockstep(), "--shard gradients or parameters"),
            (offloads_in_step, "--offload parameters or activations"),
        ];
        flags.into_iter().find(|&(is_given, _)| is_given).map(|(_, flag)| flag)
    }

    /// The least of a model's weights, gradients and moments that one device holds, as a share of them all in f32.
    pub fn least_share_on_device(&self) -> f64 {
        let copies = self.shard_within.unwrap_or(self.data_parallel) as f64;
        let share = |level, offloaded: Option<OffloadName>| match offloaded {
            Some(state) if self.offload.contains(&state) => 0.0,
            _ if self.shard.level() >= level => 1.0 / copies,
            _ => 1.0,
        };
        let moments = if self.moments == MomentsName::Float32 { 2.0 } else { 0.5 };
        let weights = share(ShardLevel::Parameters, Some(OffloadName::Parameters));
        (weights
            + share(ShardLevel::Gradients, None)
            + moments * share(ShardLevel::Optimizer, Some(OffloadName::Optimizer)))
            / 4.0
    }

    /// `parallel` has the tensor-parallel ranks, which divide the model's `kv_heads`. All ranks must call it.
    pub fn for_rank(&self, runtime: &Runtime, mesh: &Mesh, parallel: &Parallel, kv_heads: usize) -> Result<RankLayout> {
        let divides_heads = kv_heads.is_multiple_of(parallel.group().size() * self.context_parallel);
        let default_exchange = if divides_heads { ExchangeName::AllToAll } else { ExchangeName::Ring };
        let exchange = self.context_exchange.unwrap_or(default_exchange).exchange();
        let parallel = parallel.clone().with_context(mesh.group("context")?)?;

        let mut offload = None;
        if !self.offload.is_empty() {
            let budget =
                self.offload_memory.map_or_else(|| runtime.host_memory_per_rank().map(|bytes| bytes / 2), Ok)?;
            offload = Some(Offload::new(mesh.device(), usize::try_from(budget)?));
        }
        let mut sharding = Sharding::new(&mesh.group("data")?, self.shard.level());
        if let Some(copies) = self.shard_within {
            sharding = sharding.within(copies).context("--shard-within")?;
        }
        if let Some(offload) = self.offload_for(OffloadName::Parameters, offload.as_ref()) {
            sharding = sharding.offloading(offload);
        }
        let mut pipeline = Pipeline::new(&mesh.group("pipeline")?, self.pipeline_schedule.schedule(self.interleave))?;
        if !self.pipeline_layers.is_empty() {
            pipeline = pipeline.layer_counts(&self.pipeline_layers).context("--pipeline-layers")?;
        }
        Ok(RankLayout {
            parallel: parallel.with_context_exchange(exchange).with_overlap(self.overlap),
            sharding,
            pipeline,
            offload,
        })
    }

    /// Adds the data-parallel ranks, the optimiser's kind and what it offloads.
    pub fn apply_to(&self, options: TrainerOptions, layout: &RankLayout) -> TrainerOptions {
        let mut options =
            options.data_parallel(layout.sharding.replicas().clone()).moment_type(self.moments.moment_type());
        if let Some(steps) = self.onebit_warmup() {
            options = options.one_bit_warmup(u32::try_from(steps).unwrap_or(u32::MAX));
        }
        if let Some(offload) = self.offload_for(OffloadName::Optimizer, layout.offload.as_ref()) {
            options = options.optimizer_offload(offload.clone());
        }
        if let Some(offload) = self.offload_for(OffloadName::Activations, layout.offload.as_ref()) {
            options = options.activation_offload(offload.clone());
        }
        options
    }

    fn offload_for<'a>(&self, state: OffloadName, offload: Option<&'a Offload>) -> Option<&'a Offload> {
        offload.filter(|_| self.offload.contains(&state))
    }

    fn onebit_warmup(&self) -> Option<usize> {
        let steps = self.onebit_warmup_steps.unwrap_or(DEFAULT_ONEBIT_WARMUP_STEPS);
        (self.optimizer == OptimizerName::OnebitAdam).then_some(steps)
    }

    /// The flags that change the losses by more than rounding, each with its value.
    pub fn loss_settings(&self) -> [(&'static str, String); 3] {
        [
            ("moments", name_of(&self.moments)),
            ("optimizer", name_of(&self.optimizer)),
            ("onebit-warmup-steps", given_or_not(self.onebit_warmup())),
        ]
    }

    /// Adds the other flags that all processes must agree on.
    pub fn add_to(&self, settings: Settings) -> Settings {
        settings
            .with("--shard", name_of(&self.shard))
            .with("--shard-within", given_or_not(self.shard_within))
            .with("--pipeline-schedule", name_of(&self.pipeline_schedule))
            .with("--interleave", given_or_not(self.interleave))
            .with("--pipeline-layers", format_args!("{:?}", self.pipeline_layers))
            .with("--context-exchange", given_or_not(self.context_exchange.as_ref().map(name_of)))
            .with("--overlap", self.overlap)
            .with("--offload parameters", self.offload.contains(&OffloadName::Parameters))
    }
}
