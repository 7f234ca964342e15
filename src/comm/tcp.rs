//! Letters over one TCP connection for each pair of processes. A frame follows its length in eight bytes.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::letter::Letter;
use super::mailbox::{Mailbox, Wire};
use crate::error::Result;
use crate::sync::lock;

pub struct Tcp(Vec<Option<Mutex<TcpStream>>>);

pub fn write_frame(stream: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    stream.write_all(&(frame.len() as u64).to_le_bytes()).and_then(|()| stream.write_all(frame))
}

pub fn read_frame(stream: &mut impl Read, most: u64) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    let mut frame = Vec::new();
    stream.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > most {
        return Err(io::ErrorKind::InvalidData.into());
    }
    frame.try_reserve_exact(length as usize)?;
    stream.take(length).read_to_end(&mut frame)?;
    if frame.len() as u64 == length { Ok(frame) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

impl Tcp {
    /// A thread drains each stream, so two ranks that write to each other never block for long.
    pub fn new(streams: Vec<Option<TcpStream>>, mailbox: &Arc<Mailbox>, timeout: Duration) -> io::Result<Self> {
        for (rank, stream) in streams.iter().enumerate() {
            let Some(stream) = stream else { continue };
            stream.set_nodelay(true)?;
            stream.set_read_timeout(None)?;
            stream.set_write_timeout(Some(timeout))?;
            let mut stream = BufReader::new(stream.try_clone()?);
            let mailbox = Arc::clone(mailbox);
            std::thread::Builder::new().name(format!("from-rank-{rank}")).spawn(move || {
                let cause = loop {
                    match read_frame(&mut stream, u64::MAX) {
                        Ok(frame) => mailbox.deliver_frame(rank, frame),
                        Err(cause) => break cause.kind(),
                    }
                };
                mailbox
                    .deliver(rank, Letter::farewell(&format!("its connection broke ({cause}), as when it is killed")));
            })?;
        }
        Ok(Self(streams.into_iter().map(|stream| stream.map(Mutex::new)).collect()))
    }
}

impl Wire for Tcp {
    fn send(&self, to: &[usize], letter: Letter) -> Result<()> {
        let frame = letter.encode()?;
        for mut stream in to.iter().flat_map(|&rank| &self.0[rank]).map(lock) {
            if write_frame(&mut *stream, &frame).is_err() {
                // Its reader then reports the rank, after any farewell that has come.
                let _ = stream.shutdown(Shutdown::Both);
            }
        }
        Ok(())
    }

    fn close(&self, _is_clean: bool) {
        self.0.iter().flatten().for_each(|stream| drop(lock(stream).shutdown(Shutdown::Both)));
    }
}
