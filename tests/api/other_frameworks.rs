//! What a front end for another framework builds on: borrowed parameters, its allocator, and saved values taken apart.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ottava::fp8::{AmaxHistory, Role};
use ottava::train::{ExternalStep, Recomputed};
use ottava::{Allocator, Disassembled, ForeignBuffer};

use crate::common::*;

/// Another library's memory, which it writes between passes.
#[derive(Clone)]
struct Memory(Arc<Vec<std::sync::atomic::AtomicU32>>);

impl Memory {
    fn new(values: &[f32]) -> Self {
        Self(Arc::new(values.iter().map(|value| value.to_bits().into()).collect()))
    }

    fn write(&self, values: &[f32]) {
        for (element, value) in self.0.iter().zip(values) {
            element.store(value.to_bits(), Ordering::Relaxed);
        }
    }

    fn tensor(&self, device: &Device, first: usize, shape: &[usize]) -> Tensor {
        let elements = &self.0[first..][..shape.iter().product()];
        // SAFETY: the clone keeps the elements alive, and the tests write them only between passes.
        let buffer = unsafe { ForeignBuffer::on_host(elements.as_ptr().cast(), 4 * elements.len(), self.clone()) };
        Tensor::from_foreign(device, shape, DType::F32, buffer).unwrap()
    }
}

pub fn layer_in(scope: Scope) -> TransformerLayer {
    let builder = TransformerLayer::builder(32, 64, 4).rope(Rope::new(1e4)).activation(Activation::SwiGlu);
    builder.hidden_dropout(0.0).attention_dropout(0.0).build(scope).unwrap()
}

/// Has `borrower` read copies of the values of `owner`.
pub fn lend_copies(owner: &impl Module, borrower: &impl Module) -> Result<()> {
    for (from, to) in owner.parameters().iter().zip(borrower.parameters()) {
        to.borrow_values(&ops::scale(&from.value()?, 1.0)?)?;
    }
    Ok(())
}

/// The output and all gradients, as another framework gets them. `between` runs between the passes.
pub fn external_pass<L: Layer>(
    layer: &L,
    recipe: Option<Recipe>,
    input: &Tensor,
    recasts: bool,
    between: impl FnOnce() -> Result<()>,
) -> Result<Vec<Tensor>> {
    let step = ExternalStep::new(input.device())?;
    let cx = step.context(recipe, Batch::default(), None)?;
    let (output, saved) = layer.forward(&if recasts { cx.recasting_borrowed_weights() } else { cx }, input)?;
    let (rest, tensors) = Disassembled::new(saved, L::visit_saved)?;
    step.update_scales(layer, &Group::default())?;
    between()?;

    let cx = step.context(None, Batch::default(), None)?;
    let grad_input = layer.backward(&cx, rest.assemble(&tensors)?, &output)?;
    step.update_scales(layer, &Group::default())?;
    let mut results = vec![output, grad_input];
    for parameter in layer.parameters() {
        results.extend(parameter.take_gradient(&cx)?);
    }
    Ok(results)
}

/// The same from an ordinary step.
pub fn own_pass(layer: &impl Layer, recipe: Option<Recipe>, input: &Tensor) -> Result<Vec<Tensor>> {
    layer.clear_gradients();
    let results = Autocast::new(input.device(), recipe)?.step(layer, |cx| {
        let (output, saved) = layer.forward(cx, input)?;
        let grad_input = layer.backward(cx, saved, &output)?;
        Ok(vec![output, grad_input])
    })?;
    Ok([results, gradients(layer)].concat())
}

#[test]
fn borrowed_parameters_that_move_between_the_passes_give_a_steps_bits() -> Result<()> {
    let device = cpu();
    for (recipe, recasts) in every_recipe_to_nearest().into_iter().flat_map(|recipe| [(recipe, false), (recipe, true)])
    {
        let owner = layer_in(Scope::new(&device, 0));
        let borrower = layer_in(Scope::new(&device, 0).without_values());
        for seed in 1..4 {
            // Growing weights and inputs give each step other delayed scales.
            perturb_parameters(&owner, 0.1 * seed as f32);
            let input = scaled(&random(&device, &[9, 2, 32], seed), seed as f32);
            lend_copies(&owner, &borrower)?;
            let found = external_pass(&borrower, recipe, &input, recasts, || lend_copies(&owner, &borrower))?;
            assert_identical(&found, &own_pass(&owner, recipe, &input)?);
            assert_eq!(amax_histories(&borrower), amax_histories(&owner));
        }
    }
    Ok(())
}

#[test]
fn a_borrowed_weight_is_read_where_it_lies_and_its_cast_is_never_cached() -> Result<()> {
    let device = cpu();
    let builder = Linear::builder(16, 16).bias(false).split_parameters(&[("a", 4), ("b", 12)]);
    let linear = builder.build(Scope::new(&device, 0).without_values())?;
    assert_eq!(device.memory().peak, 0);
    let memory = Memory::new(&[1.0; 256]);
    linear.parameters()[0].borrow_values(&memory.tensor(&device, 0, &[4, 16]))?;
    linear.parameters()[1].borrow_values(&memory.tensor(&device, 64, &[12, 16]))?;

    let input = full(&device, &[1, 16], 1.0);
    let recipe = Recipe::mxfp8(Format::E4M3);
    assert_eq!(values(&infer(&linear, recipe, &input)), [16.0; 16]);
    memory.write(&[2.0; 256]);
    assert_eq!(values(&infer(&linear, recipe, &input)), [32.0; 16]);
    assert_eq!(linear.weight().value()?.as_ptr(), memory.0.as_ptr().cast());

    linear.parameters().iter().try_for_each(Parameter::release_values)?;
    assert_eq!(Arc::strong_count(&memory.0), 1);
    Ok(())
}

#[test]
fn only_its_owner_writes_a_borrowed_parameter() -> Result<()> {
    let device = cpu();
    let linear = linear(&device, 2, 2);
    let weight = linear.weight();
    let memory = Memory::new(&[1.0; 4]);
    assert_refused(weight.borrow_values(&memory.tensor(&device, 0, &[4])), &["weight", "[4]"]);
    weight.borrow_values(&memory.tensor(&device, 0, &[2, 2]))?;

    let ones = full(&device, &[2, 2], 1.0);
    assert_refused(weight.set_value(&ones), &["borrowed"]);
    weight.set_gradient(&ones)?;
    assert_refused(AdamW::new([ParameterGroup::new(&linear)]).and_then(|mut adam| adam.step(0.1)), &["borrowed"]);
    assert_eq!(values(&weight.value()?), [1.0; 4]);

    weight.release_values()?;
    assert_refused(linear.forward(&Context::inference(&device, None)?, &ones), &["weight", "no values"]);
    Ok(())
}

#[test]
fn a_grouped_linear_casts_its_borrowed_weights_again_to_the_same_bits() -> Result<()> {
    let device = cpu();
    let input = random(&device, &[9, 32], 1);
    let offsets = indices(&device, &[4], &[0, 4, 4, 9]);
    for recipe in every_recipe() {
        let build = |scope| GroupedLinear::builder(3, 32, 16).build(scope);
        let (owner, borrower) = (build(Scope::new(&device, 0))?, build(Scope::new(&device, 0).without_values())?);
        lend_copies(&owner, &borrower)?;
        let grad_input = |linear: &GroupedLinear| {
            let step = ExternalStep::new(&device)?;
            let cx = step.context(recipe, Batch::default(), None)?.recasting_borrowed_weights();
            let (output, saved) = linear.forward(&cx, &input, &offsets)?;
            step.update_scales(linear, &Group::default())?;
            linear.backward(&cx, saved, &output)
        };
        assert_identical(&[grad_input(&borrower)?], &[grad_input(&owner)?]);
    }
    Ok(())
}

#[test]
fn what_is_left_of_a_saved_value_holds_only_scalars() -> Result<()> {
    let device = cpu();
    let scope = Scope::new(&device, 0);
    let mlp = LayerNormMlp::builder(32, 64).build(scope.at("mlp"))?;
    let model = (vec![layer_in(scope.at("layer"))], Skip(Recomputed(mlp)), Dropout::new(scope, 0.5)?);
    fn check<L: Layer>(model: &L, cx: &Context, device: &Device) -> Result<()> {
        // The first pass fills the cache of weight casts.
        model.forward(cx, &random(device, &[64, 2, 32], 0))?;
        let before = device.memory().in_use;
        let (_, saved) = model.forward(cx, &random(device, &[64, 2, 32], 0))?;
        let (rest, tensors) = Disassembled::new(saved, L::visit_saved)?;
        assert!(device.memory().in_use > before + 64 * 2 * 32 * 4);
        let count = tensors.len();
        drop(tensors);
        assert!(device.memory().in_use <= before + 128, "{} bytes", device.memory().in_use - before);
        assert_refused(rest.assemble(&[]), &["0 tensors", &format!("{count} were taken out")]);
        Ok(())
    }
    for recipe in every_recipe() {
        check(&model, &Autocast::new(&device, recipe)?.begin().context(Batch::default()), &device)?;
    }
    Ok(())
}

#[test]
fn a_clone_of_a_saved_value_runs_backward_again_unless_there_is_an_adapter() -> Result<()> {
    let device = cpu();
    let linear = linear(&device, 32, 32);
    let input = random(&device, &[4, 32], 0);
    let cx = ExternalStep::new(&device)?.context(None, Batch::default(), None)?;
    let (output, saved) = linear.forward(&cx, &input)?;
    assert_identical(&[linear.backward(&cx, saved.clone(), &output)?], &[linear.backward(&cx, saved, &output)?]);

    linear.attach(None, Linear::builder(32, 32).build(Scope::new(&device, 1))?)?;
    let (output, saved) = linear.forward(&cx, &input)?;
    linear.backward(&cx, saved.clone(), &output)?;
    assert_refused(linear.backward(&cx, saved, &output), &["adapter", "second forward"]);
    Ok(())
}

#[test]
fn the_seed_alone_decides_an_external_passs_dropout() -> Result<()> {
    let device = cpu();
    let dropout = Dropout::new(Scope::new(&device, 0), 0.5)?;
    let ones = full(&device, &[8, 2, 16], 1.0);
    let step = ExternalStep::new(&device)?;
    let run = |seed| values(&dropout.forward(&step.context(None, Batch::default(), seed).unwrap(), &ones).unwrap().0);
    assert_eq!(run(Some(7)), run(Some(7)));
    assert_ne!(run(Some(7)), run(Some(8)));
    assert_eq!(run(None), values(&ones));
    Ok(())
}

#[test]
fn a_restored_history_sets_the_scale() -> Result<()> {
    let device = cpu();
    let linear = linear(&device, 16, 16);
    let input = random(&device, &[4, 16], 0);
    let state = linear.scaling(Role::Input);
    let empty = state.snapshot();
    let measured = infer(&linear, delayed(), &input);

    state.restore(&device, &AmaxHistory::new(&device, 1e-6, &[1e-7, 1e-6])?)?;
    assert_eq!((state.amax()?, state.history()?), (Some(1e-6), vec![1e-7, 1e-6]));
    assert!(l2_norm(&infer(&linear, delayed(), &input)) < 1e-5 * l2_norm(&measured));
    state.restore(&device, &empty)?;
    assert_identical(&[infer(&linear, delayed(), &input)], &[measured]);
    assert_refused(AmaxHistory::new(&device, 1.0, &[f32::NAN]), &["NaN"]);
    Ok(())
}

#[repr(align(64))]
#[derive(Clone)]
struct CacheLine(#[allow(dead_code)] [u8; 64]);

/// Counts its live buffers. It gives addresses that are `misalignment` bytes off, and memory that is not zero.
struct CountingAllocator {
    live: Arc<()>,
    calls: Arc<AtomicUsize>,
    misalignment: usize,
}

// SAFETY: each buffer is a new vector, which only its owner holds.
unsafe impl Allocator for CountingAllocator {
    fn allocate(&self, bytes: usize) -> Result<ForeignBuffer> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        let mut lines = vec![CacheLine([0xff; 64]); bytes / 64 + 2];
        let start = lines.as_mut_ptr().cast::<u8>().wrapping_add(self.misalignment);
        // SAFETY: the vector has the room, and moving it does not move its elements.
        Ok(unsafe { ForeignBuffer::on_host(start, bytes, (lines, Arc::clone(&self.live))) })
    }
}

#[test]
fn a_callers_allocator_stands_in_for_the_pool() -> Result<()> {
    let (live, calls) = (Arc::new(()), Arc::new(AtomicUsize::new(0)));
    let allocator =
        |misalignment| CountingAllocator { live: Arc::clone(&live), calls: Arc::clone(&calls), misalignment };
    let device = cpu().with_allocator(allocator(0));
    for recipe in every_recipe() {
        let run = |device: &Device| own_pass(&layer_in(Scope::new(device, 0)), recipe, &random(device, &[9, 2, 32], 1));
        assert_identical(&run(&device)?, &run(&cpu())?);
    }
    assert_eq!(device.memory().peak, 0);
    assert!(calls.load(Ordering::Relaxed) > 100);
    // This handle and the allocator are all that is left.
    assert_eq!(Arc::strong_count(&live), 2);

    assert_refused(Tensor::zeros(&cpu().with_allocator(allocator(4)), &[1], DType::F32), &["align to 64"]);
    Ok(())
}
