//! Letters between the threads of one process, which read each other's tensors in place.

use std::sync::Arc;
use std::time::Duration;

use super::letter::Letter;
use super::mailbox::{Endpoint, Mailbox, Wire};
use crate::error::Result;

struct Threads {
    rank: usize,
    mailbox: Arc<Mailbox>,
}

pub fn endpoints(size: usize, timeout: Duration) -> Vec<Endpoint> {
    let mailbox = Arc::default();
    let endpoint = |rank: usize| Endpoint {
        rank,
        size,
        timeout,
        mailbox: Arc::clone(&mailbox),
        wire: Box::new(Threads { rank, mailbox: Arc::clone(&mailbox) }),
    };
    (0..size).map(endpoint).collect()
}

impl Wire for Threads {
    fn send(&self, to: &[usize], letter: Letter) -> Result<()> {
        self.mailbox.deliver_to(to, self.rank, letter);
        Ok(())
    }

    fn is_in_process(&self) -> bool {
        true
    }
}
