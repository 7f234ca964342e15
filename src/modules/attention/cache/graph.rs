//! Replays a step of decoding as a CUDA graph. The page tables are among its inputs, so it serves any sequences.

use std::sync::{Arc, Mutex};

use super::forward::{CachedForward, Packing, PageLayout};
use super::pass::run_layers;
use crate::error::Result;
use crate::fp8::Recipe;
use crate::kernels::decode::{DeviceTables, length_bound};
use crate::kernels::graph::CapturedGraph;
use crate::modules::AttentionInputs;
use crate::sync::lock;
use crate::tensor::Tensor;
use crate::train::{Capturable, Context, InferenceKey, Visitor};

/// What a graph of one decoding pass takes for granted.
#[derive(PartialEq)]
pub(super) struct DecodeKey {
    recipe: Option<Recipe>,
    layout: PageLayout,
    length_bound: usize,
    model_and_inputs: InferenceKey,
}

/// A model's forward pass, from its input tensors to its output.
type ForwardFn<'a> = dyn Fn(&Context, &AttentionInputs, &[Tensor]) -> Result<Tensor> + 'a;

/// One call of [`KvCache::extend_with_graph`](super::KvCache::extend_with_graph).
pub(super) struct DecodeCall<'a> {
    pub cx: &'a Context,
    pub pass: &'a Arc<Mutex<CachedForward>>,
    pub model: &'a Visitor,
    pub work: &'a ForwardFn<'a>,
    pub inputs: &'a [Tensor],
    pub packing: Packing,
}

impl DecodeCall<'_> {
    /// The work's inputs, and then the tensors of the packing.
    fn graph_inputs(&self) -> Vec<Tensor> {
        let Packing { cu_seqlens, positions, tables } = self.packing.clone();
        let mut inputs = [self.inputs, &[cu_seqlens, positions]].concat();
        if let Some(DeviceTables { addresses, first_pages, decoding_rows }) = tables {
            inputs.extend([addresses, first_pages, decoding_rows]);
        }
        inputs
    }

    fn forward(&self, inputs: &[Tensor], packing: Packing) -> Result<Tensor> {
        run_layers(self.cx, self.pass, packing, |cx, attention| (self.work)(cx, attention, inputs))
    }
}

impl Capturable for DecodeCall<'_> {
    type Key = DecodeKey;
    type Graph = CapturedGraph;
    type Output = Tensor;

    fn cache_key(&self) -> Option<DecodeKey> {
        let pass = lock(self.pass);
        // The attention of any other sequence takes its length from the host.
        let are_all_decoding = pass.sequences.iter().all(|sequence| sequence.is_decoding);
        if !self.cx.device().is_gpu() || !are_all_decoding {
            return None;
        }
        Some(DecodeKey {
            recipe: self.cx.recipe(),
            layout: pass.layout.clone()?,
            length_bound: length_bound(&pass.sequences),
            model_and_inputs: InferenceKey::new(self.model, &self.graph_inputs()),
        })
    }

    fn run_eagerly(&mut self) -> Result<Tensor> {
        self.forward(self.inputs, self.packing.clone())
    }

    fn capture(&mut self) -> Result<CapturedGraph> {
        CapturedGraph::capture(self.cx.device(), &self.graph_inputs(), |graph_inputs| {
            let (inputs, packing) = graph_inputs.split_last_chunk().expect("the packing comes last");
            let [cu_seqlens, positions, addresses, first_pages, decoding_rows] = packing.clone();
            let tables = Some(DeviceTables { addresses, first_pages, decoding_rows });
            Ok(vec![self.forward(inputs, Packing { cu_seqlens, positions, tables })?])
        })
    }

    fn replay(&mut self, graph: &mut CapturedGraph) -> Result<Tensor> {
        let output = graph.launch(&self.graph_inputs())?.swap_remove(0);
        // The graph has run the layers without calling `attend`.
        let mut pass = lock(self.pass);
        pass.layers_done = pass.layout.as_ref().map_or(0, |layout| layout.len());
        Ok(output)
    }
}
