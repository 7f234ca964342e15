//! When GEMMs go to cuBLASLt, and what happens when it is wrong or refuses. The interpreter stands in for the library.

use ottava::{GemmKernel, Tuning};

use super::{interpreter_log_of, log_counter};
use crate::common::*;

const WORKING_CUBLASLT: &[(&str, &str)] = &[("PTX_SIM_CUBLASLT", "right")];

/// Two steps, so that the second adds to the gradients, with an inference between them that adds a residual. On a GPU,
/// the first step is also held to the exact bounds.
fn two_steps(
    device: &Device,
    recipe: Option<Recipe>,
    dtype: DType,
    [tokens, in_features, out_features]: [usize; 3],
) -> Result<Vec<Tensor>> {
    let build = |device: &Device| {
        let linear = Linear::builder(in_features, out_features).build(Scope::new(device, 0).with_dtype(dtype))?;
        perturb_parameters(&linear, 0.1);
        let matrix = |width| ops::cast(&random(device, &[tokens, width], 1), dtype);
        Ok::<_, Error>(LinearStep { linear, recipe, input: matrix(in_features)?, grad_output: matrix(out_features)? })
    };
    let step = build(device)?;
    let first_results = step.run();
    if device.compute_capability().is_some() {
        build(&cpu())?.exact()?.assert_bounds(&first_results, (recipe, dtype, tokens));
    }

    let cx = Context::inference(device, recipe)?;
    let (outputs, _) = step.linear.forward_with(&cx, &step.input, Epilogue::default().residual(&step.grad_output))?;
    Ok([step.run(), vec![outputs.output.into_dense()?]].concat())
}

/// How many GEMMs cuBLASLt ran, without the probes that check it before its first use. Those have 80 rows.
fn cublaslt_gemms(log: &str) -> usize {
    log.lines().filter(|line| line.contains("\"cublaslt\"") && log_counter(line, "rows") != 80).count()
}

#[test]
fn pinned_it_takes_what_it_can_and_matches_the_cpu() {
    let Some(log) = interpreter_log_of("sm_90", WORKING_CUBLASLT, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::CublasLt))?;
        let hybrid = Some(Recipe::current(Format::Hybrid));
        for (recipe, dtype, tolerance, sizes) in [
            (None, DType::F32, 2e-6, [37, 20, 12]),
            (None, DType::BF16, 1e-3, [37, 24, 16]),
            (hybrid, DType::BF16, 1e-3, [150, 144, 160]),
            (Some(delayed()), DType::F16, 2e-4, [5, 32, 16]),
            // These stay with our kernel.
            (hybrid, DType::BF16, 1e-3, [16, 24, 20]),
            (Some(Recipe::current(Format::E5M2)), DType::BF16, 1e-3, [16, 16, 16]),
            (Some(Recipe::mxfp8(Format::E4M3)), DType::BF16, 1e-3, [16, 32, 32]),
        ] {
            let [found, expected] = [gpu, &cpu()].map(|device| two_steps(device, recipe, dtype, sizes).unwrap());
            assert_all_close(&found, &expected, tolerance, (recipe, dtype));
        }
        Ok(())
    }) else {
        return;
    };
    // Four cases, each with two steps of three GEMMs and one inference.
    assert_eq!(cublaslt_gemms(&log), 4 * 7);
    // All operands come transposed from their casts, but for one weight that was cached by inference. The three cases
    // that stay with our kernel turn their saved input back.
    let input_transposes = 3 * 2;
    let probe_transposes = 2 * (1 + 2 + 2);
    assert_eq!(log.matches("\"transpose\"").count(), input_transposes + probe_transposes + 1);
}

#[test]
fn the_fixed_rule_gives_it_large_products_only() {
    let Some(log) = interpreter_log_of("sm_80", WORKING_CUBLASLT, |gpu| {
        let cx = Context::inference(gpu, None)?;
        let linear = linear(gpu, 512, 512);
        for rows in [8, 512] {
            linear.forward(&cx, &full(gpu, &[rows, 512], 1.0))?;
        }
        Ok(())
    }) else {
        return;
    };
    assert_eq!(cublaslt_gemms(&log), 1);
    assert!(log.contains("\"rows\":512,\"columns\":512"));
}

#[test]
fn a_library_that_is_wrong_is_never_used() {
    let Some(log) = interpreter_log_of("sm_89", &[("PTX_SIM_CUBLASLT", "wrong")], |gpu| {
        let run = |device| two_steps(device, Some(delayed()), DType::BF16, [16, 16, 16]);
        let cpu = cpu();
        assert_all_close(&gpu.warmup(|| run(gpu))?, &run(&cpu)?, 1e-3, "a warm-up");
        gpu.pin_gemm(Some(GemmKernel::CublasLt))?;
        let cx = Context::inference(gpu, None)?;
        let linear = linear(gpu, 8, 8);
        assert_refused(linear.forward(&cx, &full(gpu, &[8, 8], 1.0)), &["disagrees", "forward+bias float32"]);
        Ok(())
    }) else {
        return;
    };
    assert_eq!(cublaslt_gemms(&log), 0);
    assert!(log.contains("\"cublaslt\""));
}

#[test]
fn a_product_that_it_refuses_after_all_runs_on_our_kernel() {
    let Some(log) = interpreter_log_of("sm_89", &[("PTX_SIM_CUBLASLT", "picky")], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::CublasLt))?;
        let [found, expected] = [gpu, &cpu()].map(|device| two_steps(device, None, DType::F32, [37, 20, 12]).unwrap());
        assert_all_close(&found, &expected, 2e-6, "odd rows");
        Ok(())
    }) else {
        return;
    };
    // This stand-in refuses an odd number of rows, and only the two wgrads have an even one.
    assert_eq!(cublaslt_gemms(&log), 2);
}

#[test]
fn a_warmup_is_agreed_on_stored_and_followed() {
    let Some(log) = interpreter_log_of("sm_89", WORKING_CUBLASLT, |gpu| {
        let forward = |device: &Device, rows| {
            linear(device, 8, 12).forward(&Context::inference(device, None)?, &full(device, &[rows, 8], 1.0)).map(drop)
        };
        let by_rank = Mesh::run(gpu, &[("tensor", 2)], |mesh| {
            let device = mesh.device();
            let group = mesh.group("tensor")?;
            device.warmup(|| forward(device, 16 + group.rank()))?;
            forward(device, 30)?;
            group.agree_on_tuning(device).map(|()| device.tuning())
        })?;
        assert!(by_rank[0] == by_rank[1]);
        assert_eq!(by_rank[0].choices().len(), 2);
        assert_eq!(by_rank[0].to_string().replace('\n', "\r\n").parse::<Tuning>()?, by_rank[0]);

        let stored = "ottava tuning 1\nforward+bias float32 float32 float32 21x12x8: cublaslt".parse()?;
        assert_refused(cpu().set_tuning(&stored), &["cpu:0 is no GPU"]);
        gpu.set_tuning(&stored)?;
        forward(gpu, 21)?;
        gpu.pin_gemm(Some(GemmKernel::Portable))?;
        forward(gpu, 21)
    }) else {
        return;
    };
    assert_eq!([21, 30].map(|rows| log.matches(&format!("\"columns\":{rows}}}")).count()), [1, 0]);
    assert_refused(
        "ottava tuning 1\nforward: magic".parse::<Tuning>(),
        &["magic", "portable, multistage, hopper or cublaslt"],
    );
    assert_refused("forward: portable".parse::<Tuning>(), &["ottava tuning 1"]);
}
