//! Data-parallel replicas that were built from different seeds.

use crate::common::*;

#[test]
fn replicas_with_different_seeds_are_refused_unless_their_weights_were_made_equal() {
    let run = |mesh: &Mesh| {
        let device = mesh.device();
        let replicas = mesh.group("data")?;
        let builder = TransformerLayer::builder(16, 32, 4).parallel(Parallel::tensor(mesh.group("tensor")?));
        let layer = builder.build(Scope::new(device, u64::from(replicas.rank() == 2)))?;
        let autocast = Autocast::new(device, None)?;
        let mut optimizer = AdamW::new([ParameterGroup::new(&layer)])?.data_parallel(replicas.clone());
        let input = random(device, &[2, 2, 16], 0);

        let before = weights(&layer);
        autocast.step(&layer, |cx| forward_backward(cx, &layer, &input, &input))?;
        assert_refused(optimizer.step(0.1), &["replicas 0 and 2", "weight", "same seed"]);
        assert_identical(&weights(&layer), &before);

        optimizer.clear_gradients();
        for parameter in layer.parameters() {
            parameter.set_value(&replicas.broadcast(&parameter.value()?, 0)?.wait()?)?;
        }
        autocast.step(&layer, |cx| forward_backward(cx, &layer, &input, &input))?;
        optimizer.step(0.1)
    };
    Mesh::run(&cpu(), &[("data", 3), ("tensor", 2)], run).unwrap();
}
