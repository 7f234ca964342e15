//! Label smoothing and the z-loss, against their definitions in f64.

use crate::common::*;

const IGNORED: i32 = -100;
const ROWS: usize = 5;

/// The settings of one case.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub classes: usize,
    pub label_smoothing: f32,
    pub z_loss: f32,
}

/// The widest has several of the blocks into which both back ends cut a row, also when it is sharded.
pub const CASES: [Case; 4] = [
    Case { classes: 37, label_smoothing: 0.1, z_loss: 0.0 },
    Case { classes: 37, label_smoothing: 0.0, z_loss: 0.05 },
    Case { classes: 5, label_smoothing: 1.0, z_loss: 0.0 },
    Case { classes: 8195, label_smoothing: 0.2, z_loss: 0.01 },
];

impl Case {
    fn logits(self, device: &Device) -> Tensor {
        ops::add(&scaled(&random(device, &[ROWS, self.classes], 0), 4.0), &full(device, &[], 1.5)).unwrap()
    }

    fn targets(self) -> [i32; ROWS] {
        let classes = self.classes as i32;
        [0, classes - 1, IGNORED, classes / 2, classes / 2 - 1]
    }

    /// The losses and the logits' gradient, with the classes sharded over `group`.
    pub fn run(self, device: &Device, group: &Group, dtype: DType) -> Result<Vec<Tensor>> {
        let cx = Autocast::new(device, None)?.begin().context(Batch::default());
        let criterion = CrossEntropy::new()
            .ignore_index(IGNORED)
            .label_smoothing(self.label_smoothing)
            .z_loss(self.z_loss)
            .vocabulary_parallel(group.clone(), self.classes);
        let logits = ops::cast(&ops::narrow(&self.logits(device), 1, group.shard(self.classes))?, dtype)?;
        let (outputs, saved) = criterion.forward(&cx, &logits, &indices(device, &[ROWS], &self.targets()))?;
        drop(logits);
        let gradient = criterion.backward(&cx, saved, &random(device, &[ROWS], 1), None)?;
        Ok(vec![outputs.loss, group.all_gather(&gradient, 1, self.classes)?.wait()?])
    }

    fn exact(self) -> Vec<Tensor> {
        let device = cpu();
        let smoothing = f64::from(self.label_smoothing);
        let z_loss = f64::from(self.z_loss);
        let weights = values(&random(&device, &[ROWS], 1));
        let mut losses = vec![0.0; ROWS];
        let mut gradient = vec![0.0; ROWS * self.classes];
        for (row, logits) in values(&self.logits(&device)).chunks(self.classes).enumerate() {
            let Ok(target) = usize::try_from(self.targets()[row]) else { continue };
            let log_sum_exp = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            let mut loss = z_loss * log_sum_exp * log_sum_exp;
            for (class, &logit) in logits.iter().enumerate() {
                let wanted = smoothing / self.classes as f64 + if class == target { 1.0 - smoothing } else { 0.0 };
                let log_probability = f64::from(logit) - log_sum_exp;
                loss -= wanted * log_probability;
                let slope = log_probability.exp() * (1.0 + 2.0 * z_loss * log_sum_exp) - wanted;
                gradient[row * self.classes + class] = weights[row] * slope as f32;
            }
            losses[row] = loss as f32;
        }
        vec![tensor(&device, &[ROWS], &losses), tensor(&device, &[ROWS, self.classes], &gradient)]
    }
}

#[test]
fn smoothing_and_z_loss_match_their_definitions_on_any_instruction_set_and_shard() {
    for case in CASES {
        let exact = case.exact();
        for device in every_cpu() {
            assert_all_close(&case.run(&device, &Group::default(), DType::F32).unwrap(), &exact, 2e-6, case);
        }
        let run = |device: &Device, parallel: &Parallel| case.run(device, parallel.group(), DType::F32);
        for found in on_ranks(3, TensorParallel, run).unwrap() {
            assert_all_close(&found, &exact, 2e-6, case);
        }
    }
}

#[test]
fn the_gradient_takes_the_logits_memory_only_if_no_one_else_holds_them() -> Result<()> {
    let device = cpu();
    let cx = Autocast::new(&device, None)?.begin().context(Batch::default());
    let criterion = CrossEntropy::new();
    let targets = indices(&device, &[64], &[3; 64]);
    let logits = random(&device, &[64, 4096], 0);
    let logits_bytes = logits.byte_len();
    let (outputs, saved) = criterion.forward(&cx, &logits, &targets)?;
    drop(logits);
    let in_place = criterion.backward(&cx, saved, &outputs.loss, None)?;
    assert!(device.memory().peak < logits_bytes * 11 / 10);

    let logits = random(&device, &[64, 4096], 0);
    let (outputs, saved) = criterion.forward(&cx, &logits, &targets)?;
    let beside = criterion.backward(&cx, saved, &outputs.loss, None)?;
    assert_identical(&[beside, logits], &[in_place, random(&device, &[64, 4096], 0)]);
    Ok(())
}

#[test]
fn a_masked_class_keeps_the_loss_finite_without_smoothing() -> Result<()> {
    let device = cpu();
    let logits = tensor(&device, &[1, 2], &[f32::NEG_INFINITY, 2.0]);
    let cx = Context::inference(&device, None)?;
    let (outputs, _) = CrossEntropy::new().z_loss(0.5).forward(&cx, &logits, &indices(&device, &[1], &[1]))?;
    assert_eq!(outputs.loss.to_f32()?, [2.0]);
    Ok(())
}

#[test]
fn smoothing_and_z_loss_out_of_range_are_refused() {
    let device = cpu();
    let cx = Context::inference(&device, None).unwrap();
    let run =
        |criterion: CrossEntropy| criterion.forward(&cx, &full(&device, &[1, 2], 0.0), &indices(&device, &[1], &[1]));
    for value in [-0.1, 1.5, f32::NAN] {
        assert_refused(run(CrossEntropy::new().label_smoothing(value)), &[&format!("smoothing is {value}"), "0 to 1"]);
    }
    for value in [-0.1, f32::INFINITY, f32::NAN] {
        assert_refused(run(CrossEntropy::new().z_loss(value)), &[&format!("z-loss coefficient is {value}")]);
    }
}
