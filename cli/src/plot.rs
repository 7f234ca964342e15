//! Charts as SVG files.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plotters::prelude::*;

const WIDTH: u32 = 900;
/// An axis needs some length, even if nothing is drawn on it.
const SHORTEST_AXIS: f64 = 1e-9;
const INK: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);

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

fn draw(
    path: &Path,
    height: u32,
    paint: impl FnOnce(&DrawingArea<SVGBackend<'_>, plotters::coord::Shift>) -> Result<()>,
) -> Result<()> {
    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area();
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
    let (count, longest) =
        (bars.len(), bars.iter().map(|bar| bar.1).filter(|value| value.is_finite()).fold(SHORTEST_AXIS, f64::max));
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

/// The losses of the steps that follow the first `resumed`.
pub fn losses(path: &Path, title: &str, resumed: usize, losses: &[f32]) -> Result<()> {
    let points = (resumed + 1..).zip(losses.iter().map(|&loss| f64::from(loss))).filter(|point| point.1.is_finite());
    let highest = points.clone().map(|point| point.1).fold(SHORTEST_AXIS, f64::max);
    draw(path, 500, |area| {
        let mut chart = ChartBuilder::on(area);
        chart.caption(title, ("sans-serif", 18)).margin(16).x_label_area_size(44).y_label_area_size(56);
        let mut chart = chart.build_cartesian_2d(resumed..resumed + losses.len().max(1), 0.0..1.05 * highest)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .x_desc("step")
            .y_desc("loss")
            .label_style(("sans-serif", 14))
            .draw()?;
        chart.draw_series(LineSeries::new(points, INK.stroke_width(2)))?;
        Ok(())
    })
}
