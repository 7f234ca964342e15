//! The steps of `train`: random windows of the text, and the sample at the end.

use anyhow::{Context as _, Result, ensure};
use ottava::checkpoint::{Loaded, UserState};
use ottava::models::{Loss, Trainer};
use ottava::parallel::ShardLevel;
use ottava::prelude::*;

use super::flags::TrainFlags;
use super::model::{ByteModel, VOCABULARY_SIZE};
use super::text::{TokenBatch, TrainingText};
use crate::training::{RunConfig, StepMade, Task};

/// The checkpoint's key for the state of [`ByteTask::rng`].
const DATA_RNG_KEY: &str = "train/data";

pub struct ByteTask<'a> {
    flags: &'a TrainFlags,
    config: &'a RunConfig<'a>,
    text: &'a TrainingText,
    mesh: &'a Mesh,
    replicas: Group,
    model: &'a ByteModel,
    /// With `--graph`, a whole step from `[ids, targets, loss_scale]` to `[loss]`.
    graph: Option<Graph<'a>>,
    /// Picks the windows of text, and then samples. Its state is the same on every rank.
    rng: fastrand::Rng,
}

struct MicroBatch {
    windows: TokenBatch,
    batch: Batch,
}

/// The loss of `windows`, given a scalar sum for each.
fn total_loss(sums: &[Tensor], windows: &[TokenBatch]) -> ottava::Result<Loss> {
    let add = |total, (sum, windows): (&Tensor, &TokenBatch)| {
        Ok(total + Loss::new(sum.to_scalar()?.into(), windows.ids.shape().elements()))
    };
    sums.iter().zip(windows).try_fold(Loss::default(), add)
}

impl<'a> ByteTask<'a> {
    pub fn new(
        flags: &'a TrainFlags,
        config: &'a RunConfig<'a>,
        text: &'a TrainingText,
        mesh: &'a Mesh,
        trainer: &Trainer<'a, ByteModel>,
    ) -> Result<Self> {
        let model = trainer.model();
        let replicas = mesh.group("data")?;
        ensure!(
            !flags.graph || flags.batch_size >= replicas.size(),
            "--graph needs a window for each replica; use a --batch-size of {} or more",
            replicas.size()
        );
        let batch =
            Batch::default().sequence_length(flags.seq_len).first_sample(replicas.shard(flags.batch_size).start);
        let forward_backward = move |cx: &Context, inputs: &[Tensor]| {
            let [ids, targets, loss_scale] = inputs else { unreachable!("a step has three inputs") };
            let windows = TokenBatch { ids: ids.clone(), targets: targets.clone() };
            model.learn(&[cx.with_batch(batch.clone())], &[windows], loss_scale)
        };
        let graph = flags.graph.then(|| Graph::training(trainer.autocast(), model, forward_backward));
        let rng = fastrand::Rng::with_seed(config.runtime.seed);
        Ok(Self { flags, config, text, mesh, replicas, model, graph, rng })
    }

    /// Every replica picks all the windows and keeps its share, so the data does not depend on their number.
    fn micro_batches(&self, trainer: &Trainer<'_, ByteModel>, starts: &[usize]) -> Result<Vec<MicroBatch>> {
        let share = self.replicas.shard(starts.len());
        let size = self.flags.run.micro_batch_size.unwrap_or(starts.len());
        let cut = |first_sample: usize| {
            let end = share.end.min(first_sample.saturating_add(size));
            Ok(MicroBatch {
                windows: self.text.windows(self.mesh.device(), &starts[first_sample..end], self.flags.seq_len)?,
                batch: Batch::default().sequence_length(self.flags.seq_len).slice_from(first_sample),
            })
        };
        // A pass from the share's end on has no windows.
        let passes = trainer.passes_for(share.len().div_ceil(size))?;
        share.clone().step_by(size).chain(std::iter::repeat(share.end)).take(passes).map(cut).collect()
    }

    /// The prompt, and `--max-new-tokens` more bytes unless a signal comes first.
    pub fn sample(&mut self) -> Result<Vec<u8>> {
        let cx = Context::inference(self.mesh.device(), self.config.numerics.recipe)?;
        // Each replica samples by itself, unless it holds only a shard of the weights.
        let has_whole_weights = self.model.layout().sharding.level() < ShardLevel::Parameters;
        let axes =
            ["pipeline", "data", "context", "tensor"].into_iter().filter(|&axis| axis != "data" || !has_whole_weights);
        let replica = Mesh::new(self.mesh.device(), axes.map(|axis| self.mesh.group(axis)).collect::<Result<_, _>>()?)?;
        let mut text = self.flags.prompt(self.text).to_vec();
        for _ in 0..self.flags.sample_length {
            if self.config.signals.received_by_any(&replica)?.is_some() {
                break;
            }
            let window = &text[text.len().saturating_sub(self.flags.seq_len)..];
            text.push(self.model.sample_byte(&cx, window, &mut self.rng)?);
        }
        Ok(text)
    }
}

impl Task for ByteTask<'_> {
    type Model = ByteModel;
    const SAVES_FROZEN: bool = true;

    fn update(&mut self, trainer: &mut Trainer<'_, ByteModel>, is_monitored: bool) -> Result<StepMade> {
        let starts = self.text.random_offsets(&mut self.rng, self.flags.batch_size);
        let micro_batches = self.micro_batches(trainer, &starts)?.into_iter();
        let (windows, batches): (Vec<_>, Vec<_>) =
            micro_batches.map(|MicroBatch { windows, batch }| (windows, batch)).unzip();
        let update = match (&mut self.graph, &windows[..]) {
            // A graph would replay its kernels without the monitor.
            (Some(graph), [TokenBatch { ids, targets }]) if !is_monitored => trainer.update_with(|loss_scale| {
                total_loss(&graph.run(&[ids.clone(), targets.clone(), loss_scale.clone()])?, &windows)
            }),
            _ => trainer.update_together(windows.len(), |contexts, loss_scale| {
                let contexts: Vec<_> = contexts.iter().zip(batches).map(|(cx, batch)| cx.with_batch(batch)).collect();
                let sums = self.model.learn(&contexts, &windows, loss_scale)?;
                total_loss(&sums, &windows)?.sum_over(self.model.layout().pipeline.group())
            }),
        }?;
        Ok(StepMade { update, tokens: update.predicted_tokens })
    }

    fn fixed_batch_loss(&self, trainer: &Trainer<'_, ByteModel>) -> Result<f32> {
        // The run's own seed would pick the batch of step 1, which one huge update can learn at the cost of all others.
        let mut rng = fastrand::Rng::with_seed(!self.config.runtime.seed);
        // Delayed scales would clip weights that have just exploded, and so hide them.
        let cx = Context::inference(self.mesh.device(), None)?;
        let mut loss = Loss::default();
        let starts = self.text.random_offsets(&mut rng, self.flags.batch_size);
        for MicroBatch { windows, batch } in self.micro_batches(trainer, &starts)? {
            loss = loss + total_loss(&[self.model.loss(&cx.with_batch(batch), &windows)?], &[windows])?;
        }
        Ok(loss.sum_over(&self.replicas)?.mean() as f32)
    }

    fn vocabulary_size(&self) -> usize {
        VOCABULARY_SIZE
    }

    fn user_state(&self) -> UserState {
        UserState::default().global(DATA_RNG_KEY, self.rng.get_seed().to_le_bytes())
    }

    fn restore(&mut self, loaded: &Loaded) -> Result<()> {
        if let Some(rng_state) = loaded.global(DATA_RNG_KEY) {
            let rng_state = rng_state.try_into().context("its place in the text is damaged")?;
            self.rng.seed(u64::from_le_bytes(rng_state));
        }
        self.model.train_head_bias_unless_zero()
    }
}
