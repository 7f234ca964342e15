//! Gemma 2's layer as a block of your own: a forward pass on the tape, and no backward pass.
//!
//! `cargo run --release --example gemma2_block -- FOLDER` loads a Gemma 2 model into it, trains a step and generates.
//! ottava has this family built in, so the block only shows how to write one that it lacks.

use ottava::Result;
use ottava::models::{BlockSite, Model, ModelOptions, Sampling, Tokens};
use ottava::modules::Window;
use ottava::prelude::*;

/// Attention and an MLP, each between two norms. The first of each pair is fused into its module.
pub struct Gemma2Block {
    attention: MultiheadAttention,
    attention_norm: Norm,
    mlp: LayerNormMlp,
    mlp_norm: Norm,
}

ottava::impl_module!(Gemma2Block { attention, attention_norm, mlp, mlp_norm });

impl Gemma2Block {
    /// The paths are those that the family `gemma2` has Hugging Face names for.
    pub fn new(BlockSite { architecture: sizes, index, scope, parallel, .. }: BlockSite<'_>) -> Result<Self> {
        let (attention_scope, mlp_scope) = (scope.at("self_attention"), scope.at("layernorm_mlp"));
        let epsilon = sizes.epsilon as f32;
        let norm = RmsNorm::builder(sizes.hidden_size).epsilon(epsilon).zero_centered_gamma(true);
        let behind = sizes.sliding_window.filter(|_| index % 2 == 0).map(|window| window - 1);
        let attention = MultiheadAttention::builder(sizes.hidden_size, sizes.heads)
            .gqa_groups(sizes.kv_heads.unwrap_or(sizes.heads))
            .kv_channels(sizes.head_size.unwrap_or(256))
            .softmax_scale((sizes.score_scalar.unwrap_or(256) as f32).powf(-0.5))
            .soft_cap(sizes.attention_soft_cap.unwrap_or(50.0) as f32)
            .window(Window { behind, ahead: None })
            .rope(Rope::new(sizes.rope_base));
        let attention = attention.input_norm(true).normalization(Normalization::Rms).zero_centered_gamma(true);
        let attention = attention.fuse_qkv_params(true).qkv_weight_interleaved(false).attention_dropout(0.0);
        let mlp = LayerNormMlp::builder(sizes.hidden_size, sizes.intermediate_size.unwrap_or(9216));
        let mlp = mlp.activation(Activation::GeGlu).normalization(Normalization::Rms).zero_centered_gamma(true);
        Ok(Self {
            attention: attention
                .epsilon(epsilon)
                .bias(false)
                .parallel(parallel.clone())
                .build(attention_scope.clone())?,
            attention_norm: norm.clone().parallel(parallel.clone()).build(attention_scope.at("output_norm"))?,
            mlp: mlp.epsilon(epsilon).bias(false).parallel(parallel.clone()).build(mlp_scope.clone())?,
            mlp_norm: norm.parallel(parallel.clone()).build(mlp_scope.at("output_norm"))?,
        })
    }
}

impl Block for Gemma2Block {
    fn forward_on(&self, tape: &Tape, x: &Var, inputs: &AttentionInputs) -> Result<Var> {
        let attended = tape.forward_with(&self.attention, Inputs::new(x).attention(inputs))?.output;
        let x = x.add(tape.forward(&self.attention_norm, attended)?)?;
        x.add(tape.forward(&self.mlp_norm, tape.forward(&self.mlp, &x)?)?)
    }
}

#[cfg_attr(test, allow(dead_code))] // the library's tests include this file
fn main() -> Result<()> {
    let folder = std::env::args().nth(1).unwrap_or("tests/models/fixtures/gemma2".to_owned());
    let device = Device::auto()?;
    let model = Model::load(folder, &device, &ModelOptions::default().blocks(Gemma2Block::new))?;

    let tokens = Tokens::new([[2, 9, 30, 12, 5]]);
    let loss = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?.step(&model, |cx| model.learn(cx, &tokens))?;
    let gradient_norm = AdamW::new([ParameterGroup::new(&model)])?.step(1e-4)?.to_scalar()?;
    println!("loss {:.4}, gradient norm {gradient_norm:.4}", loss.mean());

    let generation = model.generate(&Context::inference(&device, None)?, &[2, 9], Sampling::greedy())?;
    println!("tokens {:?}", generation.take(8).collect::<Result<Vec<_>>>()?);
    Ok(())
}
