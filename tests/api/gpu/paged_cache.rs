//! The paged KV cache and continuous batching on a GPU.

use super::{ONE_GPU, assert_like_cpu, interpreter_log_of, launches, on_gpu};
use crate::common::*;
use crate::models::pages::MixedLayers;
use crate::models::*;

/// Prompts, a fork, and then decoding on both sides of a prompt.
fn mixed_steps(device: &Device, dtype: DType, is_fp8: bool) -> Result<Vec<Tensor>> {
    let layers = MixedLayers::new(device, dtype)?;
    let mut cache = KvCache::new(64)?.with_fp8(is_fp8);
    (0..3).try_for_each(|id| cache.add(id))?;
    let mut outputs = vec![layers.extend(&mut cache, &[(0, &ids(22)), (1, &[7])])?];
    cache.fork(0, 3)?;
    outputs.push(layers.extend(&mut cache, &[(3, &[5]), (1, &[8, 9]), (2, &[]), (0, &[6])])?);
    Ok(outputs)
}

#[test]
fn pages_of_layers_of_any_shape_match_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        for (dtype, is_fp8, tolerance) in
            [(DType::F32, false, 3e-6), (DType::F32, true, 3e-6), (DType::BF16, true, 1e-2)]
        {
            assert_like_cpu(gpu, tolerance, (dtype, is_fp8), |device| mixed_steps(device, dtype, is_fp8));
        }
        Ok(())
    });
}

#[test]
fn a_sink_counts_once_among_splits() {
    on_gpu(ONE_GPU, |gpu| {
        assert_like_cpu(gpu, 3e-6, "splits", |device| {
            let builder = DotProductAttention::builder(2, 8).softmax(ottava::modules::Softmax::OffByOne).alibi(true);
            let attention = builder.build(Scope::new(device, 0))?;
            let cx = Context::inference(device, None)?;
            let mut cache = KvCache::new(512)?.with_fp8(true);
            (0..3).try_for_each(|id| cache.add(id))?;
            let step = |counts: &[(u64, usize)]| {
                let x = random(device, &[counts.iter().map(|&(_, count)| count).sum(), 2, 8], 0);
                cache.extend(&cx, counts, |cx, inputs| Ok(attention.forward(cx, [&x; 3], inputs)?.0))
            };
            [&[(0, 260)][..], &[(1, 2), (0, 1), (2, 1)]].into_iter().map(step).collect()
        });
        Ok(())
    });
}

#[test]
fn any_number_of_sequences_decode_in_one_launch() {
    let Some(log) = interpreter_log_of("sm_89", &[], |gpu| {
        let attention = DotProductAttention::builder(1, 4).build(Scope::new(gpu, 0))?;
        let mut cache = KvCache::new(8)?;
        (0..140).try_for_each(|id| cache.add(id))?;
        let counts: Vec<_> = (0..140).map(|id| (id, if id == 70 { 2 } else { 1 })).collect();
        let x = random(gpu, &[141, 1, 4], 0);
        cache.extend(&Context::inference(gpu, None)?, &counts, |cx, inputs| attention.forward(cx, [&x; 3], inputs))?;
        gpu.synchronize()
    }) else {
        return;
    };
    assert_eq!(["append_to_pages", "attend\"", "gather_from_pages"].map(|kernel| launches(&log, kernel).len()), [1; 3]);
}

#[test]
fn one_graph_serves_the_requests_that_come_and_go() {
    on_gpu(ONE_GPU, |gpu| {
        let events = |device: &Device| {
            let model = load("mistral", device);
            let cache = model.cache()?.with_graphs(true).with_fp8(true);
            let mut engine = Engine::new(&model, &Context::inference(device, None)?, cache)?.max_running(2)?;
            for (length, new_tokens) in [(14, 7), (2, 3), (3, 4)] {
                engine.add(Request::new(ids(length)).max_new_tokens(new_tokens).stop_tokens(&[]))?;
            }
            let mut events = Vec::new();
            while !engine.is_idle() {
                events.extend(engine.step()?);
            }
            Ok::<_, Error>((events, engine.cache().replays()))
        };
        let (found, replays) = events(gpu)?;
        assert_eq!(found, events(&cpu())?.0);
        // Of seven steps, two read prompts and one comes before the capture.
        assert_eq!(replays, 4);
        Ok(())
    });
}
