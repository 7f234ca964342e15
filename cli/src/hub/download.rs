//! Downloads a file over a connection that may break or stall.

use std::io::{Read, Write};

use anyhow::{Context, Result, anyhow};

use super::client::{Client, Content, FileMetadata};
use super::retry::{Backoff, Failure};

const BUFFER_BYTES: usize = 1 << 17;

/// Writes all of `file` to `sink`. After a transient failure it resumes where it stopped.
pub fn download(client: &Client, file: &FileMetadata, mut sink: impl Write) -> Result<()> {
    let mut written = 0;
    let mut backoff = Backoff::default();
    loop {
        let written_before = written;
        let Err(failure) = attempt(client, file, &mut sink, &mut written) else { return Ok(()) };
        // A long download may break any number of times, as long as it gets further.
        if written > written_before {
            backoff = Backoff::default();
        }
        backoff.wait_or_give_up(failure)?;
    }
}

/// Makes one request. `written` counts the bytes that `sink` has received over all attempts.
fn attempt(client: &Client, file: &FileMetadata, sink: &mut impl Write, written: &mut u64) -> Result<(), Failure> {
    let Content { mut offset, mut reader } = client.open(file, *written)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let count = reader.read(&mut buffer).context("the connection broke").map_err(Failure::transient)?;
        // A server that does not support ranges repeats what an earlier attempt wrote.
        let repeated = written.saturating_sub(offset).min(count as u64) as usize;
        offset += count as u64;
        if let Some(size) = file.size
            && offset > size
        {
            return Err(Failure::Permanent(anyhow!("more than its {size} bytes came")));
        }
        if count == 0 {
            let is_complete = offset >= file.size.unwrap_or(*written);
            return if is_complete {
                Ok(())
            } else {
                Err(Failure::transient(anyhow!("it ended after {offset} bytes")))
            };
        }
        sink.write_all(&buffer[repeated..count]).context("cannot write it").map_err(Failure::Permanent)?;
        *written = offset.max(*written);
    }
}
