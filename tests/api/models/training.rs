//! The training loop and its batches. The command's tests compare it with `transformers`.

use ottava::optim::Schedule;

use super::*;

fn examples() -> Vec<Example> {
    (2..9).map(|length| Example::new(ids(3 * length)[length as usize..].to_vec())).collect()
}

fn options(steps: usize) -> TrainerOptions {
    TrainerOptions::new(steps, Schedule::cosine(1e-2).warmup_steps(1))
}

#[test]
fn schedules_have_the_rates_of_transformers() {
    let rates = |schedule: Schedule| (1..=7).map(|step| schedule.learning_rate(step, 6)).collect::<Vec<_>>();
    assert_eq!(rates(Schedule::constant(2.0)), [2.0; 7]);
    assert_eq!(rates(Schedule::constant(2.0).warmup_steps(8)), [0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5]);
    assert_eq!(rates(Schedule::linear(2.0).warmup_steps(2)), [0.0, 1.0, 2.0, 1.5, 1.0, 0.5, 0.0]);
    assert_eq!(rates(Schedule::cosine(3.0).warmup_steps(3)), [0.0, 1.0, 2.0, 3.0, 2.25, 0.75, 0.0]);
    let slow = Schedule::inverse_square_root(2.0).warmup_steps(4);
    assert_eq!([1, 4, 16].map(|step| slow.learning_rate(step, 1)), [0.5, 2.0, 1.0]);
}

#[test]
fn a_checkpoint_without_frozen_weights_resumes_a_fit_bit_for_bit() -> ottava::Result<()> {
    let examples = examples();
    let batches = Batches::new(&examples, 3)?.shuffle(5).packing(20);
    let [unbroken, resumed] = [0; 2].map(|_| {
        let mut model = load("gpt2", &cpu());
        model.add_lora(Lora::builder(2), &["all-linear"], 0).unwrap();
        model
    });
    let folder = tempfile::tempdir().unwrap();

    let mut trainer = Trainer::new(&unbroken, options(7).recipe(delayed()))?;
    trainer.learn(&batches)?;
    trainer.learn(&batches)?;
    trainer.checkpoint().without_frozen().save(&folder, &Default::default())?;
    let mut expected = Vec::new();
    trainer.fit(&batches, |update| expected.push(*update))?;
    assert_eq!(expected.iter().map(|update| update.step).collect::<Vec<_>>(), [3, 4, 5, 6, 7]);

    let mut trainer = Trainer::new(&resumed, options(7).recipe(delayed()))?;
    assert_refused(trainer.checkpoint().load(&folder), &["missing", "embedding.weight"]);
    trainer.checkpoint().without_frozen().load(&folder)?;
    let mut updates = Vec::new();
    trainer.fit(&batches, |update| updates.push(*update))?;
    assert_eq!(updates, expected);
    assert_identical(&weights(&resumed), &weights(&unbroken));
    Ok(())
}

#[test]
fn a_batch_with_nothing_to_predict_gives_way_to_the_next_example() -> ottava::Result<()> {
    let masked = Example::with_loss_mask(vec![4, 5], vec![true, false])?;
    let useful = Example::new(vec![6, 7]);
    let examples = vec![useful.clone(), masked.clone(), masked.clone(), Example::new(vec![])];
    let batches = Batches::new(&examples, 2)?;
    assert_eq!(batches.batch(0)?, examples[..2]);
    assert_eq!(batches.batch(1)?, [useful]);

    assert_refused(Batches::new(&vec![masked], 1)?.batch(0), &["no example has a token"]);
    assert_refused(Batches::new(&examples, 0), &["batch size is 0"]);
    assert_refused(Batches::new(&Vec::new(), 1), &["no examples"]);
    Ok(())
}

#[test]
fn a_failed_update_changes_nothing_and_the_trainer_goes_on() -> ottava::Result<()> {
    let examples = examples();
    let batches = Batches::new(&examples, 4)?.micro_batch_size(1);
    let [undisturbed, model] = [0; 2].map(|_| load("llama", &cpu()));
    Trainer::new(&undisturbed, options(3))?.fit(&batches, |_| {})?;

    let mut trainer = Trainer::new(&model, options(3))?;
    let bad_examples = vec![examples[0].clone(), Example::new(vec![1, VOCABULARY])];
    assert_refused(trainer.learn(&Batches::new(&bad_examples, 2)?.micro_batch_size(1)), &["61", "out of range"]);
    assert_refused(trainer.update_with(|_| Ok(Loss::new(1.0, 1))), &["one step"]);
    trainer.fit(&batches, |_| {})?;
    assert_identical(&weights(&model), &weights(&undisturbed));
    Ok(())
}

#[test]
fn bad_settings_and_divergence_are_errors() -> ottava::Result<()> {
    let model = load("llama", &cpu());
    assert_refused(Trainer::new(&model, TrainerOptions::new(1, Schedule::linear(-1.0))), &["learning rate is -1"]);
    assert_refused(Trainer::new(&model, options(1).clipping(0.0)), &["limit is 0"]);
    assert_refused(Trainer::new(&model, options(1))?.loss_options(LossReduction::Sum.into()), &["reduction is Sum"]);

    let examples = examples();
    let huge = TrainerOptions::new(9, Schedule::constant(1e38)).weight_decay(1e9);
    assert_refused(Trainer::new(&model, huge)?.fit(&Batches::new(&examples, 2)?, |_| {}), &["step 2", "lower"]);
    model.set_frozen(true);
    assert_refused(Trainer::new(&model, options(1)), &["every parameter is frozen"]);
    Ok(())
}

#[test]
fn adapters_of_a_model_with_f32_gradients_have_them_too() -> ottava::Result<()> {
    let options = ModelOptions::default().dtype(DType::BF16).f32_gradients(true);
    let [mut added, mut loaded] = [0; 2].map(|_| Model::load(fixture("llama"), &cpu(), &options).unwrap());
    added.add_lora(Lora::builder(2), &["all-linear", "embed_tokens"], 0)?;
    loaded.load_lora(fixture("llama").join("lora"))?;
    for model in [added, loaded] {
        Autocast::new(&cpu(), None)?.step(&model, |cx| model.learn(cx, &tokens(&model)))?;
        for parameter in model.parameters().iter().filter(|parameter| !parameter.is_frozen()) {
            assert_eq!(parameter.gradient()?.unwrap().dtype(), DType::F32, "{}", parameter.path());
        }
    }
    Ok(())
}

#[test]
fn accumulating_in_16_bits_is_warned_of_once() {
    assert_warns(&["16 bits"], || {
        let model = Model::load(fixture("llama"), &cpu(), &ModelOptions::default().dtype(DType::BF16))?;
        Trainer::new(&model, options(2))?.fit(&Batches::new(&examples(), 2)?.micro_batch_size(1), |_| {})
    });
}

#[test]
fn an_export_takes_the_callers_files_but_no_paths() -> ottava::Result<()> {
    let model = load("llama_tied", &cpu());
    let folder = tempfile::tempdir().unwrap();
    for name in ["../notes", "config.json", "model.safetensors", ""] {
        assert_refused(model.export_with(&folder, &ExportOptions::default().file(name, "")), &[name, "a path"]);
    }
    ExportOptions::check_folder(&folder)?;
    model.export_with(&folder, &ExportOptions::default().file("tokenizer.json", "mine"))?;
    assert_eq!(fs::read_to_string(folder.path().join("tokenizer.json")).unwrap(), "mine");
    assert_refused(ExportOptions::check_folder(&folder), &["no empty folder"]);
    Ok(())
}
