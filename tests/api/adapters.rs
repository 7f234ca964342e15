//! Adapters such as LoRA: layers whose output is added to that of a linear.

use crate::common::*;

/// The path of each adapted linear, and the segment of its output if only one is adapted.
const TARGETS: [(&str, Option<&str>); 5] = [
    ("self_attention.layernorm_qkv", Some("value")),
    ("self_attention.layernorm_qkv", None),
    ("self_attention.proj", None),
    ("layernorm_mlp.fc1", Some("up")),
    ("layernorm_mlp.fc2", None),
];

fn layer_with_loras(device: &Device, parallel: &Parallel, dropout: f32) -> Result<(TransformerLayer, Vec<Lora>)> {
    let builder = TransformerLayer::builder(12, 11, 6).activation(Activation::SwiGlu).parallel_attention_mlp(true);
    let scope = Scope::new(device, 0);
    let layer = builder
        .init(Init::Normal(0.3))
        .output_init(Init::Normal(0.3))
        .parallel(parallel.clone())
        .build(scope.clone())?;
    let attach = |(path, segment)| {
        let lora = Lora::builder(3).alpha(5.0).dropout(dropout).attach(
            &Linear::find(&layer, path)?,
            segment,
            scope.clone(),
        )?;
        // B starts at zero, which would leave A without a gradient.
        lora.b().load(&scaled(&random(device, lora.b().global_shape(), 1), 0.3))?;
        Ok(lora)
    };
    let loras = TARGETS.into_iter().map(attach).collect::<Result<_>>()?;
    Ok((layer, loras))
}

#[test]
fn adapters_with_dropout_give_the_same_results_on_every_rank_layout() {
    for (recipe, tolerance) in [(None, 2e-5), (Some(Recipe::current(Format::Hybrid)), 2e-3)] {
        let run = |device: &Device, parallel: &Parallel| {
            let (layer, _) = layer_with_loras(device, parallel, 0.2)?;
            let cx = Context::inference(device, None)?;
            let [input, grad_output] =
                [2, 3].map(|seed| ops::scatter_sequence(&cx, parallel, &random(device, &[7, 2, 12], seed)).unwrap());
            let results = train_step(&Autocast::new(device, recipe)?, &layer, &input, &grad_output)
                .map(|shard| ops::gather_sequence(&cx, parallel, &shard));
            let gathered =
                layer.parameters().into_iter().map(|parameter| parameter.gather(&parameter.gradient()?.unwrap()));
            results.into_iter().chain(gathered).collect::<Result<Vec<_>>>()
        };
        let expected = run(&cpu(), &Parallel::default()).unwrap();
        for parallelism in Parallelism::BOTH {
            for found in on_ranks(3, parallelism, run).unwrap() {
                // The shortest sums are over the MLP's 11 features.
                assert_all_close(&found, &expected, Tolerance::with_fp8_flips(tolerance, recipe, 11), recipe);
            }
        }
    }
}

#[test]
fn a_loras_gradients_are_those_of_finite_differences() {
    let device = cpu();
    let (layer, loras) = layer_with_loras(&device, &Parallel::default(), 0.2).unwrap();
    let input = random(&device, &[5, 1, 12], 2);
    let grad_output = random(&device, &[5, 1, 12], 3);
    // A new autocast draws the same masks.
    let run = |input: &Tensor| train_step(&Autocast::new(&device, None).unwrap(), &layer, input, &grad_output);
    let [_, grad_input] = run(&input);
    let factors: Vec<_> = loras
        .iter()
        .flat_map(|lora| lora.parameters())
        .map(|parameter| (parameter.gradient().unwrap().unwrap(), parameter))
        .collect();
    let check_slope = |gradient: &Tensor, loss_after: &dyn Fn(&Tensor) -> f64| {
        let direction = scaled(gradient, 0.01 / l2_norm(gradient) as f32);
        let slope = (loss_after(&direction) - loss_after(&scaled(&direction, -1.0))) / 0.02;
        assert!((slope / l2_norm(gradient) - 1.0).abs() < 5e-3, "{slope} and {}", l2_norm(gradient));
    };
    check_slope(&grad_input, &|change| dot(&run(&ops::add(&input, change).unwrap())[0], &grad_output));
    for (gradient, factor) in factors {
        let start = factor.value().unwrap();
        check_slope(&gradient, &|change| {
            factor.set_value(&ops::add(&start, change).unwrap()).unwrap();
            dot(&run(&input)[0], &grad_output)
        });
        factor.set_value(&start).unwrap();
    }
}

#[test]
fn merging_into_compressed_shards_keeps_the_output_and_the_names() {
    Mesh::run(&cpu(), &[("tensor", 2)], |mesh| {
        let device = mesh.device();
        let parallel = Parallel::tensor(mesh.group("tensor")?);
        let (layer, loras) = layer_with_loras(device, &parallel, 0.5)?;
        let input = random(device, &[4, 1, 12], 2);
        for linear in Linear::all_in(&layer) {
            linear.weight().compress(Compression::fp8())?;
        }
        let before = infer(&layer, None, &input);
        let parameters_before = layer.parameters();
        assert!(parameters_before.iter().any(|parameter| parameter.path() == "layernorm_mlp.fc1.up.lora_a"));
        for (lora, (path, _)) in loras.iter().zip(TARGETS) {
            lora.merge(&Linear::find(&layer, path)?)?;
        }
        assert_close(&infer(&layer, None, &input), &before, 5e-6);
        assert!(
            layer
                .parameters()
                .into_iter()
                .eq(parameters_before.into_iter().filter(|parameter| !parameter.path().contains("lora")))
        );
        assert_refused(loras[2].merge(&Linear::find(&layer, TARGETS[2].0)?), &["not attached"]);
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn neither_user_of_a_tied_weight_takes_a_merge() -> Result<()> {
    let scope = Scope::new(&cpu(), 0);
    let lender = Linear::builder(4, 4).build(scope.at("lender"))?;
    let borrower = Linear::builder(4, 4).tied_weight(lender.weight()).build(scope.at("borrower"))?;
    let lenders_lora = Lora::builder(1).attach(&lender, None, scope.clone())?;
    assert_refused(lenders_lora.merge(&lender), &["tied"]);
    assert_refused(Lora::builder(1).attach(&borrower, None, scope.clone())?.merge(&borrower), &["tied"]);
    drop(borrower);
    lenders_lora.merge(&lender)
}

#[test]
fn any_layer_is_an_adapter_and_one_that_does_not_fit_is_refused() {
    let device = cpu();
    let base = linear(&device, 4, 3);
    let mlp = Mlp::builder(4, 5).build(Scope::new(&device, 1)).unwrap();
    let input = random(&device, &[2, 4], 0);
    let plain = infer(&base, None, &input);
    let other = Linear::builder(4, 3).build(Scope::new(&device, 1)).unwrap();
    base.attach(None, other.clone()).unwrap();
    assert_close(&infer(&base, None, &input), &ops::add(&plain, &infer(&other, None, &input)).unwrap(), 1e-6);
    assert_refused(base.attach(None, mlp.clone()), &["already has an adapter"]);
    assert!(base.detach(None) && !base.detach(None));
    assert_refused(base.attach(Some("gate"), mlp.clone()), &["no segment is called \"gate\""]);
    assert_refused(base.attach(None, base.clone()), &["itself"]);
    base.attach(None, mlp).unwrap();
    assert_refused(base.forward(&Context::inference(&device, None).unwrap(), &input), &["adapter's output", "[2, 4]"]);
    assert_refused(Linear::find(&base, "fc9"), &["fc9"]);
}

#[test]
fn a_parallel_block_makes_one_collective_to_sum_its_branches() {
    Mesh::run(&cpu(), &[("tensor", 2)], |mesh| {
        let device = mesh.device();
        let group = mesh.group("tensor")?;
        for parallel in [Parallel::tensor(group.clone()), Parallel::sequence(group.clone())] {
            let layer = TransformerLayer::builder(8, 8, 2)
                .parallel_attention_mlp(true)
                .parallel(parallel)
                .build(Scope::new(device, 0))?;
            let before = group.traffic();
            infer(&layer, None, &full(device, &[2, 1, 8], 1.0));
            let calls = group.traffic() - before;
            assert_eq!(calls.all_reduce.calls + calls.reduce_scatter.calls, 1);
        }
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn a_linear_with_a_tied_weight_adapts_its_own_segments() {
    let device = cpu();
    let scope = Scope::new(&device, 0);
    let owner = Linear::builder(1, 3).init(Init::Constant(0.0)).build(scope.at("owner")).unwrap();
    let builder = Linear::builder(1, 3).segments(&[("first", 1), ("rest", 2)]).tied_weight(owner.weight());
    let tied = builder.build(scope.at("tied")).unwrap();
    for (segment, size, value) in [("first", 1, 2.0), ("rest", 2, 5.0)] {
        let adapter = Linear::builder(1, size).init(Init::Constant(value)).build(scope.at(segment)).unwrap();
        tied.attach(Some(segment), adapter).unwrap();
    }
    assert_eq!(values(&infer(&tied, None, &full(&device, &[1, 1], 1.0))), [2.0, 5.0, 5.0]);
}

#[test]
fn a_refused_lora_takes_no_path() {
    let device = cpu();
    let base = linear(&device, 2, 2);
    let scope = Scope::new(&device, 0);
    base.attach(None, linear(&device, 2, 2)).unwrap();
    assert_refused(Lora::builder(1).attach(&base, None, scope.clone()), &["already has an adapter"]);
    base.detach(None);
    assert_eq!(Lora::builder(1).attach(&base, None, scope).unwrap().a().path(), "lora_a");
}

#[test]
fn a_lora_refuses_what_another_saved() {
    let device = cpu();
    let loras =
        [1, 3].map(|rank| Lora::builder(rank).attach(&linear(&device, 2, 2), None, Scope::new(&device, 0)).unwrap());
    let swapped = Autocast::new(&device, None).unwrap().step(&loras, |cx| {
        let (output, saved) = loras[0].forward(cx, &full(&device, &[1, 2], 1.0))?;
        loras[1].backward(cx, saved, &output)
    });
    assert_refused(swapped, &["another module's"]);
}

/// The adapters' gradients in a layer whose own weights are frozen, so that they compute their inputs again, or not.
pub fn lora_gradients(device: &Device, is_frozen: bool) -> Result<Vec<Tensor>> {
    let (layer, loras) = layer_with_loras(device, &Parallel::default(), 0.2)?;
    perturb_parameters(&layer, 0.1);
    layer.set_frozen(is_frozen);
    loras.set_frozen(false);
    let [input, grad_output] = [2, 3].map(|seed| random(device, &[7, 2, 12], seed));
    let results = train_step(&Autocast::new(device, None)?, &layer, &input, &grad_output);
    Ok([results.to_vec(), gradients(&loras)].concat())
}

#[test]
fn an_input_that_is_computed_again_gives_the_bits_of_a_saved_one() -> Result<()> {
    assert_identical(&lora_gradients(&cpu(), true)?, &lora_gradients(&cpu(), false)?);
    Ok(())
}
