//! Turning the advice on several tensors into one set of flags.

use ottava::DType;
use ottava::fp8::{Advice, Format, Recipe, TensorHealth, Verdict};

use crate::flags::name_of;
use crate::precision::{Numerics, Precision, fp4_flags, recipe_name};

/// The flag that `advice` stands for. That for [`Advice::KeepOutOfFp8`] still lacks the linear's path.
pub fn short_advice(advice: Advice) -> String {
    match advice {
        Advice::Margin(margin) => format!("--margin {margin}"),
        Advice::Format(format) => format!("--precision {}", name_of(&Precision::of_format(format))),
        Advice::Recipe(recipe) => format!("--recipe {}", recipe_name(recipe)),
        Advice::KeepOutOfFp8 => "--keep-out-of-fp8".to_owned(),
        Advice::DType(dtype) => format!("--dtype {dtype}"),
        _ => "check for divergence".to_owned(),
    }
}

/// One change of flags that follows the advice of several tensors. A run has one recipe, whereas each tensor is
/// advised the least that mends it.
#[derive(Default)]
pub struct Changes<'a> {
    format: Option<Format>,
    pub recipe: Option<Recipe>,
    margin: Option<i32>,
    pub dtype: Option<DType>,
    /// The paths of linears, each once.
    pub kept_out: Vec<&'a str>,
    pub has_diverged: bool,
}

impl<'a> Changes<'a> {
    pub fn for_all(tensors: &[&'a TensorHealth]) -> Self {
        let mut changes = Self::default();
        for tensor in tensors.iter().filter(|tensor| tensor.advice == Some(Advice::KeepOutOfFp8)) {
            changes.keep_out(tensor);
        }
        let mut margin_verdicts = Vec::new();
        for tensor in tensors {
            match tensor.advice {
                None => {}
                Some(Advice::DType(dtype)) => changes.dtype = Some(dtype),
                Some(Advice::CheckForDivergence) => changes.has_diverged = true,
                // Keeping a linear out mends all its operands.
                Some(_) if changes.kept_out.contains(&tensor.linear.as_str()) => {}
                Some(Advice::Margin(margin)) => {
                    changes.margin = changes.margin.max(Some(margin));
                    margin_verdicts.push(tensor.verdict);
                }
                Some(Advice::Format(format)) => changes.format = Some(format),
                Some(Advice::Recipe(recipe)) => {
                    changes.use_at_least(recipe);
                    // An FP4 precision takes no `--recipe`.
                    if tensor.format == DType::E2M1X2 {
                        changes.format = Some(recipe.format());
                    }
                }
                Some(_) => changes.keep_out(tensor),
            }
        }

        if margin_verdicts.contains(&Verdict::Clipping) && margin_verdicts.contains(&Verdict::Flushing) {
            // No margin is both larger and smaller than the present one. A recipe's format is a flag of its own.
            changes.use_at_least(Recipe::current(Format::default()));
        }
        if changes.recipe.is_some() {
            changes.margin = None;
        }
        changes
    }

    pub fn keep_out(&mut self, tensor: &'a TensorHealth) {
        if !self.kept_out.contains(&tensor.linear.as_str()) {
            self.kept_out.push(&tensor.linear);
        }
    }

    /// Scales that follow the values more closely also mend whatever coarser ones do.
    fn use_at_least(&mut self, recipe: Recipe) {
        let fineness = |recipe: &Recipe| match recipe {
            Recipe::Delayed(_) => 0,
            Recipe::Current(_) => 1,
            Recipe::Block { .. } => 2,
            _ => 3,
        };
        self.recipe = self.recipe.into_iter().chain([recipe]).max_by_key(fineness);
    }

    pub fn flags(&self) -> String {
        let settings = [
            self.format.map(Advice::Format),
            self.recipe.map(Advice::Recipe),
            self.margin.map(Advice::Margin),
            self.dtype.map(Advice::DType),
            (!self.kept_out.is_empty()).then_some(Advice::KeepOutOfFp8),
        ];
        let mut words: Vec<_> = settings.into_iter().flatten().map(short_advice).collect();
        words.extend(self.kept_out.iter().map(|&path| path.to_owned()));
        words.join(" ")
    }

    /// The flags of the present run that the new recipe would refuse.
    pub fn dropped_flags(&self, numerics: Numerics) -> Vec<&'static str> {
        let Some((old, new)) = numerics.recipe.zip(self.recipe) else { return Vec::new() };
        let mut dropped = fp4_flags(old);
        if old.margin() != 0 {
            dropped.push("--margin");
        }
        if old.accumulates_fast() && !matches!(new, Recipe::Current(_)) {
            dropped.push("--fast-accumulation");
        }
        dropped
    }
}

#[cfg(test)]
mod tests {
    use ottava::fp8::Health;
    use ottava::prelude::*;

    use super::*;

    /// A faulty operand of the linear at `path`.
    fn faulty(path: &str, verdict: Verdict, advice: Advice) -> TensorHealth {
        let device = Device::cpu().unwrap();
        let health = Health::default();
        let cx = Context::inference(&device, Recipe::delayed(Format::Hybrid)).unwrap().monitored(&health);
        let linear = Linear::builder(1, 1).build(Scope::new(&device, 0).at(path)).unwrap();
        linear.forward(&cx, &Tensor::zeros(&device, &[1, 1], DType::F32).unwrap()).unwrap();
        let mut tensor = health.take().remove(0);
        tensor.verdict = verdict;
        tensor.advice = Some(advice);
        tensor
    }

    #[test]
    fn the_flags_mend_all_tensors_at_once() {
        let clipping = faulty("a", Verdict::Clipping, Advice::Margin(2));
        let clipping_more = faulty("b", Verdict::Clipping, Advice::Margin(4));
        let flushing = faulty("c", Verdict::Flushing, Advice::Margin(0));
        let outliers = faulty("d", Verdict::Flushing, Advice::Recipe(Recipe::block(Format::E4M3)));
        let gradient = faulty("e", Verdict::Flushing, Advice::Format(Format::Hybrid));
        let hopeless = faulty("b", Verdict::Flushing, Advice::KeepOutOfFp8);
        let flags = |tensors: &[&TensorHealth]| Changes::for_all(tensors).flags();
        assert_eq!(flags(&[&clipping_more, &clipping]), "--margin 4");
        assert_eq!(flags(&[&clipping, &flushing]), "--recipe current");
        assert_eq!(flags(&[&outliers, &clipping, &flushing, &gradient]), "--precision fp8_hybrid --recipe block");
        assert_eq!(flags(&[&clipping_more, &clipping, &hopeless]), "--margin 2 --keep-out-of-fp8 b");

        let recipe = DelayedScaling::new(Format::E4M3).margin(1).fast_accumulation(true).into();
        let numerics = Numerics { precision: Precision::Fp8E4m3, dtype: DType::F32, recipe };
        assert_eq!(Changes::for_all(&[&outliers]).dropped_flags(numerics), ["--margin", "--fast-accumulation"]);
    }

    #[test]
    fn leaving_fp4_changes_the_precision_too() {
        let mut flushing = faulty("a", Verdict::Flushing, Advice::Recipe(Recipe::mxfp8(Format::E4M3)));
        flushing.format = DType::E2M1X2;
        let changes = Changes::for_all(&[&flushing]);
        assert_eq!(changes.flags(), "--precision fp8_e4m3 --recipe mxfp8");
        let recipe = ottava::fp8::Nvfp4Scaling::default().hadamard_transform(false).into();
        let numerics = Numerics { precision: Precision::Nvfp4, dtype: DType::F32, recipe };
        assert_eq!(changes.dropped_flags(numerics), ["--no-hadamard-transform"]);
    }
}
