//! Exporting to the Hugging Face format: the files must hold what `transformers` itself wrote.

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
