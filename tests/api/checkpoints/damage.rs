//! Saves that are killed or fail, and files that are damaged.

use std::fs;

use tempfile::tempdir;

use super::*;
#[cfg(unix)]
use crate::fuzz::{child_folder, rerun_in_child};

#[cfg(unix)]
#[test]
fn a_save_killed_at_a_hundred_points_leaves_the_old_or_the_new_checkpoint() {
    use std::io::{BufRead, BufReader};

    let model = |mesh: &Mesh| {
        Mlp::builder(32, 64)
            .parallel(Parallel::tensor(mesh.group("tensor").unwrap_or_default()))
            .build(Scope::new(mesh.device(), 0))
            .unwrap()
    };
    if let Some(folder) = child_folder() {
        let save_until_killed = |mesh: &Mesh| {
            let model = model(mesh);
            // Every weight holds the number of its save, and each finished save is reported on stderr.
            for number in 1..5000u16 {
                for parameter in model.parameters() {
                    parameter.set_value(&full(mesh.device(), parameter.shape(), number.into()))?;
                }
                let user_state = UserState::default().global("number", number.to_le_bytes());
                Checkpoint::new(&model).mesh(mesh).max_file_bytes(4096).save(&folder, &user_state)?;
                eprintln!("{number}");
            }
            Ok::<_, Error>(())
        };
        Mesh::run(&cpu(), &[("tensor", 2)], save_until_killed).unwrap();
        return;
    }
    let folder = tempdir().unwrap();
    let mut rng = Rng::with_seed(0);
    let mesh = single_rank_mesh();
    let mut half_written = 0;
    for _ in 0..100 {
        let mut child = rerun_in_child("", folder.path())
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        let mut saved =
            BufReader::new(child.stderr.take().unwrap()).lines().map(|line| line.unwrap().parse::<u16>().ok());

        let mut wait_for_save = |number| {
            saved.by_ref().map(Option::unwrap).find(|&done| done == number).map(|_| std::time::Instant::now()).unwrap()
        };
        let start = wait_for_save(1);
        let end = wait_for_save(2);
        // The kill comes after a seeded fraction of the time that the last save took.
        std::thread::sleep((end - start).mul_f64(1.2 * rng.f64()));
        child.kill().unwrap();
        child.wait().unwrap();

        let last = saved.flatten().fold(2, u16::max);
        let model = model(&mesh);
        let loaded = Checkpoint::new(&model).load(&folder).unwrap();
        let number = u16::from_le_bytes(loaded.global("number").unwrap().try_into().unwrap());
        assert!([last, last + 1].contains(&number));
        assert!(weights(&model).iter().flat_map(values).all(|value| value == f32::from(number)));
        // A finished save leaves only the manifest and one data folder.
        half_written += usize::from(fs::read_dir(&folder).unwrap().count() > 2);
    }
    assert!(half_written > 10);
    Checkpoint::new(&model(&mesh)).save(&folder, &UserState::default()).unwrap();
    assert_eq!(files(folder.path()).len(), 2);
}

/// A limit on the size of files fails a write as a full disk does, and needs no privilege.
#[cfg(unix)]
#[test]
fn a_write_that_fails_is_named_on_every_rank_and_keeps_the_old_checkpoint() {
    if let Some(folder) = child_folder() {
        let save = |mesh: &Mesh| {
            let user_state = UserState::default().per_rank("big", vec![0; mesh.rank() << 20]);
            assert_refused(
                TrainingRun::new(mesh, DType::F32).checkpoint().save(&folder, &user_state),
                &["rank-1", "File too large"],
            );
            Ok::<_, Error>(())
        };
        Mesh::run(&cpu(), &[("tensor", 2)], save).unwrap();
        return;
    }
    let folder = tempdir().unwrap();
    let mesh = single_rank_mesh();
    TrainingRun::new(&mesh, DType::F32).save(&folder);
    let before = (files(folder.path()), contents(&folder));
    let output = rerun_in_child("trap '' XFSZ; ulimit -f 200", folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!((files(folder.path()), contents(&folder)), before);
}

#[test]
fn a_damaged_or_newer_checkpoint_is_refused_by_name_and_changes_nothing() {
    let folder = tempdir().unwrap();
    let mesh = single_rank_mesh();
    let mut rng = Rng::with_seed(0);
    let [mut saved, mut run, mut untouched] = [0; 3].map(|_| TrainingRun::new(&mesh, DType::BF16));
    saved.train(3);
    saved.checkpoint().max_file_bytes(8192).save(&folder, &UserState::default()).unwrap();
    assert_identical(&run.train(1), &untouched.train(1));
    for path in files(folder.path()) {
        let intact = fs::read(&path).unwrap();
        let name = path.file_name().unwrap().to_str().unwrap();
        let mut assert_load_refused = |bytes: &[u8], words: &[&str]| {
            fs::write(&path, bytes).unwrap();
            assert_refused(run.checkpoint().load(&folder), &[&[name], words].concat());
        };
        let is_manifest = name == "manifest.json";
        assert_load_refused(&intact[..intact.len() - 3], &[if is_manifest { "damaged" } else { "cut short" }]);
        assert_load_refused(&[], &[]);
        for _ in 0..if is_manifest { 300 } else { 10 } {
            let mut flipped = intact.clone();
            let position = rng.usize(..intact.len());
            flipped[position] ^= 1 << rng.u8(..8);
            assert_load_refused(&flipped, if is_manifest { &[] } else { &["checksum"] });
        }
        if is_manifest {
            assert_load_refused(
                String::from_utf8_lossy(&intact).replace("\"version\": 1", "\"version\": 2").as_bytes(),
                &["version is 2", "newer"],
            );
            assert_refused(saved.checkpoint().save(&folder, &UserState::default()), &["will not be replaced"]);
        }
        fs::remove_file(&path).unwrap();
        assert_refused(run.checkpoint().load(&folder), &[name]);
        fs::write(&path, intact).unwrap();
    }
    assert_identical(&run.train(2), &untouched.train(2));
    run.checkpoint().load(&folder).unwrap();
}

#[test]
fn damage_that_one_rank_finds_stops_all() {
    let folder = tempdir().unwrap();
    let mesh = single_rank_mesh();
    TrainingRun::new(&mesh, DType::F32).save(&folder);
    let file = files(folder.path()).pop().unwrap();
    let mut bytes = fs::read(&file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file, bytes).unwrap();
    let results = Mesh::run(&cpu(), &[("tensor", 4)], |mesh| {
        Ok::<_, Error>(TrainingRun::new(mesh, DType::F32).checkpoint().load(&folder))
    });
    for result in results.unwrap() {
        assert_refused(result, &["checksum"]);
    }
}

#[test]
fn a_save_leaves_other_files_alone() {
    let folder = tempdir().unwrap();
    let mesh = single_rank_mesh();
    let notes = folder.path().join("notes.txt");
    let mut run = TrainingRun::new(&mesh, DType::F32);
    fs::write(&notes, "mine").unwrap();
    run.save(&folder);
    run.save(&folder);
    assert!(
        files(folder.path())
            .iter()
            .all(|file| file.metadata().unwrap().permissions() == notes.metadata().unwrap().permissions())
    );
    assert_refused(run.checkpoint().save(&notes, &UserState::default()), &["notes.txt", "cannot make"]);
    assert_eq!(files(folder.path()).len(), 3);
    assert_eq!(fs::read_to_string(notes).unwrap().as_str(), "mine");
    fs::write(folder.path().join("manifest.json"), "{\"name\": \"my web app\"}").unwrap();
    assert_refused(run.checkpoint().prepare(&folder), &["will not be replaced"]);
}

#[test]
fn a_weight_or_a_moment_that_is_not_finite_on_one_rank_is_named_on_all() {
    let check = |mesh: &Mesh| {
        let parallel = Parallel::tensor(mesh.group("tensor")?);
        let linear = Linear::builder(2, 2).bias(false).column_parallel(parallel).build(Scope::new(mesh.device(), 0))?;
        let mut optimizer = AdamW::new([ParameterGroup::new(&linear)])?;
        let on_last_rank = |value| full(mesh.device(), &[1, 2], if mesh.rank() == 1 { value } else { 1.0 });
        let find = |optimizer: &mut AdamW| Checkpoint::new(&linear).optimizer(optimizer).mesh(mesh).find_not_finite();

        linear.weight().set_value(&on_last_rank(1e30))?;
        assert_eq!(find(&mut optimizer)?, None);
        // This gradient is finite, but its square is not.
        linear.weight().set_gradient(&on_last_rank(1e30))?;
        optimizer.step(0.1)?;
        assert_eq!(find(&mut optimizer)?.unwrap(), "optimizer/exp_avg_sq/weight");
        linear.weight().set_value(&on_last_rank(f32::NAN))?;
        assert_eq!(find(&mut optimizer)?.unwrap(), "weight");
        Ok::<_, Error>(())
    };
    Mesh::run(&cpu(), &[("tensor", 2)], check).unwrap();
}
