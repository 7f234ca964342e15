use super::Activation;
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, Lanes, carve, carved, dispatch, for_lanes};
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, Tensor};

/// The nonlinear part of an activation.
#[derive(Clone, Copy)]
enum Curve {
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
struct Formula {
    curve: Curve,
    gated: bool,
    limit: f32,
    offset: f32,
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

impl Formula {
    /// The curve's value and slope.
    #[inline(always)]
    fn curve<S: Lanes>(self, x: F<S>) -> (F<S>, F<S>) {
        match self.curve {
            Curve::Swish { linear, cubic } => {
                // The cap keeps the square of a huge input from turning into 0 * inf.
                let square = (x * x).min(1e12);
                let (open, shut) = (x * square.mul_add(cubic, linear)).sigmoid();
                (x * open, (x * shut * open).mul_add(square.mul_add(3.0 * cubic, linear), open))
            }
            Curve::Erf => {
                let (below, density) = x.normal_distribution();
                (x * below, x.mul_add(density, below))
            }
            Curve::Relu => {
                let value = x.lt(0.0).select(0.0, x);
                (value, x.gt(0.0).select(1.0, value))
            }
            Curve::SquaredRelu => {
                let positive = x.lt(0.0).select(0.0, x);
                (positive * positive, positive * 2.0)
            }
            Curve::Sigmoid => {
                let (open, shut) = x.sigmoid();
                (open, open * shut)
            }
        }
    }

    /// The gate's value and slope, and the linear half.
    #[inline(always)]
    fn halves<S: Lanes>(self, gate: F<S>, linear: F<S>) -> (F<S>, F<S>, F<S>) {
        let limit = self.limit;
        let (value, slope) = self.curve(gate.gt(limit).select(limit, gate));
        (value, slope, linear.gt(limit).select(limit, linear.lt(-limit).select(-limit, linear)) + self.offset)
    }
}

pub fn forward(cpu: Cpu<'_>, activation: Activation, input: &Tensor, shape: &Shape, emit: &Emit) -> Result<Emitted> {
    let (formula, width, columns) = (Formula::from(activation), input.shape().columns(), shape.columns());
    emit_rows(cpu, shape, emit, width, &|row| {
        let (x, linear) = Floats::of(cpu.isa, input).get(row.index * width, row.scratch).split_at(columns);
        dispatch!(cpu.isa, |s| if formula.gated {
            for_lanes!(s, columns, |at| {
                let (value, _, linear) = formula.halves(at.load(x), at.load(linear));
                at.store(row.values, value * linear);
            })
        } else {
            for_lanes!(s, columns, |at| at.store(row.values, formula.curve(at.load(x)).0))
        });
    })
}

pub fn backward(
    cpu: Cpu<'_>,
    activation: Activation,
    input: &Tensor,
    gradient: &Tensor,
    emit: &Emit,
) -> Result<Emitted> {
    let (formula, width, columns) = (Formula::from(activation), input.shape().columns(), gradient.shape().columns());
    emit_rows(cpu, input.shape(), emit, carved(&[width, columns]), &|row| {
        let [x_room, dy_room] = carve(row.scratch, [width, columns]);
        let (x, linear) = Floats::of(cpu.isa, input).get(row.index * width, x_room).split_at(columns);
        let dy = Floats::of(cpu.isa, gradient).get(row.index * columns, dy_room);
        let (dx, dlinear) = row.values.split_at_mut(columns);
        dispatch!(cpu.isa, |s| if formula.gated {
            for_lanes!(s, columns, |at| {
                let (gate, linear, dy) = (at.load(x), at.load(linear), at.load(dy));
                let (value, slope, factor) = formula.halves(gate, linear);
                at.store(dx, gate.gt(formula.limit).select(0.0, dy * slope * factor));
                at.store(dlinear, linear.abs().gt(formula.limit).select(0.0, dy * value));
            })
        } else {
            for_lanes!(s, columns, |at| at.store(dx, at.load(dy) * formula.curve(at.load(x)).1))
        });
    })
}
