//! `CpuOptions::int16_decoding`: one token times q4 or int8 weights, with its activations rounded to 16 bits.

use ottava::{CpuOptions, InstructionSet};

use crate::common::*;

const OUT_FEATURES: usize = 37;

fn formats() -> [Compression; 5] {
    let int8 = Compression::int8();
    [Compression::q4(), Compression::q4().centered(true), int8, int8.group(32), int8.group(usize::MAX)]
}

fn devices() -> impl Iterator<Item = Device> {
    let options = CpuOptions::default().threads(2).int16_decoding(true);
    InstructionSet::available().into_iter().map(move |set| options.clone().instruction_set(set).build().unwrap())
}

fn has_integer_kernel(device: &Device) -> bool {
    !matches!(device.instruction_set(), Some(InstructionSet::Scalar | InstructionSet::Neon))
}

/// What a compressed linear gives for the `rows` rows of `input`, on `device` and then without the option.
fn with_and_without(device: &Device, format: Compression, rows: usize, input: &[f32]) -> [Tensor; 2] {
    let plain = CpuOptions::default().instruction_set(device.instruction_set().unwrap()).build().unwrap();
    [device, &plain].map(|device| {
        let in_features = input.len() / rows;
        let linear = linear(device, in_features, OUT_FEATURES);
        linear.weight().compress(format).unwrap();
        infer(&linear, None, &tensor(device, &[rows, in_features], input))
    })
}

#[test]
fn it_adds_the_error_that_the_manual_states() {
    for device in devices() {
        for (format, in_features) in formats().into_iter().flat_map(|format| [45, 576, 9000].map(|k| (format, k))) {
            let input = values(&random(&device, &[in_features], 0));
            let [rounded, exact] = with_and_without(&device, format, 1, &input);
            assert_close(&rounded, &exact, 5e-5);
            assert_eq!(values(&rounded) != values(&exact), has_integer_kernel(&device), "{format:?}");
        }
    }
}

/// The outlier's neighbours are a few rounding steps large, so they lose the most.
#[test]
fn an_outlier_adds_the_error_that_the_manual_states() {
    for device in devices() {
        for format in formats() {
            let mut input = values(&random(&device, &[576], 0));
            input[70] = 1e4;
            let [rounded, exact] = with_and_without(&device, format, 1, &input);
            assert_close(&rounded, &exact, 2e-4);
        }
    }
}

/// Each block holds the largest 16-bit integer, so its scale is one. Even at that size no sum overflows.
#[test]
fn activations_that_need_no_rounding_give_the_float_product() {
    let mut rng = Rng::with_seed(0);
    let mixed: Vec<_> = (0..9000).map(|index| if index % 32 == 0 { i16::MAX } else { rng.i16(-i16::MAX..) }).collect();
    for device in devices() {
        for (format, input) in
            formats().into_iter().flat_map(|format| [(format, &mixed[..]), (format, &[i16::MAX; 9000])])
        {
            let input: Vec<_> = input.iter().map(|&value| f32::from(value)).collect();
            let [rounded, exact] = with_and_without(&device, format, 1, &input);
            assert_close(&rounded, &exact, 2e-6);
        }
    }
}

#[test]
fn shards_that_start_inside_a_block_line_up() {
    for format in formats() {
        Mesh::run(&devices().last().unwrap(), &[("tensor", 3)], |mesh| {
            let device = mesh.device();
            let parallel = Parallel::tensor(mesh.group("tensor")?);
            let linear = Linear::builder(410, OUT_FEATURES).row_parallel(parallel).build(Scope::new(device, 0))?;
            linear.weight().compress(format)?;
            let two_tokens = random(device, &[2, linear.weight().shape()[1]], 0);
            let first_row = |rows: &Tensor| ops::narrow(rows, 0, 0..1);
            let rounded = infer(&linear, None, &first_row(&two_tokens)?);
            let exact = first_row(&infer(&linear, None, &two_tokens))?;
            assert_close(&rounded, &exact, 5e-5);
            assert_eq!(values(&rounded) != values(&exact), has_integer_kernel(device));
            Ok::<_, Error>(())
        })
        .unwrap();
    }
}

#[test]
fn everything_else_keeps_its_bits() {
    let bits = |tensor: Tensor| tensor.to_bytes().unwrap();
    for device in devices() {
        let normal = values(&random(&device, &[128], 0));
        let assert_unchanged = |format, rows, input: &[f32]| {
            let [with, without] = with_and_without(&device, format, rows, input).map(bits);
            assert!(with == without, "{format:?} on {rows} rows that start with {}", input[0]);
        };
        for format in [Compression::fp8(), Compression::int4(), Compression::int8().asymmetric(true)] {
            assert_unchanged(format, 1, &normal);
        }
        for format in formats() {
            assert_unchanged(format, 2, &normal);
            for special in [f32::NAN, f32::INFINITY] {
                assert_unchanged(format, 1, &[&[special], &normal[1..]].concat());
            }
            assert_unchanged(format, 1, &[0.0; 128]);
            assert_unchanged(format, 1, &[1e-30; 128]);
        }
    }
}
