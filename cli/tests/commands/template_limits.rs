//! Chat templates that would take all the memory or all the time, under the resource limits of the fuzzing.

use std::process::{Command, Output};

use crate::fuzz::RESOURCE_LIMITS;
use crate::tiny_model::TinyModel;

/// Defines `big`, which is a million characters, and the namespace `ns`.
const PRELUDE: &str = "{% set big = 'x' * 1000000 %}{% set ns = namespace(a='x', list=[1]) %}";

fn run_template(template: &str) -> Output {
    let model = TinyModel::new("byte_level");
    model.write("chat_template.jinja", format!("{PRELUDE}{template}"));
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{RESOURCE_LIMITS}\nexec \"$@\""), "sh", env!("CARGO_BIN_EXE_ottava")]);
    command.args(["generate", "--model", model.path(), "--chat", "--prompt=a", "--max-new-tokens=1"]);
    command.args(["--device=cpu", "--threads=1"]).output().unwrap()
}

#[track_caller]
fn assert_stopped(template: &str, words: &str) {
    let output = run_template(template);
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{template:.200}: {message}");
    assert!(message.contains("chat template") && message.contains(words), "{template:.200}: {message}");
}

fn repeated(times: usize, body: &str) -> String {
    format!("{{% for i in range({times}) %}}{body}{{% endfor %}}")
}

#[test]
fn a_value_that_keeps_doubling_is_stopped() {
    for body in [
        "{% set ns.a = ns.a + ns.a %}",
        "{% set ns.a = ns.a ~ ns.a %}",
        "{% set ns.a = ns.a * 2 %}",
        "{% set ns.a = [ns.a, ns.a] %}",
        "{% set ns.a = (ns.a, ns.a) %}",
        "{% set ns.a = {'l': ns.a, 'r': ns.a} %}",
        "{% set ns.a = dict(l=ns.a, r=ns.a) %}",
        "{% set ns.list = ns.list + ns.list %}",
        "{% set ns.a = [ns.a, ns.a]|join %}",
        "{% set ns.a = ns.a|tojson %}",
        "{% set ns.a = '%s%s' % (ns.a, ns.a) %}",
        "{% set ns.a = '{0}{0}'.format(ns.a) %}",
        "{% set ns.a %}{{ ns.a }}{{ ns.a }}{% endset %}",
        "{% macro twice(a) %}{{ a }}{{ a }}{% endmacro %}{% set ns.a = twice(ns.a) %}",
    ] {
        assert_stopped(&repeated(40, body), "limit of 4 MiB");
    }
    assert_stopped(&"{% set big = big ~ big %}".repeat(40), "limit of 4 MiB");
}

#[test]
fn one_operation_with_a_huge_result_is_stopped() {
    for expression in [
        "'x' * 99999999 ~ 'x' * 99999999",
        "[1] * 10 ** 12",
        "[big] * 9999",
        "range(50000)|join(big)",
        "big.join('x' * 9999)",
        "big|replace('x', big)",
        "big.replace('', big)",
        "big|list",
        "big.split('x')",
        "('\n' * 99999)|indent(big, blank=true)",
        "'a'|indent(10 ** 12)",
        "'a'|center(10 ** 12)",
        "'a'.zfill(10 ** 12)",
        "'%999999999999s' % 'a'",
        "'%.999999999999f'|format(1.0)",
        "'{:999999999999}'.format(1)",
        "('{0}' * 9999).format(big)",
        "('{0:.0}' * 99999).format(big)",
        "[[1]]|tojson(indent=10 ** 12)",
        "range(9999)|list|tojson(indent=big)",
        "range(9999)|list|tojson(separators=(big, ''))",
        "[1]|batch(10 ** 12, 0)",
        "[1]|slice(10 ** 12)",
        "range(9999)|map(attribute='a', default=big)",
        "range(9999)|map('center', 999999)",
        "range(9999)|sort(attribute=big)",
        "([[1]] * 9999)|sum(start=[])",
        "range(10 ** 12)",
        "9 ** 9999999999",
        "strftime_now('%255Y' * 99999)",
        "big }}{{ big }}{{ big }}{{ big }}{{ big",
    ] {
        assert_stopped(&format!("{{{{ {expression} }}}}"), "limit of");
    }
}

#[test]
fn endless_work_and_output_are_stopped() {
    let endless = |body: &str| repeated(9999, &repeated(9999, body));
    for body in ["", "{{ big }}", &"text ".repeat(9999), "{% if 'y' in big %}{% endif %}", "{{ big|length }}"] {
        assert_stopped(&endless(body), "limit of");
    }
    assert_stopped(&format!("{{% set a %}}{}{{% endset %}}", endless("{{ big }}")), "limit of");
    assert_stopped(&endless("{% macro f() %}{% endmacro %}"), "limit of");
    let copies: String = (0..999).map(|index| format!("{{% set a{index} = big + 'y' %}}")).collect();
    assert_stopped(&copies, "limit of 32 MiB");
    assert_stopped("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}", "limit of");
}

#[test]
fn deep_nesting_is_stopped() {
    assert_stopped(&repeated(9999, "{% set ns.a = [ns.a] %}"), "limit of 64");
    assert_stopped("{% set ns.a = [ns] %}", "storing a namespace");
    assert_stopped("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit");
    assert_stopped("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion limit");
    assert_stopped(&format!("{{{{ {}1 }}}}", "(".repeat(999)), "recursion limit");
    assert_stopped(&format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(9999)), "limit of 1024");
    for link in ["not ", "- ", "1 + ", "1 if a else ", "a or "] {
        assert_stopped(&format!("{{{{ {}1 }}}}", link.repeat(9999)), "limit of 4096");
    }
    assert_stopped(&format!("{{% set {}a = 1 %}}", "(".repeat(4000)), "syntax error");
    assert_stopped(&format!("{{{{ {}1 }}}}", "not ".repeat(4000)), "recursion limit");
}

#[test]
fn large_templates_within_the_limits_run() {
    let in_last_branch =
        |body: &str| format!("{{% if a %}}{}{{% else %}}{body}{{% endif %}}", "{% elif a %}".repeat(1024));
    for template in [
        repeated(10_000, "{% set ns.a = ns.a + 'ten bytes.' %}") + "{{ ns.a|length }}",
        repeated(500, "{% set ns.list = ns.list + [i] %}") + "{{ ns.list|sum }}",
        repeated(100_000, "") + "{{ (big ~ big)|replace('x', 'y')|length }}",
        in_last_branch(&format!("{{{{ {}1 }}}}", "- ".repeat(4090))),
        in_last_branch(&format!("{{{{ {}1 }}}}", "1 + ".repeat(2040))),
        in_last_branch(&format!("{{{{ {}1 }}}}", "a or ".repeat(2040))),
        in_last_branch(&format!("{{{{ {}1 }}}}", "1 if a else ".repeat(1020))),
    ] {
        let output = run_template(&template);
        assert!(output.status.success(), "{template:.200}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
