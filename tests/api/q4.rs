//! What q4 promises beyond the other compressed formats, which `compression.rs` tests together.

use ottava::CpuOptions;
use ottava::checkpoint::{Checkpoint, UserState};

use crate::common::*;
use crate::compression::round_trip;

/// The squared error of a round trip, as a share of the matrix's own squared norm.
fn relative_squared_error(matrix: &Tensor, format: Compression) -> f64 {
    let rounded = tensor(&cpu(), matrix.shape(), &round_trip(matrix, format));
    (distance(&rounded, matrix) / l2_norm(matrix)).powi(2)
}

#[test]
fn q4_takes_four_and_a_half_bits_and_errs_less_than_int4_at_any_magnitude() {
    let [normal, other] = [0, 1].map(|seed| ops::random_normal(&cpu(), &[64, 576], DType::F32, seed).unwrap());
    assert_eq!(8 * ops::quantize(&normal, Compression::q4()).unwrap().byte_len(), 64 * 576 * 9 / 2);

    let heavy_tailed = ops::multiply(&normal, &other).unwrap();
    for matrix in [normal, heavy_tailed] {
        let int4 = relative_squared_error(&matrix, Compression::int4());
        for magnitude in [1e-10, 0.02, 1.0, 1e5] {
            let q4 = relative_squared_error(&scaled(&matrix, magnitude), Compression::q4());
            assert!(q4 < 0.75 * int4, "at {magnitude}, {q4} against {int4}");
        }
    }
}

#[test]
fn q4_is_the_same_on_every_instruction_set_and_thread_count() {
    let rounded = |device: &Device| {
        let matrix = random(&cpu(), &[200, 333], 0).to_device(device).unwrap();
        round_trip(&matrix, Compression::q4())
    };
    let expected = rounded(&CpuOptions::default().threads(1).build().unwrap());
    assert!(every_cpu().all(|device| rounded(&device) == expected));
}

#[test]
fn q4_values_survive_a_checkpoint_without_a_second_rounding() {
    for dtype in [DType::F32, DType::BF16] {
        let [saved, loaded] = [0, 1].map(|seed| {
            let linear = Linear::builder(320, 200).build(Scope::new(&cpu(), seed).with_dtype(dtype)).unwrap();
            linear.weight().compress(Compression::q4()).unwrap();
            linear
        });
        let folder = tempfile::tempdir().unwrap();
        Checkpoint::new(&saved).save(&folder, &UserState::default()).unwrap();
        Checkpoint::new(&loaded).load(&folder).unwrap();
        assert_eq!(loaded.weight().compression(), Some(Compression::q4()));
        assert!(values(&loaded.weight().value().unwrap()) == values(&saved.weight().value().unwrap()), "{dtype}");
    }
}

#[test]
fn q4_takes_empty_and_extreme_matrices_and_refuses_what_it_cannot_hold() {
    let q4 = Compression::q4();
    for shape in [[0, 40], [3, 0]] {
        assert!(round_trip(&full(&cpu(), &shape, 1.0), q4).is_empty());
    }
    assert_eq!(round_trip(&full(&cpu(), &[1, 2], 1e-30), q4), [0.0; 2]);
    for value in [-1.4e7, 3e-13, 1.0] {
        let found = round_trip(&full(&cpu(), &[1, 1], value), q4)[0];
        assert!((found / value - 1.0).abs() < 0.02, "{value} became {found}");
    }

    for value in [f32::NAN, f32::NEG_INFINITY, 1.5e7] {
        assert_refused(ops::quantize(&tensor(&cpu(), &[2, 1], &[0.0, value]), q4), &["row 1", "NaN", "1.4e7"]);
    }
    let matrix = full(&cpu(), &[1, 64], 1.0);
    assert_refused(ops::quantize(&matrix, q4.group(64)), &["groups of 32", "64"]);
    assert_refused(ops::quantize(&matrix, q4.asymmetric(true)), &["no offsets"]);
    assert_refused(ops::quantize(&matrix, q4.stochastic(0)), &["not stochastic"]);
}
