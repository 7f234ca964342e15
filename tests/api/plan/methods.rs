//! Plans with sharding, pipelines, offload and context parallelism, against training runs that follow them.

use ottava::comm::{ContextExchange, Traffic};
use ottava::models::{Architecture, Batches, Example, Methods, Model, Plan, Planner, Trainer, TrainerOptions};
use ottava::optim::{MomentType, Schedule};
use ottava::parallel::{Offload, PipelineSchedule, ShardLevel};
use ottava::plan::{Card, Workload};

use super::layouts::{gpt, llama};
use crate::common::*;

const SEQUENCE: usize = 128;
const SAMPLES: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Case {
    is_llama: bool,
    dtype: DType,
    recipe: Option<Recipe>,
    tensor: usize,
    context: usize,
    exchange: ContextExchange,
    data: usize,
    level: ShardLevel,
    shard_within: Option<usize>,
    pipeline: usize,
    schedule: PipelineSchedule,
    micro_batches: usize,
    moment_type: MomentType,
    is_one_bit: bool,
    is_offloaded: bool,
    /// Whether the budget is the least that will do, so that layers are recomputed.
    is_tight: bool,
}

const PLAIN: Case = Case {
    is_llama: true,
    dtype: DType::F32,
    recipe: None,
    tensor: 1,
    context: 1,
    exchange: ContextExchange::AllToAll,
    data: 1,
    level: ShardLevel::Nothing,
    shard_within: None,
    pipeline: 1,
    schedule: PipelineSchedule::OneForwardOneBackward,
    micro_batches: 1,
    moment_type: MomentType::F32,
    is_one_bit: false,
    is_offloaded: false,
    is_tight: false,
};

/// One rank's peak, and its traffic in a warm step along the tensor, context, data and pipeline axes.
struct Measured {
    stage: usize,
    peak_bytes: u64,
    traffic: [Traffic; 4],
}

impl Case {
    fn architecture(&self) -> Architecture {
        let mut architecture = if self.is_llama { llama() } else { gpt() };
        architecture.layers = 8;
        architecture
    }

    fn plan(&self) -> Plan {
        let workload = Workload::new(SEQUENCE, SAMPLES).dtype(self.dtype).recipe(self.recipe).f32_gradients(true);
        let methods = Methods::default()
            .data_parallel(self.data)
            .shard_level(self.level)
            .shard_within(self.shard_within.unwrap_or(self.data))
            .pipeline(self.pipeline)
            .schedule(self.schedule)
            .context_parallel(self.context)
            .context_exchange(self.exchange)
            .moment_type(self.moment_type)
            .one_bit(self.is_one_bit)
            .offload_optimizer(self.is_offloaded)
            .offload_parameters(self.is_offloaded)
            .offload_activations(self.is_offloaded);
        let planner = Planner::new(workload, self.tensor * self.context * self.data * self.pipeline)
            .samples_per_step(SAMPLES * self.data * self.micro_batches)
            .methods(methods);
        let least = || {
            planner.plans(&self.architecture(), 0).unwrap_err().to_string().rsplit(' ').next().unwrap().parse().unwrap()
        };
        let plans = planner.plans(&self.architecture(), if self.is_tight { least() } else { u64::MAX }).unwrap();
        plans.into_iter().find(|plan| plan.sequence_parallel == (self.tensor > 1)).unwrap()
    }

    /// For the first rank of each stage.
    fn measure(&self, plan: &Plan) -> Vec<Measured> {
        let examples = vec![Example::new((0..SEQUENCE as u32).collect()); SAMPLES * self.data * self.micro_batches];
        let run = |mesh: &Mesh| {
            let offload = Offload::new(mesh.device(), 1 << 30);
            let (parallel, mut sharding, pipeline) = (plan.parallel(mesh)?, plan.sharding(mesh)?, plan.pipeline(mesh)?);
            let mut options =
                TrainerOptions::new(3, Schedule::constant(1e-3)).recipe(self.recipe).moment_type(self.moment_type);
            options = options.data_parallel(mesh.group("data")?);
            if self.is_offloaded {
                sharding = sharding.offloading(&offload);
                options = options.optimizer_offload(offload.clone()).activation_offload(offload);
            }
            if self.is_one_bit {
                options = options.one_bit_warmup(1);
            }
            let model_options = plan.options(mesh)?.sharding(sharding.clone()).pipeline(pipeline.clone());
            let model = Model::new(self.architecture(), mesh.device(), &model_options)?;
            let batches = Batches::new(&examples, examples.len())?.micro_batch_size(SAMPLES);
            let mut readings = Vec::new();
            Trainer::new(&model, options)?.fit(&batches, |_| {
                readings.push([
                    parallel.group().traffic(),
                    parallel.context().traffic(),
                    sharding.traffic(),
                    pipeline.traffic(),
                ]);
            })?;
            let traffic = [0, 1, 2, 3].map(|axis| readings[2][axis] - readings[1][axis]);
            Ok::<_, Error>(Measured {
                stage: pipeline.group().rank(),
                peak_bytes: mesh.device().memory().peak as u64,
                traffic,
            })
        };
        let device = ottava::CpuOptions::default().threads(1).build().unwrap();
        let mut measured = Mesh::run(&device, &plan.axes(), run).unwrap();
        measured.dedup_by_key(|rank| rank.stage);
        measured
    }
}

#[test]
fn predicted_traffic_is_exact_and_memory_within_a_twentieth() {
    use PipelineSchedule::{Interleaved, ZeroBubble};
    use ShardLevel::{Gradients, Optimizer, Parameters};

    let [_, delayed, current, block, mxfp8, nvfp4, mxfp4] = every_recipe();
    let bf16 = Case { dtype: DType::BF16, ..PLAIN };
    let cases = [
        Case { data: 4, level: Parameters, ..PLAIN },
        Case { data: 4, level: Parameters, recipe: delayed, is_tight: true, ..bf16 },
        Case { data: 2, level: Parameters, recipe: mxfp8, is_llama: false, micro_batches: 2, ..bf16 },
        Case { data: 2, level: Parameters, recipe: current, tensor: 2, ..PLAIN },
        Case { data: 4, level: Parameters, recipe: block, shard_within: Some(2), ..PLAIN },
        Case { data: 3, level: Optimizer, moment_type: MomentType::Fp8, recipe: delayed, ..bf16 },
        Case { data: 2, level: Gradients, moment_type: MomentType::BF16, is_llama: false, ..PLAIN },
        Case { data: 2, is_one_bit: true, ..PLAIN },
        Case { is_offloaded: true, ..bf16 },
        Case { pipeline: 3, micro_batches: 4, is_llama: false, ..PLAIN },
        Case { pipeline: 2, micro_batches: 4, schedule: Interleaved(2), recipe: delayed, ..PLAIN },
        Case { pipeline: 3, micro_batches: 4, schedule: ZeroBubble, ..PLAIN },
        Case {
            pipeline: 2,
            micro_batches: 9,
            schedule: ZeroBubble,
            data: 2,
            level: Parameters,
            is_llama: false,
            ..PLAIN
        },
        Case { context: 2, recipe: current, ..PLAIN },
        Case { context: 4, exchange: ContextExchange::Ring, recipe: delayed, micro_batches: 2, ..PLAIN },
        Case { data: 2, level: Parameters, recipe: nvfp4, tensor: 2, ..bf16 },
        Case { data: 2, level: Parameters, recipe: mxfp4, ..PLAIN },
    ];
    let mut misses = Vec::new();
    for (index, case) in cases.into_iter().enumerate() {
        let plan = case.plan();
        for (stage, measured) in plan.stages.iter().zip(case.measure(&plan)) {
            let ratio = stage.peak_bytes as f64 / measured.peak_bytes as f64;
            println!("case {index}, stage {}: {ratio:.3} of {} bytes", measured.stage, measured.peak_bytes);
            let predicted = [stage.tensor_traffic, stage.context_traffic, stage.data_traffic, stage.pipeline_traffic];
            for (predicted, found) in predicted.into_iter().zip(measured.traffic).filter(|(a, b)| a != b) {
                misses.push(format!("case {index}: {predicted:?}, but {found:?}"));
            }
            misses.extend((!(0.95..=1.05).contains(&ratio)).then(|| format!("case {index}: {ratio} of the peak")));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn a_slow_network_keeps_the_collectives_of_each_pass_within_a_node() {
    let mut architecture = llama();
    architecture.hidden_size = 4096;
    architecture.intermediate_size = Some(14336);
    architecture.heads = 32;
    architecture.layers = 32;
    architecture.max_positions = 4096;
    let card = Card::ALL.iter().find(|card| card.name == "h100").unwrap();
    let best = |rates| {
        let planner = Planner::new(Workload::new(4096, 1).dtype(DType::BF16), 32).samples_per_step(256).rates(rates);
        let methods = Methods::default().pipeline(1).data_parallel(32).shard_level(ShardLevel::Parameters);
        planner.methods(methods).headroom(0.1).plans(&architecture, card.memory).unwrap().remove(0)
    };
    let rates = card.rates(None).unwrap();
    let slow = best(rates.network(1e-4, 1e9).unwrap());
    assert_eq!(slow.shard_within, 8);
    assert!(slow.seconds > best(rates).seconds && slow.peak_bytes() <= card.memory / 10 * 9);
}
