//! Resuming from a checkpoint, on the same number of ranks and on another.

use tempfile::tempdir;

use super::*;
#[cfg(unix)]
use crate::fuzz::{child_folder, rerun_in_child};

#[cfg(unix)]
#[test]
fn r18_a_new_process_goes_on_bit_for_bit() {
    let mesh = single_rank_mesh();
    let mut run = TrainingRun::new(&mesh, DType::BF16);
    if let Some(folder) = child_folder() {
        run.checkpoint().load(&folder).unwrap();
        run.train(5);
        return run.save(&folder);
    }
    let interrupted = tempdir().unwrap();
    let uninterrupted = tempdir().unwrap();
    run.train(5);
    run.save(&interrupted);
    assert!(rerun_in_child("", interrupted.path()).output().unwrap().status.success());
    run.train(5);
    run.save(&uninterrupted);
    assert_eq!(contents(&interrupted), contents(&uninterrupted));
}

#[test]
fn loading_replaces_all_that_a_run_had_even_with_an_untrained_state() {
    for (dtype, steps) in [(DType::F32, 0), (DType::F16, 4)] {
        let folder = tempdir().unwrap();
        let run = |mesh: &Mesh| {
            let mut run = TrainingRun::new(mesh, dtype);
            run.train(steps);
            run.save(&folder);
            let expected = run.train(4);
            let loaded = run.checkpoint().load(&folder)?;
            assert!(loaded.missing.is_empty());
            assert!(loaded.unexpected.is_empty());
            assert_eq!(loaded.ranks, 4);
            assert_identical(&run.train(4), &expected);
            Ok::<_, Error>(())
        };
        Mesh::run(&cpu(), &[("data", 2), ("tensor", 2)], run).unwrap();
    }
}

#[test]
fn r37_two_ranks_save_what_one_or_four_load_with_every_tensor_equal() {
    let first = tempdir().unwrap();
    let second = tempdir().unwrap();
    let save = |mesh: &Mesh| {
        let mut run = TrainingRun::new(mesh, DType::BF16);
        let trained = run.train(3).split_off(3);
        run.checkpoint().max_file_bytes(4096).save(&first, &UserState::default()).map(|()| trained)
    };
    let trained = Mesh::run(&cpu(), &[("tensor", 2)], save).unwrap().remove(0);
    for ranks in [1, 4] {
        let load = |mesh: &Mesh| {
            let mut run = TrainingRun::new(mesh, DType::BF16);
            run.checkpoint().load(&first)?;
            assert_identical(&weights(&run.layer), &trained);
            run.save(&second);
            let mut in_f32 = TrainingRun::new(mesh, DType::F32);
            in_f32.checkpoint().load(&first)?;
            let cx = Context::inference(mesh.device(), None)?;
            let input = ops::scatter_sequence(&cx, &in_f32.parallel, &random(mesh.device(), &[6, 2, 8], 0))?;
            ops::gather_sequence(&cx, &in_f32.parallel, &in_f32.layer.forward(&cx, &input)?.0)
        };
        let output = Mesh::run(&cpu(), &[("tensor", ranks)], load).unwrap().remove(0);
        let mesh = single_rank_mesh();
        assert_eq!(contents(&second), contents(&first));
        let plain = TrainingRun::new(&mesh, DType::F32).layer;
        for (parameter, value) in plain.parameters().iter().zip(&trained) {
            parameter.load(&value.to_device(mesh.device()).unwrap()).unwrap();
        }
        assert_close(&output, &infer(&plain, None, &random(mesh.device(), &[6, 2, 8], 0)), 1e-6);
    }
}

#[test]
fn r19_the_size_does_not_grow_with_the_steps() {
    let folder = tempdir().unwrap();
    let device = cpu();
    let linear = linear(&device, 16, 16);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    let [early, late] = [1, 999].map(|steps| {
        for seed in 0..steps {
            train_step(&autocast, &linear, &random(&device, &[4, 16], seed), &random(&device, &[4, 16], 0));
        }
        Checkpoint::new(&linear).autocast(&autocast).save(&folder, &UserState::default()).unwrap();
        let data = files(folder.path()).into_iter().filter(|file| !file.ends_with("manifest.json"));
        (data.map(|file| file.metadata().unwrap().len()).collect::<Vec<_>>(), device.memory().in_use)
    });
    assert_eq!(early, late);
}

#[test]
fn ranks_share_the_writing_and_no_file_passes_the_limit() {
    let folder = tempdir().unwrap();
    let run = |mesh: &Mesh| {
        let build = |seed| {
            Mlp::builder(40, 90)
                .parallel(Parallel::tensor(mesh.group("tensor")?))
                .build(Scope::new(mesh.device(), seed))
        };
        let first = build(0)?;
        let second = build(1)?;
        assert_refused(Checkpoint::new(&first).save(&folder, &UserState::default()), &["give their mesh"]);
        assert_refused(
            Checkpoint::new(&first).mesh(mesh).max_file_bytes(99).save(&folder, &UserState::default()),
            &["4096"],
        );
        Checkpoint::new(&first).mesh(mesh).max_file_bytes(5000).save(&folder, &UserState::default())?;
        Checkpoint::new(&second).mesh(mesh).load(&folder)?;
        assert_identical(&weights(&second), &weights(&first));
        Ok::<_, Error>(())
    };
    Mesh::run(&cpu(), &[("tensor", 2)], run).unwrap();
    let stored = Stored::open(&folder, &single_rank_mesh()).unwrap();
    let written = ["rank-0", "rank-1"]
        .map(|rank| stored.files().filter(|(name, _)| name.starts_with(rank)).map(|(_, bytes)| bytes).sum::<u64>());
    assert!(stored.files().all(|(_, bytes)| bytes <= 5000), "{written:?}");
    assert!(written.iter().all(|&bytes| bytes > 14_400), "{written:?}");
}

#[test]
fn stages_with_their_own_layers_and_state_load_as_one_model() {
    let folder = tempdir().unwrap();
    let build =
        |device: &Device, seed, index: usize| Linear::builder(4, 4).build(Scope::new(device, seed).at(index)).unwrap();
    let save = |mesh: &Mesh| {
        let stage = build(mesh.device(), 7, mesh.rank());
        let rank = mesh.rank() as u8;
        let checkpoint = Checkpoint::new(&stage).mesh(mesh);
        assert_refused(
            checkpoint.save(&folder, &UserState::default().global("epoch", [rank])),
            &["disagree on user/epoch"],
        );
        checkpoint.save(
            &folder,
            &UserState::default().global("epoch", "3").global("none", []).per_rank("../\"row\"", [rank; 2]),
        )
    };
    Mesh::run(&cpu(), &[("stage", 2)], save).unwrap();
    let model = [0, 1].map(|index| build(&cpu(), 0, index));
    let loaded = Checkpoint::new(&model).load(&folder).unwrap();
    assert_identical(&weights(&model), &weights(&[0, 1].map(|index| build(&cpu(), 7, index))));
    assert_eq!(
        [loaded.global("epoch"), loaded.global("none"), loaded.global("other")],
        [Some(&b"3"[..]), Some(&[]), None]
    );
    assert_eq!([0, 1, 2].map(|rank| loaded.per_rank(rank, "../\"row\"")), [Some(&[0; 2][..]), Some(&[1; 2]), None]);
}

#[test]
fn a_checkpoint_of_version_1_still_opens_whole() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/checkpoints/version-1");
    let folder = tempdir().unwrap();
    let mesh = single_rank_mesh();
    let user_state = UserState::default().global("epoch", "3").global("long", vec![7; 9000]).per_rank("row", [0]);
    let mut run = TrainingRun::new(&mesh, DType::BF16);
    let loaded = run.checkpoint().load(fixture).unwrap();
    assert!(loaded.missing.is_empty());
    assert!(loaded.unexpected.is_empty());
    assert!(loaded.per_rank(1, "row") == Some(&[1]));
    assert_eq!(loaded.ranks, 2);
    assert_eq!(run.autocast.steps(), 5);
    assert_eq!(run.optimizer.loss_scale().to_scalar().unwrap(), 4.0);
    assert!(amax_histories(&run.layer).iter().all(|history| history.len() == 4));
    run.checkpoint().save(&folder, &user_state).unwrap();
    assert_eq!(
        contents(&folder),
        contents(fixture).into_iter().filter(|tensor| tensor.name != "rank/1/row").collect::<Vec<_>>()
    );
}
