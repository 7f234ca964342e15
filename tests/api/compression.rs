//! Frozen weights that are stored only as FP8, int8, int4 or q4 codes with scales, and the calibration of input scales.

use ottava::CodeType;
use ottava::models::{Architecture, Model, ModelOptions};
use ottava::train::calibrate;

use crate::common::*;

/// Each code type, with its default options and with unusual ones.
pub fn formats() -> [Compression; 8] {
    let fp8 = Compression::fp8();
    let int8 = Compression::int8();
    let int4 = Compression::int4();
    [
        fp8,
        fp8.group(usize::MAX).centered(true),
        int8,
        int8.asymmetric(true).group(7).centered(true),
        int4,
        int4.asymmetric(false).group(64),
        Compression::q4(),
        Compression::q4().centered(true),
    ]
}

pub fn round_trip(matrix: &Tensor, format: Compression) -> Vec<f32> {
    values(&ops::dequantize(&ops::quantize(matrix, format).unwrap(), DType::F32).unwrap())
}

#[test]
fn a_value_comes_back_within_half_a_step_of_its_group() {
    for device in every_cpu() {
        for (format, levels) in [(Compression::int8(), 255.0f32), (Compression::int4(), 15.0)] {
            let matrix = ops::add(&random(&device, &[5, 77], 0), &full(&device, &[1], 3.0)).unwrap();
            for asymmetric in [false, true] {
                let exact = values(&matrix);
                let found = round_trip(&matrix, format.group(20).asymmetric(asymmetric));
                let groups = |elements: &[f32]| {
                    elements.chunks(77).flat_map(|row| row.chunks(20)).map(<[f32]>::to_vec).collect::<Vec<_>>()
                };
                for (exact, found) in groups(&exact).iter().zip(groups(&found)) {
                    let (low, high) = exact
                        .iter()
                        .fold((f32::MAX, f32::MIN), |(low, high), &element| (low.min(element), high.max(element)));
                    let step = if asymmetric { (high - low) / levels } else { 2.0 * high.max(-low) / (levels - 1.0) };
                    assert!(exact.iter().zip(found).all(|(a, b)| (a - b).abs() <= 0.501 * step), "{format:?}");
                }
            }
        }
    }
}

#[test]
fn every_finite_fp8_code_zeros_and_constants_come_back_exactly() {
    let elements: Vec<_> =
        (0..=u8::MAX).filter(|code| code & 0x7f != 0x7f).map(|code| float8::F8E4M3::from_bits(code).to_f32()).collect();
    for device in every_cpu() {
        assert_eq!(round_trip(&tensor(&device, &[1, 254], &elements), Compression::fp8().group(254)), elements);
        assert!(formats().into_iter().all(|format| round_trip(&full(&device, &[2, 33], 0.0), format) == [0.0; 66]));
        assert_eq!(round_trip(&full(&device, &[1, 3], -2.5), Compression::int4()), [-2.5; 3]);
        assert!(round_trip(&full(&device, &[0, 3], 0.0), Compression::int4()).is_empty());
    }
    let bytes = |format| ops::quantize(&full(&cpu(), &[4, 256], 1.0), format).unwrap().byte_len();
    assert_eq!([Compression::fp8(), Compression::int4()].map(bytes), [4 * (256 + 2 * 4), 4 * (128 + 8 * 8)]);
}

#[test]
fn centring_keeps_the_small_differences_between_rows_that_share_much() {
    let shared = ops::scale(&random(&cpu(), &[64], 1), 100.0).unwrap();
    let matrix = ops::add(&random(&cpu(), &[50, 64], 0), &shared).unwrap();
    let largest_error = |format| {
        values(&matrix).iter().zip(round_trip(&matrix, format)).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
    };
    assert!(largest_error(Compression::fp8().centered(true)) < 0.2);
    assert!(largest_error(Compression::fp8()) > 2.0);
}

#[test]
fn stochastic_rounding_is_unbiased_seeded_and_the_same_on_every_instruction_set() {
    for (format, largest, value, neighbours) in [
        (Compression::int4().asymmetric(false), 7.0, 2.25, [2.0, 3.0]),
        (Compression::int8(), 127.0, -0.75, [-1.0, 0.0]),
        (Compression::fp8(), 448.0, 8.25, [8.0, 9.0]),
    ] {
        let round_with_seed = |device: &Device, seed| {
            let row = [&[largest], &[value; 4000][..]].concat();
            round_trip(&tensor(device, &[1, 4001], &row), format.group(usize::MAX).stochastic(seed))
        };
        let found = round_with_seed(&cpu(), 1);
        assert!(found[1..].iter().all(|element| neighbours.contains(element)));
        assert!(found[0] == largest);
        assert!((found[1..].iter().sum::<f32>() / 4000.0 - value).abs() < 0.03);
        assert!(every_cpu().all(|device| round_with_seed(&device, 1) == found));
        assert!(round_with_seed(&cpu(), 2) != found);
    }
}

#[test]
fn a_compressed_linear_is_the_dense_one_with_the_same_values() {
    for device in every_cpu() {
        for format in formats() {
            for (tokens, in_features, recipe) in
                [(1, 300, None), (1, 64, None), (6, 96, None), (7, 45, None), (40, 300, None)].into_iter().chain([(
                    3,
                    70,
                    Some(Recipe::block(Format::E4M3)),
                )])
            {
                let compressed = linear(&device, in_features, 21);
                let dense = linear(&device, in_features, 21);
                compressed.weight().compress(format).unwrap();
                dense.weight().set_value(&compressed.weight().value().unwrap()).unwrap();
                // Small whole numbers pass through a block recipe's cast unchanged.
                let small_integers = |columns: usize| {
                    tensor(
                        &device,
                        &[tokens, columns],
                        &(0..tokens * columns).map(|index| (index * index % 13) as f32 - 6.0).collect::<Vec<_>>(),
                    )
                };
                let run = |linear, recipe| {
                    train_step(
                        &Autocast::new(&device, recipe).unwrap(),
                        linear,
                        &small_integers(in_features),
                        &small_integers(21),
                    )
                };
                assert_all_close(&run(&compressed, recipe), &run(&dense, None), 2e-6, (format, tokens));
                assert!(compressed.weight().gradient().unwrap().is_none());
            }
        }
    }
}

#[test]
fn shards_that_start_inside_a_block_multiply_as_their_values_do() {
    for format in formats() {
        Mesh::run(&cpu(), &[("tensor", 3)], |mesh| {
            let device = mesh.device();
            let parallel = Parallel::tensor(mesh.group("tensor")?);
            let build = || Linear::builder(410, 9).row_parallel(parallel.clone()).build(Scope::new(device, 0));
            let compressed = build()?;
            let dense = build()?;
            compressed.weight().compress(format)?;
            assert_close(
                &compressed.weight().value()?,
                &dense.weight().value()?,
                if matches!(format.code_type(), CodeType::Int4 | CodeType::Q4) { 0.2 } else { 0.04 },
            );
            dense.weight().set_value(&compressed.weight().value()?)?;
            for rows in [1, 3, 20] {
                let input = random(device, &[rows, dense.weight().shape()[1]], 0);
                assert_close(&infer(&compressed, None, &input), &infer(&dense, None, &input), 2e-6);
            }
            Ok::<_, Error>(())
        })
        .unwrap();
    }
}

#[test]
fn r20_new_values_of_a_compressed_weight_get_new_scales() {
    let device = cpu();
    let build =
        || Linear::builder(10, 5).split_parameters(&[("a", 2), ("b", 3)]).build(Scope::new(&device, 0)).unwrap();
    let used = build();
    let fresh = build();
    let large = scaled(&random(&device, &[2, 10], 1), 30.0);
    let x = random(&device, &[4, 10], 2);
    used.weight().compress(Compression::fp8()).unwrap();
    train_step(&Autocast::new(&device, delayed()).unwrap(), &used, &x, &random(&device, &[4, 5], 3));
    used.weight().set_value(&large).unwrap();
    fresh.weight().set_value(&large).unwrap();
    fresh.weight().compress(Compression::fp8()).unwrap();
    assert_close(&used.weight().value().unwrap(), &large, 0.04);
    assert_identical(&[infer(&used, delayed(), &x)], &[infer(&fresh, delayed(), &x)]);
}

#[test]
fn compressing_freezes_and_frees_and_refuses_what_it_cannot_hold() {
    let device = cpu();
    let linear = linear(&device, 256, 64);
    let before = device.memory().in_use;
    linear.weight().compress(Compression::fp8()).unwrap();
    linear.set_frozen(false);
    assert!(device.memory().in_use < before / 3);
    assert!(linear.weight().is_frozen());
    assert!(!linear.bias().unwrap().is_frozen());
    linear.weight().decompress().unwrap();
    linear.set_frozen(false);
    assert!(linear.weight().compression().is_none());
    assert!(!linear.weight().is_frozen());

    assert_refused(ops::quantize(&tensor(&device, &[2, 1], &[0.0, f32::NAN]), Compression::int8()), &["row 1", "NaN"]);
    assert_refused(linear.weight().compress(Compression::int8().group(0)), &["0 columns"]);
    assert_refused(linear.weight().compress(Compression::fp8().asymmetric(true)), &["symmetric"]);
    assert_refused(linear.bias().unwrap().compress(Compression::fp8()), &["only a matrix"]);
}

#[test]
fn calibration_fixes_the_scale_at_the_largest_input_of_all_ranks() {
    Mesh::run(&cpu(), &[("tensor", 2)], |mesh| {
        let device = mesh.device();
        let group = mesh.group("tensor")?;
        let linear =
            Linear::builder(4, 3).row_parallel(Parallel::tensor(group.clone())).build(Scope::new(device, 0))?;
        linear.set_input_amax(900.0)?;
        let sizes = [1.0, -5.0 - group.rank() as f32, 2.0];
        calibrate(device, &linear, |cx| {
            for size in sizes {
                linear.forward(cx, &full(device, &[1, 2], size))?;
            }
            Ok(())
        })?;
        assert_refused(
            calibrate(device, &linear, |cx| linear.forward(cx, &full(device, &[1, 7], 99.0))),
            &["last axis"],
        );
        assert_eq!(amax_histories(&linear)[0], [6.0]);
        let small = tensor(device, &[1, 2], &[0.3, 0.7]);
        let both = tensor(device, &[2, 2], &[0.3, 0.7, 5.0, 1.0]);
        assert_close(
            &infer(&linear, delayed(), &small),
            &ops::narrow(&infer(&linear, delayed(), &both), 0, 0..1)?,
            1e-6,
        );
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn calibration_runs_a_part_with_its_own_recipe_in_high_precision() {
    let device = cpu();
    let input = random(&device, &[3, 8], 1);
    let build = || LayerNormMlp::builder(8, 16).build(Scope::new(&device, 0)).unwrap();
    let plain = build();
    let with_recipe = WithRecipe::new(build(), delayed());
    let expected = calibrate(&device, &plain, |cx| plain.forward(cx, &input)).unwrap().0;
    let found = calibrate(&device, &with_recipe, |cx| with_recipe.forward(cx, &input)).unwrap().0;
    assert_identical(&[found], &[expected]);
    assert_eq!(amax_histories(&with_recipe), amax_histories(&plain));
    assert_eq!(amax_histories(&with_recipe)[0].len(), 1);
}

#[test]
fn a_new_models_experts_are_rounded_once() {
    let mut architecture = Architecture::default();
    let format = Compression::int4();
    architecture.vocabulary_size = 8;
    architecture.max_positions = 4;
    architecture.hidden_size = 32;
    architecture.layers = 1;
    architecture.heads = 1;
    architecture.experts = Some(4);
    let [dense, compressed] = [ModelOptions::default(), ModelOptions::default().weights(format)].map(|options| {
        let parameters = Model::new(architecture.clone(), &cpu(), &options).unwrap().parameters();
        parameters.into_iter().find(|parameter| parameter.path().ends_with("fc1_weight3")).unwrap()
    });
    dense.compress(format).unwrap();
    assert_eq!([&dense, &compressed].map(|parameter| parameter.version()), [1, 1]);
    assert_identical(&[compressed.value().unwrap()], &[dense.value().unwrap()]);
}
