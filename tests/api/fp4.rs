//! NVFP4 and MXFP4. The parity cases cover the modules, and most tests of FP8 run these recipes too.

use ottava::fp8::{self, Mxfp4Scaling, Nvfp4Scaling, Role, ScaleRounding};
use ottava::{ScaleLayout, ScaledCodes};
use safetensors::SafeTensors;

use crate::common::*;

/// `tests/parity/make_fp4_casts.py` wrote it.
const REFERENCE_CASTS: &[u8] = include_bytes!("../parity/fp4_casts.safetensors");

pub fn both_recipes() -> [Recipe; 2] {
    [Recipe::nvfp4(), Recipe::mxfp4()]
}

struct ReferenceCast {
    name: &'static str,
    dtype: DType,
    recipe: Recipe,
    role: Role,
}

fn reference_casts() -> Vec<ReferenceCast> {
    let nvfp4 = Nvfp4Scaling::default().hadamard_transform(false);
    let mxfp4 = Mxfp4Scaling::default().hadamard_transform(false);
    let input = |name, dtype, recipe| ReferenceCast { name, dtype, recipe, role: Role::Input };
    let mut casts = vec![input("nvfp4-hadamard", DType::BF16, Recipe::nvfp4())];
    for dtype in [DType::F32, DType::BF16] {
        casts.extend([
            input("nvfp4", dtype, nvfp4.into()),
            input("mxfp4-up", dtype, mxfp4.into()),
            input("mxfp4-down", dtype, mxfp4.scale_rounding(ScaleRounding::Down).into()),
            ReferenceCast { name: "nvfp4-square", dtype, recipe: nvfp4.into(), role: Role::Weight },
        ]);
    }
    casts
}

/// The scale bytes with a square tile's repeated for each of its rows, or for each of its columns.
fn scales_by_block(copy: &ScaledCodes, is_rowwise: bool) -> Vec<u8> {
    let scales = copy.scales().to_bytes().unwrap();
    match copy.layout() {
        ScaleLayout::Tiles { rows, columns } if rows == columns && is_rowwise => {
            scales.chunks(copy.scales().shape().columns()).flat_map(|row| row.repeat(rows)).collect()
        }
        ScaleLayout::Tiles { rows, columns } if rows == columns => {
            scales.iter().flat_map(|&scale| vec![scale; columns]).collect()
        }
        _ => scales,
    }
}

/// Every code, block scale and tensor scale must be that of Transformer Engine's reference quantiser or of torchao.
pub fn assert_casts_match_the_references(device: &Device) -> Result<()> {
    let file = SafeTensors::deserialize(REFERENCE_CASTS).unwrap();
    let input = file.tensor("input").unwrap();
    let input = Tensor::from_bytes(device, input.shape(), DType::F32, input.data())?;
    for ReferenceCast { name, dtype, recipe, role } in reference_casts() {
        let operand = Quantizer::standalone(recipe, role)?.quantize(&ops::cast(&input, dtype)?)?;
        let cast = operand.quantized().unwrap();
        for (direction, copy) in [("rowwise", cast.rowwise().unwrap()), ("columnwise", cast.columnwise().unwrap())] {
            let case = format!("{dtype}.{name}.{direction}");
            let stored = |part: &str| file.tensor(&format!("{case}.{part}")).unwrap().data().to_vec();
            let codes: Vec<_> = copy.codes().to_bytes()?.into_iter().flat_map(|pair| [pair & 0xf, pair >> 4]).collect();
            let expected = stored("codes");
            assert_eq!(codes.len(), expected.len());
            let differences: Vec<_> = codes.iter().zip(&expected).enumerate().filter(|(_, (a, b))| a != b).collect();
            assert!(differences.is_empty(), "{case} on {device}: {differences:?}");
            assert!(scales_by_block(copy, direction == "rowwise") == stored("scales"), "{case} on {device}");
            assert_eq!(copy.tensor_scale().is_some(), name.starts_with("nvfp4"));
            if let Some(tensor_scale) = copy.tensor_scale() {
                let amax = f32::from_le_bytes(stored("amax").try_into().unwrap());
                assert_eq!(values(tensor_scale), [1.0 / (6.0 * 448.0 / amax)], "{case}");
            }
        }
    }
    Ok(())
}

#[test]
fn casts_are_those_of_transformer_engine_and_torchao() -> Result<()> {
    every_cpu().try_for_each(|device| assert_casts_match_the_references(&device))
}

#[test]
fn stochastic_rounding_is_unbiased_where_rounding_to_nearest_is_not() -> Result<()> {
    const ROWS: usize = 8192;
    // The first value gives every block a scale of one. The others lie in each interval between codes, of both signs.
    let row: Vec<_> = (0..32).map(|index| if index % 16 == 0 { 6.0 } else { 0.3713 * index as f32 - 5.9 }).collect();
    for (device, recipe) in every_cpu().flat_map(|device| both_recipes().map(|recipe| (device.clone(), recipe))) {
        let input = tensor(&device, &[ROWS, row.len()], &row.repeat(ROWS));
        let rounded = |quantizer: Quantizer| {
            fp8::dequantize(quantizer.quantize(&input)?.quantized().unwrap().rowwise().unwrap(), DType::F32)
        };
        let largest_bias = |rounded: &Tensor| {
            let means = values(&ops::mean(rounded, 0).unwrap());
            means.iter().zip(&row).map(|(mean, value)| (mean - value).abs()).fold(0.0, f32::max)
        };
        let quantizer = || Quantizer::standalone(recipe, Role::Gradient);
        let [first, again, other] = [1, 1, 2].map(|seed| rounded(quantizer().unwrap().seeded(seed)).unwrap());
        // No two codes are more than 2 apart, so one rounding has a standard deviation of at most 1.
        assert!(largest_bias(&first) < 4.0 / (ROWS as f32).sqrt(), "{recipe:?}: {}", largest_bias(&first));
        assert!(largest_bias(&rounded(quantizer()?)?) > 0.5);
        assert_identical(&[again], std::slice::from_ref(&first));
        assert!(distance(&other, &first) > 0.0);
    }
    Ok(())
}

#[test]
fn each_step_rounds_anew_so_that_gradients_average_out() -> Result<()> {
    const STEPS: usize = 64;
    let device = &cpu();
    let [input, grad_output] = [0, 1].map(|seed| random(device, &[64, 64], seed));
    let nearest = Mxfp4Scaling::default().stochastic_rounding(false).into();
    let errors = [Recipe::mxfp4(), nearest].map(|recipe| {
        // Every recipe holds the identity exactly, so the input's gradient is the output's, rounded.
        let linear = Linear::builder(64, 64).build(Scope::new(device, 0)).unwrap();
        let identity: Vec<_> = (0..64 * 64).map(|index| f32::from(index % 65 == 0)).collect();
        linear.weight().load(&tensor(device, &[64, 64], &identity)).unwrap();
        let autocast = Autocast::new(device, recipe).unwrap();
        let gradients = (0..STEPS).map(|_| train_step(&autocast, &linear, &input, &grad_output)[1].clone());
        let total = gradients.reduce(|total, gradient| ops::add(&total, &gradient).unwrap()).unwrap();
        distance(&scaled(&total, 1.0 / STEPS as f32), &grad_output)
    });
    assert!(errors[0] < 0.25 * errors[1], "{errors:?}");
    Ok(())
}

#[test]
fn the_hadamard_transform_keeps_tokens_that_an_outlier_would_flush() -> Result<()> {
    let device = &cpu();
    // One token in 16 is far larger, but has no gradient.
    let by_token = |outlier: f32| {
        let factors: Vec<_> = (0..256).map(|token| if token % 16 == 0 { outlier } else { 1.0 }).collect();
        tensor(device, &[256, 1], &factors)
    };
    let input = ops::multiply(&random(device, &[256, 32], 0), &by_token(100.0))?;
    let grad_output = ops::multiply(&random(device, &[256, 32], 1), &by_token(0.0))?;
    let weight_gradient = |recipe: Recipe| {
        let linear = linear(device, 32, 32);
        train_step(&Autocast::new(device, recipe).unwrap(), &linear, &input, &grad_output);
        l2_norm(&linear.weight().gradient().unwrap().unwrap())
    };
    let without = weight_gradient(Nvfp4Scaling::default().hadamard_transform(false).into());
    assert!(without < 0.2 * weight_gradient(Recipe::nvfp4()));
    Ok(())
}

/// Two steps of a linear on `tokens` by two samples. Returns the gathered results of the second, and its gradients.
pub fn linear_steps(
    device: &Device,
    parallel: &Parallel,
    recipe: Option<Recipe>,
    is_column_parallel: bool,
    [tokens, in_features, out_features]: [usize; 3],
) -> Result<Vec<Tensor>> {
    let builder = Linear::builder(in_features, out_features);
    let builder = if is_column_parallel {
        builder.column_parallel(parallel.clone())
    } else {
        builder.row_parallel(parallel.clone())
    };
    let linear = builder.build(Scope::new(device, 0))?;
    let cx = &Context::inference(device, None)?;
    let group = parallel.group();
    let shard = |width: usize, is_by_feature: bool, seed| {
        let whole = random(device, &[tokens, 2, width], seed);
        if is_by_feature {
            ops::narrow(&whole, 2, group.shard(width))
        } else {
            ops::scatter_sequence(cx, parallel, &whole)
        }
    };
    let gather = |shard: &Tensor, width: usize, is_by_feature: bool| match is_by_feature {
        true => group.all_gather(shard, 2, width)?.wait(),
        false => {
            let cx = cx.with_batch(Batch::default().sequence_length(tokens));
            ops::gather_sequence(&cx, parallel, shard)
        }
    };
    let input = shard(in_features, !is_column_parallel, 0)?;
    let grad_output = shard(out_features, is_column_parallel, 1)?;
    let autocast = Autocast::new(device, recipe)?;
    train_step(&autocast, &linear, &input, &grad_output);
    let [output, grad_input] = train_step(&autocast, &linear, &input, &grad_output);
    let output = gather(&output, out_features, is_column_parallel)?;
    Ok([vec![output, gather(&grad_input, in_features, !is_column_parallel)?], gradients(&linear)].concat())
}

#[test]
fn ranks_that_split_no_block_round_as_one_rank_does() -> Result<()> {
    for (recipe, is_column_parallel) in both_recipes().into_iter().flat_map(|recipe| [(recipe, true), (recipe, false)])
    {
        let run = |device: &Device, parallel: &Parallel| {
            linear_steps(device, parallel, Some(recipe), is_column_parallel, [48, 96, 96])
        };
        let one_rank = run(&cpu(), &Parallel::default())?;
        for parallelism in Parallelism::BOTH {
            for results in on_ranks(3, parallelism, run)? {
                assert_all_close(&results, &one_rank, 1e-5, (recipe, is_column_parallel, parallelism));
            }
        }
    }
    Ok(())
}

#[test]
fn ragged_and_empty_shards_are_as_near_to_exact_as_one_rank() -> Result<()> {
    for (recipe, is_column_parallel) in both_recipes().into_iter().flat_map(|recipe| [(recipe, true), (recipe, false)])
    {
        for sizes in [[101, 75, 59], [2, 75, 59]] {
            let run = |device: &Device, parallel: &Parallel, recipe| {
                linear_steps(device, parallel, recipe, is_column_parallel, sizes)
            };
            let exact = run(&cpu(), &Parallel::default(), None)?;
            let one_rank = run(&cpu(), &Parallel::default(), Some(recipe))?;
            let sharded = on_ranks(3, SequenceParallel, |device, parallel| run(device, parallel, Some(recipe)))?;
            for ((found, one_rank), exact) in sharded[0].iter().zip(&one_rank).zip(&exact).take(3) {
                assert!(distance(found, exact) < 1.3 * distance(one_rank, exact), "{recipe:?} {sizes:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_gathered_input_costs_four_bits_and_its_scales() -> Result<()> {
    const ELEMENTS: u64 = 128 * 64;
    for (recipe, block) in both_recipes().into_iter().zip([16, 32]) {
        on_ranks(2, SequenceParallel, |device, parallel| {
            let linear = Linear::builder(64, 32).column_parallel(parallel.clone()).build(Scope::new(device, 0))?;
            let cx = Context::inference(device, recipe)?.with_batch(Batch::default().sequence_length(128));
            let input = random(device, &[64, 1, 64], 0);
            linear.forward(&cx, &input)?;
            let before = parallel.group().traffic();
            linear.forward(&cx, &input)?;
            assert_eq!((parallel.group().traffic() - before).all_gather.bytes, ELEMENTS / 2 + ELEMENTS / block);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn tiny_and_huge_tensors_keep_their_precision() -> Result<()> {
    for (device, recipe) in every_cpu().flat_map(|device| both_recipes().map(|recipe| (device.clone(), recipe))) {
        for amax in [0.0, 1e-30, 1e-20, 1e20, 1e38] {
            let input = scaled(&random(&device, &[33, 130], 0), amax);
            let operand = Quantizer::standalone(recipe, Role::Input)?.quantize(&input)?;
            let found = fp8::dequantize(operand.quantized().unwrap().rowwise().unwrap(), DType::F32)?;
            assert!(distance(&found, &input) <= 0.13 * l2_norm(&input), "{recipe:?} at {amax:e}");
        }
    }
    Ok(())
}

#[test]
fn a_value_that_is_not_finite_spoils_only_its_token() {
    let device = &cpu();
    for (recipe, bad) in both_recipes().into_iter().zip([f32::NAN, f32::INFINITY]) {
        let mut elements = values(&random(device, &[3, 40], 0));
        elements[45] = bad;
        let output = values(&infer(&linear(device, 40, 5), recipe, &tensor(device, &[3, 40], &elements)));
        assert!(output.iter().enumerate().all(|(index, value)| value.is_nan() == (index / 5 == 1)), "{output:?}");
    }
}

#[test]
fn the_format_e2m1_is_refused_in_an_fp8_recipe() {
    for recipe in [Recipe::delayed, Recipe::current, Recipe::block, Recipe::mxfp8] {
        assert_refused(Autocast::new(&cpu(), recipe(Format::E2M1)), &["E2M1", "NVFP4"]);
    }
}

#[test]
fn under_batch_invariance_nvfp4_trains_as_mxfp4_with_its_settings() {
    let device = &cpu();
    let weight_gradient = |recipe: Recipe| {
        let linear = linear(device, 64, 32);
        let autocast = Autocast::new(device, recipe).unwrap().batch_invariant().unwrap();
        train_step(&autocast, &linear, &random(device, &[48, 64], 1), &random(device, &[48, 32], 2));
        linear.weight().gradient().unwrap().unwrap()
    };
    for (transform, rounding) in [(true, false), (false, true)] {
        let nvfp4 = Nvfp4Scaling::default().hadamard_transform(transform).stochastic_rounding(rounding);
        let mxfp4 = Mxfp4Scaling::default().hadamard_transform(transform).stochastic_rounding(rounding);
        assert_identical(&[weight_gradient(nvfp4.into())], &[weight_gradient(mxfp4.into())]);
    }
}
