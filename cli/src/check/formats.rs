//! Which number formats each kind of card multiplies natively. The manual has the same table, and a test compares them.

use serde_json::{Map, Value, json};

use Support::{Emulated, Missing, Native, NativeWithCublasLt};

const FORMATS: [&str; 6] = ["FP8", "FP8 blocks", "MXFP8", "NVFP4", "MXFP4", "FP8 attention"];

#[derive(Clone, Copy)]
enum Support {
    /// Tensor cores multiply the codes.
    Native,
    /// The same if cuBLASLt is installed, and otherwise emulated.
    NativeWithCublasLt,
    /// The codes are widened first, which gives the format's numbers but not its speed.
    Emulated,
    Missing,
}

impl Support {
    fn name(self) -> &'static str {
        match self {
            Native => "native",
            NativeWithCublasLt => "native (cuBLASLt)",
            Emulated => "emulated",
            Missing => "missing",
        }
    }
}

struct Card {
    name: &'static str,
    /// In the order of [`FORMATS`].
    support: [Support; FORMATS.len()],
    /// Whether ottava's tests have ever run on such a card, as opposed to the PTX interpreter.
    has_run_on_hardware: bool,
}

const fn gpu(name: &'static str, support: [Support; FORMATS.len()]) -> Card {
    Card { name, support, has_run_on_hardware: false }
}

const CARDS: [Card; 7] = [
    Card { name: "CPU", support: [Emulated; FORMATS.len()], has_run_on_hardware: true },
    gpu("sm_75 and older", [Missing; FORMATS.len()]),
    gpu("sm_80, sm_86", [Emulated; FORMATS.len()]),
    gpu("sm_89", [Native, Native, Native, Emulated, Emulated, Emulated]),
    gpu("sm_90", [Native, Native, Native, Emulated, Emulated, Native]),
    gpu("sm_100", [NativeWithCublasLt, Emulated, NativeWithCublasLt, NativeWithCublasLt, Emulated, Emulated]),
    gpu("sm_120", [Native, Native, Native, Native, Native, Emulated]),
];

pub fn as_json() -> Value {
    let card_as_json = |card: &Card| {
        let formats = FORMATS.iter().zip(card.support);
        let formats: Map<_, _> = formats.map(|(&format, support)| (format.to_owned(), support.name().into())).collect();
        json!({ "card": card.name, "formats": formats, "run_on_hardware": card.has_run_on_hardware })
    };
    CARDS.iter().map(card_as_json).collect()
}

/// The headings, and then a row for each card.
fn cells() -> Vec<Vec<&'static str>> {
    let mut rows = vec![[&["Card"], &FORMATS[..], &["Run on hardware"]].concat()];
    for card in &CARDS {
        let has_run = if card.has_run_on_hardware { "yes" } else { "no" };
        rows.push([&[card.name], &card.support.map(Support::name)[..], &[has_run]].concat());
    }
    rows
}

pub fn as_text() -> String {
    let rows = cells();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let line = |row: &Vec<&str>| {
        let padded: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
        padded.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_manual_has_the_same_table() {
    let manual = include_str!("../../../docs/recipes.md");
    for row in cells() {
        let line = format!("| {} |", row.join(" | "));
        assert!(manual.contains(&line), "{line}");
    }
}
