//! Charts as SVG files.

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;

const WIDTH: u32 = 900;
/// An axis needs some length, even if nothing is drawn on it.
const SHORTEST_AXIS: f64 = 1e-9;
const INK: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
/// They stay apart for colour-blind readers too.
const INKS: [RGBColor; MAX_CURVES] = [
    INK,
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x00, 0x00, 0x00),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x88, 0x88, 0x88),
];
pub const MAX_CURVES: usize = 8;

/// For `--plot`, so that a run does not end on a path that was never going to work.
pub fn writable_path(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    ensure!(
        path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg")),
        "the plot is an SVG; end its name in .svg"
    );
    ensure!(!path.is_dir(), "it is a folder");
    tempfile::tempfile_in(folder_of(&path))
        .with_context(|| format!("cannot write in {}", folder_of(&path).display()))?;
    Ok(path)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn draw(path: &Path, height: u32, paint: impl FnOnce(&DrawingArea<SVGBackend<'_>, Shift>) -> Result<()>) -> Result<()> {
    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area();
        // Without a background, a dark page would hide the text.
        area.fill(&WHITE)?;
        paint(&area)?;
        area.present()?;
    }
    fs::File::create(path)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("--plot {}", path.display()))
}

/// One horizontal bar for each label, from the top down.
pub fn bars(path: &Path, title: &str, unit: &str, bars: &[(String, f64)]) -> Result<()> {
    let count = bars.len();
    let longest = bars.iter().map(|bar| bar.1).filter(|value| value.is_finite()).fold(SHORTEST_AXIS, f64::max);
    let label_width = 20 + 8 * bars.iter().map(|bar| bar.0.len() as u32).max().unwrap_or(0).min(50);
    draw(path, 110 + 26 * count as u32, |area| {
        let mut chart = ChartBuilder::on(area);
        chart.caption(title, ("sans-serif", 18)).margin(12).x_label_area_size(44).y_label_area_size(label_width);
        let mut chart = chart.build_cartesian_2d(0.0..1.15 * longest, 0.0..count.max(1) as f64)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .y_labels(0)
            .light_line_style(TRANSPARENT)
            .x_desc(unit)
            .label_style(("sans-serif", 14))
            .draw()?;
        for (index, (label, value)) in bars.iter().enumerate().filter(|bar| bar.1.1.is_finite()) {
            let middle = (count - index) as f64 - 0.5;
            chart.draw_series([Rectangle::new([(0.0, middle - 0.35), (*value, middle + 0.35)], INK.filled())])?;
            let (end, y) = chart.backend_coord(&(*value, middle));
            area.draw(&Text::new(label.as_str(), (12, y - 6), ("sans-serif", 15)))?;
            area.draw(&Text::new(crate::output::figure(*value), (end + 6, y - 6), ("sans-serif", 15)))?;
        }
        Ok(())
    })
}

/// One run's losses, of the steps that follow the first `resumed`.
pub struct Curve {
    pub label: String,
    pub resumed: usize,
    pub losses: Vec<f32>,
}

impl Curve {
    fn at(&self, step: usize) -> Option<f64> {
        let loss = self.losses.get(step.checked_sub(self.resumed + 1)?)?;
        loss.is_finite().then_some((*loss).into())
    }

    /// Its steps that have both a loss and a `baseline`, with the difference.
    fn above(&self, baseline: impl Fn(usize) -> Option<f64>) -> Line {
        let steps = (self.resumed + 1..).take(self.losses.len());
        steps.filter_map(|step| Some((step, self.at(step)? - baseline(step)?))).collect()
    }
}

type Line = Vec<(usize, f64)>;

/// Each point as the mean of the `window` that end with it, or of as many as there are.
fn smoothed(line: &Line, window: usize) -> Line {
    let mut sum = 0.0;
    let mean = |(index, &(step, value)): (usize, &(usize, f64))| {
        sum += value - index.checked_sub(window).map_or(0.0, |gone| line[gone].1);
        (step, sum / window.min(index + 1) as f64)
    };
    line.iter().enumerate().map(mean).collect()
}

/// Up to [`MAX_CURVES`] runs. Close ones hide each other, so several also get a chart of their gaps to the first.
pub fn losses(path: &Path, title: &str, curves: &[Curve]) -> Result<()> {
    let start = curves.iter().map(|curve| curve.resumed).min().unwrap_or(0);
    let steps = start..curves.iter().map(|curve| curve.resumed + curve.losses.len()).fold(start + 1, usize::max);
    let losses: Vec<_> = curves.iter().map(|curve| curve.above(|_| Some(0.0))).collect();
    let [first, _, ..] = curves else {
        return draw(path, 500, |area| lines(&area.titled(title, ("sans-serif", 18))?, steps, "loss", &losses, &[]));
    };
    // From step to step, a gap varies by more than its size.
    let window = first.losses.len().div_ceil(10).max(1);
    let gaps: Vec<_> = curves.iter().map(|curve| smoothed(&curve.above(|step| first.at(step)), window)).collect();
    let labels: Vec<_> = curves.iter().map(|curve| as_text(&curve.label)).collect();
    draw(path, 660, |area| {
        let (upper, lower) = area.titled(title, ("sans-serif", 18))?.split_vertically(360);
        lines(&upper, steps.clone(), "loss", &losses, &labels)?;
        let caption = format!("Above {}, as a {window}-step mean", labels[0]);
        lines(&lower.titled(&caption, ("sans-serif", 18))?, steps, "gap", &gaps, &[])
    })
}

/// Without the characters that XML cannot hold. The back end escapes the rest.
fn as_text(label: &str) -> String {
    label.replace(|character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

/// With a legend, if there are `labels`.
fn lines(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    steps: Range<usize>,
    quantity: &str,
    lines: &[Line],
    labels: &[String],
) -> Result<()> {
    let values = lines.iter().flatten().map(|point| 1.05 * point.1);
    let range = values.clone().fold(0.0, f64::min)..values.fold(SHORTEST_AXIS, f64::max);
    let mut chart = ChartBuilder::on(area);
    chart.margin(10).margin_right(24).x_label_area_size(44).y_label_area_size(72);
    let mut chart = chart.build_cartesian_2d(steps, range)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("step")
        .y_desc(quantity)
        .label_style(("sans-serif", 16))
        .draw()?;
    for (index, (line, ink)) in lines.iter().zip(INKS).enumerate() {
        let series = chart.draw_series(LineSeries::new(line.iter().copied(), ink.stroke_width(2)))?;
        if let Some(label) = labels.get(index) {
            series.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], ink.stroke_width(3)));
        }
    }
    if !labels.is_empty() {
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .label_font(("sans-serif", 18))
            .draw()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn smoothing_looks_only_back() {
        let line = vec![(3, 2.0), (4, 4.0), (5, 0.0), (6, -8.0)];
        assert_eq!(super::smoothed(&line, 2), [(3, 2.0), (4, 3.0), (5, 2.0), (6, -4.0)]);
    }
}
