//! Step times of one transformer layer.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use jiff::Timestamp;
use ottava::prelude::*;
use ottava::train::Placement;
use serde_json::{Map, Value, json};

use crate::flags::{Fp8Flags, Numerics, Precision, at_least_one, name_of};
use crate::output::{log, print};
use crate::ranks::Shared;

#[derive(Args)]
pub struct LayerBench {
    /// The precisions to compare. Their steps take turns
    #[arg(long, ignore_case = true, num_args = 1.., value_delimiter = ',', default_values = ["float32", "fp8_hybrid"])]
    precision: Vec<Precision>,
    #[command(flatten)]
    fp8: Fp8Flags,
    /// train is forward and backward, with the weights' casts and the scale update
    #[arg(long, ignore_case = true, num_args = 1.., value_delimiter = ',', default_value = "train")]
    model_action: Vec<Action>,
    /// The width of the input and the output
    #[arg(long, default_value_t = 768, value_parser = at_least_one)]
    hidden_size: usize,
    /// The MLP's inner width
    #[arg(long, default_value_t = 3072, value_parser = at_least_one)]
    intermediate_size: usize,
    /// Attention heads
    #[arg(long, default_value_t = 12, value_parser = at_least_one)]
    num_attention_heads: usize,
    /// Tokens in each sample
    #[arg(long, default_value_t = 512, value_parser = at_least_one)]
    seq_len: usize,
    /// Samples in each step
    #[arg(long, default_value_t = 2, value_parser = at_least_one)]
    batch_size: usize,
    /// Untimed steps first
    #[arg(long, default_value_t = 2)]
    num_warmup: usize,
    /// Time a GPU's GEMM kernels for each shape first, and use the fastest
    #[arg(long)]
    tune: bool,
    /// Timed steps
    #[arg(long, default_value_t = 10, value_parser = at_least_one)]
    num_steps: usize,
    /// Stop early after this many seconds; 0 for no limit
    #[arg(long, default_value_t = 0.0)]
    duration: f64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Action {
    Train,
    Inference,
}

/// One precision and action on one rank.
struct Subject {
    action: Action,
    layer: TransformerLayer,
    autocast: Autocast,
    input: Tensor,
    gradient: Tensor,
}

impl LayerBench {
    pub fn run(&self, shared: &Shared) -> Result<()> {
        ensure!(self.duration >= 0.0, "--duration is {}; use zero or more seconds", self.duration);
        let device = shared.device.clone();
        let numerics = self.fp8.resolve(&device, &distinct(&self.precision))?;
        let variants: Vec<_> = distinct(&self.model_action)
            .into_iter()
            .flat_map(|action| numerics.iter().map(move |&each| (each, action)))
            .collect();
        let start = Timestamp::now();
        let by_rank = shared.on_ranks(&device, shared.ranks, |own, parallel| {
            let subjects = variants
                .iter()
                .map(|&variant| self.subject(own, parallel, shared.seed, variant))
                .collect::<Result<Vec<_>>>()?;
            if parallel.group().rank() == 0 {
                log(format_args!("Timing {} x {} tokens on {}", self.batch_size, self.seq_len, shared.describe()));
            }
            self.measure(own, &subjects, parallel.group())
        })?;
        let slowest = |variant: usize, step: usize| by_rank.iter().map(|rank| rank[variant][step]).fold(0.0, f64::max);
        let mut times: Vec<Vec<_>> = by_rank[0]
            .iter()
            .enumerate()
            .map(|(variant, steps)| (0..steps.len()).map(|step| slowest(variant, step)).collect())
            .collect();
        shared.take_largest(times.iter_mut().flatten())?;
        if shared.json { print(self.json(&variants, &times, start)) } else { self.table(&variants, times) }
    }

    fn subject(
        &self,
        device: &Device,
        parallel: &Parallel,
        seed: u64,
        (numerics, action): (Numerics, Action),
    ) -> Result<Subject> {
        let scope = Scope::new(device, seed).with_dtype(numerics.dtype);
        let builder = TransformerLayer::builder(self.hidden_size, self.intermediate_size, self.num_attention_heads);
        let layer =
            builder.hidden_dropout(0.0).attention_dropout(0.0).parallel(parallel.clone()).build(scope.clone())?;
        let random = |name| {
            let whole = scope.parameter(
                name,
                &[self.seq_len, self.batch_size, self.hidden_size],
                Init::Normal(1.0),
                Placement::default(),
            )?;
            ops::scatter_sequence(&Context::inference(device, None)?, parallel, &whole.value()?)
        };
        Ok(Subject {
            action,
            layer,
            autocast: Autocast::new(device, numerics.recipe)?,
            input: random("input")?,
            gradient: random("gradient")?,
        })
    }

    /// Each subject's step times in milliseconds.
    fn measure(&self, device: &Device, subjects: &[Subject], group: &Group) -> Result<Vec<Vec<f64>>> {
        let batch = Batch::default().sequence_length(self.seq_len);
        let warm = || subjects.iter().try_for_each(|subject| subject.step(&batch, group).map(drop));
        if self.tune {
            device.warmup(warm)?;
            group.agree_on_tuning(device)?;
            if group.rank() == 0 {
                log(device.tuning());
            }
        }
        (0..self.num_warmup).try_for_each(|_| warm())?;
        let (start, mut times) = (Instant::now(), vec![Vec::new(); subjects.len()]);
        for _ in 0..self.num_steps {
            for (subject, times) in subjects.iter().zip(&mut times) {
                times.push(subject.step(&batch, group)?);
            }
            let is_late = self.duration > 0.0 && start.elapsed().as_secs_f64() >= self.duration;
            if group.exchange("whether time is up", &[is_late.into()])?.concat().contains(&1) {
                break;
            }
        }
        Ok(times)
    }

    fn table(&self, variants: &[(Numerics, Action)], times: Vec<Vec<f64>>) -> Result<()> {
        print(format_args!(
            "{:<34} {:<10} {:>10} {:>10} {:>10} {:>10}",
            "precision", "action", "median ms", "least ms", "most ms", "tokens/s"
        ))?;
        for ((numerics, action), mut times) in variants.iter().zip(times) {
            times.sort_by(f64::total_cmp);
            let (least, most, median) =
                (times[0], times[times.len() - 1], times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]));
            let speed = 1e3 * (self.batch_size * self.seq_len) as f64 / median;
            print(format_args!(
                "{numerics:<34} {:<10} {median:>10.2} {least:>10.2} {most:>10.2} {speed:>10.0}",
                name_of(action)
            ))?;
        }
        Ok(())
    }

    /// SuperBench's array of result objects.
    fn json(&self, variants: &[(Numerics, Action)], times: &[Vec<f64>], start: Timestamp) -> Value {
        let (mut raw_data, mut result, mut reduce_op) = (Map::new(), Map::new(), Map::new());
        result.insert("return_code".to_owned(), json!([0]));
        reduce_op.insert("return_code".to_owned(), Value::Null);
        for ((numerics, action), times) in variants.iter().zip(times) {
            let precision = name_of(&numerics.precision).replace("bfloat", "bf").replace("float", "fp");
            let throughputs = times.iter().map(|milliseconds| 1e3 * self.batch_size as f64 / milliseconds).collect();
            for (metric, values) in [("step_time", times), ("throughput", &throughputs)] {
                let name = format!("{precision}_{}_{metric}", name_of(action));
                raw_data.insert(name.clone(), json!([values]));
                result.insert(name.clone(), json!([values.iter().sum::<f64>() / values.len() as f64]));
                reduce_op.insert(name, Value::Null);
            }
        }
        let [start_time, end_time] =
            [start, Timestamp::now()].map(|time| time.strftime("%Y-%m-%d %H:%M:%S").to_string());
        json!([{
            "name": "ottava-layer",
            "type": "model",
            "run_count": 1,
            "return_code": 0,
            "start_time": start_time,
            "end_time": end_time,
            "raw_data": raw_data,
            "result": result,
            "reduce_op": reduce_op,
        }])
    }
}

impl Subject {
    fn step(&self, batch: &Batch, group: &Group) -> Result<f64> {
        if self.action == Action::Train {
            // As after an update, so that the step casts its weights under every recipe.
            self.layer.clear_gradients();
            self.layer.parameters().iter().try_for_each(|parameter| parameter.set_value(&parameter.value()?))?;
        }
        self.input.device().synchronize()?;
        group.exchange("the start of a step", &[])?;
        let start = Instant::now();
        if self.action == Action::Train {
            self.autocast.step(&self.layer, |cx| {
                let cx = cx.with_batch(batch.clone());
                self.layer.backward(&cx, self.layer.forward(&cx, &self.input)?.1, &self.gradient)
            })?;
        } else {
            self.layer.forward(
                &Context::inference(self.input.device(), self.autocast.recipe())?.with_batch(batch.clone()),
                &self.input,
            )?;
        }
        self.input.device().synchronize()?;
        Ok(1e3 * start.elapsed().as_secs_f64())
    }
}

fn distinct<T: Copy + PartialEq>(values: &[T]) -> Vec<T> {
    values
        .iter()
        .enumerate()
        .filter(|(index, value)| !values[..*index].contains(value))
        .map(|(_, &value)| value)
        .collect()
}
