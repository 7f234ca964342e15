//! Copies of a model that share a batch.

use ottava::comm::Reduction;
use ottava::optim::{Averaging, reduce_gradients};
use ottava::train::Placement;

use crate::common::*;

#[test]
fn two_by_two_ranks_with_unequal_valid_tokens_match_one_on_the_joined_batch() {
    // Of five positions in three samples, the first copy of the model gets eight valid tokens, and the second one.
    let targets = [1, 2, 3, 4, 5, -1, 6, 7, -1, 8, -1, -1, 9, -1, -1];
    let run = |recipe: Option<Recipe>, mesh: &Mesh| {
        let device = mesh.device();
        let data = mesh.group("data")?;
        let parallel = Parallel::sequence(mesh.group("tensor")?);
        let layer = TransformerLayer::builder(16, 32, 2).parallel(parallel.clone()).build(Scope::new(device, 0))?;
        let autocast = Autocast::new(device, recipe)?.data_parallel(data.clone());
        let samples = data.shard(3);
        let mut optimizer = AdamW::new([ParameterGroup::new(&layer).epsilon(1e-2)])?.clipping(0.5)?.data_parallel(data);
        let targets = ops::narrow(&indices(device, &[5, 3], &targets), 1, samples.clone())?;
        let mut norms = Vec::new();
        for step in 0..3 {
            autocast.step(&layer, |cx| {
                let cx = &cx.with_batch(Batch::default().first_sample(samples.start));
                let loss = CrossEntropy::new().ignore_index(-1);
                let input = ops::narrow(&random(device, &[5, 3, 16], step), 1, samples.clone())?;
                let (logits, saved) = layer.forward(cx, &ops::scatter_sequence(cx, &parallel, &input)?)?;
                let (outputs, of_loss) = loss.forward(cx, &logits, &ops::scatter_sequence(cx, &parallel, &targets)?)?;
                layer.backward(cx, saved, &loss.backward(cx, of_loss, &full(device, outputs.loss.shape(), 1.0), None)?)
            })?;
            let valid = targets.to_vec::<i32>()?.into_iter().filter(|&target| target >= 0).count();
            norms.push(optimizer.step_with(0.01, Averaging::Tokens(valid as u64))?);
        }
        Ok::<_, Error>(([norms, weights(&layer)].concat(), histories(&layer)))
    };
    for (recipe, share) in [(None, 2e-5), (Some(delayed()), 0.1)] {
        let (alone, first_inputs) =
            Mesh::run(&cpu(), &[("data", 1), ("tensor", 1)], |mesh| run(recipe, mesh)).unwrap().remove(0);
        let ranks = Mesh::run(&cpu(), &[("data", 2), ("tensor", 2)], |mesh| run(recipe, mesh)).unwrap();
        assert_all_close(&ranks[0].0, &alone, share, recipe);
        // The first operand's oldest amax comes before any rounding.
        assert_eq!(ranks[0].1[0].last(), first_inputs[0].last());
        for (results, histories) in &ranks {
            assert_identical(results, &ranks[0].0);
            assert_eq!(histories, &ranks[0].1);
        }
    }
}

#[test]
fn a_module_that_only_one_copy_ran_gets_its_amax_and_half_its_gradient_on_both() {
    let results = Mesh::run(&cpu(), &[("data", 2)], |mesh| {
        let device = mesh.device();
        let data = mesh.group("data")?;
        let linear = linear(mesh.device(), 4, 4);
        let run =
            |cx: &Context| both_passes(cx, &linear, &full(device, &[2, 4], 3.5), &full(device, &[2, 4], 1.0)).map(drop);
        Autocast::new(device, delayed())?
            .data_parallel(data.clone())
            .step(&linear, |cx| if data.rank() == 1 { run(cx) } else { Ok(()) })?;
        reduce_gradients(&linear, &data, Averaging::Mean)?;
        Ok::<_, Error>((histories(&linear).remove(0), values(&gradients(&linear)[1])))
    });
    assert_eq!(results.unwrap(), vec![(vec![3.5], vec![1.0; 4]); 2]);
}

#[test]
fn gradients_travel_in_buckets() {
    let calls = Mesh::run(&cpu(), &[("data", 2)], |mesh| {
        let device = mesh.device();
        let data = mesh.group("data")?;
        let scope = Scope::new(mesh.device(), 0);
        let sizes = [vec![100; 50], vec![9 << 20, 5 << 20, 7]].concat();
        let build = |&size: &usize| scope.parameter("weight", &[size], Init::Constant(0.0), Placement::default());
        let parameters = sizes.iter().map(build).collect::<Result<Vec<_>>>()?;
        for (index, parameter) in parameters.iter().enumerate() {
            parameter.set_gradient(&full(device, parameter.shape(), (index + 2 * data.rank()) as f32))?;
        }
        reduce_gradients(&parameters, &data, Averaging::Mean)?;
        let calls = data.traffic().all_reduce.calls;
        assert!(
            (1..)
                .zip(gradients(&parameters))
                .all(|(mean, gradient)| values(&gradient).iter().all(|&each| each == mean as f32))
        );
        data.all_reduce(&full(device, &[], calls as f32), Reduction::Max)?.wait()?.to_scalar()
    });
    assert_eq!(calls.unwrap(), [3.0; 2]);
}
