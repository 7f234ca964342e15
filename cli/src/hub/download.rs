//! Downloads a file over a connection that may break or stall.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::client::DownloadError::{self, Permanent, Transient};
use super::client::{Client, Content, FileMetadata};
use crate::output::log;

/// The download fails after this many attempts in a row have brought no new byte.
const MAX_ATTEMPTS_WITHOUT_PROGRESS: u32 = 4;
/// The pause before the next attempt. It doubles with each attempt that makes no progress.
const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
const BUFFER_BYTES: usize = 1 << 17;

/// Writes all of `file` to `sink`. After a transient error it resumes where it stopped.
pub fn download(client: &Client, file: &FileMetadata, mut sink: impl Write) -> Result<()> {
    let mut written = 0;
    let mut attempts_without_progress = 0;
    loop {
        let written_before = written;
        let cause = match attempt(client, file, &mut sink, &mut written) {
            Ok(()) => return Ok(()),
            Err(Permanent(cause)) => return Err(cause),
            Err(Transient(cause)) => cause,
        };
        attempts_without_progress = if written > written_before { 0 } else { attempts_without_progress + 1 };
        if attempts_without_progress == MAX_ATTEMPTS_WITHOUT_PROGRESS {
            return Err(cause);
        }
        log(format_args!("Trying again after {written} bytes: {cause:#}"));
        thread::sleep(INITIAL_BACKOFF * (1 << attempts_without_progress));
    }
}

/// Makes one request. `written` counts the bytes that `sink` has received over all attempts.
fn attempt(
    client: &Client,
    file: &FileMetadata,
    sink: &mut impl Write,
    written: &mut u64,
) -> Result<(), DownloadError> {
    let Content { mut offset, mut reader } = client.open(file, *written)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let count = reader.read(&mut buffer).context("the connection broke").map_err(Transient)?;
        // A server that does not support ranges repeats what an earlier attempt wrote.
        let repeated = written.saturating_sub(offset).min(count as u64) as usize;
        offset += count as u64;
        if let Some(size) = file.size
            && offset > size
        {
            return Err(Permanent(anyhow!("more than its {size} bytes came")));
        }
        if count == 0 {
            let is_complete = offset >= file.size.unwrap_or(*written);
            return if is_complete { Ok(()) } else { Err(Transient(anyhow!("it ended after {offset} bytes"))) };
        }
        sink.write_all(&buffer[repeated..count]).context("cannot write it").map_err(Permanent)?;
        *written = offset.max(*written);
    }
}
