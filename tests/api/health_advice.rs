//! Verdicts on FP8 tensors, and whether following the advice mends them.

use ottava::fp8::{Advice, FirstScale, Health, Role, TensorHealth, Verdict};
use ottava::train::keep_out_of_fp8;

use crate::common::*;

const TOKENS: usize = 32;
const FEATURES: usize = 512;

/// What advice can change.
#[derive(Clone, Copy)]
struct Setup {
    recipe: Recipe,
    dtype: DType,
    is_kept_out: bool,
}

impl Setup {
    fn of(recipe: impl Into<Recipe>) -> Self {
        Self { recipe: recipe.into(), dtype: DType::F32, is_kept_out: false }
    }

    fn following(self, advice: Advice) -> Self {
        match (advice, self.recipe) {
            (Advice::Margin(margin), Recipe::Delayed(settings)) => Self::of(settings.margin(margin)),
            (Advice::Format(format), Recipe::Delayed(_)) => Self::of(Recipe::delayed(format)),
            (Advice::Format(format), Recipe::Block { .. }) => Self::of(Recipe::block(format)),
            (Advice::Recipe(recipe), _) => Self::of(recipe),
            (Advice::KeepOutOfFp8, _) => Self { is_kept_out: true, ..self },
            (Advice::DType(dtype), _) => Self { dtype, ..self },
            _ => panic!("{advice:?} does not fit {:?}", self.recipe),
        }
    }
}

/// The factor on uniform noise at a step, token and feature. Step 0 fills the amax history, and step 1 is monitored.
type Fault = fn(step: usize, token: usize, feature: usize) -> f32;

struct Outcome {
    /// The worst first.
    tensors: Vec<TensorHealth>,
    /// The share of the faulty operand's values that came through the GEMM wrong by more than rounding explains.
    damaged: f64,
}

/// Plants `fault` in the operand `role` of a linear whose weight is the identity, so that its results show the casts.
fn run(setup: Setup, role: Role, fault: Fault) -> Outcome {
    let device = cpu();
    let scope = Scope::new(&device, 0).with_dtype(setup.dtype).at("identity");
    let linear = Linear::builder(FEATURES, FEATURES).bias(false).build(scope).unwrap();
    let identity: Vec<_> = (0..FEATURES * FEATURES).map(|index| f32::from(index % (FEATURES + 1) == 0)).collect();
    linear.weight().load(&tensor(&device, &[FEATURES, FEATURES], &identity)).unwrap();
    if setup.is_kept_out {
        keep_out_of_fp8(&linear, &["identity"]).unwrap();
    }

    let autocast = Autocast::new(&device, setup.recipe).unwrap();
    let health = Health::default();
    let noise = random(&device, &[TOKENS, FEATURES], 0);
    let run_step = |step| {
        let with_fault = |(index, value): (usize, f32)| value * fault(step, index / FEATURES, index % FEATURES);
        let planted: Vec<_> = values(&noise).into_iter().enumerate().map(with_fault).collect();
        let faulty = ops::cast(&tensor(&device, noise.shape(), &planted), setup.dtype).unwrap();
        let sound = ops::cast(&noise, setup.dtype).unwrap();
        let [input, gradient] = if role == Role::Input { [faulty, sound] } else { [sound, faulty] };
        let passes = |cx: &Context| forward_backward(&cx.monitored(&health), &linear, &input, &gradient);
        let [output, grad_input] = autocast.step(&linear, passes).unwrap();

        let found = values(if role == Role::Input { &output } else { &grad_input });
        let intact = found.iter().zip(&planted).filter(|&(found, exact)| (found - exact).abs() <= 0.3 * exact.abs());
        let mut tensors = health.take();
        tensors.sort_by(TensorHealth::worst_first);
        Outcome { tensors, damaged: 1.0 - intact.count() as f64 / planted.len() as f64 }
    };
    run_step(0);
    run_step(1)
}

#[track_caller]
fn assert_mended_by(setup: Setup, role: Role, fault: Fault, verdict: Verdict, advice: Advice) {
    let before = run(setup, role, fault);
    let worst = &before.tensors[0];
    assert_eq!((worst.role, worst.verdict, worst.advice), (role, verdict, Some(advice)), "{worst:?}");
    assert_eq!(worst.linear, "identity");
    assert_eq!(worst.format, setup.recipe.format().dtype(role));

    let after = run(setup.following(advice), role, fault);
    for tensor in &after.tensors {
        assert_eq!((tensor.verdict, tensor.advice), (Verdict::Healthy, None), "{tensor:?}");
    }
    assert!(before.damaged > 0.02, "{}", before.damaged);
    assert!(after.damaged < before.damaged / 3.0, "{} became {}", before.damaged, after.damaged);
}

/// `factor` where `condition` holds, and 1 elsewhere.
fn times_if(condition: bool, factor: f32) -> f32 {
    if condition { factor } else { 1.0 }
}

#[test]
fn a_margin_mends_values_that_outgrow_their_history() {
    let growth: Fault = |step, _, _| times_if(step == 1, 6.0);
    for role in [Role::Input, Role::Gradient] {
        for margin in [-2, 0, 1] {
            let setup = Setup::of(DelayedScaling::new(Format::Hybrid).margin(margin));
            let before = run(setup, role, growth);
            let faulty = before.tensors.iter().find(|tensor| tensor.role == role).unwrap();
            assert_eq!(faulty.advice, Some(Advice::Margin(3)), "from a margin of {margin}");
        }
        assert_mended_by(Setup::of(delayed()), role, growth, Verdict::Clipping, Advice::Margin(3));
    }
}

#[test]
fn a_smaller_margin_mends_what_a_large_one_flushes() {
    let setup = Setup::of(DelayedScaling::new(Format::Hybrid).margin(17));
    assert_mended_by(setup, Role::Input, |_, _, _| 1.0, Verdict::Flushing, Advice::Margin(0));
}

#[test]
fn current_scaling_mends_a_history_that_is_far_off_either_way() {
    let setup = Setup::of(delayed());
    let current = Advice::Recipe(Recipe::current(Format::Hybrid));
    assert_mended_by(setup, Role::Input, |step, _, _| times_if(step == 1, 1e3), Verdict::Clipping, current);
    assert_mended_by(setup, Role::Input, |step, _, _| times_if(step == 0, 1e6), Verdict::Flushing, current);
}

#[test]
fn the_hybrid_format_mends_gradients_that_e4m3_cannot_span() {
    let advice = Advice::Format(Format::Hybrid);
    let outliers: Fault = |_, _, feature| times_if(feature % 128 == 0, 1e6);
    for recipe in [Recipe::delayed(Format::E4M3), Recipe::block(Format::E4M3)] {
        assert_mended_by(Setup::of(recipe), Role::Gradient, outliers, Verdict::Flushing, advice);
    }
}

#[test]
fn outliers_get_the_coarsest_blocks_that_isolate_them_or_else_no_fp8() {
    let cases: [(Fault, Advice); 3] = [
        (|_, token, _| times_if(token == 0, 1e7), Advice::Recipe(Recipe::block(Format::Hybrid))),
        (|_, _, feature| times_if(feature == 0, 1e7), Advice::Recipe(Recipe::mxfp8(Format::Hybrid))),
        (|_, _, feature| times_if(feature % 32 == 0, 1e7), Advice::KeepOutOfFp8),
    ];
    for (fault, advice) in cases {
        for recipe in every_fp8_recipe().into_iter().flatten() {
            let is_mended_already = run(Setup::of(recipe), Role::Input, fault).damaged < 0.1;
            if !is_mended_already {
                assert_mended_by(Setup::of(recipe), Role::Input, fault, Verdict::Flushing, advice);
            }
        }
        assert_eq!(run(Setup::of(delayed()), Role::Input, fault).tensors[0].advice, Some(advice));
    }
}

#[test]
fn a_new_outlier_is_not_answered_with_a_scale_that_would_flush_the_rest() {
    let spike: Fault = |step, token, _| times_if(step == 1 && token == 0, 1e7);
    let advice = Advice::Recipe(Recipe::block(Format::Hybrid));
    assert_mended_by(Setup::of(delayed()), Role::Input, spike, Verdict::Clipping, advice);
}

#[test]
fn zeros_do_not_hide_a_fault() {
    let sparse: Fault = |_, token, feature| if token > 1 { 0.0 } else { times_if(token + feature == 0, 1e7) };
    let worst = &run(Setup::of(delayed()), Role::Input, sparse).tensors[0];
    assert!(worst.flushed < 0.07);
    assert_eq!(worst.verdict, Verdict::Flushing);
}

#[test]
fn bfloat16_mends_an_overflow_of_float16_and_no_setting_mends_a_nan() {
    let float16 = Setup { dtype: DType::F16, ..Setup::of(delayed()) };
    assert_mended_by(float16, Role::Gradient, |_, _, _| 1e5, Verdict::NotFinite, Advice::DType(DType::BF16));

    let one_nan: Fault = |_, token, feature| times_if(token + feature == 0, f32::NAN);
    let worst = &run(Setup::of(delayed()), Role::Input, one_nan).tensors[0];
    assert_eq!((worst.verdict, worst.advice), (Verdict::NotFinite, Some(Advice::CheckForDivergence)));
}

#[test]
fn a_first_scale_of_one_is_not_answered_with_a_margin_that_it_ignores() {
    let device = cpu();
    let health = Health::default();
    let recipe = DelayedScaling::new(Format::Hybrid).first_scale(FirstScale::One);
    let cx = Context::inference(&device, recipe).unwrap().monitored(&health);
    linear(&device, 8, 8).forward(&cx, &full(&device, &[4, 8], 2000.0)).unwrap();
    assert_eq!(health.take()[0].advice, Some(Advice::Recipe(Recipe::current(Format::Hybrid))));
}

#[test]
fn an_outlier_on_one_rank_gives_every_rank_the_advice_of_a_single_one() {
    for ranks in [1, 4] {
        let reports = Mesh::run(&cpu(), &[("tensor", ranks)], |mesh| {
            let device = mesh.device();
            let parallel = Parallel::sequence(mesh.group("tensor")?);
            let mlp = Mlp::builder(128, 8).parallel(parallel.clone()).build(Scope::new(device, 0))?;
            let mut input = values(&random(device, &[TOKENS, 128], 0));
            input[0] = 1e7;
            let health = Health::default();
            let cx = Context::inference(device, delayed())?.monitored(&health);
            mlp.forward(&cx, &ops::scatter_sequence(&cx, &parallel, &tensor(device, &[TOKENS, 1, 128], &input))?)?;
            health.take_across(mesh)
        });
        for tensors in reports.unwrap() {
            assert_eq!(tensors[0].path, "fc1_input_scaling");
            assert_eq!(tensors[0].advice, Some(Advice::Recipe(Recipe::block(Format::Hybrid))), "{ranks} ranks");
        }
    }
}

#[test]
fn the_worst_comes_first_and_layer_2_before_layer_10() {
    let device = cpu();
    let health = Health::default();
    let cx = Context::inference(&device, delayed()).unwrap().monitored(&health);
    for layer in 0..12 {
        let scope = Scope::new(&device, 0).at("layers").at(layer);
        let linear = Linear::builder(4, 4).init(Init::Constant(1.0)).build(scope).unwrap();
        linear.set_input_amax(1.0).unwrap();
        let value = match layer {
            5 => 3.0,
            7 => f32::NAN,
            11 => 9.0,
            _ => 0.5,
        };
        let mut input = [0.5; 4000];
        input[0] = value;
        linear.forward(&cx, &tensor(&device, &[1000, 4], &input)).unwrap();
    }
    let mut tensors = health.take();
    assert!(tensors.is_sorted_by_key(|tensor| tensor.path.clone()));
    tensors.retain(|tensor| tensor.role == Role::Input);
    tensors.sort_by(TensorHealth::worst_first);
    let linears: Vec<_> = tensors.iter().map(|tensor| tensor.linear.clone()).collect();
    assert_eq!(linears, [7, 11, 5, 0, 1, 2, 3, 4, 6, 8, 9, 10].map(|layer| format!("layers.{layer}")));
}
