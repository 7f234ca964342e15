//! The head and its loss in chunks, against whole logits.

use ottava::modules::{LinearBuilder, LinearCrossEntropy};
use ottava::plan::Workload;

use crate::common::*;

const FEATURES: usize = 12;
const CLASSES: usize = 37;
const IGNORED: i32 = -1;
/// For `[7, 2]` tokens. With three ranks, none of the last one's counts.
const TARGETS: [i32; 14] = [36, 0, IGNORED, 18, 19, 12, 13, IGNORED, 25, 7, IGNORED, IGNORED, IGNORED, IGNORED];
/// One token, three, and all of them.
const CHUNK_BYTES: [usize; 3] = [1, 3 * 4 * CLASSES, usize::MAX];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Head {
    Replicated,
    Column,
    Row,
    Frozen,
    Compressed,
    Adapted,
}

fn cross_entropy() -> CrossEntropy {
    CrossEntropy::new().ignore_index(IGNORED).label_smoothing(0.1).z_loss(0.01)
}

impl Head {
    fn builder(self, parallel: &Parallel) -> LinearBuilder {
        let builder = Linear::builder(FEATURES, CLASSES).init(Init::Normal(0.5));
        match self {
            Self::Replicated => builder.replicated(parallel.clone()),
            Self::Row => builder.row_parallel(parallel.clone()),
            _ => builder.column_parallel(parallel.clone()),
        }
    }

    fn build(self, device: &Device, parallel: &Parallel) -> Result<Linear> {
        let head = self.builder(parallel).build(Scope::new(device, 0))?;
        if self == Self::Adapted {
            Lora::builder(2).attach(&head, None, Scope::new(device, 0))?;
        }
        perturb_parameters(&head, 0.3);
        match self {
            Self::Frozen => head.weight().set_frozen(true),
            Self::Compressed => head.weight().compress(Compression::int8())?,
            _ => {}
        }
        Ok(head)
    }

    /// The losses, the input's gradient and the parameters', from whole logits on one rank.
    fn whole(self) -> Result<Vec<Tensor>> {
        let device = &cpu();
        let head = self.build(device, &Parallel::default())?;
        let results = Autocast::new(device, None)?.step(&head, |cx| {
            let (logits, head_saved) = head.forward(cx, &random(device, &[7, 2, FEATURES], 0))?;
            let (outputs, saved) = cross_entropy().forward(cx, &logits, &indices(device, &[7, 2], &TARGETS))?;
            let grad_logits = cross_entropy().backward(cx, saved, &random(device, &[7, 2], 1), None)?;
            Ok(vec![outputs.loss.reshape(&[14])?, head.backward(cx, head_saved, &grad_logits)?])
        })?;
        Ok([results, trained_gradients(&head)].concat())
    }

    /// The same in chunks, under a recipe that the head must pass over.
    pub fn chunked(self, device: &Device, parallel: &Parallel, chunk_bytes: usize) -> Result<Vec<Tensor>> {
        let head = self.build(device, parallel)?;
        let group = parallel.group();
        let criterion = LinearCrossEntropy::new(cross_entropy()).chunk_bytes(chunk_bytes);
        let results = Autocast::new(device, delayed())?.step(&head, |cx| {
            let cx = &cx.with_batch(Batch::default().sequence_length(7));
            let mut input = ops::scatter_sequence(cx, parallel, &random(device, &[7, 2, FEATURES], 0))?;
            if self == Self::Row {
                input = ops::narrow(&input, 2, group.shard(FEATURES))?;
            }
            let has_own_tokens = self == Self::Replicated && input.shape()[0] < 7;
            let positions = if has_own_tokens { group.shard(7) } else { 0..7 };
            let tokens = 2 * positions.start..2 * positions.end;
            let grad_loss = ops::narrow(&random(device, &[14], 1), 0, tokens.clone())?;

            let outputs = criterion.forward_backward(cx, &head, &input, &TARGETS[tokens.clone()], &grad_loss)?;
            let mut loss = criterion.loss(cx, &head, &input, &TARGETS[tokens])?;
            assert_eq!(values(&loss), values(&outputs.loss));
            if has_own_tokens {
                loss = ops::gather_sequence(cx, parallel, &loss.reshape(&[positions.len(), 2])?)?.reshape(&[14])?;
            }
            let grad_input = match self {
                Self::Row => cx.group(group).all_gather(&outputs.grad_input, 2, FEATURES)?.wait()?,
                _ => ops::gather_sequence(cx, parallel, &outputs.grad_input)?,
            };
            Ok(vec![loss, grad_input])
        })?;
        Ok([results, trained_gradients(&head)].concat())
    }
}

fn trained_gradients(head: &Linear) -> Vec<Tensor> {
    gradients(&head.parameters().into_iter().filter(|parameter| !parameter.is_frozen()).collect::<Vec<_>>())
}

#[test]
fn any_head_in_any_chunks_on_any_ranks_matches_whole_logits() -> Result<()> {
    for head in [Head::Replicated, Head::Column, Head::Row, Head::Frozen, Head::Compressed, Head::Adapted] {
        let whole = head.whole()?;
        for chunk_bytes in CHUNK_BYTES {
            let run = |device: &Device, parallel: &Parallel| head.chunked(device, parallel, chunk_bytes);
            let mut results = vec![run(&cpu(), &Parallel::default())?];
            results.extend(on_ranks(3, TensorParallel, run)?);
            if head != Head::Row {
                results.extend(on_ranks(3, SequenceParallel, run)?);
            }
            for found in results {
                assert_all_close(&found, &whole, 2e-6, (head, chunk_bytes));
            }
        }
    }
    Ok(())
}

#[test]
fn an_adapters_dropout_in_chunks_does_not_depend_on_the_ranks() -> Result<()> {
    let run = |device: &Device, parallel: &Parallel| {
        let head = Head::Column.build(device, parallel)?;
        Lora::builder(2).dropout(0.5).attach(&head, None, Scope::new(device, 0))?;
        perturb_parameters(&head, 0.3);
        let criterion = LinearCrossEntropy::new(cross_entropy()).chunk_bytes(CHUNK_BYTES[1] * 2);
        Autocast::new(device, None)?.step(&head, |cx| {
            let input = ops::scatter_sequence(cx, parallel, &random(device, &[7, 2, FEATURES], 0))?;
            criterion.forward_backward(cx, &head, &input, &TARGETS, &full(device, &[], 1.0))
        })?;
        Ok(gradients(&head))
    };
    let one_rank = run(&cpu(), &Parallel::default())?;
    for found in on_ranks(3, SequenceParallel, run)? {
        assert_all_close(&found, &one_rank, 2e-6, "dropout");
    }
    Ok(())
}

/// The gradients of a 16-bit head with a bias and an adapter, after two micro-batches of `tokens`.
pub fn gradients_in_16_bits(device: &Device, dtype: DType, tokens: usize, chunk_bytes: usize) -> Result<Vec<Tensor>> {
    let scope = Scope::new(device, 0).with_dtype(dtype);
    let head = Linear::builder(FEATURES, 5).build(scope.clone())?;
    Lora::builder(2).attach(&head, None, scope)?;
    perturb_parameters(&head, 0.3);
    let input = ops::cast(&random(device, &[tokens, FEATURES], 0), dtype)?;
    let criterion = LinearCrossEntropy::new(cross_entropy()).chunk_bytes(chunk_bytes);
    for _ in 0..2 {
        Autocast::new(device, None)?.step(&head, |cx| {
            criterion.forward_backward(cx, &head, &input, &vec![1; tokens], &full(device, &[], 1.0))
        })?;
    }
    Ok(gradients(&head))
}

#[test]
fn a_thousand_chunks_round_a_16_bit_gradient_no_more_than_one() -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let [many, one] = [1, usize::MAX].map(|bytes| gradients_in_16_bits(&cpu(), dtype, 1000, bytes));
        assert_all_close(&many?, &one?, unit_roundoff(dtype), dtype);
    }
    Ok(())
}

#[test]
fn the_cost_has_the_traffic_of_the_chunks() -> Result<()> {
    let criterion = LinearCrossEntropy::new(cross_entropy()).chunk_bytes(CHUNK_BYTES[1]);
    for (head, parallelism) in
        [(Head::Column, TensorParallel), (Head::Column, SequenceParallel), (Head::Row, TensorParallel)]
    {
        let measured = on_ranks(2, parallelism, |device, parallel| {
            let linear = head.build(device, parallel)?;
            let cx = Autocast::new(device, None)?.begin().context(Batch::default().sequence_length(7));
            let input = random(device, &[7, 2, linear.weight().shape()[1]], 0);
            let input = ops::scatter_sequence(&cx, parallel, &input)?;
            let before = parallel.group().traffic();
            criterion.forward_backward(&cx, &linear, &input, &TARGETS, &full(device, &[], 1.0))?;
            Ok(parallel.group().traffic() - before)
        })?;
        let workload = match parallelism {
            TensorParallel => Workload::new(7, 2).tensor_parallel(2),
            SequenceParallel => Workload::new(7, 2).sequence_parallel(2),
        };
        let cost = criterion.cost(&workload, &head.builder(&Parallel::default()), 8)?;
        assert_eq!(cost.forward_traffic + cost.backward_traffic, measured[0], "{head:?}, {parallelism:?}");
    }
    Ok(())
}

#[test]
fn targets_sizes_and_heads_that_do_not_fit_are_named() -> Result<()> {
    let device = &cpu();
    let head = Head::Replicated.build(device, &Parallel::default())?;
    let input = random(device, &[2, FEATURES], 0);
    let one = full(device, &[], 1.0);
    let criterion = LinearCrossEntropy::new(cross_entropy());
    let learn = |head: &Linear, targets: &[i32], grad_loss: &Tensor| {
        Autocast::new(device, None)?.step(head, |cx| criterion.forward_backward(cx, head, &input, targets, grad_loss))
    };
    assert_refused(learn(&head, &[0], &one), &["1 targets for 2 tokens"]);
    assert_refused(learn(&head, &[IGNORED, 37], &one), &["target 37 at position 1", "0..37"]);
    assert_refused(learn(&head, &[0, 1], &full(device, &[3], 1.0)), &["loss's gradient", "[2]"]);
    assert_refused(learn(&linear(device, 5, 3), &[0, 1], &one), &["last axis must be 5"]);
    let returns_bias = Linear::builder(FEATURES, 3).return_bias(true).build(Scope::new(device, 0))?;
    assert_refused(learn(&returns_bias, &[0, 1], &one), &["cannot return its bias"]);

    let cx = Context::inference(device, None)?;
    assert_refused(criterion.forward_backward(&cx, &head, &input, &[0, 1], &one), &["context from a step"]);
    assert_refused(criterion.clone().chunk_bytes(0).loss(&cx, &head, &input, &[0, 1]), &["0 bytes"]);
    let scattering = on_ranks(3, SequenceParallel, |device, parallel| Head::Row.chunked(device, parallel, 1));
    assert_refused(scattering, &["row-parallel head", "column-parallel"]);
    Ok(())
}
