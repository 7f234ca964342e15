//! No flag is accepted and then ignored.

use crate::{assert_refused, json, ottava};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

#[test]
fn a_command_refuses_the_flags_that_it_would_not_read() {
    for (command, other_flags, flags) in [
        ("plan", "--json", "--fast-accumulation --sequence-parallel --comm=threads --timeout=1 --gemm=portable"),
        ("fetch", "--model=.", "--ranks=2 --sequence-parallel --comm=threads --timeout=1 --gemm=portable"),
        ("export", "--model=. --out=.", "--sequence-parallel"),
        ("checkpoint inspect", ".", "--sequence-parallel --gemm=portable"),
        ("checkpoint reshard", ". --out=.", "--sequence-parallel --gemm=portable"),
        ("bench compare", "a b", "--ranks=2"),
        ("bench gemm", "--ranks=2", "--sequence-parallel"),
        ("bench dist-inference", "--ranks=2", "--sequence-parallel"),
        ("bench kernels", "--ranks=2", "--sequence-parallel --gemm=portable --tune"),
        ("bench kernels", "--kernels=wall,attention", "--rows=2 --hidden-size=2"),
        ("generate", "--model=. --prompt=a", "--attention-products=5"),
        ("bench gemm", "--ranks=2", "--attention-products=7"),
        ("bench kernels", "--kernels=cast", "--seq-len=2 --num-attention-heads=2 --head-size=2"),
        ("bench collectives", "--ranks=2", "--sequence-parallel --gemm=portable --tune"),
    ] {
        for flag in words(flags) {
            let message = format!("{} does nothing for `{command}`", flag.split('=').next().unwrap());
            assert_refused(&words(&format!("{command} {other_flags} {flag}")), &[&message]);
        }
    }
    assert_refused(&words("--sequence_parallel bench dist_inference"), &["--sequence-parallel does nothing"]);
    assert_refused(&words("--gemm=portable bench layer --tune"), &["--gemm", "--tune"]);
    assert_refused(&words("--gemm=portable --attention-products=5 check"), &["--gemm", "--attention-products"]);
    assert!(!String::from_utf8(ottava(&words("plan --help")).stdout).unwrap().contains("--fast-accumulation"));
    json(&words("plan --memory=1TB --device=cpu --threads=1 --seed=1"));
}

#[test]
fn a_size_that_superbench_passes_to_mul_gets_a_notice() {
    for (flags, is_noted) in [("mul --hidden_size=9", true), ("mul", false), ("addmm --hidden_size=9", false)] {
        let output =
            ottava(&words(&format!("bench dist-inference --input_size=8 --num_steps=1 --computation_kernel={flags}")));
        let has_notice = String::from_utf8_lossy(&output.stderr).contains("--hidden_size");
        assert!(output.status.success(), "{flags}: {output:?}");
        assert!(has_notice == is_noted, "{flags}: {output:?}");
    }
}

#[test]
fn a_cpu_refuses_the_flags_for_gpus() {
    for (command, flag) in [
        ("train", "--graph"),
        ("train", "--fast-accumulation"),
        ("generate --model=. --prompt=a", "--graph"),
        ("bench layer", "--graph"),
        ("bench gemm", "--tune"),
        ("check", "--gemm portable"),
        ("train", "--attention-products 7"),
    ] {
        assert_refused(&words(&format!("{command} {flag}")), &[words(flag)[0], "needs a GPU"]);
    }
}
