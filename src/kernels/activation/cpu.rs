use super::Activation;
use super::formula::{Curve, Formula};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{Ahead, F, Floats, Lanes, carve, carved, dispatch, for_lanes};
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, Tensor};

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
    let formula = Formula::from(activation);
    let width = input.shape().columns();
    let columns = shape.columns();
    emit_rows(cpu, shape, emit, width, &|row| {
        let (x, linear) = Floats::of(cpu.isa, input).get(row.index * width, row.scratch).split_at(columns);
        let next = [Floats::of(cpu.isa, input).ahead(row.index * width), Ahead::of(row.values)].map(Ahead::soon);
        dispatch!(cpu.isa, |s| if formula.gated {
            for_lanes!(s, columns, |at| {
                next.iter().chain([&next[0].skip(columns)]).for_each(|run| run.fetch(at.start));
                let (value, _, linear) = formula.halves(at.load(x), at.load(linear));
                at.store(row.values, value * linear);
            })
        } else {
            for_lanes!(s, columns, |at| {
                next.iter().for_each(|run| run.fetch(at.start));
                at.store(row.values, formula.curve(at.load(x)).0)
            })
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
    let formula = Formula::from(activation);
    let width = input.shape().columns();
    let columns = gradient.shape().columns();
    emit_rows(cpu, input.shape(), emit, carved(&[width, columns]), &|row| {
        let [x_room, dy_room] = carve(row.scratch, [width, columns]);
        let (x, linear) = Floats::of(cpu.isa, input).get(row.index * width, x_room).split_at(columns);
        let dy = Floats::of(cpu.isa, gradient).get(row.index * columns, dy_room);
        let [next_x, next_dy] =
            [(input, width), (gradient, columns)].map(|(all, width)| Floats::of(cpu.isa, all).ahead(row.index * width));
        let next = [next_x, next_dy, Ahead::of(row.values)].map(Ahead::soon);
        let (dx, dlinear) = row.values.split_at_mut(columns);
        dispatch!(cpu.isa, |s| if formula.gated {
            for_lanes!(s, columns, |at| {
                next.iter().chain(&[next[0], next[2]].map(|run| run.skip(columns))).for_each(|run| run.fetch(at.start));
                let gate = at.load(x);
                let linear = at.load(linear);
                let dy = at.load(dy);
                let (value, slope, factor) = formula.halves(gate, linear);
                at.store(dx, gate.gt(formula.limit).select(0.0, dy * slope * factor));
                at.store(dlinear, linear.abs().gt(formula.limit).select(0.0, dy * value));
            })
        } else {
            for_lanes!(s, columns, |at| {
                next.iter().for_each(|run| run.fetch(at.start));
                at.store(dx, at.load(dy) * formula.curve(at.load(x)).1)
            })
        });
    })
}
