//! Users' own compositions: fused modules rebuilt from their parts, tied weights, and modules of their own.

use ottava::modules::LinearGradients;
use ottava::train::Placement;

use crate::common::*;

#[test]
fn layer_norm_mlp_is_its_parts_bit_for_bit() {
    let check = |device: &Device, parallel: &Parallel, recipe: Option<Recipe>, dtype: DType| {
        let scope = || Scope::new(device, 7).with_dtype(dtype).at("block");
        let fused =
            LayerNormMlp::builder(40, 70).activation(Activation::SwiGlu).parallel(parallel.clone()).build(scope())?;
        let norm = LayerNorm::builder(40).parallel(parallel.clone()).build(scope().prefixed("layer_norm_"))?;
        let fc1 = Linear::builder(40, 140)
            .segments(&[("gate", 70), ("up", 70)])
            .column_parallel(parallel.clone())
            .build(scope().prefixed("fc1_"))?;
        let fc2 = Linear::builder(70, 40).row_parallel(parallel.clone()).build(scope().prefixed("fc2_"))?;
        let parts = (&norm, &fc1, &fc2);
        let autocast = Autocast::new(device, recipe)?;
        let paths = |model: &dyn Module| {
            model.parameters().iter().map(|parameter| parameter.path().to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(paths(&parts), paths(&fused));
        for (seed, uses_epilogue) in [(0, true), (1, false), (2, true), (3, false)] {
            let [input, grad_output] =
                [seed, seed + 9].map(|seed| ops::cast(&random(device, &[19, 2, 40], seed), dtype).unwrap());
            let rebuilt = autocast.step(&parts, |cx| {
                if uses_epilogue {
                    let (normed, norm_saved) = norm.forward_with(cx, &input, &fc1.input_quantizer(cx))?;
                    let (inner, fc1_saved) = fc1.forward_with(
                        cx,
                        normed,
                        Epilogue::default().activation(Activation::SwiGlu).next(fc2.input_quantizer(cx)),
                    )?;
                    let (outer, fc2_saved) = fc2.forward_with(cx, inner.output, Epilogue::default())?;
                    let grad_inner = fc2.backward_with(cx, fc2_saved, LinearGradients::new(&grad_output))?.input;
                    return Ok([
                        outer.output.into_dense()?,
                        norm.backward(cx, norm_saved, &fc1.backward(cx, fc1_saved, &grad_inner)?)?,
                    ]);
                }
                let (normed, norm_saved) = norm.forward(cx, &input)?;
                let (inner, fc1_saved) = fc1.forward(cx, &normed)?;
                let activated = ops::activation(Activation::SwiGlu, &inner, &Quantizer::none())?.into_dense()?;
                let [output, grad_activated] = forward_backward(cx, &fc2, &activated, &grad_output)?;
                let grad_inner = ops::activation_backward(Activation::SwiGlu, &inner, &grad_activated)?;
                Ok([output, norm.backward(cx, norm_saved, &fc1.backward(cx, fc1_saved, &grad_inner)?)?])
            })?;
            assert_identical(&rebuilt, &train_step(&autocast, &fused, &input, &grad_output));
            assert_identical(&gradients(&parts), &gradients(&fused));
            assert_eq!(amax_histories(&parts), amax_histories(&fused));
        }
        Ok(())
    };
    for recipe in every_recipe_to_nearest() {
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            for ranks in [1, 2] {
                on_ranks(ranks, SequenceParallel, |device, parallel| check(device, parallel, recipe, dtype)).unwrap();
            }
        }
    }
}

#[test]
fn a_tied_head_shares_one_parameter_with_its_embedding() {
    let run = |device: &Device, parallel: &Parallel, is_tied: bool| {
        let scope = Scope::new(device, 0);
        let embedding = Embedding::builder(11, 8)
            .init(Init::Normal(1.0))
            .parallel(parallel.clone())
            .build(scope.at("embedding"))?;
        let head = Linear::builder(8, 11).bias(false).replicated(parallel.clone());
        let head = if is_tied { head.tied_weight(embedding.weight()) } else { head }.build(scope.at("head"))?;
        head.weight().set_value(&embedding.weight().value()?)?;
        Autocast::new(device, delayed())?.step(&(&embedding, &head), |cx| {
            let ids = ops::scatter_sequence(cx, parallel, &indices(device, &[5], &[3, 10, 3, 0, 7]))?;
            let (hidden, saved) = embedding.forward(cx, &ids)?;
            let [_, grad_output] = forward_backward(
                cx,
                &head,
                &hidden,
                &ops::scatter_sequence(cx, parallel, &random(device, &[5, 11], 0))?,
            )?;
            embedding.backward(cx, saved, &grad_output)
        })?;
        Ok(gradients(&(&embedding, &head)))
    };
    let untied = run(&cpu(), &Parallel::default(), false).unwrap();
    let sum = [ops::add(&untied[0], &untied[1]).unwrap()];
    for (ranks, parallelism) in [(1, TensorParallel), (2, TensorParallel), (2, SequenceParallel)] {
        assert_all_close(
            &on_ranks(ranks, parallelism, |device, parallel| run(device, parallel, true)).unwrap()[0],
            &sum,
            1e-6,
            ranks,
        );
    }
}

#[test]
fn backward_runs_from_a_static_callback_on_another_thread() {
    let device = cpu();
    let build = || TransformerLayer::builder(16, 32, 2).build(Scope::new(&device, 0)).unwrap();
    let layer = build();
    let input = random(&device, &[5, 2, 16], 0);
    let callback: Box<dyn FnOnce(Tensor) -> Result<Tensor> + Send + 'static> = {
        let step = Autocast::new(&device, delayed()).unwrap().begin();
        let layer = layer.clone();
        let cx = step.context(Batch::default());
        let (_, saved) = layer.forward(&cx, &input).unwrap();
        Box::new(move |grad_output| {
            let grad_input = layer.backward(&cx, saved, &grad_output)?;
            step.finish(&layer)?;
            Ok(grad_input)
        })
    };
    let grad_output = input.clone();
    let found = std::thread::spawn(move || callback(grad_output)).join().unwrap().unwrap();
    let direct = build();
    assert_identical(&[found], &train_step(&Autocast::new(&device, delayed()).unwrap(), &direct, &input, &input)[1..]);
    assert_identical(&gradients(&layer), &gradients(&direct));
    assert_eq!(amax_histories(&layer), amax_histories(&direct));
}

#[test]
fn layers_from_one_scope_start_with_different_weights() {
    let scope = Scope::new(&cpu(), 0);
    let layers =
        [scope.at("a"), scope.at("b"), scope.at("b")].map(|scope| Linear::builder(100, 100).build(scope).unwrap());
    assert_eq!(layers.each_ref().map(|layer| layer.weight().path()), ["a.weight", "b.weight", "b.weight#2"]);
    // The default standard deviation is 0.023, so these have unit variance.
    let weights = layers.map(|layer| scaled(&layer.weight().value().unwrap(), 1.0 / 0.023));
    for (index, weight) in weights.iter().enumerate() {
        approx::assert_abs_diff_eq!(dot(weight, weight) / 1e4, 1.0, epsilon = 0.05);
        approx::assert_abs_diff_eq!(dot(weight, &weights[(index + 1) % 3]) / 1e4, 0.0, epsilon = 0.04);
    }
}

/// Multiplies each feature by a parameter.
struct LayerScale(Parameter);

impl Module for LayerScale {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl Layer for LayerScale {
    type Saved = [Tensor; 2];

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
        let factors = self.0.read(cx)?;
        Ok((ops::multiply(input, &factors)?, [input.clone(), factors]))
    }

    fn backward(&self, cx: &Context, [input, factors]: Self::Saved, grad_output: &Tensor) -> Result<Tensor> {
        let (grad_input, grad_factors) = ops::multiply_backward(&input, &factors, grad_output)?;
        self.0.add_gradient(cx, &grad_factors)?;
        Ok(grad_input)
    }
}

#[test]
fn a_module_of_your_own_is_summed_and_optimised() {
    let results = on_ranks(2, SequenceParallel, |device, parallel| {
        let module = LayerScale(Scope::new(device, 0).parameter(
            "factors",
            &[2],
            Init::Constant(1.0),
            Placement::beside(parallel),
        )?);
        let input = full(device, &[3, 2], 1.0 + parallel.group().rank() as f32);
        train_step(&Autocast::new(device, None)?, &module, &input, &input);
        let grad_output = values(&gradients(&module)[0]);
        AdamW::new([ParameterGroup::new(&module).weight_decay(0.0)])?.step(0.25)?;
        Ok([grad_output, values(&module.0.value()?)])
    });
    for [grad_output, value] in results.unwrap() {
        assert_eq!(grad_output, [15.0; 2]);
        approx::assert_relative_eq!(value[..], [0.75; 2][..], max_relative = 1e-5);
    }
}
