//! Filters, names that do not match, and plain weights.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::tempdir;

use super::*;

fn two_linears(seed: u64, names: [&str; 2]) -> [Linear; 2] {
    let scope = Scope::new(&cpu(), seed);
    names.map(|name| Linear::builder(4, 4).bias(false).build(scope.at(name)).unwrap())
}

#[test]
fn missing_and_unexpected_names_are_refused_or_reported() {
    let folder = tempdir().unwrap();
    let saved = two_linears(0, ["a", "b"]);
    let model = two_linears(1, ["a", "c"]);
    Checkpoint::new(&saved).save(&folder, &UserState::default()).unwrap();
    let before = weights(&model);
    assert_refused(Checkpoint::new(&model).load(&folder), &["missing", "c.weight"]);
    assert_refused(Checkpoint::new(&model[0]).load(&folder), &["unexpected", "b.weight"]);
    assert_refused(
        Checkpoint::new(&Linear::builder(4, 5).bias(false).build(Scope::new(&cpu(), 0).at("a")).unwrap())
            .strict(false)
            .load(&folder),
        &["a.weight", "[4, 4]", "[5, 4]"],
    );
    assert_identical(&weights(&model), &before);
    let loaded = Checkpoint::new(&model).strict(false).load(&folder).unwrap();
    assert_eq!([&loaded.missing[0], &loaded.unexpected[0]], ["c.weight", "b.weight"]);
    assert_identical(&weights(&model), &[weights(&saved).remove(0), before[1].clone()]);
    assert_refused(Checkpoint::new(&(&saved, &model)).save(&folder, &UserState::default()), &["two parts", "a.weight"]);
}

#[test]
fn a_filter_chooses_parameters_with_their_state() {
    let folder = tempdir().unwrap();
    let mesh = single_rank_mesh();
    let mut first = TrainingRun::new(&mesh, DType::F32);
    let mut second = TrainingRun::new(&mesh, DType::F32);
    let is_mlp = |path: &str| path.contains("mlp");
    let untrained = weights(&second.layer);
    let trained = first.train(2).split_off(2);
    first.checkpoint().filter(is_mlp).save(&folder, &UserState::default()).unwrap();
    assert!(contents(&folder).iter().all(|tensor| !tensor.name.contains("attention")));
    assert_refused(second.checkpoint().load(&folder), &["missing", "self_attention"]);
    assert!(second.checkpoint().filter(is_mlp).load(&folder).unwrap().missing.is_empty());
    let expected = second
        .layer
        .parameters()
        .into_iter()
        .enumerate()
        .map(|(index, parameter)| if is_mlp(parameter.path()) { &trained } else { &untrained }[index].clone());
    assert_identical(&weights(&second.layer), &expected.collect::<Vec<_>>());
}

#[test]
fn r21_plain_weights_load_with_fresh_state_and_say_so() {
    let folder = tempdir().unwrap();
    let device = cpu();
    let weight = random(&device, &[5, 10], 0);
    let path = folder.path().join("weights.safetensors");
    let bytes = [weight.to_bytes().unwrap(), vec![0; 10], vec![0x80; 3]];
    let headers =
        [("weight", Dtype::F32, vec![5, 10]), ("bias", Dtype::BF16, vec![5]), ("_extra_state", Dtype::U8, vec![3])];
    let views = headers
        .into_iter()
        .zip(&bytes)
        .map(|((name, dtype, shape), bytes)| (name, TensorView::new(dtype, shape, bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &path).unwrap();

    let linear = linear(&device, 10, 5);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    train_step(&autocast, &linear, &random(&device, &[2, 10], 0), &random(&device, &[2, 5], 0));
    let mut optimizer = AdamW::new([ParameterGroup::new(&linear)]).unwrap();
    let loaded = Checkpoint::new(&linear).optimizer(&mut optimizer).load(&path).unwrap();
    assert!(loaded.missing.contains(&"fp8/weight_scaling".to_owned()));
    assert!(loaded.unexpected == ["_extra_state"]);
    assert!(amax_histories(&linear).concat().is_empty());
    assert!(linear.weight().gradient().unwrap().is_none());
    assert_identical(&weights(&linear), &[weight, full(&device, &[5], 0.0)]);
    assert_refused(Checkpoint::new(&two_linears(0, ["a", "b"])).load(&path), &["missing", "a.weight"]);
}

#[test]
fn a_compressed_weight_keeps_its_codes() {
    let folder = tempdir().unwrap();
    let model = linear(&cpu(), 70, 9);
    model.weight().compress(Compression::fp8().centered(true)).unwrap();
    let before = weights(&model);
    Checkpoint::new(&model).save(&folder, &UserState::default()).unwrap();
    Checkpoint::new(&model).load(&folder).unwrap();
    assert_identical(&weights(&model), &before);
    assert!(model.weight().compression().is_some());
}
