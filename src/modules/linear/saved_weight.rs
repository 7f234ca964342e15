//! What a linear or a grouped linear keeps of its weight for dgrad.

use super::casts::CastSettings;
use crate::fp8::ScalingState;
use crate::tensor::{Operand, Tensor, Usage, VisitTensors};

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // the large one is the usual one, and the saved value around it is boxed
pub enum SavedWeight {
    /// The weight as fprop read it, or its column-wise cast.
    Kept(Operand),
    /// Nothing is kept of a borrowed weight, so that its owner can free or move it. Backward reads it again, and casts
    /// it with these copies of its scaling states as they were.
    Reread(Vec<ScalingState>),
}

impl SavedWeight {
    /// `cast_weight` is what fprop read, and `states` are the weight's.
    pub fn new(casts: &CastSettings<'_>, cast_weight: &Operand, is_borrowed: bool, states: &[ScalingState]) -> Self {
        if is_borrowed && !casts.keeps_borrowed_weight_cast() {
            Self::Reread(states.iter().map(ScalingState::detached_copy).collect())
        } else {
            Self::Kept(cast_weight.with_usage(Usage::COLUMNWISE))
        }
    }
}

impl VisitTensors for SavedWeight {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        if let Self::Kept(weight) = self {
            weight.visit_tensors(visit);
        }
    }
}
