//! Decides when work runs eagerly, when it is captured as a CUDA graph, and when that graph is replayed.
//!
//! A graph has shapes and addresses built in, and the work's cache key lists those. The first calls of some work
//! usually change its key, since they allocate gradients, amax histories and weight casts. So:
//!
//! 1. With an unknown key the work runs eagerly, and the key is remembered if that run did not change it.
//! 2. The next call with that key captures a graph, and launches it.
//! 3. Later calls with that key only launch it.

use std::fmt;

use crate::error::Result;

/// The most keys that are remembered. It is small because each graph holds the memory of a whole step.
const MAX_ENTRIES: usize = 4;

/// One call of some work, which a [`GraphCache`] either runs eagerly or replays.
pub(crate) trait Capturable {
    /// All that a graph of the work takes for granted.
    type Key: PartialEq;
    /// A captured graph, and whatever its replay needs on the host.
    type Graph;
    type Output;

    /// The key as things stand, or `None` if no graph can do this call.
    fn cache_key(&self) -> Option<Self::Key>;

    fn run_eagerly(&mut self) -> Result<Self::Output>;

    /// Whether the eager run that has just ended would do the same again, if it met `key_before` again.
    fn is_repeatable(&self, key_before: &Self::Key) -> bool {
        self.cache_key().as_ref() == Some(key_before)
    }

    /// Records the work without running it.
    fn capture(&mut self) -> Result<Self::Graph>;

    /// Launches `graph`, and makes the changes on the host that an eager run would have made.
    fn replay(&mut self, graph: &mut Self::Graph) -> Result<Self::Output>;
}

/// The graphs of one piece of work, by cache key. The least recently used is evicted first.
pub(crate) struct GraphCache<Key, Graph> {
    /// The most recently used comes last.
    entries: Vec<Entry<Key, Graph>>,
    launch_count: u64,
}

struct Entry<Key, Graph> {
    key: Key,
    /// Absent until the key is met a second time.
    graph: Option<Graph>,
}

impl<Key: PartialEq, Graph> GraphCache<Key, Graph> {
    pub fn new() -> Self {
        Self { entries: Vec::new(), launch_count: 0 }
    }

    /// How many calls of [`Self::run`] were launches of a graph.
    pub fn launch_count(&self) -> u64 {
        self.launch_count
    }

    /// Does `work` once, in the way that this module's documentation describes.
    pub fn run<Work: Capturable<Key = Key, Graph = Graph>>(&mut self, work: &mut Work) -> Result<Work::Output> {
        let Some(key) = work.cache_key() else { return work.run_eagerly() };

        let Some(position) = self.entries.iter().position(|entry| entry.key == key) else {
            let output = work.run_eagerly()?;
            if work.is_repeatable(&key) {
                self.remember(key);
            }
            return Ok(output);
        };

        // A capture that fails leaves the key forgotten, so the next call runs eagerly.
        let mut graph = match self.entries.remove(position).graph {
            Some(graph) => graph,
            None => work.capture()?,
        };
        self.launch_count += 1;
        let output = work.replay(&mut graph);
        self.entries.push(Entry { key, graph: Some(graph) });
        output
    }

    fn remember(&mut self, key: Key) {
        if self.entries.len() == MAX_ENTRIES {
            self.entries.remove(0);
        }
        self.entries.push(Entry { key, graph: None });
    }
}

impl<Key, Graph> fmt::Debug for GraphCache<Key, Graph> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphCache({} launched)", self.launch_count)
    }
}
