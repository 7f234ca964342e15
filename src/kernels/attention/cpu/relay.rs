//! A value that tasks use one after another, in an order that does not depend on which of them finishes first.

use std::sync::mpsc::{Receiver, Sender, channel};

/// One task's place in a chain.
pub struct Relay<T> {
    from_previous: Receiver<T>,
    to_next: Sender<T>,
}

impl<T> Relay<T> {
    /// A chain of `length` places for each of `values`: the first place of every chain, then the second, and so on.
    pub fn chains(values: impl Iterator<Item = T>, length: usize) -> Vec<Self> {
        let mut ends = Vec::new();
        for value in values {
            let (sender, receiver) = channel();
            sender.send(value).expect("the receiver is alive");
            ends.push(receiver);
        }
        let mut places = Vec::new();
        for _ in 0..length {
            for end in &mut ends {
                let (to_next, new_end) = channel();
                places.push(Self { from_previous: std::mem::replace(end, new_end), to_next });
            }
        }
        places
    }

    /// Waits for the value, calls `update` on it, and hands it on.
    pub fn take_turn(self, update: impl FnOnce(&mut T)) {
        // The value is lost only if an earlier task has panicked, which the thread pool passes on.
        let Ok(mut value) = self.from_previous.recv() else { return };
        update(&mut value);
        // Nobody waits after the last place.
        self.to_next.send(value).ok();
    }
}
