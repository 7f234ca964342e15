//! Activations on the CPU. A gated activation's input rows are `[gate | linear]`.

use super::Activation;
use super::formula::{Curve, Formula};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, Lanes, PrefetchStream, dispatch, for_lanes, scratch_length, split_scratch};
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, Tensor};

/// A curve's value and its derivative at one vector of inputs.
struct CurvePoint<S: Lanes> {
    value: F<S>,
    slope: F<S>,
}

impl Formula {
    #[inline(always)]
    fn curve_at<S: Lanes>(self, x: F<S>) -> CurvePoint<S> {
        match self.curve {
            Curve::Swish { linear, cubic } => {
                // The cap keeps the square of a huge input from turning into 0 * inf.
                let square = (x * x).min(1e12);
                let (sigmoid, complement) = (x * square.mul_add(cubic, linear)).sigmoid();
                let slope = (x * complement * sigmoid).mul_add(square.mul_add(3.0 * cubic, linear), sigmoid);
                CurvePoint { value: x * sigmoid, slope }
            }
            Curve::Erf => {
                let (cdf, density) = x.normal_distribution();
                CurvePoint { value: x * cdf, slope: x.mul_add(density, cdf) }
            }
            Curve::Relu => {
                let value = x.lt(0.0).select(0.0, x);
                CurvePoint { value, slope: x.gt(0.0).select(1.0, value) }
            }
            Curve::SquaredRelu => {
                let positive = x.lt(0.0).select(0.0, x);
                CurvePoint { value: positive * positive, slope: positive * 2.0 }
            }
            Curve::Sigmoid => {
                let (sigmoid, complement) = x.sigmoid();
                CurvePoint { value: sigmoid, slope: sigmoid * complement }
            }
        }
    }

    /// The curve at the gate, once that is capped.
    #[inline(always)]
    fn gate_at<S: Lanes>(self, gate: F<S>) -> CurvePoint<S> {
        self.curve_at(gate.gt(self.limit).select(self.limit, gate))
    }

    /// What the gate's value is multiplied by, given the linear half.
    #[inline(always)]
    fn factor<S: Lanes>(self, linear: F<S>) -> F<S> {
        let limit = self.limit;
        linear.gt(limit).select(limit, linear.lt(-limit).select(-limit, linear)) + self.offset
    }
}

pub fn forward(cpu: Cpu<'_>, activation: Activation, input: &Tensor, shape: &Shape, emit: &Emit) -> Result<Emitted> {
    let formula = Formula::from(activation);
    let input_columns = input.shape().columns();
    let columns = shape.columns();
    emit_rows(cpu, shape, emit, input_columns, &|row| {
        let input = Floats::of(cpu.isa, input);
        let (x, linear) = input.get(row.index * input_columns, row.scratch).split_at(columns);
        let prefetch_x = input.prefetch_stream(row.index * input_columns).with_lookahead();
        let prefetch_output = PrefetchStream::of(row.values).with_lookahead();
        dispatch!(cpu.isa, |s| if formula.is_gated {
            for_lanes!(s, columns, |at| {
                prefetch_x.fetch(at.start);
                prefetch_output.fetch(at.start);
                prefetch_x.skip(columns).fetch(at.start);
                at.store(row.values, formula.gate_at(at.load(x)).value * formula.factor(at.load(linear)));
            })
        } else {
            for_lanes!(s, columns, |at| {
                prefetch_x.fetch(at.start);
                prefetch_output.fetch(at.start);
                at.store(row.values, formula.curve_at(at.load(x)).value)
            })
        });
    })
}

pub fn backward(
    cpu: Cpu<'_>,
    activation: Activation,
    input: &Tensor,
    grad_output: &Tensor,
    emit: &Emit,
) -> Result<Emitted> {
    let formula = Formula::from(activation);
    let input_columns = input.shape().columns();
    let columns = grad_output.shape().columns();
    emit_rows(cpu, input.shape(), emit, scratch_length(&[input_columns, columns]), &|row| {
        let input = Floats::of(cpu.isa, input);
        let grad_output = Floats::of(cpu.isa, grad_output);
        let [x_buffer, dy_buffer] = split_scratch(row.scratch, [input_columns, columns]);
        let (x, linear) = input.get(row.index * input_columns, x_buffer).split_at(columns);
        let dy = grad_output.get(row.index * columns, dy_buffer);
        let prefetch_x = input.prefetch_stream(row.index * input_columns).with_lookahead();
        let prefetch_dy = grad_output.prefetch_stream(row.index * columns).with_lookahead();
        let prefetch_dx = PrefetchStream::of(row.values).with_lookahead();
        let (dx, dlinear) = row.values.split_at_mut(columns);
        dispatch!(cpu.isa, |s| if formula.is_gated {
            for_lanes!(s, columns, |at| {
                prefetch_x.fetch(at.start);
                prefetch_dy.fetch(at.start);
                prefetch_dx.fetch(at.start);
                prefetch_x.skip(columns).fetch(at.start);
                prefetch_dx.skip(columns).fetch(at.start);
                let gate = at.load(x);
                let linear = at.load(linear);
                let dy = at.load(dy);
                let CurvePoint { value, slope } = formula.gate_at(gate);
                // An input that was clamped has no gradient.
                at.store(dx, gate.gt(formula.limit).select(0.0, dy * slope * formula.factor(linear)));
                at.store(dlinear, linear.abs().gt(formula.limit).select(0.0, dy * value));
            })
        } else {
            for_lanes!(s, columns, |at| {
                prefetch_x.fetch(at.start);
                prefetch_dy.fetch(at.start);
                prefetch_dx.fetch(at.start);
                at.store(dx, at.load(dy) * formula.curve_at(at.load(x)).slope)
            })
        });
    })
}
