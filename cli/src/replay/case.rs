//! Reading a case file, and writing results.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ottava::fp8::{AmaxAlgorithm, DelayedScaling, FirstScale, Format, Recipe};
use ottava::{DType, Device, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::options::Options;

const MAX_BYTES: u64 = 4 << 30;
/// The file's size bounds the axes of all other tensors.
const MAX_EMPTY_SIZE: usize = 1 << 20;

pub struct Case {
    pub module: String,
    pub options: Options,
    pub dtype: DType,
    pub recipe: Option<Recipe>,
    pub steps: usize,
    pub max_ranks: usize,
    /// Parameters, inputs and arriving gradients.
    pub given: BTreeMap<String, Tensor>,
    /// Each result with its tolerance.
    pub expected: BTreeMap<String, (Tensor, f64)>,
}

impl Case {
    pub fn read(device: &Device, path: &Path) -> Result<Self> {
        let bytes = read_file(path)?;
        let damaged = "it is damaged, or no safetensors file";
        let (_, header) = SafeTensors::read_metadata(&bytes).context(damaged)?;
        let description =
            header.metadata().as_ref().and_then(|all| all.get("case")).context("its metadata has no key \"case\"")?;
        let mut fields = Options::new(
            "the case's key",
            serde_json::from_str(description).context("its metadata \"case\" is no JSON object")?,
        );
        let version: u64 = fields.require("version")?;
        ensure!(version == 1, "its version is {version}; this program reads version 1");

        let mut tolerances: BTreeMap<String, f64> = fields.take("tolerance")?.unwrap_or_default();
        let mut given = BTreeMap::new();
        let mut expected = BTreeMap::new();
        for (name, view) in SafeTensors::deserialize(&bytes).context(damaged)?.iter().collect::<BTreeMap<_, _>>() {
            let tensor = to_tensor(device, &view).with_context(|| format!("tensor {name}"))?;
            let Some(result) = name.strip_prefix("expect.") else {
                given.insert(name.to_owned(), tensor);
                continue;
            };
            let tolerance = tolerances.remove(result).with_context(|| format!("{name} has no tolerance"))?;
            ensure!(tolerance >= 0.0, "the tolerance of {result} is {tolerance}; use zero or more");
            ensure!(tensor.dtype() == DType::F32, "{name} has dtype {}; expected float32", tensor.dtype());
            expected.insert(result.to_owned(), (tensor, tolerance));
        }
        if let Some(name) = tolerances.keys().next().filter(|_| !expected.is_empty()) {
            bail!("{name} has a tolerance, but the tensor expect.{name} is missing");
        }
        let dtypes = [("float32", DType::F32), ("bfloat16", DType::BF16), ("float16", DType::F16)];
        let case = Self {
            module: fields.require("module")?,
            options: Options::new("the option", fields.require("options")?),
            dtype: fields.choose("dtype", &dtypes)?.context("the case's key dtype is missing")?,
            recipe: fields
                .take("recipe")?
                .map(|recipe| read_recipe(Options::new("the recipe's key", recipe)))
                .transpose()?,
            steps: fields.require("steps")?,
            max_ranks: fields.take("max_ranks")?.unwrap_or(1),
            given,
            expected,
        };
        ensure!(case.steps > 0 && case.max_ranks > 0, "steps and max_ranks must be at least 1");
        fields.finish().map(|()| case)
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let metadata = fs::metadata(path).context("cannot open it")?;
    ensure!(metadata.is_file(), "it is no regular file");
    ensure!(metadata.len() <= MAX_BYTES, "it has {} bytes; the limit is {} GiB", metadata.len(), MAX_BYTES >> 30);
    let mut bytes = Vec::new();
    File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)).context("cannot read it")?;
    Ok(bytes)
}

fn to_tensor(device: &Device, view: &TensorView<'_>) -> Result<Tensor> {
    let dtype = match view.dtype() {
        Dtype::F32 => DType::F32,
        Dtype::BF16 => DType::BF16,
        Dtype::F16 => DType::F16,
        Dtype::I32 => DType::I32,
        Dtype::BOOL => DType::Bool,
        other => bail!("its dtype is {other}; use F32, BF16, F16, I32 or BOOL"),
    };
    let shape = view.shape();
    let size = shape.iter().fold(1usize, |size, &axis| size.saturating_mul(axis.max(1)));
    ensure!(
        !shape.contains(&0) || size <= MAX_EMPTY_SIZE,
        "its shape {shape:?} is empty, so its other axes may multiply to at most {MAX_EMPTY_SIZE}"
    );
    Ok(Tensor::from_bytes(device, shape, dtype, view.data())?)
}

fn read_recipe(mut fields: Options) -> Result<Recipe> {
    let formats = [("hybrid", Format::Hybrid), ("e4m3", Format::E4M3), ("e5m2", Format::E5M2)];
    let format = fields.choose("format", &formats)?.unwrap_or_default();
    let algorithms = [("max", AmaxAlgorithm::Max), ("most_recent", AmaxAlgorithm::MostRecent)];
    let first_scales = [("one", FirstScale::One), ("measured", FirstScale::Measured)];
    let delayed = DelayedScaling::new(format)
        .margin(fields.take("margin")?.unwrap_or(0))
        .history_len(fields.take("amax_history_len")?.unwrap_or(1024))
        .algorithm(fields.choose("amax_compute_algo", &algorithms)?.unwrap_or_default())
        .first_scale(fields.choose("first_scale", &first_scales)?.unwrap_or(FirstScale::One));
    let kinds = [
        ("delayed", delayed.into()),
        ("current", Recipe::current(format)),
        ("block", Recipe::block(format)),
        ("mxfp8", Recipe::mxfp8(format)),
    ];
    let recipe = fields.choose("kind", &kinds)?.context("the recipe's key kind is missing")?;
    fields.finish().map(|()| recipe)
}

/// Writes float32 `results`. The file appears whole or not at all.
pub fn write_results(path: &Path, results: &BTreeMap<String, Tensor>) -> Result<()> {
    let data = results.values().map(Tensor::to_bytes).collect::<Result<Vec<_>, _>>()?;
    let views = results
        .iter()
        .zip(&data)
        .map(|((name, tensor), data)| Ok((name, TensorView::new(Dtype::F32, tensor.shape().to_vec(), data)?)));
    let bytes = safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?;
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if path.exists() && !path.is_file() {
        return Ok(fs::write(path, bytes)?);
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
    file.write_all(&bytes)?;
    file.persist(path)?;
    Ok(())
}
