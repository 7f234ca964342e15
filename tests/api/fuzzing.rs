//! Each of the library's readers on mutated input.

mod text;

use std::collections::BTreeMap;

use ottava::checkpoint::Stored;
use ottava::comm::Launcher;
use ottava::plan::Workload;
use ottava::{CpuOptions, Tuning};
use serde_json::Value;

use crate::checkpoints::TrainingRun;
use crate::common::*;
use crate::fuzz::{Files, Round, fuzz, join_safetensors, mutate_text, read_files};
use crate::models::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn fuzz_library(rounds: u64, mut body: impl FnMut(&mut Round, &Device) -> Result<()>) {
    let device = CpuOptions::default().threads(1).build().unwrap();
    fuzz(rounds, |round| body(round, &device).map_err(|cause| cause.to_string()));
}

/// The file called `name` of each sample that has one.
fn donors<'a>(samples: &'a [Files], name: &str) -> Vec<&'a [u8]> {
    samples.iter().filter_map(|files| Some(&files.get(name)?[..])).collect()
}

fn models(names: &[&str]) -> Vec<Files> {
    let without_outputs = |mut files: Files| {
        files.retain(|name, _| {
            !["expected", "gradients", "loss"].iter().any(|kind| name.ends_with(&format!("{kind}.safetensors")))
        });
        files
    };
    names.iter().map(|name| without_outputs(read_files(fixture(name)))).collect()
}

/// Loads a model and uses it, since sizes that pass the loader may still break a kernel or the export.
fn load_and_use(round: &mut Round, device: &Device, files: &Files, options: ModelOptions) -> Result<()> {
    let folder = round.write(files);
    let compresses = round.rng.u8(..4) == 0;
    let model = Model::load(&folder, device, &if compresses { options.weights(Compression::fp8()) } else { options })?;
    let cx = Context::inference(device, model.stored_recipe())?;
    model.forward(&cx, &Tokens::new([ids(5), ids(2)]))?;
    if model.architecture().causal {
        model.generate(&cx, &ids(3), Sampling::greedy())?.take(2).collect::<Result<Vec<_>>>()?;
    }
    if round.rng.u8(..8) == 0 {
        let out = format!("{folder}/out");
        let mut options = ExportOptions::default();
        if round.rng.bool() {
            options = options
                .quantize(*round.pick(&[ottava::models::ExportFormat::Nvfp4, ottava::models::ExportFormat::Mxfp4]));
        }
        model.export_with(&out, &options)?;
        Stored::open(out, &Mesh::new(device, Vec::new())?).unwrap();
    }
    Ok(())
}

#[test]
fn model_folders() {
    let samples = models(&[&DECODERS[..], &ENCODERS, &STORED_IN_FP8, &TWO_RANK_FAMILIES].concat());
    fuzz_library(200, |round, device| {
        let mut files = round.pick(&samples).clone();
        files.retain(|name, _| !name.starts_with("lora/") && !name.starts_with("tokenizer"));
        let suffix = *round.pick(&["config.json", ".json", ".safetensors"]);
        round.mutate(&mut files, suffix, &donors(&samples, "config.json"));
        load_and_use(round, device, &files, ModelOptions::default())
    });
}

#[test]
fn block_scaled_weights_and_their_scales() {
    let samples = models(&STORED_BLOCK_SCALED);
    fuzz_library(60, |round, device| {
        let mut files = round.pick(&samples).clone();
        let suffix = *round.pick(&["config.json", ".safetensors", ".safetensors"]);
        round.mutate(&mut files, suffix, &donors(&samples, "config.json"));
        if round.rng.bool() {
            return load_and_use(round, device, &files, ModelOptions::default());
        }
        // Each rank cuts its own shard out of the codes and the scales.
        let folder = round.write(&files);
        let load_shard = |mesh: &Mesh| {
            let options = ModelOptions::default().parallel(Parallel::tensor(mesh.group("tensor")?));
            let model = Model::load(&folder, mesh.device(), &options)?;
            model.forward(&Context::inference(mesh.device(), model.stored_recipe())?, &Tokens::new([ids(5)])).map(drop)
        };
        Mesh::run(device, &[("tensor", 2)], load_shard).map(drop)
    });
}

#[test]
fn the_config_file_of_modelopt() {
    let mut sample = models(&["nvfp4_modelopt"]).remove(0);
    // The file counts only if `config.json` says nothing of quantisation.
    let mut config: Value = serde_json::from_slice(&sample["config.json"]).unwrap();
    config["quantization_config"] = Value::Null;
    sample.insert("config.json".to_owned(), config.to_string().into());
    let donors = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "W4A16_NVFP4"]
        .map(|algorithm| serde_json::json!({ "quantization": { "quant_algo": algorithm } }).to_string());
    fuzz_library(30, |round, device| {
        let mut files = sample.clone();
        round.mutate(&mut files, "hf_quant_config.json", &donors.each_ref().map(String::as_bytes));
        load_and_use(round, device, &files, ModelOptions::default())
    });
}

#[test]
fn rope_scalings() {
    let sample = models(&["llama_tied"]).remove(0);
    let settings = std::fs::read(fixture("variants/rope/settings.json")).unwrap();
    let settings: BTreeMap<String, Value> = serde_json::from_slice(&settings).unwrap();
    let scalings: Vec<_> = settings.values().map(|setting| setting["rope_parameters"].to_string()).collect();
    let donors: Vec<_> = scalings.iter().map(String::as_bytes).collect();
    fuzz_library(60, |round, device| {
        let mut files = sample.clone();
        let mut scaling = Files::from([("rope.json".to_owned(), round.pick(&donors).to_vec())]);
        round.mutate(&mut scaling, "", &donors);
        set_in_config(&mut files, "rope_parameters", &scaling["rope.json"]);
        // Some scalings start only past the original length.
        set_in_config(&mut files, "max_position_embeddings", b"16");
        let model = Model::load(round.write(&files), device, &ModelOptions::default())?;
        model.forward(&Context::inference(device, None)?, &Tokens::new([ids(19)])).map(drop)
    });
}

/// Sets `key` in `config.json` to `text`, which need not be JSON. Of two equal keys, the last counts.
fn set_in_config(files: &mut Files, key: &str, text: &[u8]) {
    let others = files["config.json"].trim_ascii_end().strip_suffix(b"}").unwrap();
    let config = [others, format!(",{key:?}:").as_bytes(), text, b"}"].concat();
    files.insert("config.json".to_owned(), config);
}

#[test]
fn quantization_configs() {
    let samples = models(&[&STORED_IN_FP8[..], &STORED_BLOCK_SCALED].concat());
    let config = |files: &Files| serde_json::from_slice::<Value>(&files["config.json"]).unwrap();
    let extract = |files| {
        Files::from([("quantization.json".to_owned(), config(files)["quantization_config"].to_string().into())])
    };
    let settings: Vec<_> = samples.iter().map(extract).collect();
    fuzz_library(100, |round, device| {
        let index = round.rng.usize(..samples.len());
        let mut files = samples[index].clone();
        let mut quantization_config = settings[index].clone();
        round.mutate(&mut quantization_config, "", &donors(&settings, "quantization.json"));
        set_in_config(&mut files, "quantization_config", &quantization_config["quantization.json"]);
        load_and_use(round, device, &files, ModelOptions::default())
    });
}

#[test]
fn configs_without_weights() {
    let samples = models(&[&DECODERS[..], &ENCODERS, &TWO_RANK_FAMILIES].concat());
    fuzz_library(500, |round, _| {
        let mut files = Files::from([("config.json".to_owned(), round.pick(&samples)["config.json"].clone())]);
        round.mutate(&mut files, "", &donors(&samples, "config.json"));
        round.write(&files);
        let text = String::from_utf8_lossy(&files["config.json"]);
        let architecture = Family::of_config(&text)?.read_config(&text)?;
        Planner::new(Workload::new(8, 1).recipe(delayed()), *round.pick(&[1, 6]))
            .plans(&architecture, 1 << 60)
            .map(drop)
    });
}

#[test]
fn families() {
    let families = read_files(format!("{ROOT}/src/models/families"));
    let names: Vec<_> = families.keys().filter_map(|name| name.strip_suffix(".json")).collect();
    let mut samples = models(&names);
    for (files, name) in samples.iter_mut().zip(names) {
        files.retain(|name, _| !name.starts_with("lora/"));
        files.insert("family.json".to_owned(), families[&format!("{name}.json")].clone());
    }
    fuzz_library(200, |round, device| {
        let mut files = round.pick(&samples).clone();
        round.mutate(&mut files, "family.json", &donors(&samples, "family.json"));
        round.write(&files);
        let family = Family::from_json(&String::from_utf8_lossy(&files["family.json"]))?;
        let _ = family.write_config(&Architecture::default());
        load_and_use(round, device, &files, ModelOptions::default().family(family))
    });
}

#[test]
fn adapters() {
    // The name of each folder starts with that of its model.
    let mut folders = ["gpt2", "gpt_neox", "llama", "bert"].map(|name| format!("{name}/lora")).to_vec();
    folders.extend(ADAPTER_VARIANTS.map(|name| format!("variants/{name}")));
    let samples = models(&folders.iter().map(String::as_str).collect::<Vec<_>>());
    fuzz_library(150, |round, device| {
        let index = round.rng.usize(..folders.len());
        let model_name = folders[index].trim_start_matches("variants/").split(['/', '-']).next().unwrap();
        let mut model = load(model_name, device);
        let mut files = samples[index].clone();
        round.mutate(&mut files, "", &donors(&samples, "adapter_config.json"));
        let state = |model: &Model| {
            (values(&output(model)), model.parameters().iter().map(Parameter::is_frozen).collect::<Vec<_>>())
        };
        let before = state(&model);
        if let Err(cause) = model.load_lora(round.write(&files)) {
            assert!(state(&model) == before);
            return Err(cause);
        }
        output(&model);
        model.untie_and_merge_lora()
    });
}

/// Recomputes the checksums, which would otherwise reject every mutation before it is parsed. Returns `None` if the
/// manifest is too damaged for that.
fn repair_checksums(files: &mut Files, data_changed: bool) -> Option<()> {
    let mut manifest: Value = serde_json::from_slice(&files["manifest.json"]).ok()?;
    let file_entries = manifest.get_mut("files")?.as_object_mut()?;
    if data_changed {
        for (name, entry) in file_entries {
            let bytes = &files[&format!("ottava-data-1/{name}")];
            *entry = serde_json::json!({ "bytes": bytes.len(), "crc32": crc32fast::hash(bytes) });
        }
    }

    // The manifest's own checksum is over its compact JSON, with the fields in this order.
    let compact = |key: &str, fields: &[&str]| {
        let entry = |(name, entry_value): (&String, &Value)| {
            let fields: Vec<_> = fields.iter().map(|field| format!("\"{field}\":{}", entry_value[field])).collect();
            format!("{}:{{{}}}", Value::from(name.as_str()), fields.join(","))
        };
        let sorted: BTreeMap<_, _> = manifest[key].as_object()?.iter().collect();
        Some(sorted.into_iter().map(entry).collect::<Vec<_>>().join(","))
    };
    let file_list = compact("files", &["bytes", "crc32"])?;
    let tensors = compact("tensors", &["dtype", "shape", "files"])?;
    let data = &manifest["data"];
    let ranks = &manifest["ranks"];
    let text = format!(r#"{{"data":{data},"ranks":{ranks},"files":{{{file_list}}},"tensors":{{{tensors}}}}}"#);
    manifest["crc32"] = crc32fast::hash(text.as_bytes()).into();
    files.insert("manifest.json".to_owned(), manifest.to_string().into());
    Some(())
}

#[test]
fn checkpoints() {
    let sample = read_files(format!("{ROOT}/tests/checkpoints/version-1"));
    let data = sample.iter().filter(|(name, _)| name.ends_with(".safetensors")).map(|(_, bytes)| bytes);
    let plain = Files::from([("model.safetensors".to_owned(), join_safetensors(data))]);
    fuzz_library(100, |round, device| {
        let (sample, suffix) = *round.pick(&[(&sample, ".json"), (&sample, ".safetensors"), (&plain, "")]);
        let mut files = sample.clone();
        let mesh = Mesh::new(device, Vec::new())?;
        round.mutate(&mut files, suffix, &[]);
        if !suffix.is_empty() && round.rng.u8(..8) > 0 {
            repair_checksums(&mut files, suffix != ".json");
        }
        let folder = round.write(&files);
        let mut run = TrainingRun::new(&mesh, DType::BF16);
        let loaded = run.checkpoint().strict(round.rng.bool()).load(&folder);
        let results = run.train(1);
        if loaded.is_err() {
            assert_identical(&results, &TrainingRun::new(&mesh, DType::BF16).train(1));
        }
        loaded.map(drop)
    });
}

#[test]
fn tunings() {
    let sample = "ottava tuning 1\n64 x 128 x 256 in e4m3: hopper\n8 x 8 x 8: portable\n8 x 8 x 9: cublaslt\n";
    fuzz_library(500, |round, device| {
        let tuning: Tuning = mutate_text(&mut round.rng, sample).parse()?;
        assert_eq!(tuning.to_string().parse::<Tuning>().unwrap(), tuning);
        let _ = device.set_tuning(&tuning);
        Ok(())
    });
}

/// The variables are only parsed. Nothing joins, so no address is looked up.
#[test]
fn launchers_variables() {
    let samples = [
        "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29400",
        "TORCHELASTIC_RUN_ID=7 TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_USE_AGENT_STORE=True",
        "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2",
        "MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=3 MV2_COMM_WORLD_LOCAL_RANK=0 MV2_COMM_WORLD_LOCAL_SIZE=3",
        "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
        "SLURM_PROCID=5 SLURM_NTASKS=7 SLURM_LOCALID=1 SLURM_STEP_ID=0 SLURM_JOB_ID=4711 SLURM_CPUS_PER_TASK=2 \
         SLURM_STEP_TASKS_PER_NODE=4,3(x1) SLURM_STEP_NODELIST=rack[1-2]n[01-04,07],login",
        "SLURM_STEP_NUM_TASKS=7 SLURM_NODEID=1 SLURM_CPUS_ON_NODE=8 SLURM_JOB_NODELIST=n[1-2] ENVIRONMENT=BATCH",
        "PMI_RANK=1 PMI_SIZE=4 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMIX_RANK=1 PMIX_NAMESPACE=job.7",
        "RANK=0 WORLD_SIZE=2 LOCAL_SIZE=2 MASTER_ADDR=localhost OTTAVA_LISTEN_ADDR=127.0.0.1 OTTAVA_JOB_SECRET=abc",
    ];
    fuzz_library(500, |round, _| {
        let line = [0; 2].map(|_| *round.pick(&samples)).join(" ");
        eprintln!("From {line}:");
        let pairs = line.split(' ').filter_map(|pair| pair.split_once('='));
        let mut variables: BTreeMap<_, _> = pairs.map(|(name, value)| (name, value.to_owned())).collect();
        for _ in 0..round.rng.u8(1..4) {
            let name = *round.rng.choice(variables.keys()).unwrap();
            eprintln!("In {name}:");
            variables.insert(name, mutate_text(&mut round.rng, &variables[name]));
        }
        let Some(launcher) = Launcher::from_variables(|name| variables.get(name).cloned())? else { return Ok(()) };
        assert!(launcher.rank() < launcher.size());
        assert!(launcher.local_rank() < launcher.local_size());
        assert!(launcher.local_size() <= launcher.size());
        launcher.device("cpu", CpuOptions::default().threads(1)).map(drop)
    });
}
