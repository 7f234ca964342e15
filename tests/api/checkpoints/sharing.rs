//! Readers and writers that meet in one folder.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use ottava::checkpoint::LockedFolder;
use tempfile::tempdir;

use super::*;

fn model(mesh: &Mesh) -> Mlp {
    let parallel = Parallel::tensor(mesh.group("tensor").unwrap_or_default());
    Mlp::builder(32, 64).parallel(parallel).build(Scope::new(mesh.device(), 0)).unwrap()
}

/// Saves a checkpoint of several files, whose weights and user state all hold `number`.
fn save_number(folder: &Path, number: u8) -> Result<()> {
    let mesh = single_rank_mesh();
    let model = model(&mesh);
    for parameter in model.parameters() {
        parameter.set_value(&full(mesh.device(), parameter.shape(), number.into()))?;
    }
    Checkpoint::new(&model).max_file_bytes(4096).save(folder, &UserState::default().global("number", [number]))
}

/// Loads what [`save_number`] saved, and asserts that all of it is from one save.
fn load_number(folder: &Path, mesh: &Mesh) -> Result<u8> {
    let model = model(mesh);
    let number = Checkpoint::new(&model).mesh(mesh).load(folder)?.global("number").unwrap()[0];
    assert!(weights(&model).iter().flat_map(values).all(|value| value == f32::from(number)));
    Ok(number)
}

#[test]
fn loads_during_the_saves_of_two_writers_see_one_whole_checkpoint() {
    let folder = tempdir().unwrap();
    let path = folder.path();
    save_number(path, 0).unwrap();
    let is_saving = AtomicBool::new(true);
    thread::scope(|scope| {
        let load_while_saving = |ranks| {
            while is_saving.load(Ordering::Relaxed) {
                let numbers = Mesh::run(&cpu(), &[("tensor", ranks)], |mesh| load_number(path, mesh)).unwrap();
                assert!(numbers.iter().all(|number| *number == numbers[0]));
            }
        };
        scope.spawn(move || load_while_saving(1));
        scope.spawn(move || load_while_saving(4));

        let save_each = move |numbers: std::ops::Range<u8>| {
            for number in numbers {
                while let Err(cause) = save_number(path, number) {
                    assert!(cause.to_string().contains("another run"), "{cause}");
                    thread::yield_now();
                }
            }
        };
        let writers = [1..60, 60..120].map(|numbers| scope.spawn(move || save_each(numbers)));
        let results = writers.map(|writer| writer.join());
        is_saving.store(false, Ordering::Relaxed);
        assert!(results.iter().all(Result::is_ok));
    });
    assert!([59, 119].contains(&load_number(path, &single_rank_mesh()).unwrap()));
    assert_eq!(fs::read_dir(path).unwrap().count(), 2);
}

#[test]
fn what_is_open_stays_the_old_checkpoint() {
    let folder = tempdir().unwrap();
    save_number(folder.path(), 1).unwrap();
    let stored = Stored::open(&folder, &single_rank_mesh()).unwrap();
    save_number(folder.path(), 2).unwrap();
    assert_eq!(stored.global("number").unwrap(), Some(vec![1]));
}

#[test]
fn a_locked_folder_keeps_other_writers_out_even_after_it_was_deleted() {
    let parent = tempdir().unwrap();
    let path = parent.path().join("run");
    let mesh = single_rank_mesh();
    let mut run = TrainingRun::new(&mesh, DType::F32);
    let mut folder = LockedFolder::open(&path, &mesh).unwrap();
    for _ in 0..2 {
        run.checkpoint().save_in(&mut folder, &UserState::default()).unwrap();
        assert_refused(save_number(&path, 1), &["another run"]);
        assert_refused(Stored::open(&path, &mesh).unwrap().rewrite(&path, &mesh, 4096), &["another run"]);
        fs::remove_dir_all(&path).unwrap();
    }

    let other_run = LockedFolder::open(&path, &mesh).unwrap();
    assert_refused(run.checkpoint().save_in(&mut folder, &UserState::default()), &["another run"]);
    drop(folder);
    assert_refused(save_number(&path, 1), &["another run"]);
    drop(other_run);
    save_number(&path, 1).unwrap();
}

#[test]
fn a_kept_checkpoint_outlives_saves_even_if_it_is_damaged() {
    let path = tempdir().unwrap();
    let mesh = single_rank_mesh();
    let mut run = TrainingRun::new(&mesh, DType::F32);
    let mut folder = LockedFolder::open(&path, &mesh).unwrap();
    assert_eq!(folder.keep().unwrap(), None);
    run.train(2);
    run.checkpoint().save_in(&mut folder, &UserState::default()).unwrap();
    let before = contents(&path);

    let kept = folder.keep().unwrap().unwrap();
    assert_eq!((&kept.path, kept.steps), (&path.path().join("kept-step-2"), Some(2)));
    assert_eq!(folder.keep().unwrap().as_ref(), Some(&kept));
    run.train(1);
    run.checkpoint().max_file_bytes(4096).save_in(&mut folder, &UserState::default()).unwrap();
    assert_eq!(contents(&kept.path), before);

    let data_files = files(&path.path().join("ottava-data-2"));
    fs::remove_file(&data_files[0]).unwrap();
    let damaged = folder.keep().unwrap().unwrap();
    assert_eq!(files(&damaged.path.join("ottava-data-2")).len(), data_files.len() - 1);
}

#[test]
fn ranks_that_save_to_different_folders_change_neither() {
    let folders = [0; 2].map(|_| tempdir().unwrap());
    // The second folder then has a data folder of the name that the first will use next.
    for (index, number) in [(0, 1), (1, 1), (1, 2)] {
        save_number(folders[index].path(), number).unwrap();
    }
    let before = folders.each_ref().map(contents);
    let save =
        |mesh: &Mesh| Checkpoint::new(&model(mesh)).mesh(mesh).save(&folders[mesh.rank()], &UserState::default());
    assert_refused(Mesh::run(&cpu(), &[("tensor", 2)], save), &["rank 0's folder"]);
    assert_eq!(folders.each_ref().map(contents), before);
}
