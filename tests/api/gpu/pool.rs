//! The GPU's memory pool, which the other tests turn off so that the interpreter sees each tensor's bounds.

use ottava::comm::Reduction;

use super::{interpreter_log_of, on_gpu_with_pool};
use crate::common::*;
use crate::pool::assert_follows_peak;

/// A norm, an LM head and a loss in training. A whole model would take the interpreter too long.
fn train(gpu: &Device, lengths: impl IntoIterator<Item = usize>) -> Result<()> {
    let scope = Scope::new(gpu, 0);
    let model = (RmsNorm::builder(4).build(scope.at("norm"))?, Linear::builder(4, 128).build(scope.at("head"))?);
    let autocast = Autocast::new(gpu, None)?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?;
    for length in lengths {
        autocast.step(&model, |cx| {
            let (logits, saved) = model.forward(cx, &full(gpu, &[length, 4], 0.5))?;
            model.backward(cx, saved, &ops::scale(&logits, 0.5)?)
        })?;
        optimizer.step(1e-3)?;
        assert_follows_peak(gpu);
    }
    Ok(())
}

#[test]
fn over_300_steps_of_random_lengths_the_pool_follows_the_peak() {
    on_gpu_with_pool(|gpu| {
        let mut rng = Rng::with_seed(0);
        train(gpu, [32].into_iter().chain((0..300).map(|_| rng.usize(2..=64))))
    });
}

#[test]
fn a_warm_step_after_other_lengths_neither_allocates_nor_waits() {
    const WARM_STEPS: usize = 3;
    let Some(log) = interpreter_log_of("sm_89", &[("OTTAVA_NO_POOL", "")], |gpu| {
        train(gpu, [32, 5, 50, 64, 20].into_iter().chain([40; 3 + WARM_STEPS]))
    }) else {
        return;
    };
    // Each step updates three parameters.
    let (warm_start, _) = log.rmatch_indices("\"update\"").nth(3 * WARM_STEPS).unwrap();
    let warm_steps = &log[warm_start..];
    assert!(!warm_steps.contains("allocate") && !warm_steps.contains("synchronize"), "{warm_steps}");
}

#[test]
fn a_graph_keeps_its_blocks_while_other_lengths_come_and_go() {
    on_gpu_with_pool(|gpu| {
        let mlp = LayerNormMlp::builder(8, 16).build(Scope::new(gpu, 0))?;
        let cx = Context::inference(gpu, None)?;
        let mut graph = Graph::inference(&cx, &mlp, |cx, inputs| Ok(vec![mlp.forward(cx, &inputs[0])?.0]));
        let mut rng = Rng::with_seed(0);
        for step in 0..20 {
            let bystanders = [(); 8].map(|()| full(gpu, &[rng.usize(1..100 * (step + 1))], 7.0));
            let input = [random(gpu, &[16, 8], step as u64)];
            assert_identical(&graph.run(&input)?, &[mlp.forward(&cx, &input[0])?.0]);
            assert!(bystanders.iter().flat_map(values).all(|value| value == 7.0));
            if step % 5 == 4 {
                gpu.release_cached_memory();
            }
        }
        assert!(graph.replays() >= 18);

        let reserved_with_graph = gpu.memory().reserved;
        drop(graph);
        gpu.release_cached_memory();
        assert!(gpu.memory().reserved < reserved_with_graph);
        Ok(())
    });
}

/// The interpreter fails a kernel that touches what a collective may still be using on its own stream.
#[test]
fn a_collective_may_use_the_block_between_those_of_a_kernel() {
    on_gpu_with_pool(|gpu| {
        let run = |mesh: &Mesh| {
            let device = mesh.device();
            // This one's memory is divided among `left`, the collective's result and `right`.
            drop(full(device, &[3 * 1024], 0.0));
            let [left, middle, right] = [1.0, 2.0, 3.0].map(|value| full(device, &[1024], value));
            drop(middle);
            let pending = mesh.group("all")?.all_reduce(&left, Reduction::Sum)?;
            let local_sum = ops::add(&left, &right)?;
            Ok::<_, Error>([values(&local_sum)[0], values(&pending.wait()?)[0]])
        };
        assert_eq!(Mesh::run(gpu, &[("all", 2)], run)?, [[4.0, 2.0]; 2]);
        Ok(())
    });
}

#[test]
fn replicated_key_value_heads_train_as_on_the_cpu() {
    on_gpu_with_pool(|gpu| {
        let run = |mesh: &Mesh| {
            let device = mesh.device();
            let parallel = Parallel::sequence(mesh.group("tensor")?);
            let builder = MultiheadAttention::builder(16, 2).gqa_groups(1).parallel(parallel);
            let attention = builder.build(Scope::new(device, 0))?;
            let x = random(device, &[3, 1, 16], mesh.rank() as u64);
            train_step(&Autocast::new(device, None)?, &attention, &x, &x);
            Ok::<_, Error>([gradients(&attention), vec![ottava::optim::gradient_norm(&attention)?]].concat())
        };
        let [found, expected] = [gpu, &cpu()].map(|device| Mesh::run(device, &[("tensor", 2)], run).unwrap().remove(1));
        assert_all_close(&found, &expected, 2e-5, "one head on two ranks");
        Ok(())
    });
}
