//! Compares the interpreter's tensor cores with results that were recorded on hardware.
//!
//! Its argument is the folder `model_validation` of <https://github.com/north-numerical-computing/MATLAB-tensor-core>.

#[path = "../tests/interpreter/one_sum.rs"]
mod one_sum;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use one_sum::Instruction::{self, Mma, Wgmma};
use one_sum::OneSum;

/// Each with its folder's name, and PTX's.
const TYPES: [(&str, &str); 4] = [("fp16", "f16"), ("bf16", "bf16"), ("E4M3", "e4m3"), ("E5M2", "e5m2")];
const CARDS: [(&str, &str); 5] =
    [("A100", "sm_80"), ("Ada", "sm_89"), ("L40S", "sm_89"), ("H100", "sm_90"), ("H200", "sm_90")];

/// Each line's floats, whose bits are written in this radix.
fn read(path: &Path, radix: u32) -> Result<Vec<Vec<f32>>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let float = |word| Ok(f32::from_bits(u32::from_str_radix(word, radix)?));
    text.lines().map(|line| line.split_whitespace().map(float).collect()).collect()
}

fn main() -> Result<()> {
    let root = std::env::args().nth(1).context("name the folder model_validation")?;
    let mut all_match = true;
    for (gpu, card) in CARDS {
        for (name, operands) in TYPES {
            let is_fp8 = operands.starts_with('e');
            let instructions: &[Instruction] = match (card, is_fp8) {
                ("sm_80", true) => continue,
                ("sm_90", true) => &[Wgmma],
                ("sm_90", false) => &[Mma, Wgmma],
                _ => &[Mma],
            };
            let folder = Path::new(&root).join(gpu).join(name);
            let a = read(&folder.join(format!("a_{gpu}_{name}.txt")), 16)?;
            let b = read(&folder.join(format!("b_{gpu}_{name}.txt")), 16)?;
            let mut c = read(&folder.join(format!("c_{gpu}_fp32.txt")), 2)?.concat();
            let d = read(&folder.join(format!("d_{gpu}_fp32.txt")), 2)?.concat();
            ensure!(!d.is_empty() && [a.len(), b.len(), c.len()] == [d.len(); 3], "{gpu} {name}: lines are missing");
            // These were recorded with a sum that starts at zero, whatever their file says.
            if card == "sm_90" && is_fp8 {
                c.fill(0.0);
            }
            for &instruction in instructions {
                let mut unit = OneSum::new(card, instruction, operands)?;
                let mut equal = 0;
                for case in 0..d.len() {
                    equal += usize::from(unit.run(&a[case], &b[case], c[case])?.to_bits() == d[case].to_bits());
                }
                println!("{gpu} {name} {instruction:?}: {equal} of {} have the same bits", d.len());
                all_match &= equal == d.len();
            }
        }
    }
    ensure!(all_match, "some results differ");
    Ok(())
}
