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
    Erf,
    Relu,
    SquaredRelu,
    Sigmoid,
}

#[derive(Clone, Copy)]
pub struct Formula {
    pub curve: Curve,
    pub gated: bool,
    pub limit: f32,
    pub offset: f32,
}

impl From<Activation> for Formula {
    fn from(activation: Activation) -> Self {
        use Activation::*;
        let swish = |linear| Curve::Swish { linear, cubic: 0.0 };
        let (curve, limit, offset) = match activation {
            ClampedSwiGlu { limit, alpha, offset } => (swish(alpha), limit, offset),
            // (1 + tanh u) / 2 is sigmoid(2u).
            Gelu | GeGlu => (Curve::Swish { linear: 1.595_769_2, cubic: 0.071_354_814 }, f32::INFINITY, 0.0),
            GeluErf => (Curve::Erf, f32::INFINITY, 0.0),
            QGelu | QGeGlu => (swish(1.702), f32::INFINITY, 0.0),
            Relu | ReGlu => (Curve::Relu, f32::INFINITY, 0.0),
            SRelu | SReGlu => (Curve::SquaredRelu, f32::INFINITY, 0.0),
            Silu | SwiGlu => (swish(1.0), f32::INFINITY, 0.0),
            Glu => (Curve::Sigmoid, f32::INFINITY, 0.0),
        };
        Self { curve, gated: activation.is_gated(), limit, offset }
    }
}
