//! Compares the interpreter's tensor cores with results that were recorded on hardware.
//!
//! Its argument is the folder `model_validation` of <https://github.com/north-numerical-computing/MATLAB-tensor-core>.

#[path = "../tests/interpreter/dot_product.rs"]
mod dot_product;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use dot_product::DotProduct;
use dot_product::Instruction::{self, Mma, Wgmma};

/// Each operand type's name in the records, and in PTX.
const TYPES: [(&str, &str); 4] = [("fp16", "f16"), ("bf16", "bf16"), ("E4M3", "e4m3"), ("E5M2", "e5m2")];
/// Each GPU's name in the records, and its architecture.
const GPUS: [(&str, &str); 5] =
    [("A100", "sm_80"), ("Ada", "sm_89"), ("L40S", "sm_89"), ("H100", "sm_90"), ("H200", "sm_90")];

/// Each line's floats, whose bits are written in this radix.
fn read_floats(path: &Path, radix: u32) -> Result<Vec<Vec<f32>>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let float = |word| Ok(f32::from_bits(u32::from_str_radix(word, radix)?));
    text.lines().map(|line| line.split_whitespace().map(float).collect()).collect()
}

fn main() -> Result<()> {
    let root = std::env::args().nth(1).context("name the folder model_validation")?;
    let mut all_match = true;
    for (gpu, architecture) in GPUS {
        for (name, operand_type) in TYPES {
            let is_fp8 = operand_type.starts_with('e');
            let instructions: &[Instruction] = match (architecture, is_fp8) {
                ("sm_80", true) => continue,
                ("sm_90", true) => &[Wgmma],
                ("sm_90", false) => &[Mma, Wgmma],
                _ => &[Mma],
            };
            let folder = Path::new(&root).join(gpu).join(name);
            let a = read_floats(&folder.join(format!("a_{gpu}_{name}.txt")), 16)?;
            let b = read_floats(&folder.join(format!("b_{gpu}_{name}.txt")), 16)?;
            let mut c = read_floats(&folder.join(format!("c_{gpu}_fp32.txt")), 2)?.concat();
            let d = read_floats(&folder.join(format!("d_{gpu}_fp32.txt")), 2)?.concat();
            ensure!(!d.is_empty() && [a.len(), b.len(), c.len()] == [d.len(); 3], "{gpu} {name}: lines are missing");
            // These were recorded with a sum that starts at zero, whatever their file says.
            if architecture == "sm_90" && is_fp8 {
                c.fill(0.0);
            }
            for &instruction in instructions {
                let mut dot_product = DotProduct::new(architecture, instruction, operand_type)?;
                let mut match_count = 0;
                for case in 0..d.len() {
                    match_count +=
                        usize::from(dot_product.run(&a[case], &b[case], c[case])?.to_bits() == d[case].to_bits());
                }
                println!("{gpu} {name} {instruction:?}: {match_count} of {} have the same bits", d.len());
                all_match &= match_count == d.len();
            }
        }
    }
    ensure!(all_match, "some results differ");
    Ok(())
}
