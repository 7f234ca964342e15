//! Bringing a file over a connection that may break or stall.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::client::{Client, Fault, Listing};
use crate::output::log;

/// Tries in a row that may bring nothing new. The pause doubles with each.
const MOST_IDLE_TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const PIECE_BYTES: usize = 1 << 17;

/// Writes the whole file to `sink`. After a passing fault it goes on where that struck.
pub fn transfer(client: &Client, listing: &Listing, mut sink: impl Write) -> Result<()> {
    let mut written = 0;
    let mut idle_tries = 0;
    loop {
        let before = written;
        let cause = match try_once(client, listing, &mut sink, &mut written) {
            Ok(()) => return Ok(()),
            Err(Fault::Lasting(cause)) => return Err(cause),
            Err(Fault::Passing(cause)) => cause,
        };
        idle_tries = if written > before { 0 } else { idle_tries + 1 };
        if idle_tries == MOST_IDLE_TRIES {
            return Err(cause);
        }
        log(format_args!("Trying again after {written} bytes: {cause:#}"));
        thread::sleep(FIRST_PAUSE * (1 << idle_tries));
    }
}

fn try_once(client: &Client, listing: &Listing, sink: &mut impl Write, written: &mut u64) -> Result<(), Fault> {
    let (mut position, mut body) = client.open(listing, *written)?;
    let mut buffer = vec![0; PIECE_BYTES];
    loop {
        let count = body.read(&mut buffer).context("the connection broke").map_err(Fault::Passing)?;
        let piece = &buffer[..count];
        let repeated = written.saturating_sub(position).min(piece.len() as u64) as usize;
        position += piece.len() as u64;
        match listing.size {
            Some(size) if position > size => return Err(Fault::Lasting(anyhow!("more than its {size} bytes came"))),
            size if piece.is_empty() && position < size.unwrap_or(*written) => {
                return Err(Fault::Passing(anyhow!("it ended after {position} bytes")));
            }
            _ if piece.is_empty() => return Ok(()),
            _ => sink.write_all(&piece[repeated..]).context("cannot write it").map_err(Fault::Lasting)?,
        }
        *written = position.max(*written);
    }
}
