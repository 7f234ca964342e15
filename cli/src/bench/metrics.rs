//! Reads the metrics in saved benchmark results, for `bench compare` and `plan --bench`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ottava::JsonLimit;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

/// Only keys are counted, since a [`Node`] needs no memory for the numbers in an array.
const LIMIT: JsonLimit = JsonLimit::on_keys(512, 1 << 21);

/// What makes the value of a metric good.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Lower,
    Higher,
    /// It must be 0, whatever the baseline is.
    Zero,
    /// It must be 1, whatever the baseline is.
    One,
}

/// Tells the goal from the end of a metric's name. Readings such as power have none.
pub fn goal_of(metric: &str) -> Option<Goal> {
    // A name may start with `BENCHMARK/`, and may end with a percentile such as `_99.9` and with `:RANK`.
    let name = metric.rsplit('/').next()?.split(':').next()?;
    let name = name.trim_end_matches(|character: char| character.is_ascii_digit() || matches!(character, '.' | '_'));
    let ends_with_any = |suffixes: &[&str]| suffixes.iter().any(|suffix| name.ends_with(suffix));
    if ends_with_any(&["return_code", "error_rate"]) {
        Some(Goal::Zero)
    } else if ends_with_any(&["correctness"]) {
        Some(Goal::One)
    } else if ends_with_any(&["time", "times"]) {
        Some(Goal::Lower)
    } else if ends_with_any(&["throughput", "flops", "bw", "share_of_limit"]) {
        Some(Goal::Higher)
    } else {
        None
    }
}

/// Returns the mean over all runs of each metric that has a [`Goal`].
pub fn read_metrics(path: &Path) -> Result<BTreeMap<String, f64>> {
    let totals = parse(&LIMIT.read_text(path)?).with_context(|| path.display().to_string())?;
    ensure!(!totals.is_empty(), "{} holds nothing to compare: no time, rate or check", path.display());
    Ok(totals.into_iter().map(|(name, total)| (name, total.sum / total.count as f64)).collect())
}

fn parse(text: &str) -> Result<BTreeMap<String, Total>> {
    let mut totals = BTreeMap::new();
    // The file may hold the output of several commands, one after another.
    for node in serde_json::Deserializer::from_str(text).into_iter() {
        let objects = match node.context("it is not JSON")? {
            Node::Object(object) => vec![object],
            Node::Objects(objects) => objects,
            Node::Numbers(Total { count: 0, .. }) => continue,
            _ => bail!("it holds neither results nor an object of metrics"),
        };
        for object in &objects {
            add_metrics(&mut totals, object)?;
        }
    }
    Ok(totals)
}

/// `object` is either one benchmark's results as `bench --json` writes them, or a plain map from metrics to numbers.
fn add_metrics(totals: &mut BTreeMap<String, Total>, object: &BTreeMap<String, Node>) -> Result<()> {
    let (prefix, metrics) = match (object.get("name"), object.get("result")) {
        (Some(Node::Text(name)), Some(Node::Object(result))) => (format!("{name}/"), result),
        (_, Some(Node::Object(_))) => bail!("a result has no name"),
        _ => (String::new(), object),
    };
    for (metric, node) in metrics.iter().filter(|(metric, _)| goal_of(metric).is_some()) {
        let Node::Numbers(numbers) = node else { bail!("{prefix}{metric} is no number") };
        let total = totals.entry(format!("{prefix}{metric}")).or_default();
        *total = total.plus(*numbers);
    }
    Ok(())
}

/// All that the mean of some numbers needs.
#[derive(Clone, Copy, Default)]
struct Total {
    sum: f64,
    count: usize,
}

impl Total {
    fn plus(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, count: self.count + other.count }
    }
}

/// A JSON value whose arrays of numbers are summed as they are parsed. The results list the time of every step, and a
/// `serde_json::Value` for each would take dozens of times the file's size.
enum Node {
    /// A number, or an array of numbers to any depth. An empty array has a count of zero.
    Numbers(Total),
    Text(String),
    Object(BTreeMap<String, Node>),
    /// An array of objects.
    Objects(Vec<BTreeMap<String, Node>>),
    Other,
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Node, E> {
        Ok(Node::Numbers(Total { sum: number, count: 1 }))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Node, E> {
        self.visit_f64(number as f64)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Node, E> {
        self.visit_f64(number as f64)
    }

    /// JSON has no NaN, so one is written as null.
    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        self.visit_f64(f64::NAN)
    }

    fn visit_bool<E: de::Error>(self, _: bool) -> Result<Node, E> {
        Ok(Node::Other)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Node, A::Error> {
        let mut array = Node::Numbers(Total::default());
        while let Some(element) = elements.next_element()? {
            array = match (array, element) {
                (Node::Numbers(total), Node::Numbers(numbers)) => Node::Numbers(total.plus(numbers)),
                (Node::Numbers(Total { count: 0, .. }), Node::Object(object)) => Node::Objects(vec![object]),
                (Node::Objects(mut objects), Node::Object(object)) => {
                    objects.push(object);
                    Node::Objects(objects)
                }
                _ => Node::Other,
            };
        }
        Ok(array)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let mut object = BTreeMap::new();
        while let Some((key, node)) = map.next_entry()? {
            object.insert(key, node);
        }
        Ok(Node::Object(object))
    }
}
