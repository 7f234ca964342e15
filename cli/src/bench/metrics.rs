//! Reading the metrics of saved results.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ottava::JsonLimit;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::text_file::read_json_text;

const LIMIT: JsonLimit = JsonLimit::on_keys(512, 1 << 21);

#[derive(Clone, Copy, PartialEq)]
pub enum Better {
    Lower,
    Higher,
    /// Whatever the baseline says.
    Zero,
    One,
}

/// Readings such as power have no better side.
pub fn better(metric: &str) -> Option<Better> {
    let name = metric.rsplit('/').next()?.split(':').next()?;
    let name = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || matches!(letter, '.' | '_'));
    let kinds: [(&[&str], _); 4] = [
        (&["return_code", "error_rate"], Better::Zero),
        (&["correctness"], Better::One),
        (&["time", "times"], Better::Lower),
        (&["throughput", "flops", "bw", "share_of_limit"], Better::Higher),
    ];
    kinds.into_iter().find(|kind| kind.0.iter().any(|end| name.ends_with(end))).map(|kind| kind.1)
}

/// Each metric's mean over its runs.
pub fn read_metrics(path: &Path) -> Result<BTreeMap<String, f64>> {
    let runs = parse(&read_json_text(path, LIMIT)?).with_context(|| path.display().to_string())?;
    ensure!(!runs.is_empty(), "{} holds nothing to compare: no time, rate or check", path.display());
    Ok(runs.into_iter().map(|(name, [sum, count])| (name, sum / count)).collect())
}

/// Each metric's sum and count.
fn parse(text: &str) -> Result<BTreeMap<String, [f64; 2]>> {
    let mut runs = BTreeMap::<_, [f64; 2]>::new();
    // The output of several commands may follow one another.
    for node in serde_json::Deserializer::from_str(text).into_iter() {
        let objects = match node.context("it is not JSON")? {
            Node::Object(only) => vec![only],
            Node::Objects(all) => all,
            Node::Numbers { count: 0.0, .. } => continue,
            _ => bail!("it holds neither results nor an object of metrics"),
        };
        for object in &objects {
            let (prefix, metrics) = match (object.get("name"), object.get("result")) {
                (Some(Node::Text(name)), Some(Node::Object(result))) => (format!("{name}/"), result),
                (_, Some(Node::Object(_))) => bail!("a result has no name"),
                _ => (String::new(), object),
            };
            for (metric, node) in metrics.iter().filter(|each| better(each.0).is_some()) {
                let Node::Numbers { sum, count } = node else { bail!("{prefix}{metric} is no number") };
                let total = runs.entry(format!("{prefix}{metric}")).or_default();
                *total = [total[0] + sum, total[1] + count];
            }
        }
    }
    Ok(runs)
}

/// JSON whose lists of numbers are summed as they are read. Each step's time is there, and a `Value` for each would
/// take dozens of times the file's size.
enum Node {
    Numbers { sum: f64, count: f64 },
    Text(String),
    Object(BTreeMap<String, Node>),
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
        Ok(Node::Numbers { sum: number, count: 1.0 })
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Node, E> {
        self.visit_f64(number as f64)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Node, E> {
        self.visit_f64(number as f64)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        self.visit_f64(f64::NAN)
    }

    fn visit_bool<E: de::Error>(self, _: bool) -> Result<Node, E> {
        Ok(Node::Other)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        let mut all = Node::Numbers { sum: 0.0, count: 0.0 };
        while let Some(next) = list.next_element()? {
            all = match (all, next) {
                (Node::Numbers { sum, count }, Node::Numbers { sum: more, count: added }) => {
                    Node::Numbers { sum: sum + more, count: count + added }
                }
                (Node::Numbers { count: 0.0, .. }, Node::Object(first)) => Node::Objects(vec![first]),
                (Node::Objects(mut objects), Node::Object(next)) => {
                    objects.push(next);
                    Node::Objects(objects)
                }
                _ => Node::Other,
            };
        }
        Ok(all)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let mut object = BTreeMap::new();
        while let Some((key, node)) = map.next_entry()? {
            object.insert(key, node);
        }
        Ok(Node::Object(object))
    }
}
