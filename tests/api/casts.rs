//! Casts, on every instruction set, against the `float8` and `half` crates.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use ottava::fp8::{self, Role};
use ottava::{ScaleLayout, ScaledCodes};

use crate::common::*;

const FP8_TYPES: [DType; 2] = [DType::E4M3, DType::E5M2];

/// The value of a code, from the format's definition.
fn value_of(fp8: DType, code: u8) -> f32 {
    let mantissa_bits = if fp8 == DType::E4M3 { 3 } else { 2 };
    let exponent_bias = if fp8 == DType::E4M3 { 7 } else { 15 };
    let exponent = i32::from((code & 0x7f) >> mantissa_bits);
    let fraction = f32::from(code % (1 << mantissa_bits)) / f32::from(1u8 << mantissa_bits);
    let magnitude = match (fp8, code & 0x7f) {
        (DType::E5M2, 0x7c) => f32::INFINITY,
        (DType::E5M2, 0x7d..) | (_, 0x7f) => f32::NAN,
        _ if exponent == 0 => fraction * 2f32.powi(1 - exponent_bias),
        _ => (1.0 + fraction) * 2f32.powi(exponent - exponent_bias),
    };
    if code > 0x7f { -magnitude } else { magnitude }
}

/// Whether the bits are equal, with all NaNs counting as one.
fn is_same_float(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

fn assert_cast_like_float8(input: &Tensor, fp8: DType, scale: f32) {
    let codes = fp8::cast(input, fp8, scale).unwrap().codes().to_bytes().unwrap();
    for (value, code) in values(input).into_iter().zip(codes) {
        let limit = fp8.fp8_max().unwrap();
        let clamped = (value * scale).clamp(-limit, limit);
        let expected = match (value.is_finite(), fp8) {
            (true, DType::E4M3) => F8E4M3::from_f32(clamped).to_f32(),
            (true, _) => F8E5M2::from_f32(clamped).to_f32(),
            (false, DType::E4M3) => f32::NAN,
            (false, _) => value,
        };
        assert!(
            is_same_float(value_of(fp8, code), expected),
            "{value:e} * {scale} gave {fp8} {code:#x} on {:?}",
            input.device().instruction_set()
        );
    }
}

#[test]
fn every_16_bit_value() {
    let patterns: Vec<_> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    for (device, dtype) in every_cpu().flat_map(|device| [(device.clone(), DType::BF16), (device, DType::F16)]) {
        let input = Tensor::from_bytes(&device, &[1 << 16], dtype, &patterns).unwrap();
        assert!(
            values(&ops::cast(&input, DType::F32).unwrap())
                .into_iter()
                .zip(values(&input))
                .all(|(a, b)| is_same_float(a, b))
        );
        for (fp8, scale) in FP8_TYPES.into_iter().flat_map(|fp8| [(fp8, 1.0), (fp8, 0.37), (fp8, 3e30)]) {
            assert_cast_like_float8(&input, fp8, scale);
        }
    }
}

/// One value that is not finite sends its whole row down another path.
#[test]
fn every_finite_bf16_value() {
    let finite: Vec<_> = (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32()).filter(|x| x.is_finite()).collect();
    for device in every_cpu() {
        let input = tensor(&device, &[finite.len()], &finite);
        for (fp8, scale) in FP8_TYPES.into_iter().flat_map(|fp8| [(fp8, 1.0), (fp8, 0.37), (fp8, 3e30)]) {
            assert_cast_like_float8(&input, fp8, scale);
        }
    }
}

#[test]
fn every_fp8_tie_goes_to_the_even_code() {
    for device in every_cpu() {
        for fp8 in FP8_TYPES {
            for code in (0..0xff)
                .filter(|&code| code != 0x7f && value_of(fp8, code + 1).is_finite() && value_of(fp8, code).is_finite())
            {
                let tie = value_of(fp8, code).midpoint(value_of(fp8, code + 1)).to_bits();
                // The row is cast as a chunk of 32 values and a rest.
                let input = tensor(&device, &[39], &[tie - 1, tie, tie + 1].map(f32::from_bits).repeat(13));
                assert_eq!(
                    fp8::cast(&input, fp8, 1.0).unwrap().codes().to_bytes().unwrap(),
                    [code, code + code % 2, code + 1].repeat(13)
                );
            }
        }
    }
}

#[test]
fn every_16_bit_tie_rounds_as_in_the_half_crate() {
    for dtype in [DType::BF16, DType::F16] {
        let widen =
            |bits| if dtype == DType::BF16 { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() };
        let ties = (0..u16::MAX).map(|bits| widen(bits).midpoint(widen(bits + 1)).to_bits());
        let extremes =
            [f32::MAX, f32::MIN, 65519.996, 65520.0, f32::from_bits(0x7fff_ffff), f32::from_bits(0x7f80_0001)];
        let inputs: Vec<_> = ties
            .flat_map(|tie| [tie.wrapping_sub(1), tie, tie.wrapping_add(1)])
            .map(f32::from_bits)
            .chain(extremes)
            .collect();
        for device in every_cpu() {
            let expected = values(&Tensor::from_f32(&device, &[inputs.len()], dtype, &inputs).unwrap());
            let found = values(&ops::cast(&tensor(&device, &[inputs.len()], &inputs), dtype).unwrap());
            assert!(
                found.into_iter().zip(expected).all(|(a, b)| is_same_float(a, b)),
                "{dtype} on {:?}",
                device.instruction_set()
            );
        }
    }
}

#[test]
fn every_code_decodes_to_its_value() {
    for device in every_cpu() {
        for fp8 in FP8_TYPES {
            let codes = Tensor::from_bytes(&device, &[256], fp8, &(0..=255).collect::<Vec<_>>()).unwrap();
            let decoded = fp8::dequantize(
                &ScaledCodes::new(codes, full(&device, &[], 1.0), ScaleLayout::PerTensor).unwrap(),
                DType::F32,
            )
            .unwrap();
            assert!((0..=255).zip(values(&decoded)).all(|(code, value)| is_same_float(value, value_of(fp8, code))));
        }
    }
}

#[test]
fn r08_finite_overflow_saturates() {
    let input = tensor(&cpu(), &[5], &[449.0, 465.0, 1e6, -1e6, f32::MAX]);
    let round_trip = |fp8| values(&fp8::dequantize(&fp8::cast(&input, fp8, 1.0).unwrap(), DType::F32).unwrap());
    assert_eq!(round_trip(DType::E4M3), [448.0, 448.0, 448.0, -448.0, 448.0]);
    assert_eq!(round_trip(DType::E5M2), [448.0, 448.0, 57344.0, -57344.0, 57344.0]);
}

#[test]
fn r06_a_bad_value_marks_its_mxfp8_block_alone() {
    let quantizer = Quantizer::standalone(Recipe::mxfp8(Format::E4M3), Role::Input).unwrap();
    for device in every_cpu() {
        for (bad, index) in [f32::NAN, f32::INFINITY].into_iter().flat_map(|bad| [0, 1, 31].map(|index| (bad, index))) {
            let mut input = [1.0; 64];
            input[index] = bad;
            let operand =
                quantizer.quantize(&Tensor::from_f32(&device, &[1, 64], DType::BF16, &input).unwrap()).unwrap();
            let rowwise = operand.quantized().unwrap().rowwise().unwrap();
            let columnwise = operand.quantized().unwrap().columnwise().unwrap();
            // In E8M0, 255 is NaN, and 119 is the 2⁻⁸ that maps 1 to 256.
            assert_eq!(rowwise.scales().to_bytes().unwrap(), [255, 119]);
            let [rowwise, columnwise] =
                [rowwise, columnwise].map(|codes| values(&fp8::dequantize(codes, DType::F32).unwrap()));
            assert!(rowwise[..32].iter().all(|value| value.is_nan()));
            assert!(rowwise[32..] == [1.0; 32]);
            assert!(columnwise.iter().enumerate().all(|(column, &value)| if column == index {
                value.is_nan()
            } else {
                value == 1.0
            }));
        }
    }
}

#[test]
fn r07_every_scale_byte_decodes() {
    for device in every_cpu() {
        for (layout, shape, scales_shape) in [
            (ScaleLayout::Tiles { rows: 1, columns: 32 }, [256, 1], [256, 1]),
            (ScaleLayout::Tiles { rows: 32, columns: 1 }, [1, 256], [1, 256]),
        ] {
            let ones = fp8::cast(&full(&device, &shape, 1.0), DType::E4M3, 1.0).unwrap().codes().clone();
            let scales =
                Tensor::from_bytes(&device, &scales_shape, DType::E8M0, &(0..=255).collect::<Vec<_>>()).unwrap();
            let decoded =
                values(&fp8::dequantize(&ScaledCodes::new(ones, scales, layout).unwrap(), DType::F32).unwrap());
            assert!((0..255).all(|byte| f64::from(decoded[byte as usize]) == 2f64.powi(byte - 127)));
            assert!(decoded[255].is_nan());
            assert_eq!(1.0 / decoded[254], decoded[0]);
        }
    }
}

/// Asserts that each value of an E4M3 round trip is within half a step of the format.
#[track_caller]
fn assert_within_half_a_step(found: &Tensor, input: &[f32], amax: f32) {
    // A power-of-two scale can leave the amax at half of the format's 448, and no scale exceeds 2¹²⁷.
    let inverse_scale = (f64::from(amax) / 224.0).max(0.5f64.powi(127));
    // Subnormal codes are 2⁻⁹ apart, and the dequantised value can itself be a subnormal f32.
    let subnormal_error = inverse_scale * 0.5f64.powi(10) + 0.5f64.powi(150);
    // Scaling, inverting the scale and dequantising each round once in f32. The last may have a subnormal factor,
    // which has one bit less.
    let relative_error = unit_roundoff(DType::E4M3) + 4.0 * unit_roundoff(DType::F32);
    for (&found, &value) in values(found).iter().zip(input) {
        let allowed = (relative_error * f64::from(value).abs()).max(subnormal_error);
        assert!((f64::from(found) - f64::from(value)).abs() <= allowed, "{value:e} came back as {found:e}");
    }
}

#[test]
fn every_fp8_recipe_keeps_tiny_and_huge_tensors() {
    for device in every_cpu() {
        for amax in [0.0, 1e-37, 1e-20, 1e20, 1e38] {
            let input = scaled(&random(&device, &[33, 130], 0), amax);
            for recipe in every_fp8_recipe().into_iter().flatten() {
                let operand = Quantizer::standalone(recipe, Role::Input).unwrap().quantize(&input).unwrap();
                let cast = operand.quantized().unwrap();
                for codes in [cast.rowwise(), cast.columnwise()] {
                    let found = fp8::dequantize(codes.unwrap(), DType::F32).unwrap();
                    assert_close(&found, &input, 0.04);
                    assert_within_half_a_step(&found, &values(&input), amax);
                }
            }
        }
    }
}

#[cfg(feature = "float8-0_7")]
#[test]
fn float8_values_go_in_and_out() {
    let elements = [1.5, -448.0].map(F8E4M3::from_f32);
    let codes = Tensor::from_slice(&cpu(), &[2], &elements).unwrap();
    assert_eq!((codes.dtype(), codes.to_vec::<F8E4M3>().unwrap()), (DType::E4M3, elements.to_vec()));
}

#[test]
fn a_product_sees_every_codes_value() {
    for device in every_cpu() {
        for (format, fp8) in [Format::E4M3, Format::E5M2].into_iter().zip(FP8_TYPES) {
            let cast = |shape: &[usize], values: &[f32]| {
                let recipe = DelayedScaling::new(format).first_scale(ottava::fp8::FirstScale::One);
                Quantizer::standalone(recipe.into(), ottava::fp8::Role::Input)
                    .unwrap()
                    .quantize(&tensor(&device, shape, values))
                    .unwrap()
            };
            let code_values: Vec<_> = (0..=255).map(|code| value_of(fp8, code)).collect();
            let found = values(&ops::matmul(cast(&[256, 1], &code_values), cast(&[1, 1], &[1.0])).unwrap());
            for (found, expected) in found.into_iter().zip(code_values) {
                assert!(found == expected || found.is_nan() && expected.is_nan(), "{found} for {expected} in {fp8}");
            }
        }
    }
}
