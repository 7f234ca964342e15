//! Which tokens of a chat the loss counts, for each way in which templates print turns.

use ottava::text::Message;
use serde_json::{Value, json};

use super::*;

const CHATML: &str = "{% for m in messages %}\
    {% if loop.first and m.role != 'system' %}<|open|>system:Help<|close|>;{% endif %}\
    <|open|>{{ m.role }}:{{ m.content }}<|close|>;{% endfor %}\
    {% if add_generation_prompt %}<|open|>assistant:{% endif %}";

/// Each message is the first letter of its role, and then its content.
fn messages(turns: &[&str]) -> Value {
    let role = |turn: &str| ["system", "user", "assistant", "tool"].into_iter().find(|role| role[..1] == turn[..1]);
    turns.iter().map(|turn| json!({ "role": role(turn), "content": turn[1..] })).collect()
}

fn marked_chat(template: &str, turns: &[&str]) -> Result<String> {
    marked_line(&json!({ "messages": messages(turns) }), &byte_tokenizer(template))
}

#[track_caller]
fn assert_marked(template: &str, turns: &[&str], expected: &str) {
    assert_eq!(marked_chat(template, turns).unwrap(), expected);
}

#[test]
fn every_assistant_turn_counts_from_its_generation_prompt_to_its_end() {
    assert_marked(
        CHATML,
        &["sS", "uHi", "aHi", "uHi", "a", "aX", "uBye"],
        "<|open|>system:S<|close|>;<|open|>user:Hi<|close|>;<|open|>assistant:«Hi<|close|>;»<|open|>user:Hi<|close|>;\
         <|open|>assistant:«<|close|>;»<|open|>assistant:«X<|close|>;»<|open|>user:Bye<|close|>;",
    );
    // A message may quote the template's own markup.
    assert_marked(
        CHATML,
        &["sS", "u<|open|>assistant:A<|close|>;", "aA"],
        "<|open|>system:S<|close|>;<|open|>user:<|open|>assistant:A<|close|>;<|close|>;<|open|>assistant:«A<|close|>;»",
    );
}

#[test]
fn a_greeting_leaves_out_the_default_system_message() {
    assert_marked(
        CHATML,
        &["aHello", "uQ", "aA"],
        "<|open|>system:Help<|close|>;<|open|>assistant:«Hello<|close|>;»<|open|>user:Q<|close|>;\
         <|open|>assistant:«A<|close|>;»",
    );
}

#[test]
fn reasoning_that_only_the_last_turn_keeps_counts_only_there() {
    let template = "{% for m in messages %}<|{{ m.role }}|>\
        {% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}\
        {{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}";
    let mut messages = messages(&["uQ", "a<thing>", "uR", "aB"]);
    messages[1]["reasoning_content"] = json!("x");
    messages[3]["reasoning"] = json!("y");
    assert_eq!(
        marked_line(&json!({ "messages": messages }), &byte_tokenizer(template)).unwrap(),
        "<|user|>Q<|end|><|assistant|>«<thing><|end|>»<|user|>R<|end|><|assistant|>«<think>y</think>B<|end|>»"
    );
}

#[test]
fn a_generation_prompt_that_opens_a_thought_hides_none_of_the_answer() {
    let template = "{% for m in messages %}\
        {% if m.role == 'user' %}<U>{{ m.content }}{% else %}<A>{{ m.content.split('</think>')[-1] }}</s>{% endif %}\
        {% endfor %}{% if add_generation_prompt %}<A><think>{% endif %}";
    let turns = ["uQ", "a<think>x</think><table>", "uR", "aSay <A><think>"];
    assert_marked(template, &turns, "<U>Q<A>«<table></s>»<U>R<A>«Say <A><think></s>»");
}

#[test]
fn a_token_that_ends_only_the_whole_chat_takes_nothing_from_the_next_turn() {
    let template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}\
        {% if add_generation_prompt %}<|assistant|>{% else %}<|unused|>{% endif %}";
    assert_marked(
        template,
        &["uQ", "aA", "uR", "aB"],
        "<|user|>Q<|end|><|assistant|>«A<|end|>»<|user|>R<|end|><|assistant|>«B<|end|><|unused|>»",
    );
}

#[test]
fn an_earlier_turn_counts_with_the_closing_that_it_has_in_the_whole_chat() {
    let turns = ["uQ", "aA", "uR", "aB"];
    let template = |closing: &str| {
        format!(
            "{{% for m in messages %}}<{{{{ m.role }}}}>{{{{ m.content }}}}\
             {{% if loop.last and not add_generation_prompt %}}{closing}{{% else %}}<end>{{% endif %}}{{% endfor %}}\
             {{% if add_generation_prompt %}}<assistant>{{% endif %}}"
        )
    };
    let start = "<user>Q<end><assistant>«A<end>»<user>R<end><assistant>";
    assert_marked(&template("<return>"), &turns, &format!("{start}«B<return>»"));
    assert_marked(&template(""), &turns, &format!("{start}«B»"));

    let closes_in_next_iteration = "{% for m in messages %}{% if not loop.first %}<end>{% endif %}\
        <{{ m.role }}>{{ m.content }}{% endfor %}<end>{{ '<assistant>' if add_generation_prompt else '</s>' }}";
    assert_marked(closes_in_next_iteration, &turns, &format!("{start}«B<end></s>»"));
}

#[test]
fn a_generation_prompt_that_ends_every_chat_never_counts() {
    let template = "{{ messages|length if counts }}{% for m in messages %}<h>{{ m.role }}</h>{{ m.content }}<end>\
        {% endfor %}<h>assistant</h>";
    let turns = ["uQ", "aA", "uR", "aB", "aC"];
    let expected = "<h>user</h>Q<end><h>assistant</h>«A<end>»<h>user</h>R<end><h>assistant</h>«B<end>»\
        <h>assistant</h>«C<end>»<h>assistant</h>";
    assert_marked(template, &turns, expected);
    assert_marked(&template.replace("if counts", ""), &turns, &format!("5{expected}"));
}

#[test]
fn a_system_message_that_moves_to_the_last_question_shifts_no_turn() {
    let template = "<s>{% for m in messages[1:] %}{% if m.role == 'user' %}\
        [INST]{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}[/INST]\
        {% else %} {{ m.content }}</s>{% endif %}{% endfor %}";
    let expected = "<s>[INST]Q[/INST]« A</s>»[INST]System.R[/INST]« B</s>»";
    assert_marked(template, &["sSystem.", "uQ", "aA", "uR", "aB"], expected);
}

#[test]
fn a_template_whose_turns_cannot_be_found_is_refused() {
    for template in [
        // All of the text changes as the chat grows, and no loop has a message as its item.
        "{{ messages|length }}{% for i in range(messages|length) %}{{ messages[i].content }};{% endfor %}",
        // The iteration for an answer also prints the next question.
        "{{ messages|length }}{% for m in messages %}{% if m.role == 'assistant' %}\
         {{ m.content }};{{ loop.nextitem.content if not loop.last }}{% endif %}{% endfor %}",
    ] {
        assert_refused(marked_chat(template, &["uQ", "aA", "uR", "aB"]), &["line 1", "message 2", "{% generation %}"]);
    }
}

#[test]
fn generation_blocks_decide_where_a_template_has_them() {
    let template = "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}\
        {% generation %}{{ m.content }}</s>{% endgeneration %};{% else %}{{ m.content }}{% endif %}{% endfor %}";
    let turns = ["uQ", "aA", "uA", "aB"];
    assert_marked(template, &turns, "<user>Q<assistant>«A</s>»;<user>A<assistant>«B</s>»;");

    let captured = format!("{{% set all %}}{template}{{% endset %}}{{{{ all }}}}");
    assert_refused(marked_chat(&captured, &turns), &["generation block inside"]);
}

#[test]
fn the_template_sees_whole_messages_with_their_tools_and_without_null_keys() {
    let template = "{{ tools|tojson }}{{ mood }}{% for m in messages %}{{ m|tojson }}{% endfor %}";
    let tokenizer = byte_tokenizer(template);
    let messages = json!([
        { "role": "user", "content": [{ "type": "text", "text": "Q" }], "tool_calls": null },
        { "role": "assistant", "content": null, "tool_calls": [{ "z": 1, "a": 2.5, "n": null }] },
    ]);
    let turns = r#"{"role": "user", "content": [{"type": "text", "text": "Q"}]}«{"role": "assistant", "tool_calls": "#
        .to_owned()
        + r#"[{"z": 1, "a": 2.5, "n": null}]}»"#;
    for (tools, printed) in [
        (json!([{ "name": "f" }]), r#"[{"name": "f"}]"#),
        (json!(r#"[{"name":"f"}]"#), r#"[{"name": "f"}]"#),
        (json!([]), "null"),
        (json!(null), "null"),
    ] {
        let line = json!({ "messages": messages, "tools": tools, "chat_template_kwargs": { "mood": "calm" } });
        assert_eq!(marked_line(&line, &tokenizer).unwrap(), format!("{printed}calm{turns}"));
    }
}

#[test]
fn a_chat_with_tools_gets_the_template_for_tool_use() {
    let body = "{% for m in messages %}{{ m.content }}{% endfor %}";
    let tokenizer = byte_tokenizer(json!({ "default": format!("plain:{body}"), "tool_use": format!("tools:{body}") }));
    let line = |tools| json!({ "messages": messages(&["uQ", "aA"]), "tools": tools });
    let data = open("data.jsonl", format!("{}\n{}", line(json!([{}])), line(json!([]))), &tokenizer, UNCUT).unwrap();
    let found: Vec<_> = examples(&data).iter().map(|example| marked(example, &tokenizer)).collect();
    assert_eq!(found, ["tools:Q«A»", "plain:Q«A»"]);
}

#[test]
fn a_completion_of_messages_counts_whole_and_its_prompt_not_at_all() {
    let line = json!({ "prompt": messages(&["sS", "uQ", "aA", "uR"]), "completion": messages(&["aB", "tT", "aC"]) });
    assert_eq!(
        marked_line(&line, &byte_tokenizer(CHATML)).unwrap(),
        "<|open|>system:S<|close|>;<|open|>user:Q<|close|>;<|open|>assistant:A<|close|>;<|open|>user:R<|close|>;\
         <|open|>assistant:«B<|close|>;<|open|>tool:T<|close|>;<|open|>assistant:C<|close|>;»"
    );
}

#[test]
fn a_cut_chat_is_the_start_of_the_whole_one() {
    let tokenizer = byte_tokenizer(CHATML);
    let line = json!({ "messages": messages(&["aA", "uQ", "aB", "uR", "aC"]) }).to_string();
    let whole = open("data.jsonl", &line, &tokenizer, UNCUT).unwrap().example(0).unwrap();
    for length in (48..whole.ids().len()).step_by(20) {
        let cut = open("data.jsonl", &line, &tokenizer, length).unwrap().example(0).unwrap();
        assert_eq!((cut.ids(), cut.loss_mask()), (&whole.ids()[..length], &whole.loss_mask()[..length]));
    }
}

#[test]
fn each_chat_has_the_whole_budget_of_a_template() {
    // One rendering works through about a tenth of the limit.
    let template =
        format!("{{% for i in range(3) %}}{{% if 'y' in 'x' * 1000000 %}}{{% endif %}}{{% endfor %}}{CHATML}");
    let line = json!({ "messages": messages(&["uQ", "aA"]) }).to_string() + "\n";
    assert_eq!(open("data.jsonl", line.repeat(8), &byte_tokenizer(template), UNCUT).unwrap().count(), 8);
}

#[test]
fn a_prompt_is_the_start_of_the_example_that_answers_it() {
    let tokenizer = byte_tokenizer(CHATML);
    let prompt = tokenizer.encode_chat(&[Message::new("user", "Q")]).unwrap();
    let line = json!({ "messages": messages(&["uQ", "aA"]) }).to_string();
    let example = open("data.jsonl", line, &tokenizer, UNCUT).unwrap().example(0).unwrap();
    assert!(example.ids().starts_with(&prompt));
    assert_eq!(example.loss_mask().iter().position(|&counts| counts), Some(prompt.len()));
    assert_refused(tokenizer.encode_chat(&[]), &["empty"]);
}

#[test]
fn only_chats_need_a_template() {
    let tokenizer = byte_tokenizer(Value::Null);
    assert!(marked_line(&json!({ "text": "a" }), &tokenizer).is_ok());
    let chat = json!({ "messages": messages(&["uQ", "aA"]) });
    assert_refused(marked_line(&chat, &tokenizer), &["data.jsonl: line 1", "has no chat template"]);
}
