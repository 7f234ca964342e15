//! Shows the health of FP8 tensors, as a report whose advice is flags, or as JSON.

mod changes;

use anyhow::Result;
use ottava::fp8::{Role, TensorHealth, Verdict};
use serde_json::{Value, json};

use crate::output::print;
use crate::precision::Numerics;
use changes::{Changes, short_advice};

/// Healthy tensors fill the table up to this many rows, so that it shows how much room is left.
const MIN_ROWS: usize = 5;
const MAX_ROWS: usize = 12;
/// With more faulty linears than this, keeping them all out of FP8 is not offered in place of another recipe.
const MAX_LINEARS_TO_OFFER: usize = 4;

const DIVERGENCE: &str =
    "NaNs or infinities arose outside the casts. Check the learning rate, the data and the weights.";
const LEGEND: &str =
    "  amax: the largest magnitude. range: the amax over the most that the scale holds, so values clip above 1.
  clipped: the values too large for the scale. flushed: those so small that they became zero.
  severity: the harm, as a multiple of what an input, a weight or a gradient tolerates. Up to 1 is healthy.";

/// Prints the worst of `tensors`, which may be in any order, and what to change. Without tensors it prints nothing.
pub fn print_report(tensors: &[TensorHealth], numerics: Numerics) -> Result<()> {
    if tensors.is_empty() { Ok(()) } else { print(report(tensors, numerics)) }
}

/// An object from each tensor's path to its health, with the worst first.
pub fn as_json(tensors: &[TensorHealth], numerics: Numerics) -> Value {
    let entry = |tensor: &TensorHealth| {
        json!({
            "scale": tensor.scale,
            "amax": tensor.amax,
            "clipped": tensor.clipped,
            "flushed": tensor.flushed,
            "not_finite": tensor.not_finite,
            "linear": tensor.linear,
            "role": role_name(tensor.role),
            "format": tensor.format.to_string(),
            "range_used": tensor.range_used,
            "verdict": tensor.verdict.to_string().replace(' ', "_"),
            "severity": tensor.severity,
            "advice": tensor.advice.map(|_| advice_as_json(tensor, numerics)),
        })
    };
    worst_first(tensors).into_iter().map(|tensor| (tensor.path.clone(), entry(tensor))).collect()
}

/// The flags to give, those to leave out, and a note if no flag helps.
fn advice_as_json(tensor: &TensorHealth, numerics: Numerics) -> Value {
    let changes = Changes::for_all(&[tensor]);
    json!({
        "flags": changes.flags().split_whitespace().collect::<Vec<_>>(),
        "without": changes.dropped_flags(numerics),
        "note": changes.has_diverged.then_some(DIVERGENCE),
    })
}

fn role_name(role: Role) -> String {
    format!("{role:?}").to_lowercase()
}

fn worst_first(tensors: &[TensorHealth]) -> Vec<&TensorHealth> {
    let mut sorted: Vec<_> = tensors.iter().collect();
    sorted.sort_by(|a, b| a.worst_first(b));
    sorted
}

fn report(tensors: &[TensorHealth], numerics: Numerics) -> String {
    let sorted = worst_first(tensors);
    let total = sorted.len();
    let faulty = &sorted[..sorted.partition_point(|tensor| tensor.verdict != Verdict::Healthy)];
    let shown = &sorted[..faulty.len().clamp(MIN_ROWS, MAX_ROWS).min(total)];

    let mut lines = vec![format!("FP8 health in {numerics}, with the worst tensor first:")];
    lines.extend(table(shown));
    let hidden_faulty = faulty.len().saturating_sub(shown.len());
    let hidden_healthy = total - shown.len() - hidden_faulty;
    if hidden_faulty > 0 {
        lines.push(format!("and {hidden_faulty} more faulty and {hidden_healthy} healthy, which --json lists"));
    } else if hidden_healthy > 0 {
        lines.push(format!("and {hidden_healthy} more, all healthy, which --json lists"));
    }
    lines.push(LEGEND.to_owned());

    if faulty.is_empty() {
        lines.push(format!("All {total} tensors are healthy, so there is nothing to change."));
    } else {
        lines.push(format!("Faulty tensors: {} of {total}.", faulty.len()));
        lines.extend(advice(faulty, numerics));
    }
    lines.join("\n") + "\n"
}

fn table(tensors: &[&TensorHealth]) -> Vec<String> {
    let width = tensors.iter().map(|tensor| tensor.path.len()).max().unwrap_or(0);
    let row = |[path, format, amax, range, clipped, flushed, severity, verdict, advice]: [&str; 9]| {
        let numbers = format!("{amax:>8} {range:>8} {clipped:>8} {flushed:>8} {severity:>8}");
        format!("{path:width$}  {format:6} {numbers}  {verdict:10}  {advice}").trim_end().to_owned()
    };
    let percent = |share: f64| format!("{:.3}%", 100.0 * share);
    let ratio = |ratio: f64| if (0.01..1e4).contains(&ratio) { format!("{ratio:.2}") } else { format!("{ratio:.1e}") };

    let headings = ["tensor", "format", "amax", "range", "clipped", "flushed", "severity", "verdict", "advice"];
    let mut rows = vec![row(headings)];
    for tensor in tensors {
        rows.push(row([
            &tensor.path,
            &tensor.format.to_string(),
            &format!("{:.2e}", tensor.amax),
            &tensor.range_used.map_or("by block".to_owned(), |used| ratio(used.into())),
            &percent(tensor.clipped),
            &percent(tensor.flushed),
            &format!("{:.2}", tensor.severity),
            &tensor.verdict.to_string(),
            &tensor.advice.map(short_advice).unwrap_or_default(),
        ]));
    }
    rows
}

fn advice(faulty: &[&TensorHealth], numerics: Numerics) -> Vec<String> {
    let changes = Changes::for_all(faulty);
    let mut lines = Vec::new();
    if changes.has_diverged {
        lines.push(DIVERGENCE.to_owned());
    }
    if changes.dtype.is_some() {
        lines.push("Values overflowed float16. Under loss scaling, that is normal in an occasional step.".to_owned());
    }
    let flags = changes.flags();
    if flags.is_empty() {
        return lines;
    }
    let dropped = changes.dropped_flags(numerics);
    let dropped = if dropped.is_empty() { String::new() } else { format!(", and without {}", dropped.join(" or ")) };
    lines.push(format!("Run again with these flags in place of their present values{dropped}:"));
    lines.push(format!("  {flags}"));
    if !changes.kept_out.is_empty() {
        lines.push("If any linears are out of FP8 already, list those too.".to_owned());
    }

    let mut keeping_out = Changes::default();
    for tensor in faulty {
        keeping_out.keep_out(tensor);
    }
    let are_all_finite = faulty.iter().all(|tensor| tensor.verdict != Verdict::NotFinite);
    if changes.recipe.is_some() && are_all_finite && keeping_out.kept_out.len() <= MAX_LINEARS_TO_OFFER {
        lines.push("Or keep the recipe, and add:".to_owned());
        lines.push(format!("  {}", keeping_out.flags()));
    }
    lines
}
