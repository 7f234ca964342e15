//! Draws the bar charts of `bench --plot` and the loss curves of `train` and `finetune`, as SVG files.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;
use serde::{Deserialize, Serialize};

use crate::output::format_number;

/// In pixels, like every size in this file.
const WIDTH: u32 = 900;
/// An axis must span some range of values, even if nothing is drawn on it.
const MIN_AXIS_RANGE: f64 = 1e-9;
const DOT_RADIUS: u32 = 5;
const FONT: &str = "sans-serif";
const TITLE_FONT: (&str, u32) = (FONT, 18);

pub const MAX_CURVES: usize = 8;
const PRIMARY_COLOR: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
/// Colour-blind readers can tell these apart too.
const CURVE_COLORS: [RGBColor; MAX_CURVES] = [
    PRIMARY_COLOR,
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x00, 0x00, 0x00),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x88, 0x88, 0x88),
];

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Parses `--plot`. The path is tried at once, so that a long run does not end by failing to write its plot.
pub fn writable_path(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    ensure!(is_svg, "the plot is an SVG; end its name in .svg");
    ensure!(!path.is_dir(), "it is a folder");
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
    Ok(path)
}

fn write_svg(path: &Path, height: u32, draw: impl FnOnce(&Canvas<'_>) -> Result<()>) -> Result<()> {
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        // Without a background, a dark page would hide the text.
        canvas.fill(&WHITE)?;
        draw(&canvas)?;
        canvas.present()?;
    }
    fs::write(path, svg).with_context(|| format!("--plot {}", path.display()))
}

pub struct Bar<'a> {
    pub label: &'a str,
    pub value: f64,
}

/// Draws horizontal bars from the top down. A bar whose value is not finite leaves a gap.
pub fn write_bar_chart(path: &Path, title: &str, unit: &str, bars: &[Bar<'_>]) -> Result<()> {
    const ROW_HEIGHT: u32 = 26;
    const CHAR_WIDTH: u32 = 8;
    const MAX_LABEL_CHARS: u32 = 50;

    let max_value = bars.iter().map(|bar| bar.value).filter(|value| value.is_finite()).fold(MIN_AXIS_RANGE, f64::max);
    let label_chars = bars.iter().map(|bar| bar.label.len() as u32).max().unwrap_or(0);
    let label_width = 20 + CHAR_WIDTH * label_chars.min(MAX_LABEL_CHARS);
    let height = 110 + ROW_HEIGHT * bars.len() as u32;
    write_svg(path, height, |canvas| {
        let mut chart = ChartBuilder::on(canvas);
        chart.caption(title, TITLE_FONT).margin(12).x_label_area_size(44).y_label_area_size(label_width);
        // The axis is longer than the longest bar, to leave room for its number.
        let mut chart = chart.build_cartesian_2d(0.0..1.15 * max_value, 0.0..bars.len().max(1) as f64)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .y_labels(0)
            .light_line_style(TRANSPARENT)
            .x_desc(unit)
            .label_style((FONT, 14))
            .draw()?;

        for (index, &Bar { label, value }) in bars.iter().enumerate() {
            if !value.is_finite() {
                continue;
            }
            let middle = (bars.len() - index) as f64 - 0.5;
            let corners = [(0.0, middle - 0.35), (value, middle + 0.35)];
            chart.draw_series([Rectangle::new(corners, PRIMARY_COLOR.filled())])?;
            let (end_x, y) = chart.backend_coord(&(value, middle));
            canvas.draw(&Text::new(label, (12, y - 6), (FONT, 15)))?;
            canvas.draw(&Text::new(format_number(value), (end_x + 6, y - 6), (FONT, 15)))?;
        }
        Ok(())
    })
}

/// The losses of one training run.
pub struct LossCurve {
    pub label: String,
    /// The steps that were made before the run resumed, so `losses[0]` is that of step `resumed_steps + 1`.
    pub resumed_steps: usize,
    pub losses: Vec<f32>,
    pub held_out: Vec<HeldOutLoss>,
}

/// The loss on held-out data after `step` updates.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct HeldOutLoss {
    pub step: usize,
    pub loss: f64,
}

/// One run in a chart: a line, and dots of the same colour.
struct Series {
    line: Points,
    dots: Points,
}

/// The points of a line, each as `(step, value)`.
type Points = Vec<(usize, f64)>;

impl LossCurve {
    fn last_step(&self) -> usize {
        self.resumed_steps + self.losses.len()
    }

    /// The loss of `step`, if the run made that step and the loss is finite.
    fn loss_at(&self, step: usize) -> Option<f64> {
        let loss = *self.losses.get(step.checked_sub(self.resumed_steps + 1)?)?;
        loss.is_finite().then_some(loss.into())
    }

    fn series(&self) -> Series {
        let steps = self.resumed_steps + 1..=self.last_step();
        // Past the range of f32, the length of an axis could overflow.
        let held_out = self.held_out.iter().filter(|held_out| (held_out.loss as f32).is_finite());
        Series {
            line: steps.filter_map(|step| Some((step, self.loss_at(step)?))).collect(),
            dots: held_out.map(|held_out| (held_out.step, held_out.loss)).collect(),
        }
    }

    /// These losses minus those of `baseline`, at the steps that both have. The line is a mean over `window` steps.
    fn gaps_to(&self, baseline: &Self, window: usize) -> Series {
        let Series { line, dots } = self.series();
        let baseline_dots: HashMap<_, _> = baseline.series().dots.into_iter().collect();
        let gaps: Points =
            line.into_iter().filter_map(|(step, loss)| Some((step, loss - baseline.loss_at(step)?))).collect();
        Series {
            line: moving_average(&gaps, window),
            dots: dots.into_iter().filter_map(|(step, loss)| Some((step, loss - baseline_dots.get(&step)?))).collect(),
        }
    }
}

/// Replaces each value with the mean of the last `window` values, or of as many as there are.
fn moving_average(points: &[(usize, f64)], window: usize) -> Points {
    let mut averages = Vec::with_capacity(points.len());
    let mut sum = 0.0;
    for (index, &(step, value)) in points.iter().enumerate() {
        let (_, dropped_value) = if index >= window { points[index - window] } else { (0, 0.0) };
        sum += value - dropped_value;
        averages.push((step, sum / window.min(index + 1) as f64));
    }
    averages
}

/// Draws up to [`MAX_CURVES`] runs. Close curves hide each other, so several also get a chart of their gaps to the
/// first.
pub fn write_loss_chart(path: &Path, title: &str, curves: &[LossCurve]) -> Result<()> {
    const SINGLE_CHART_HEIGHT: u32 = 500;
    const LOSS_CHART_HEIGHT: u32 = 360;
    const GAP_CHART_HEIGHT: u32 = 300;

    let first_step = curves.iter().map(|curve| curve.resumed_steps).min().unwrap_or(0);
    let last_step = curves.iter().map(LossCurve::last_step).fold(first_step + 1, usize::max);
    let steps = first_step..last_step;
    let losses: Vec<_> = curves.iter().map(LossCurve::series).collect();
    let y_label = if losses.iter().all(|series| series.dots.is_empty()) { "loss" } else { "loss (dots: held-out)" };
    let [baseline, _, ..] = curves else {
        return write_svg(path, SINGLE_CHART_HEIGHT, |canvas| {
            draw_lines(&canvas.titled(title, TITLE_FONT)?, steps, y_label, &losses, &[])
        });
    };

    // From step to step a gap varies by more than its size, so it is averaged over a tenth of the run.
    let window = baseline.losses.len().div_ceil(10).max(1);
    let gaps: Vec<_> = curves.iter().map(|curve| curve.gaps_to(baseline, window)).collect();
    let labels: Vec<_> = curves.iter().map(|curve| replace_invalid_xml(&curve.label)).collect();
    write_svg(path, LOSS_CHART_HEIGHT + GAP_CHART_HEIGHT, |canvas| {
        let (upper, lower) = canvas.titled(title, TITLE_FONT)?.split_vertically(LOSS_CHART_HEIGHT);
        draw_lines(&upper, steps.clone(), y_label, &losses, &labels)?;
        let caption = format!("Above {}, as a {window}-step mean", labels[0]);
        draw_lines(&lower.titled(&caption, TITLE_FONT)?, steps, "gap", &gaps, &[])
    })
}

/// Replaces the characters that XML cannot hold at all. plotters escapes the others.
fn replace_invalid_xml(label: &str) -> String {
    label.replace(|character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

/// Draws one chart of `lines` over `steps`, with a legend if there are `labels`.
fn draw_lines(
    canvas: &Canvas<'_>,
    steps: Range<usize>,
    y_label: &str,
    lines: &[Series],
    labels: &[String],
) -> Result<()> {
    let padded_values =
        lines.iter().flat_map(|series| series.line.iter().chain(&series.dots)).map(|(_, value)| 1.05 * value);
    let y_range = padded_values.clone().fold(0.0, f64::min)..padded_values.fold(MIN_AXIS_RANGE, f64::max);
    let mut chart = ChartBuilder::on(canvas);
    chart.margin(10).margin_right(24).x_label_area_size(44).y_label_area_size(72);
    let mut chart = chart.build_cartesian_2d(steps, y_range)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("step")
        .y_desc(y_label)
        .label_style((FONT, 16))
        .draw()?;

    for (index, (Series { line, dots }, color)) in lines.iter().zip(CURVE_COLORS).enumerate() {
        chart.draw_series(dots.iter().map(|&dot| Circle::new(dot, DOT_RADIUS, color.filled())))?;
        let series = chart.draw_series(LineSeries::new(line.iter().copied(), color.stroke_width(2)))?;
        if let Some(label) = labels.get(index) {
            series.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], color.stroke_width(3)));
        }
    }
    if !labels.is_empty() {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperRight).background_style(WHITE).label_font(TITLE_FONT).draw()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn smoothing_looks_only_back() {
        let points = [(3, 2.0), (4, 4.0), (5, 0.0), (6, -8.0)];
        assert_eq!(super::moving_average(&points, 2), [(3, 2.0), (4, 3.0), (5, 2.0), (6, -4.0)]);
    }
}
