//! Every activation as one of a few curves, with or without a gate.

use super::Activation;

/// The nonlinear part of an activation.
#[derive(Clone, Copy)]
pub enum Curve {
    /// `x * sigmoid(linear * x + cubic * x³)`
    Swish {
        linear: f32,
        cubic: f32,
    },
    /// `x` times the normal distribution's CDF.
    Erf,
    Relu,
    SquaredRelu,
    Sigmoid,
}

/// An activation as the kernels compute it.
#[derive(Clone, Copy)]
pub struct Formula {
    pub curve: Curve,
    pub is_gated: bool,
    /// The gate is capped at this, and the linear half is clamped to `±limit`.
    pub limit: f32,
    /// What is added to the linear half after that.
    pub offset: f32,
}

impl From<Activation> for Formula {
    fn from(activation: Activation) -> Self {
        use Activation::*;
        let swish = |linear| Curve::Swish { linear, cubic: 0.0 };
        let curve = match activation {
            ClampedSwiGlu { alpha, .. } => swish(alpha),
            // (1 + tanh u) / 2 is sigmoid(2u).
            Gelu | GeGlu => Curve::Swish { linear: 1.595_769_2, cubic: 0.071_354_814 },
            GeluErf | GeGluErf => Curve::Erf,
            QGelu | QGeGlu => swish(1.702),
            Relu | ReGlu => Curve::Relu,
            SRelu | SReGlu => Curve::SquaredRelu,
            Silu | SwiGlu => swish(1.0),
            Glu => Curve::Sigmoid,
        };
        let is_gated = activation.is_gated();
        match activation {
            ClampedSwiGlu { limit, offset, .. } => Self { curve, is_gated, limit, offset },
            _ => Self { curve, is_gated, limit: f32::INFINITY, offset: 0.0 },
        }
    }
}
