//! Letters between the threads of one process, which read each other's tensors in place.

use std::sync::Arc;
use std::time::Duration;

use super::letter::Letter;
use super::mailbox::{Endpoint, Mailbox, Wire};
use crate::error::Result;

struct Threads {
    rank: usize,
    mailboxes: Arc<[Arc<Mailbox>]>,
}

pub fn endpoints(size: usize, timeout: Duration) -> Vec<Endpoint> {
    let mailboxes: Arc<[Arc<Mailbox>]> = (0..size).map(|_| Arc::default()).collect();
    let endpoint = |rank: usize| Endpoint {
        rank,
        size,
        timeout,
        mailbox: Arc::clone(&mailboxes[rank]),
        wire: Box::new(Threads { rank, mailboxes: Arc::clone(&mailboxes) }),
    };
    (0..size).map(endpoint).collect()
}

impl Wire for Threads {
    fn send(&self, to: &[usize], letter: Letter) -> Result<()> {
        to.iter().for_each(|&rank| self.mailboxes[rank].deliver(self.rank, letter.clone()));
        Ok(())
    }

    fn is_in_process(&self) -> bool {
        true
    }
}
