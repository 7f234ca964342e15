//! Exporting to the Hugging Face format: the files must hold what `transformers` itself wrote.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::*;

#[test]
fn an_export_from_any_layout_holds_the_fixtures_own_tensors() {
    let root = tempfile::tempdir().unwrap();
    for (ranks, name) in
        [1, 3].into_iter().flat_map(|ranks| DECODERS.into_iter().chain(ENCODERS).map(move |name| (ranks, name)))
    {
        let folder = root.path().join(format!("new/{name}-{ranks}"));
        Mesh::run(&cpu(), &[("tensor", ranks)], |mesh| {
            let options =
                ModelOptions::default().dtype(DType::BF16).parallel(Parallel::sequence(mesh.group("tensor")?));
            Model::load(fixture(name), mesh.device(), &options)?.export(&folder)
        })
        .unwrap();
        let files = fs::read_dir(fixture(name)).unwrap().map(|entry| entry.unwrap().path());
        let shards = files.filter(|path| {
            path.extension().is_some_and(|kind| kind == "safetensors") && !path.ends_with("expected.safetensors")
        });
        let original: StoredTensors =
            shards.flat_map(|path| read_tensors(&path)).filter(|(name, _)| !name.starts_with("pooler.")).collect();
        assert!(read_tensors(&folder.join("model.safetensors")) == original, "{name}");
        let reloaded = Model::load(&folder, &cpu(), &ModelOptions::default()).unwrap();
        assert_eq!(reloaded.architecture(), load(name, &cpu()).architecture());
        assert_eq!(reloaded.stop_tokens(), &[2][..]);
        assert_eq!(folder.join("tokenizer.json").exists(), name == "llama_tied");
    }
}

#[test]
fn a_new_model_exports_as_a_family_that_can_describe_it() {
    let mut architecture = Architecture::default();
    let folder = tempfile::tempdir().unwrap();
    let family = Family::built_in("gpt2").unwrap();
    architecture.vocabulary_size = 61;
    architecture.hidden_size = 12;
    architecture.layers = 1;
    architecture.tied_head = false;
    let model = Model::new(
        architecture.clone(),
        &cpu(),
        &ModelOptions::default().family(family.clone()).weights(Compression::int8()),
    )
    .unwrap();
    model.export(folder.path()).unwrap();
    assert_close(
        &output(&Model::load(folder.path(), &cpu(), &ModelOptions::default()).unwrap()),
        &output(&model),
        1e-6,
    );
    assert_eq!(family.read_config(&family.write_config(&architecture).unwrap()).unwrap(), architecture);
    architecture.rms_norm = true;
    assert_refused(family.write_config(&architecture), &["gpt2 cannot have rms_norm = true"]);
    assert_refused(
        Model::new(architecture, &cpu(), &ModelOptions::default()).unwrap().export(folder.path()),
        &["no family"],
    );
}

#[test]
fn an_export_that_cannot_be_made_fails_on_every_rank_and_changes_nothing() {
    let copy = FixtureCopy::of("gpt2");
    let file_count = || fs::read_dir(copy.path("")).unwrap().count();
    let before = file_count();
    on_every_layout(|device, options| {
        let mut model = Model::load(copy.path(""), device, &options)?;
        assert_refused(model.export(copy.path("")), &["no empty folder"]);
        assert_refused(model.export(copy.path("config.json/below")), &["config.json/below"]);
        model.add_lora(Lora::builder(1), &["c_fc"], 0)?;
        assert_refused(model.export(copy.path("new")), &["fc1 has an adapter"]);
        Ok(())
    });
    assert_eq!(file_count(), before);
}

fn file_names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn an_fp8_export_holds_each_rows_codes_and_scale() {
    let fp8 = ExportOptions::default().quantize(ExportFormat::Fp8);
    for (ranks, name) in [(1, "gpt_neox"), (3, "llama_tied"), (3, "mixtral"), (1, "bert")] {
        let folder = tempfile::tempdir().unwrap();
        on_ranks(ranks, Parallelism::TensorParallel, |device, parallel| {
            let options = ModelOptions::default().parallel(parallel.clone());
            Model::load(fixture(name), device, &options)?.export_with(&folder, &fp8)
        })
        .unwrap();
        let exported = Model::load(&folder, &cpu(), &ModelOptions::default()).unwrap();
        assert!(exported.stored_recipe().is_some());

        let by_row = Compression::fp8().group(usize::MAX);
        for (found, original) in exported.parameters().iter().zip(load(name, &cpu()).parameters()) {
            let path = found.path();
            let is_fp8 = path.starts_with("layers.") && found.shape().len() == 2 && !path.contains("router");
            assert_eq!(found.compression(), is_fp8.then_some(by_row), "{path}");
            let mut expected = original.value().unwrap();
            if is_fp8 {
                expected = ops::dequantize(&ops::quantize(&expected, by_row).unwrap(), DType::F32).unwrap();
            }
            assert_identical(&[found.value().unwrap()], &[expected]);
        }
    }

    // A checkpoint that `transformers` has read comes out as it went in.
    let folder = tempfile::tempdir().unwrap();
    load("fp8_channels", &cpu()).export_with(&folder, &fp8).unwrap();
    let original = read_tensors(&fixture("fp8_channels/model.safetensors"));
    let exported = read_tensors(&folder.path().join("model.safetensors"));
    assert!(exported.keys().eq(original.keys()));
    for (name, tensor) in exported {
        assert!(
            tensor.shape == original[&name].shape && (name.ends_with("scale") || tensor == original[&name]),
            "{name}"
        );
    }
    assert_refused(load("gpt2", &cpu()).export_with(folder.path().join("new"), &fp8), &["transposed"]);
}

#[cfg(unix)]
#[test]
fn an_empty_folder_is_filled_and_not_replaced() {
    use std::os::unix::fs::MetadataExt;

    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("mount");
    fs::create_dir_all(folder.join("lost+found")).unwrap();
    let inode = || fs::metadata(&folder).unwrap().ino();
    let before = inode();
    load("qwen3", &cpu()).export(&folder).unwrap();
    assert_eq!(inode(), before);
    assert_eq!(file_names(&folder), ["config.json", "generation_config.json", "lost+found", "model.safetensors"]);
    assert_eq!(file_names(root.path()), ["mount"]);
}

#[test]
fn an_export_takes_over_what_a_killed_one_left_but_not_what_a_live_one_holds() {
    let model = load("qwen3", &cpu());
    for staging in ["out.ottava-incomplete", "out/ottava-incomplete"] {
        let root = tempfile::tempdir().unwrap();
        let staging = root.path().join(staging);
        let out = root.path().join("out");
        fs::create_dir_all(staging.join("content")).unwrap();
        fs::write(staging.join("content/0"), "half a shard").unwrap();

        let lock = fs::File::create(staging.join("ottava.lock")).unwrap();
        lock.lock().unwrap();
        assert_refused(model.export(&out), &["another run is saving there"]);
        assert!(staging.join("content/0").exists());
        lock.unlock().unwrap();

        model.export(&out).unwrap();
        assert_eq!(file_names(root.path()), ["out"]);
        assert_eq!(file_names(&out), ["config.json", "generation_config.json", "model.safetensors"]);
    }
}

#[test]
fn an_export_that_one_rank_stops_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    on_ranks(3, Parallelism::TensorParallel, |device, parallel| {
        let model = Model::load(fixture("qwen3"), device, &ModelOptions::default().parallel(parallel.clone()))?;
        let options = ExportOptions::default().stop_flag(Arc::new(AtomicBool::new(parallel.group().rank() == 2)));
        assert_refused(model.export_with(root.path().join("out"), &options), &["stopped"]);
        Ok(())
    })
    .unwrap();
    assert!(file_names(root.path()).is_empty());
}
