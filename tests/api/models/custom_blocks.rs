//! Models that are made of a user's own blocks.

#[path = "../../../examples/gemma2_block.rs"]
mod example;

use std::any::Any;

use example::Gemma2Block;

use super::families::on_one_rank_and_two;
use super::*;

fn with_own_blocks() -> ModelOptions {
    ModelOptions::default().blocks(Gemma2Block::new)
}

#[test]
fn the_examples_gemma2_block_gives_the_outputs_and_gradients_of_transformers() {
    on_one_rank_and_two(|device, options| {
        let options = options.blocks(Gemma2Block::new);
        assert_family_matches("gemma2", device, &options)?;
        assert_family_matches("gemma2", device, &options.recompute(Recompute::Layer))
    });
}

/// Gemma 2's layer with attention from plain operations, for the two sequences of [`tokens`] on one rank.
struct SpelledOut {
    qkv: LayerNormLinear,
    proj: Linear,
    attention_norm: Norm,
    mlp: LayerNormMlp,
    mlp_norm: Norm,
    /// `[queries, keys]`
    is_visible: Tensor,
}

ottava::impl_module!(SpelledOut { qkv, proj, attention_norm, mlp, mlp_norm, is_visible: _ });

impl SpelledOut {
    fn new(site: BlockSite<'_>) -> Result<Self> {
        let (attention, mlp) = (site.scope.at("self_attention"), site.scope.at("layernorm_mlp"));
        let norm = || RmsNorm::builder(16).epsilon(1e-6).zero_centered_gamma(true);
        let window = if site.index == 0 { 5 } else { 24 };
        let sees = |query: usize, key: usize| key <= query && query - key < window && (query < 19) == (key < 19);
        let is_visible: Vec<_> = (0..24 * 24).map(|index| u8::from(sees(index / 24, index % 24))).collect();
        Ok(Self {
            qkv: LayerNormLinear::builder(16, 48)
                .segments(&[("query", 24), ("key", 12), ("value", 12)])
                .normalization(Normalization::Rms)
                .epsilon(1e-6)
                .zero_centered_gamma(true)
                .bias(false)
                .build(attention.at("layernorm_qkv"))?,
            proj: Linear::builder(24, 16).bias(false).build(attention.at("proj"))?,
            attention_norm: norm().build(attention.at("output_norm"))?,
            mlp: LayerNormMlp::builder(16, 22)
                .activation(Activation::GeGlu)
                .normalization(Normalization::Rms)
                .epsilon(1e-6)
                .zero_centered_gamma(true)
                .bias(false)
                .build(mlp.clone())?,
            mlp_norm: norm().build(mlp.at("output_norm"))?,
            is_visible: Tensor::from_bytes(site.scope.device(), &[24, 24], DType::Bool, &is_visible)?,
        })
    }
}

impl Block for SpelledOut {
    fn forward_on(&self, tape: &Tape, x: &Var, _: &AttentionInputs) -> Result<Var> {
        let [query, key, value] = tape.forward(&self.qkv, x)?.split_heads(6)?.split(1, [4, 2, 2])?;
        // `[key/value heads, query heads of each, tokens, channels]`
        let by_group = |states: Var| {
            let heads = states.shape()[1];
            states.transpose(0, 1)?.reshape(&[2, heads / 2, 24, 6])
        };
        let query = by_group(tape.rope(Rope::new(1e4), &query)?)?;
        let key = by_group(tape.rope(Rope::new(1e4), &key)?)?;
        let scores = query.batched_matmul(key.transpose(2, 3)?)?.scale(3f32.powf(-0.5) / 1.5)?.tanh()?.scale(1.5)?;
        let hidden = full(x.value().device(), &[], f32::NEG_INFINITY);
        let context = scores.where_(&self.is_visible, hidden)?.softmax(3)?.batched_matmul(by_group(value)?)?;
        let context = context.reshape(&[4, 24, 6])?.transpose(0, 1)?.reshape(&[24, 24])?;
        let x = x.add(tape.forward(&self.attention_norm, tape.forward(&self.proj, context)?)?)?;
        x.add(tape.forward(&self.mlp_norm, tape.forward(&self.mlp, &x)?)?)
    }
}

#[test]
fn so_does_one_whose_attention_is_spelled_out() -> Result<()> {
    assert_family_matches("gemma2", &cpu(), &ModelOptions::default().blocks(SpelledOut::new))
}

#[test]
fn own_blocks_keep_generation_adapters_and_export() -> Result<()> {
    let mut model = Model::load(fixture("gemma2"), &cpu(), &with_own_blocks())?;
    assert!((model.blocks()[1].as_ref() as &dyn Any).is::<Gemma2Block>());

    let cx = Context::inference(&cpu(), None)?;
    let generate = |model: &Model| -> Result<Vec<u32>> {
        model.generate(&cx, &ids(6), Sampling::greedy())?.stop_tokens(&[]).take(12).collect()
    };
    assert_eq!(generate(&model)?, generate(&load("gemma2", &cpu()))?);

    let in_q4 = |options: ModelOptions| Model::load(fixture("gemma2"), &cpu(), &options.weights(Compression::q4()));
    assert_identical(&[output(&in_q4(with_own_blocks())?)], &[output(&in_q4(ModelOptions::default())?)]);

    model.load_lora(fixture("gemma2/lora"))?;
    assert_matches(&output(&model), &expected("gemma2/lora", "output"), "the adapter");

    let folder = tempfile::tempdir().unwrap();
    model.untie_and_merge_lora()?;
    model.export(folder.path())?;
    let exported = Model::load(folder.path(), &cpu(), &ModelOptions::default())?;
    assert_matches(&output(&exported), &expected("gemma2/lora", "output"), "the export");
    Ok(())
}

#[test]
fn the_balancing_loss_reaches_routers_in_own_blocks_also_when_they_are_recomputed() -> Result<()> {
    let learn = |options: ModelOptions| {
        let model = Model::load(fixture("mixtral"), &cpu(), &options)?;
        let loss = Autocast::new(&cpu(), None)?.step(&model, |cx| model.learn(cx, &tokens(&model)))?;
        Ok::<_, Error>((loss, gradients(&model)))
    };
    let wrapped = ModelOptions::default()
        .blocks(|site| Ok(ottava::blocks::Branch::new(site.architecture.layer(site.index)?.build(site.scope)?)));
    let (expected_loss, expected_gradients) = learn(ModelOptions::default())?;
    assert!(expected_loss.balancing() > 0.0);
    for options in [wrapped.clone(), wrapped.recompute(Recompute::Layer)] {
        let (loss, gradients) = learn(options)?;
        assert_eq!(loss, expected_loss);
        assert_identical(&gradients, &expected_gradients);
    }
    Ok(())
}

#[test]
fn mistakes_in_own_blocks_are_named() -> Result<()> {
    let load_with = |options: ModelOptions| Model::load(fixture("gemma2"), &cpu(), &options);
    assert_refused(load_with(with_own_blocks().recompute(Recompute::Attention)), &["Tape::recompute"]);
    let unnamed = ModelOptions::default().blocks(|site| Mlp::builder(16, 8).build(site.scope.at("mine")));
    assert_refused(load_with(unnamed), &["gemma2 has no name", "layers.{}.mine.fc1"]);

    // A block that keeps the attention inputs from its attention would decode each token without its past.
    struct Forgetful(Gemma2Block);
    impl Module for Forgetful {
        fn visit(&self, visitor: &mut Visitor) {
            self.0.visit(visitor);
        }
    }
    impl Block for Forgetful {
        fn forward_on(&self, tape: &Tape, x: &Var, _: &AttentionInputs) -> Result<Var> {
            self.0.forward_on(tape, x, &AttentionInputs::default())
        }
    }
    let model = load_with(ModelOptions::default().blocks(|site| Gemma2Block::new(site).map(Forgetful)))?;
    let cx = Context::inference(&cpu(), None)?;
    assert_refused(logits_in_chunks(&model, &cx, &ids(4), &[2]), &["layers.0.self_attention", "KV cache"]);
    Ok(())
}

#[test]
fn a_loss_of_ones_own_can_add_the_balancing_loss_as_learn_does() -> Result<()> {
    let [learnt, taped] = [(); 2].map(|()| load("mixtral", &cpu()));
    let ids = ids(9);
    let autocast = Autocast::new(&cpu(), None)?;
    autocast.step(&learnt, |cx| learnt.learn(cx, &Tokens::new([&ids])))?;
    autocast.step(&taped, |cx| {
        let tape = Tape::new(cx);
        let logits = taped.forward_on(&tape, &Tokens::new([&ids]))?.narrow(0, 0..8)?;
        let targets: Vec<_> = ids[1..].iter().map(|&id| id as i32).collect();
        let loss = tape.cross_entropy(&CrossEntropy::new(), &logits, &indices(cx.device(), &[8], &targets))?.loss;
        let Architecture { balancing_weight, experts_per_token, .. } = *taped.architecture();
        let balancing = tape.balancing_loss()?.unwrap().scale(balancing_weight as f32 * experts_per_token as f32)?;
        tape.backward(&loss.mean(None)?.add(balancing)?)
    })?;
    assert_all_close(&gradients(&taped), &gradients(&learnt), 1e-5, "mixtral");
    Ok(())
}
