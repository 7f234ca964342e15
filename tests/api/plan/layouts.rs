//! The planner's layouts of whole models, against training runs that follow them.

use ottava::comm::Traffic;
use ottava::models::{Architecture, Model, Plan, Planner, Positions, Tokens};
use ottava::plan::{Rates, Workload};

use crate::common::*;

const SEQUENCE: usize = 128;
const SAMPLES: usize = 12;

pub fn gpt() -> Architecture {
    let mut gpt = Architecture::default();
    gpt.vocabulary_size = 701;
    gpt.hidden_size = 128;
    gpt.layers = 5;
    gpt.heads = 4;
    gpt.max_positions = SEQUENCE;
    gpt
}

pub fn llama() -> Architecture {
    let mut llama = gpt();
    llama.positions = Positions::Rotary;
    llama.rms_norm = true;
    llama.gated = true;
    llama.tied_head = false;
    llama.intermediate_size = Some(350);
    llama.kv_heads = Some(2);
    llama.qk_norm = true;
    llama.mlp_bias = false;
    llama
}

/// The first rank's peak, and its traffic along the tensor and data axes in a warm step.
fn measure(plan: &Plan, architecture: &Architecture, recipe: Option<Recipe>) -> (u64, [Traffic; 2]) {
    let device = ottava::CpuOptions::default().threads(1).build().unwrap();
    let run = |mesh: &Mesh| {
        let device = mesh.device();
        let groups = [mesh.group("tensor")?, mesh.group("data")?];
        let model = Model::new(architecture.clone(), device, &plan.options(mesh)?)?;
        let autocast = Autocast::new(device, recipe)?.data_parallel(groups[1].clone());
        let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?.data_parallel(groups[1].clone());
        let tokens = Tokens::new(vec![(0..SEQUENCE as u32).collect::<Vec<_>>(); SAMPLES]);
        let mut readings = Vec::new();
        for _ in 0..2 {
            let step = autocast.begin();
            for _ in 0..plan.micro_batches {
                model.learn(&step.context(Batch::default()), &tokens)?;
            }
            step.finish(&model)?;
            optimizer.step(1e-3)?;
            readings.push(groups.each_ref().map(Group::traffic));
        }
        Ok::<_, Error>((device.memory().peak as u64, [0, 1].map(|axis| readings[1][axis] - readings[0][axis])))
    };
    Mesh::run(&device, &plan.axes(), run).unwrap().remove(0)
}

fn min_budget(planner: &Planner, architecture: &Architecture) -> u64 {
    planner.plans(architecture, 0).unwrap_err().to_string().rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn predicted_traffic_is_exact_and_memory_within_a_tenth() {
    let [exact, delayed, current, block, mxfp8, nvfp4, mxfp4] = every_recipe();
    // After the recipe come the tensor- and data-parallel ranks, whether the sequence is sharded, and the budget as a
    // fraction of what the layout needs without recompute.
    let layouts = [
        (gpt(), DType::F32, exact, [1, 1], false, 1.0),
        (llama(), DType::F32, delayed, [1, 1], false, 0.6),
        (gpt(), DType::BF16, delayed, [2, 1], false, 1.0),
        (llama(), DType::F32, block, [2, 1], true, 1.0),
        (gpt(), DType::F32, current, [4, 1], true, 0.85),
        (llama(), DType::BF16, mxfp8, [1, 2], false, 1.0),
        (gpt(), DType::F32, delayed, [2, 2], true, 0.7),
        (llama(), DType::F32, exact, [2, 1], false, 0.75),
        (llama(), DType::BF16, nvfp4, [2, 1], true, 1.0),
        (gpt(), DType::F32, mxfp4, [1, 1], false, 1.0),
    ];
    for (architecture, dtype, recipe, [tensor, data], is_sequence_parallel, budget_fraction) in layouts {
        let planner = Planner::new(Workload::new(SEQUENCE, SAMPLES).dtype(dtype).recipe(recipe), tensor * data);
        let planner = planner.samples_per_step(SAMPLES * data * if tensor == 2 { 2 } else { 1 });
        let plan_within = |budget| {
            let mut plans = planner.plans(&architecture, budget).unwrap().into_iter();
            plans
                .find(|plan| (plan.tensor, plan.data, plan.sequence_parallel) == (tensor, data, is_sequence_parallel))
                .unwrap()
        };
        let plan = plan_within((plan_within(u64::MAX).peak_bytes() as f64 * budget_fraction) as u64);
        let stage = &plan.stages[0];
        let (peak, traffic) = measure(&plan, &architecture, recipe);
        let ratio = plan.peak_bytes() as f64 / peak as f64;
        println!("{tensor} x {data}, {dtype}, {recipe:?}, {:?}: {ratio:.3} of {peak} bytes", stage.recompute);
        assert_eq!(stage.recompute.iter().all(|&choice| choice == Recompute::Nothing), budget_fraction == 1.0);
        assert_eq!([stage.tensor_traffic, stage.data_traffic], traffic);
        assert!((0.9..=1.1).contains(&ratio));
    }
}

#[test]
fn an_impossible_budget_is_an_error_that_gives_the_least() {
    for ranks in [1, 4, 6] {
        let planner = Planner::new(Workload::new(SEQUENCE, 2), ranks);
        let min_bytes = min_budget(&planner, &gpt());
        assert!(planner.plans(&gpt(), min_bytes).unwrap().iter().all(|plan| plan.peak_bytes() == min_bytes));
        assert_refused(planner.plans(&gpt(), min_bytes - 1), &[&format!("the least that would do is {min_bytes}")]);
    }
    let planner = Planner::new(Workload::new(SEQUENCE, 2), 7);
    assert_refused(planner.samples_per_step(2).plans(&gpt(), u64::MAX), &["no layout of 7 ranks divides"]);
    assert_refused(planner.samples_per_step(3).plans(&gpt(), u64::MAX), &["3 sequences", "multiple of the 2"]);
    assert_refused(Planner::new(Workload::new(SEQUENCE + 1, 1), 1).plans(&gpt(), u64::MAX), &["129 tokens"]);
}

#[test]
fn a_pipeline_gives_the_stage_with_the_head_fewer_layers_and_pays_for_its_bubble() {
    let mut architecture = gpt();
    architecture.vocabulary_size = 3300;
    architecture.layers = 6;
    let planner = Planner::new(Workload::new(SEQUENCE, 1), 2).samples_per_step(8).rates(Rates::new(1e9).unwrap());
    let plans = planner.plans(&architecture, u64::MAX).unwrap();
    let pipelined = plans.iter().find(|plan| plan.stages.len() == 2).unwrap();
    assert_eq!([&pipelined.stages[0].layers, &pipelined.stages[1].layers], [&(0..4), &(4..6)]);
    let [first, last] =
        [0, 1].map(|stage| pipelined.stages[stage].cost).map(|cost| cost.forward_flops + cost.backward_flops);
    assert!((pipelined.seconds.unwrap() * 1e9 / (first + last + 7.0 * first.max(last)) - 1.0).abs() < 1e-9);
    assert_eq!(pipelined.stages[0].pipeline_traffic.send.bytes, 8 * 128 * 128 * 4);
    assert!(plans.is_sorted_by_key(|plan| plan.seconds.map(|seconds| seconds as f32)));
    assert!(plans.last() == Some(pipelined));
}
